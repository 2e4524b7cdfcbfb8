"""What a caller sees when the provider fails."""

import json
import socket

import pytest

from evalship.core.runtime import flush_all
from evalship.gateway import server as gateway_server
from scripted import CUT, Response, as_json, chat, end, error, event, stream

HI = [{"role": "user", "content": "hi"}]
AT_ONCE = {"retry-after": "0"}


@pytest.mark.parametrize(
    ("reply", "calls", "status", "code"),
    [
        (error(500, headers=AT_ONCE), 3, 502, "provider_error"),
        (error(404), 1, 404, "bad_request"),
        (error(400), 1, 400, "bad_request"),
        (error(401), 1, 502, "auth"),
        (error(429, type="insufficient_quota"), 1, 429, "quota"),
    ],
)
def test_only_what_may_pass_is_retried_and_only_here(gateway, server, reply, calls, status, code):
    server.reply = reply
    answer = gateway().ask()
    assert (len(server.calls), answer.status, answer.error["code"]) == (calls, status, code)
    assert (answer["outcome"], answer.headers["x-should-retry"]) == (code, "false")
    assert "Retry-After" not in answer.headers


def test_retry_after_is_obeyed_and_passed_on(gateway, server):
    server.script(error(429, headers={"retry-after": "0.2"}))
    server.reply = error(429, headers={"retry-after": "240"})
    answer = gateway().ask()
    assert server.calls[1].time - server.calls[0].time >= 0.2
    assert (answer.status, answer.headers["Retry-After"]) == (429, "240")


@pytest.mark.parametrize("streams", [False, True])
@pytest.mark.parametrize("parts", [[30], [b"\n", 0.02] * 1000], ids=["silent", "dripping"])
def test_a_provider_that_never_finishes_is_a_timeout(gateway, server, parts, streams):
    server.reply = stream(*parts) if streams else Response(parts)
    answer = gateway(slow="model: openai:m\ntimeout: 0.1\nretries: 0").ask(
        "?", "slow", stream=streams
    )
    assert (answer.status, answer.error["code"]) == (504, "timeout")


@pytest.mark.parametrize("ending", [[], [0.02, CUT], [b'data: {"error": {"message": "x"}}\n\n']])
def test_a_broken_stream_ends_in_an_error_and_is_not_retried(gateway, server, ending):
    server.reply = stream("One", " two", " three", *ending)
    door = gateway(ladder="model: [openai:a, openai:b]")
    for path, fields in [
        ("chat/completions", "messages"),
        ("responses", "input"),
        ("messages",) * 2,
    ]:
        answer = door.post(f"/v1/{path}", {"model": "ladder", "stream": True, fields: HI})
        assert answer.events[-1]["error"]["code"] == "provider_error"
        assert answer.raw.count(b" three") == 1
        for success in (b"[DONE]", b'"stop"', b"response.completed", b"message_stop"):
            assert success not in answer.raw
    assert len(server.calls) == 3


@pytest.mark.parametrize("streams", [False, True])
def test_a_caller_that_hangs_up_ends_its_call(gateway, server, until, streams):
    server.reply = stream(event({"content": "One"}), 600)
    door = gateway()
    body = {"model": "m", "messages": HI, "stream": streams}
    connection = door.begin("POST", "/v1/chat/completions", body)
    until(lambda: server._open == 1)
    assert door.metric("open_requests") == 1
    connection.close()
    until(lambda: server._open == 0)
    until(lambda: door.metric("requests_total", outcome="cancelled") == 1)
    assert (door.metric("open_requests"), len(server.calls)) == (0, 1)


def test_a_missing_provider_key_is_named(gateway, server):
    answer = gateway().ask("hi", "groq:m")
    assert (answer.status, answer.error["code"]) == (502, "auth")
    assert "GROQ_API_KEY" in answer.error["message"]


def saying(text):
    """Each way in which a provider's words reach an error."""
    said = {"error": {"message": text}}
    return [
        *(error(status, text) for status in (400, 401, 404, 429, 500)),
        Response([f"<html>{text}</html>".encode()], 502, {"content-type": "text/html"}),
        as_json(said),
        stream("One", f"data: {json.dumps(said)}\n\n".encode()),
    ]


@pytest.mark.parametrize("streams", [False, True])
def test_no_error_shows_where_the_provider_is(gateway, server, streams):
    port = server.origin.rpartition(":")[2]
    others = "https://inner.example/x, 10.1.2.3, [fd00::7]:81, gpu-7:8000 and llm.prod.internal"
    moved = Response([], 301, {"location": "http://127.0.0.1:1/inner"})
    door = gateway(
        a=f"model: {{id: 'openai:m', base_url: '{server.origin}/team-7/v1'}}\nretries: 0"
    )
    for server.reply in [
        *saying(f"Tried {others} on {port} at /team-7/v1."),
        moved,
        Response([CUT]),
    ]:
        for path, field in [("chat/completions", "messages"), ("responses", "input")]:
            answer = door.post(f"/v1/{path}", {"model": "a", field: HI, "stream": streams})
            seen = f"{answer.headers}{answer.raw}"
            assert '"error"' in seen
            for part in (
                "127.0",
                f":{port}",
                f" {port}",
                "team-7",
                "inner",
                "10.1.2",
                "fd00::",
                "gpu",
                "prod",
            ):
                assert part not in seen


def test_only_the_trace_has_the_address_that_refused(gateway, cli):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        url = f"http://localhost:{closed.getsockname()[1]}"
        answer = gateway(a=f"model: {{id: 'openai:m', base_url: '{url}'}}\nretries: 0").ask(
            "?", "a"
        )
    id = answer["request-id"]
    assert answer.error["message"] == (
        f"cannot connect to [address]: Connection refused. See why with: evalship traces {id}"
    )
    flush_all()
    assert url in cli("traces", id, "--json", "-").out


def test_a_providers_other_words_reach_the_caller(gateway, server):
    said = "messages.0.content: llama3.1:70b takes 8192 tokens, not 9000. Try at 12:30 (API v1)."
    server.reply = error(400, said)
    assert gateway().ask().error["message"] == f"HTTP 400: {said}"


@pytest.mark.parametrize(
    ("streams", "stall", "timeout"), [(False, 0.2, 600), (True, 0.2, 600), (True, 600, 0.5)]
)
def test_a_caller_that_stops_reading_is_dropped_and_no_model_is_blamed(
    gateway, server, until, cli, monkeypatch, streams, stall, timeout
):
    monkeypatch.setattr(gateway_server, "STALL_SECONDS", stall)
    words = ["word " * 10_000] * 200
    server.reply = stream(*words, end()) if streams else chat("".join(words))
    door = gateway(long=f"model: openai:m\ntimeout: {timeout}")
    door.begin("POST", "/v1/chat/completions", {"model": "long", "messages": HI, "stream": streams})
    until(lambda: door.metric("requests_total") == 1)
    assert door.metric("requests_total", outcome="cancelled") == 1
    assert (door.metric("open_requests"), len(server.calls)) == (0, 1)
    flush_all()
    [trace] = json.loads(cli("traces", "--json", "-").out)["traces"]
    assert trace["outcome"] == "cancelled"
