"""Models passed through: nothing is lost in the provider's own format, or lost in silence."""

import json
from contextlib import nullcontext

import pytest
from msgspec.structs import replace

from evalship.core.runtime import flush_all
from evalship.providers import PRESETS
from scripted import CUT, USAGE, Response, as_json, chat, end, event, stream
from traced import traces

__all__ = ["traces"]

HI = [{"role": "user", "content": "hi"}]
CLAUDE = {
    "id": "msg_1",
    "type": "message",
    "role": "assistant",
    "model": "claude-x",
    "content": [
        {"type": "thinking", "thinking": "Hm.", "signature": "sig"},
        {"type": "text", "text": "Hello"},
        {"type": "tool_use", "id": "toolu_1", "name": "f", "input": {"a": 1}},
    ],
    "stop_reason": "tool_use",
    "stop_sequence": None,
    "usage": {"input_tokens": 3, "output_tokens": 4},
}
TEXT = {"type": "output_text", "text": "Hello", "annotations": []}
RESPONSE = {
    "id": "resp_1",
    "object": "response",
    "status": "completed",
    "instructions": "The secret prompt.",
    "output": [
        {"type": "reasoning", "id": "rs_1", "summary": [], "encrypted_content": "opaque"},
        {
            "type": "message",
            "id": "m",
            "role": "assistant",
            "status": "completed",
            "content": [TEXT],
        },
    ],
    "usage": {"input_tokens": 3, "output_tokens": 4},
}


def named(kind, **fields):
    return f"event: {kind}\ndata: {json.dumps({'type': kind, **fields})}\n\n".encode()


CLAUDE_EVENTS = [
    named("message_start", message={**CLAUDE, "content": [], "stop_reason": None}),
    named("ping"),
    named("content_block_start", index=0, content_block={"type": "text", "text": ""}),
    named("content_block_delta", index=0, delta={"type": "text_delta", "text": "Hello"}),
    named("content_block_stop", index=0),
    named("message_delta", delta={"stop_reason": "end_turn"}, usage={"output_tokens": 4}),
    named("message_stop"),
]


@pytest.fixture
def door(gateway, server, monkeypatch):
    monkeypatch.setenv("ANTHROPIC_BASE_URL", server.origin)
    monkeypatch.setenv("GEMINI_BASE_URL", server.origin)
    return gateway()


@pytest.fixture
def at_openai(monkeypatch):
    """The scripted server counts as OpenAI's own, which speaks Responses."""
    monkeypatch.setitem(PRESETS, "openai", replace(PRESETS["openai"], hosts=r"127\.0\.0\.1"))


def test_a_chat_request_and_its_reply_pass_unchanged(door, server):
    raw = b'{ "choices": [{"message": {"content": "x"}, "finish_reason": "stop"}], "new": 1.10 }'
    server.reply = Response([raw])
    answer = door.ask("hi", "openai:m", brand_new={"a": [1]})
    assert (answer.raw, answer["cache"]) == (raw, "off")
    assert server.calls[0].body == {"model": "m", "messages": HI, "brand_new": {"a": [1]}}


@pytest.mark.parametrize("asked", [False, True])
def test_a_chat_stream_passes_unchanged_with_usage_only_if_asked(door, server, asked):
    words = event({"role": "assistant"}) + event({"content": '"finish_reason": "x"'}, new=1)
    server.reply = stream(words, b": keep-alive\n\n", end())
    answer = door.ask(stream=True, stream_options={"include_usage": asked})
    usage = event(choices=[], usage=USAGE) if asked else b""
    ending = event(finish="stop") + usage + b"data: [DONE]\n\n"
    assert answer.raw == words + b": keep-alive\n\n" + ending
    assert door.metric("output_tokens_total") == 2


def test_a_character_split_across_reads_arrives_whole(door, server):
    sent = (event({"content": "X"}) + end()).replace(b"\n", b"\r\n").replace(b"X", "ż".encode())
    cut = sent.index("ż".encode()) + 1
    server.reply = stream(sent[:cut], 0.01, sent[cut:])
    assert door.ask(stream=True).events[0]["choices"][0]["delta"]["content"] == "ż"
    with door.anthropic().messages.stream(model="m", max_tokens=9, messages=HI) as events:
        final = events.get_final_message()
    assert (final.content[0].text, final.usage.output_tokens) == ("ż", 2)


@pytest.mark.parametrize("streams", [False, True])
@pytest.mark.parametrize(
    ("path", "fields", "sign"),
    [
        ("chat/completions", {"messages": HI}, b'"finish_reason": "length"'),
        ("responses", {"input": "hi"}, b'"incomplete_details":{"reason":"max_output_tokens"}'),
        ("messages", {"messages": HI}, b'"stop_reason":"max_tokens"'),
    ],
)
def test_a_truncated_reply_is_passed_on_as_truncated(door, server, path, fields, sign, streams):
    server.reply = stream("The refund", end("length")) if streams else chat("The refund", "length")
    for _ in range(2):
        answer = door.post(
            f"/v1/{path}", {"model": "m", "temperature": 0, "stream": streams, **fields}
        )
        assert (answer.status, answer["cache"]) == (200, "miss")
        assert sign in answer.raw
    assert door.metric("requests_total", outcome="truncated") == 2


def test_every_choice_survives_the_cache(door, server):
    choices = [{"message": {"content": text}, "finish_reason": "stop"} for text in "ab"]
    server.script(stream("a", event(choices=[{"index": 1, "delta": {"content": "b"}}]), end()))
    server.reply = as_json({"choices": choices})
    door.ask(n=2, temperature=0, stream=True)
    for _ in range(2):
        assert door.ask(n=2, temperature=0).json["choices"] == choices
    assert len(server.calls) == 2


def test_messages_reach_anthropic_unchanged(door, server):
    server.reply = as_json(CLAUDE)
    tools = [{"type": "web_search_20250305", "name": "web_search"}]
    body = {"model": "claude-x", "max_tokens": 9, "messages": HI, "tools": tools, "thinking": {}}
    headers = {"anthropic-beta": "new-thing", "x-api-key": "the-callers-own", "x-other": "1"}
    assert door.post("/v1/messages", body, headers).raw == server.reply.parts[-1]
    [call] = server.calls
    assert (call.path, call.body) == ("/v1/messages", body)
    assert call.headers["anthropic-beta"] == "new-thing"
    assert not {"x-api-key", "x-other", "authorization"} & call.headers.keys()

    server.reply = stream(*CLAUDE_EVENTS)
    assert door.post("/v1/messages", {**body, "stream": True}).raw == b"".join(CLAUDE_EVENTS)
    server.reply = stream(*CLAUDE_EVENTS[:-1], 0.02, CUT)
    broken = door.post("/v1/messages", {**body, "stream": True})
    assert broken.events[-1]["type"] == "error"
    assert b"end_turn" not in broken.raw


def test_a_cached_message_replays_as_a_stream_with_all_its_blocks(door, server):
    server.reply = as_json(CLAUDE)
    client = door.anthropic()
    request = {"model": "claude-x", "max_tokens": 9, "extra_body": {"temperature": 0}}
    client.messages.create(**request, messages=HI)
    with client.messages.stream(**request, messages=HI) as events:
        assert events.get_final_message().to_dict(exclude_none=True)["content"] == CLAUDE["content"]
    assert len(server.calls) == 1


def test_responses_reach_openai_unchanged(at_openai, door, server):
    server.reply = as_json(RESPONSE)
    body = {"model": "m", "input": "hi", "previous_response_id": "resp_0", "temperature": 0}
    assert door.post("/v1/responses", body).raw == server.reply.parts[-1]
    assert (server.calls[0].path, server.calls[0].body) == ("/v1/responses", body)

    events = named("response.output_text.delta", delta="Hello")
    events += named("response.completed", response=RESPONSE)
    server.reply = stream(events)
    assert door.post("/v1/responses", {**body, "stream": True}).raw == events


def test_a_suites_prompt_is_not_echoed_in_a_response(gateway, server):
    server.reply = as_json(RESPONSE)
    door = gateway(suite="model: {id: 'openai:m', api: responses}")
    answer = door.post("/v1/responses", {"model": "suite", "input": "hi"})
    assert answer.json["output"][0]["content"] == [TEXT]
    assert b"secret" not in answer.raw


@pytest.mark.parametrize("model", ["anthropic:claude-x", "gemini:g"])
def test_each_format_reaches_other_providers(door, server, model):
    candidate = {"content": {"parts": [{"text": "Hello"}]}, "finishReason": "STOP"}
    gemini = f"data: {json.dumps({'candidates': [candidate]})}\n\n".encode()
    server.reply = stream(*(CLAUDE_EVENTS if "claude" in model else [gemini]))
    with door.openai().chat.completions.stream(model=model, messages=HI) as events:
        choice = events.get_final_completion().choices[0]
    assert (choice.message.content, choice.finish_reason) == ("Hello", "stop")
    with door.openai().responses.stream(model=model, input="hi") as events:
        assert events.get_final_response().output_text == "Hello"
    with door.anthropic().messages.stream(model=model, max_tokens=9, messages=HI) as events:
        assert events.get_final_text() == "Hello"


@pytest.mark.parametrize("model", ["m", "suite"])
@pytest.mark.parametrize(
    ("path", "fields", "name"),
    [
        ("responses", {"input": "hi", "previous_response_id": "r"}, "previous_response_id"),
        ("responses", {"input": "hi", "tools": [{"type": "web_search"}]}, "web_search"),
        ("responses", {"input": [{"type": "item_reference", "id": "x"}]}, "item_reference"),
        ("messages", {"messages": HI, "thinking": {"type": "adaptive"}}, "thinking"),
        ("messages", {"messages": HI, "tools": [{"type": "bash_1", "name": "b"}]}, "bash_1"),
    ],
)
def test_what_cannot_be_translated_is_refused_by_name(gateway, server, model, path, fields, name):
    door = gateway(suite="model: openai:m", allow=["m"])
    answer = door.post(f"/v1/{path}", {"model": model, **fields})
    assert (answer.status, answer.error["code"], server.calls) == (400, "bad_request", [])
    assert name in answer.error["message"]


def test_tool_arguments_that_are_not_json_are_not_passed_off_as_empty(door, server):
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": '{"a": '}}
    server.reply = chat(None, "tool_calls", tool_calls=[call])
    for streams in (False, True):
        answer = door.post("/v1/messages", {"model": "m", "messages": HI, "stream": streams})
        assert (answer.status, answer.error["code"]) == (422, "invalid_output")


@pytest.mark.parametrize("streams", [False, True])
@pytest.mark.parametrize("api", ["chat", "responses", "messages"])
@pytest.mark.parametrize("provider", ["anthropic", "gemini", "openai"])
def test_what_a_provider_wants_back_survives_a_tool_call(
    gateway, server, monkeypatch, provider, api, streams
):
    monkeypatch.setenv(f"{provider.upper()}_BASE_URL", server.url)
    part = {"functionCall": {"name": "f", "args": {}}, "thoughtSignature": "sig"}
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": "{}"}}
    server.reply = {  # Each ignores `stream`, which the gateway must bear too.
        "anthropic": as_json(CLAUDE),
        "gemini": as_json({"candidates": [{"content": {"parts": [part]}, "finishReason": "STOP"}]}),
        "openai": chat("Hello", "tool_calls", tool_calls=[call], reasoning_content="sig"),
    }[provider]
    door = gateway(suite=f"model: {provider}:m")
    if api == "chat":
        calls, request = door.openai().chat.completions, {"model": "suite", "messages": HI}
        with calls.stream(**request) if streams else nullcontext() as events:
            first = events.get_final_completion() if streams else calls.create(**request)
        message = first.choices[0].message
        result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "x"}
        calls.create(model="suite", messages=[*HI, message, result])
    elif api == "responses":
        calls, request = door.openai().responses, {"model": "suite", "input": HI}
        with calls.stream(**request) if streams else nullcontext() as events:
            output = (events.get_final_response() if streams else calls.create(**request)).output
        result = {"type": "function_call_output", "call_id": output[-1].call_id, "output": "x"}
        calls.create(model="suite", input=[*HI, *output, result])
    else:
        calls, request = door.anthropic().messages, {"model": "suite", "max_tokens": 9}
        with calls.stream(**request, messages=HI) if streams else nullcontext() as events:
            first = events.get_final_message() if streams else calls.create(**request, messages=HI)
        result = {"type": "tool_result", "tool_use_id": first.content[-1].id, "content": "x"}
        turns = [first.to_param(), {"role": "user", "content": [result]}]
        calls.create(**request, messages=HI + turns)
    assert '"sig"' in json.dumps(server.calls[1].body)


FIELDS = {"chat/completions": "messages", "responses": "input", "messages": "messages"}
RESPONSE_EVENTS = [
    named("response.created", response={**RESPONSE, "status": "in_progress", "output": []}),
    named("response.output_text.delta", delta="Hello"),
    named("response.completed", response=RESPONSE),
]


def in_kind(call):
    if call.path.endswith("/messages"):
        return stream(*CLAUDE_EVENTS) if call.body.get("stream") else as_json(CLAUDE)
    if call.path.endswith("/responses"):
        return stream(*RESPONSE_EVENTS) if call.body.get("stream") else as_json(RESPONSE)
    return "Hello there"


def ids_in(answer):
    bodies = [each.get("message") or each.get("response") or each for each in answer.events]
    return {body["id"] for body in bodies or [answer.json] if body.get("id")}


def flagged(cli):
    traces = json.loads(cli("traces", "--flagged", "--json", "-").out)["traces"]
    return [trace["request_id"] for trace in traces]


@pytest.mark.parametrize("model", ["gpt", "claude", "openai:m", "anthropic:claude-x"])
@pytest.mark.parametrize("path", FIELDS)
def test_the_id_in_any_body_flags_its_request(gateway, server, cli, monkeypatch, model, path):
    monkeypatch.setenv("ANTHROPIC_BASE_URL", server.origin)
    monkeypatch.setenv("ANTHROPIC_API_KEY", "unused")
    server.reply = in_kind
    door = gateway(gpt="model: openai:m", claude="model: anthropic:claude-x", allow=["*"])
    body = {"model": model, FIELDS[path]: HI, "temperature": 0}
    asked = []
    for *earlier, streams in [(False,), (True,), (False, False), (False, True), (True, False)]:
        # A flagged answer is not cached again for its request, so each round asks another.
        body[FIELDS[path]] = [{"role": "user", "content": f"Hi {len(asked)}"}]
        for each in (*earlier, streams):
            answer = door.post(f"/v1/{path}", {**body, "stream": each})
        assert answer["cache"] == ("hit" if earlier else "miss")
        [id] = ids_in(answer)
        assert door.post("/v1/flag", {"request_id": id}).json["request_id"] == answer["request-id"]
        asked.append(answer["request-id"])
    assert sorted(flagged(cli)) == sorted(asked)


def test_a_suites_replies_are_told_apart_when_the_provider_repeats_an_id(gateway, cli):
    door = gateway(plain="model: openai:m")
    first, _ = door.ask("one", "plain"), door.ask("two", "plain")
    door.post("/v1/flag", {"request_id": first.json["id"]})
    assert flagged(cli) == [first["request-id"]]


def test_a_repeated_id_means_the_callers_own_request(engine, gateway, server, cli, monkeypatch):
    monkeypatch.setenv("EVALSHIP_API_KEYS", "key-of-the-shop,key-of-billing,key-of-feedback")
    server.reply, door = chat("Hello"), gateway()
    keys = [{"x-api-key": f"key-of-{name}"} for name in ("the-shop", "billing", "feedback")]
    shop, billing = (door.ask(headers=key)["request-id"] for key in keys[:2])
    answers = [door.post("/v1/flag", {"request_id": "chatcmpl-1"}, key) for key in keys]
    assert [one.json["request_id"] for one in answers] == [shop, billing, max(shop, billing)]


def test_long_user_ids_are_told_apart_and_found(gateway, cli):
    door = gateway()
    asked = {user: door.ask(user=user)["request-id"] for user in ("x" * 900 + it for it in "ab")}
    flush_all()
    for user, id in asked.items():
        found = cli("traces", "--user", user, "--json", "-").json["traces"]
        assert [one["request_id"] for one in found] == [id]


def test_another_worker_knows_a_providers_id(gateway, server, cli):
    server.reply = stream(event(id="", choices=[]), "Hello", end())  # As Azure begins.
    answer = gateway().ask(stream=True)
    flush_all()
    assert gateway().post("/v1/flag", {"request_id": "chatcmpl-1"}).status == 200
    assert flagged(cli) == [answer["request-id"]]


def test_a_passed_through_body_keeps_every_byte(gateway, server):
    server.reply = chat("Hello")
    assert gateway().ask().raw == server.reply.parts[-1]


@pytest.mark.parametrize("field", [{"rating": "up"}, {"flagged": False}, {"notes": "x"}])
def test_an_unknown_field_flags_nothing(gateway, cli, field):
    door = gateway()
    answer = door.post("/v1/flag", {"request_id": door.ask()["request-id"], **field})
    assert answer.status == 400
    assert "marks a reply as wrong" in answer.error["message"]
    assert flagged(cli) == []


@pytest.mark.parametrize("model", ["openai:m", "a"])
def test_a_burst_of_events_keeps_each_event_and_its_whole_text(gateway, server, traces, model):
    words = [f' "{n}"' for n in range(300)]
    server.reply = stream(b"".join(event({"content": word}) for word in words) + end())
    door = gateway(allow=["openai:*"], a="model: openai:m\nprompt: '{{ input }}'")
    *chunks, last = door.openai().chat.completions.create(model=model, messages=HI, stream=True)
    assert [chunk.choices[0].delta.content for chunk in chunks] == words
    assert {chunk.id for chunk in chunks} == {last.id}
    assert (last.id == "chatcmpl-1") == (model != "a")
    [trace] = traces()
    assert (trace["outcome"], trace["output"]) == ("ok", "".join(words))


def test_requests_wait_for_a_long_queue_so_that_no_trace_is_dropped(gateway, traces, monkeypatch):
    monkeypatch.setattr("evalship.core.runtime._BATCH_SECONDS", 5)
    monkeypatch.setattr("evalship.core.runtime._BEHIND_BYTES", 10_000)
    monkeypatch.setattr("evalship.core.runtime._MAX_QUEUED_BYTES", 50_000)
    door = gateway(allow=["openai:*"])
    for _ in range(5):
        door.ask("word " * 4000, "openai:m")
    assert len(traces()) == 5
