"""What a caller sees when the provider fails."""

import pytest

from scripted import CUT, Response, error, event, stream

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
