"""Finish reasons, streams and usage, on every wire."""

import json

import pytest

import evalship
from evalship.core.reply import Usage
from scripted import CUT, Response, as_json, chat, end, event, stream
from wires.vendors import PIECES, TEXT, VENDORS, sse, streamed

FINISHES = {
    "chat": "stop=ok eos=ok length=truncated model_length=truncated content_filter=filtered "
    "error=provider_error insufficient_system_resource=provider_error",
    "responses": "completed=ok max_output_tokens=truncated reasoning_deadline_exceeded=truncated "
    "content_filter=filtered cancelled=provider_error",
    "messages": "end_turn=ok stop_sequence=ok max_tokens=truncated pause_turn=truncated "
    "model_context_window_exceeded=truncated refusal=filtered "
    "schema_enforcement_failed=invalid_output",
    "gemini": "STOP=ok MAX_TOKENS=truncated SAFETY=filtered RECITATION=filtered "
    "MALFORMED_FUNCTION_CALL=invalid_output OTHER=provider_error",
}


def test_each_finish_reason_has_its_outcome_and_a_new_one_is_no_success(
    server, client, ask, vendor, streams
):
    model = client(**vendor.settings)
    for pair in [*FINISHES[vendor.wire].split(), "invented_tomorrow=provider_error"]:
        finish, outcome = pair.split("=")
        server.reply = vendor.reply(finish)
        result = ask(model, streams=streams)
        assert (finish, result.outcome) == (finish, outcome)
        assert outcome == "ok" or finish in result.reason


def test_a_truncated_reply_is_so_named_in_results_and_still_costs(server, write, cli):
    server.reply = chat("The refund is", "length")
    write("a.eval.yaml", "model: openai:gpt-6-luna\ncases: [{input: a, expect: The refund is}]")
    suite = cli("run", "a.eval.yaml", "--json", "-").suite
    assert suite["failure_shares"] == {"truncated": 1.0}
    assert suite["cases"][0]["output"] == "The refund is"
    assert suite["cost_usd"] > 0


@pytest.mark.parametrize(
    ("wire", "body"),
    [
        ("chat", json.loads(chat(None, refusal="I cannot.").parts[1])),
        ("chat", {"choices": [{"finish_reason": "content_filter"}]}),
        ("gemini", {"promptFeedback": {"blockReason": "OTHER"}}),
        (
            "responses",
            {
                "status": "completed",
                "output": [{"type": "message", "content": [{"type": "refusal", "refusal": "No."}]}],
            },
        ),
    ],
)
def test_a_refusal_or_a_blocked_prompt_is_filtered(server, client, ask, wire, body):
    server.reply = as_json(body)
    assert ask(client(**VENDORS[wire].settings)).outcome == "filtered"


@pytest.mark.parametrize("newline", [b"\n", b"\r\n", b"\r"])
def test_a_stream_cut_at_every_byte_keeps_its_text_and_usage(server, client, vendor, newline):
    whole = b"".join([b": keep-alive\n\n", *vendor.writes.events()]).replace(b"\n", newline)
    at = whole.index("ż".encode()) + 1
    server.reply = streamed([whole[:at], 0.01, *(bytes([byte]) for byte in whole[at:])])
    pieces = client(**vendor.settings).stream("hi")
    assert list(pieces) == PIECES
    assert pieces.reply.usage == Usage(900, 50, 600, reasoning_tokens=30)


@pytest.mark.parametrize("ending", ["close", "cut", "done", "error"])
def test_a_stream_with_no_finish_fails_and_nothing_is_added_to_it(server, client, vendor, ending):
    events = vendor.writes.events()
    said = next(n for n, event in enumerate(events) if b'"it"' in event) + 1
    last = {"close": 0, "cut": CUT, "done": b"data: [DONE]\n\n", "error": vendor.writes.error()}
    server.script(streamed([*events[:said], 0.01, last[ending]]))
    server.reply = vendor.reply()
    model = client(**vendor.settings, suite={"retries": 2, "cache": {"mode": "always"}})
    seen = []
    with pytest.raises(evalship.RequestFailed) as failed:
        seen.extend(model.stream("hi"))
    assert (seen, failed.value.outcome, len(server.calls)) == (PIECES, "provider_error", 1)
    assert ending != "error" or failed.value.reason == "it fell over"
    assert failed.value.attempts[0].cost_usd is None
    assert not model.ask("hi").cached


@pytest.mark.parametrize(
    "body",
    [
        b'{"error": {"message": "upstream is down"}}',
        b'[{"error": {"message": "upstream is down"}}]',
        b'{"choices": [], "content": null, "output": null, "candidates": []}',
        b'{"choices": [{"message": {"content": "no finish reason"}}]}',
        b'{"choices": [{"message": {"content": "The ref',
        b"<html><body>Sign in to the network</body></html>",
        b"[" * 100_000,
        b"\xff\xfe",
        b"null",
        b"",
    ],
    ids=lambda body: repr(body[:24]),
)
def test_a_200_with_no_reply_in_it_fails_and_is_asked_again(server, client, ask, vendor, body):
    model = client(**vendor.settings, suite={"cache": {"mode": "always"}})
    server.script(Response([body]), streamed([body]))
    server.reply = vendor.reply()
    for failure in (ask(model), ask(model, streams=True)):
        assert failure.outcome == "provider_error"
        assert b"upstream" not in body or failure.reason == "upstream is down"
    reply = model.ask("hi")
    assert (reply.text, reply.cached) == (TEXT, False)


def test_a_reply_that_finished_survives_losing_its_usage(server, client, ask):
    server.reply = stream("whole", event(finish="stop"), 0.01, CUT)
    reply = ask(client("openai:gpt-6-luna"), streams=True)
    assert (reply.text, reply.usage, reply.cost_usd) == ("whole", None, None)


def test_a_server_that_holds_a_finished_stream_open_is_not_waited_for(server, client, ask):
    server.reply = stream("whole", end(), 3600)
    assert ask(client(suite={"timeout": 20}), streams=True).outcome == "ok"


def test_a_server_that_ignores_stream_still_streams(server, client, vendor):
    server.reply = as_json(vendor.writes.body())
    assert list(client(**vendor.settings).stream("hi")) == [TEXT]


def test_a_later_chunk_cannot_make_a_truncated_stream_whole(server, client, ask):
    server.reply = stream("The ref", event(finish="length"), end("stop"))
    assert ask(client(), streams=True).outcome == "truncated"


def test_the_habits_of_compatible_servers_are_understood(server, client, ask):
    def call(id, arguments):
        function = {"name": "f", "arguments": arguments} if id else {"arguments": arguments}
        return event({"tool_calls": [{"id": id, "function": function}]})

    early = {"prompt_tokens": 9, "completion_tokens": 1, "total_tokens": 10}
    late = {"prompt_tokens": 9, "completion_tokens": 3, "total_tokens": 105}
    parts = [{"type": "thinking", "thinking": []}, {"type": "text", "text": "Hi"}]
    server.reply = stream(
        sse({"choices": [], "prompt_filter_results": []}),
        event({"content": parts}, usage=early),
        sse({"choices": [{"index": 1, "delta": {"content": "another choice"}}]}),
        *(call("a", "{"), call(None, "}"), call("b", "{}")),
        event(finish="stop", x_groq={"usage": late}).rstrip(),
    )
    reply = ask(client(), streams=True)
    calls = [(call["id"], call["function"]["arguments"]) for call in reply.tool_calls]
    assert (reply.text, calls, reply.usage) == ("Hi", [("a", "{}"), ("b", "{}")], Usage(9, 96))


@pytest.mark.parametrize(
    ("call", "arguments"),
    [
        ({"function": {"name": "f", "arguments": {"a": 1}}}, '{"a":1}'),
        ({"id": "a", "function": {"name": "f"}}, "{}"),
        ({"id": "a", "function": {"arguments": "{}"}}, None),
        ({"id": "a", "function": None}, None),
        ("f()", None),
    ],
)
def test_a_tool_call_has_openais_shape_or_the_reply_fails(server, client, ask, call, arguments):
    server.reply = chat(None, "tool_calls", tool_calls=[call])
    reply = ask(client())
    assert reply.outcome == ("ok" if arguments else "provider_error")
    if arguments:
        assert reply.tool_calls[0]["function"] == {"name": "f", "arguments": arguments}
        assert reply.tool_calls[0]["id"]


def test_thinking_keeps_a_stream_alive_and_is_not_shown(server, client, ask):
    thinking = [part for _ in range(12) for part in (event({"reasoning": "hm"}), 0.1)]
    server.reply = stream(*thinking, "42", end())
    assert ask(client(suite={"timeout": 1}), streams=True).text == "42"


@pytest.mark.parametrize("wire", ["messages", "gemini"])
def test_a_tool_call_goes_back_with_its_thinking_signature(server, client, ask, wire, streams):
    server.reply = VENDORS[wire].reply()
    model, question = client(**VENDORS[wire].settings), {"role": "user", "content": "hi"}
    called = ask(model, [question], streams).completion.message
    model.ask([question, called, {"role": "tool", "tool_call_id": "call_1", "content": "3"}])
    assert '"c2ln"' in json.dumps(server.calls[1].body)
