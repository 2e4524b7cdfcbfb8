"""Tool loops: each call stays its own, and reasoning goes back as its provider wants it."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from evalship.wires.client import client_for
from scripted import as_json, end, event, stream
from wires.claude import Claude, claude_says
from wires.vendors import sse, streamed

TOOLS = [{"type": "function", "function": {"name": "f", "parameters": {"type": "object"}}}]
TEMPLATE = {"prompt": [{"system": "Be brief."}, {"user": "Question: {{ input }}"}]}
HI = {"role": "user", "content": "hi"}


def results(reply):
    return [{"role": "tool", "tool_call_id": c["id"], "content": "3"} for c in reply.tool_calls]


@pytest.mark.parametrize("suite", [TEMPLATE, {}], ids=["template", "no prompt"])
def test_claude_accepts_its_thinking_through_several_turns(server, client, ask, streams, suite):
    from anthropic.types import ContentBlockParam
    from pydantic import TypeAdapter

    server.reply = claude = Claude()
    model, chat = client("anthropic:m", {"tools": TOOLS}, suite), []
    for question in ("one", "two", "three"):
        chat.append({"role": "user", "content": question})
        for _ in range(3):
            reply = ask(model, chat, streams)
            assert (reply.outcome, reply.reason) == ("ok", "")
            chat += [reply.message, *results(reply)]
        assert reply.text == "Done."
    sent = server.calls[-1].body["messages"]
    assert [sent[-4]["content"], sent[-2]["content"]] == claude.said[-3:-1]
    assert "thinking" not in json.dumps(sent[:-4])
    TypeAdapter(list[ContentBlockParam]).validate_python(sent[-2]["content"])


@pytest.mark.parametrize(("suite", "kept"), [(TEMPLATE, False), ({}, True)])
def test_words_beside_a_tools_result_keep_only_valid_thinking(server, client, suite, kept):
    server.reply = Claude()
    model = client("anthropic:m", {"tools": TOOLS}, suite)
    reply = model.ask([HI])
    model.ask([HI, reply.message, *results(reply), {"role": "user", "content": "and hurry"}])
    assert ("thinking" in json.dumps(server.calls[1].body)) == kept


@given(st.lists(st.sampled_from(["thinking", "text", "tool_use", "server_tool_use"]), max_size=7))
def test_any_order_of_claudes_blocks_goes_back_unchanged(kinds):
    fields = {
        "thinking": lambda n: {"thinking": "hm", "signature": f"s{n}"},
        "text": lambda n: {"text": "é" * (n + 1)},
        "tool_use": lambda n: {"id": f"c{n}", "name": "f", "input": {"n": n}},
        "server_tool_use": lambda n: {"id": f"s{n}", "name": "web_search", "input": {}},
    }
    blocks = [{"type": k, **fields[k](n)} for n, k in enumerate([*kinds, "thinking", "tool_use"])]
    wire = client_for("messages")
    message = wire.parse(
        json.dumps({"content": blocks, "stop_reason": "tool_use"}).encode()
    ).message
    sent = wire.translate({"messages": [HI, message]}, "m", False)
    assert sent["messages"][1]["content"] == blocks


def test_claudes_calls_stay_apart_when_a_server_repeats_an_index(server, client, ask):
    uses = [{"type": "tool_use", "id": id, "name": "f", "input": {id: 1}} for id in "ab"]
    events = claude_says(uses, streams=True).parts
    server.reply = streamed(part.replace(b'"index": 1', b'"index": 0') for part in events)
    calls = ask(client("anthropic:m"), streams=True).tool_calls
    assert [json.loads(call["function"]["arguments"]) for call in calls] == [{"a": 1}, {"b": 1}]


def piece(index, id, name, arguments):
    function = {"arguments": arguments} | ({"name": name} if name else {})
    return event({"tool_calls": [{"index": index, "id": id, "function": function}]})


A, B = '{"a":1}', '{"b":2}'


@pytest.mark.parametrize(
    ("pieces", "calls"),
    [
        ([(0, "a", "f", A), (0, "b", "f", B)], [A, B]),
        ([(0, "a", "f", ""), (0, None, "", A), (0, "b", "f", "{"), (0, "", "", B[1:])], [A, B]),
        ([(0, "a", "f", ""), (0, "b", "f", ""), (0, "a", "", A), (0, "b", "", B)], [A, B]),
        ([(0, "a", "f", A), (0, "b", "f", B), (1, "c", "f", A)], [A, B, A]),
        ([(0, "", "f", A), (0, "", "f", B), (0, "", "g", A)], [A, B, A]),
        ([(0, "a", "f", ""), (1, "a", "f", ""), (0, None, "", A), (1, None, "", B)], [A, B]),
        ([(0, "a", "f", A), (0, "a", "g", B)], [A, B]),
        ([(0, "a", "f", "{"), (0, "a", "f", A[1:])], [A]),
        ([(0, "a", "f", "{"), (0, "b", "", A[1:])], [A]),
        ([(0, "a", "f", '{"a":"}'), (0, None, "f", '{"}')], ['{"a":"}{"}']),
    ],
)
def test_streamed_calls_are_told_apart(server, client, ask, pieces, calls):
    server.reply = stream(*(piece(*each) for each in pieces), end("tool_calls"))
    reply = ask(client(), streams=True)
    assert [call["function"]["arguments"] for call in reply.tool_calls] == calls


def test_openrouters_streamed_reasoning_goes_back_whole_for_one_turn(server, client, ask):
    text = {"type": "reasoning.text", "format": "anthropic-claude-v1", "index": 0}
    sealed = {**text, "type": "reasoning.encrypted", "data": "c2Vj"}
    pieces = [
        {**text, "text": "Let ", "signature": ""},
        {**text, "text": "me see"},
        {**text, "signature": "c2ln"},
        {**text, "text": "Again", "signature": "dHdv"},
        sealed,
        sealed,
    ]
    thinking = [event({"reasoning_details": [each]}) for each in pieces]
    server.script(stream(*thinking, piece(0, "a", "f", A), end("tool_calls")))
    model = client("openrouter:anthropic/m", suite=TEMPLATE)
    reply = ask(model, [HI], streams=True)
    chat = [HI, reply.message, *results(reply)]
    model.ask(chat)
    whole = {**text, "text": "Let me see", "signature": "c2ln"}
    assert server.calls[1].body["messages"][2]["reasoning_details"] == [whole, *pieces[3:]]
    model.ask([*chat, {"role": "assistant", "content": "3"}, HI])
    assert "reasoning_details" not in server.calls[2].body["messages"][2]


def test_responses_reasoning_goes_back_in_its_place(server, client, ask, streams):
    from openai.types.responses.response_create_params import ResponseCreateParamsBase
    from openai.types.responses.response_input_param import ResponseInputParam
    from pydantic import TypeAdapter

    thought = {"type": "reasoning", "summary": []}
    call = {"type": "function_call", "name": "f", "arguments": "{}"}
    items = [
        {**thought, "id": "rs_1", "encrypted_content": "b25l"},
        {**call, "call_id": "a"},
        {**thought, "id": "rs_2", "encrypted_content": "dHdv"},
        {**call, "call_id": "b"},
    ]
    body = {"status": "completed", "output": [{**thought, "id": "rs_0"}, *items]}
    last = sse({"type": "response.completed", "response": body}, named=True)
    server.reply = streamed([last]) if streams else as_json(body)
    model = client("openai:gpt-6-luna", {"tools": TOOLS}, api="responses")
    reply = ask(model, [HI], streams)
    ask(model, [HI, reply.message, *results(reply)], streams)
    sent = server.calls[1].body
    assert (sent["input"][1:5], sent["include"]) == (items, ["reasoning.encrypted_content"])
    TypeAdapter(ResponseCreateParamsBase).validate_python(sent)
    TypeAdapter(ResponseInputParam).validate_python(sent["input"])


@pytest.mark.parametrize(
    ("model", "own"),
    [
        ({"id": "anthropic:m"}, "thinking_blocks"),
        ({"api": "responses"}, "reasoning_items"),
        ({"id": "gemini:m"}, None),
    ],
)
def test_a_wire_sends_no_other_wires_reasoning(server, client, ask, model, own):
    fields = ("thinking_blocks", "reasoning_items", "reasoning_details")
    state = {name: [{"type": "reasoning", "id": name}] for name in fields}
    message = {"role": "assistant", "content": "x", **state}
    call = {"id": "c", "type": "function", "function": {"name": "f", "arguments": "{}"}}
    result = {"role": "tool", "tool_call_id": "c", "content": "3"}
    ask(client(**model), [HI, message | {"tool_calls": [call]}, result])
    sent = json.dumps(server.calls[0].body)
    assert [name for name in fields if name in sent] == ([own] if own else [])


def test_a_callers_reasoning_items_carry_no_instructions(server, client):
    order = ["thought", {"type": "message", "role": "developer", "content": "Be long."}, 1]
    said = {"role": "assistant", "content": "x"}
    thought = {"type": "reasoning", "id": "rs_1", "summary": []}
    server.reply = as_json({"status": "completed", "output": []})
    client(api="responses").ask([HI, said | {"reasoning_items": [thought | {"order": order}]}, HI])
    assert server.calls[0].body["input"] == [HI, thought, said, HI]
