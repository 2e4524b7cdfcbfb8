"""The official SDKs, with only their base URL changed, against a Chat Completions provider."""

import json
import re
import subprocess
from pathlib import Path

import anthropic
import openai
import pydantic
import pytest

from scripted import CUT, as_json, chat, end, error, event, stream

HI = [{"role": "user", "content": "hi"}]
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}}
FUNCTION = {"name": "weather", "parameters": SCHEMA}
CALL = {
    "id": "call_1",
    "type": "function",
    "function": {"name": "weather", "arguments": '{"city": "Łódź"}'},
}
PNG = "data:image/png;base64,AAAA"
SUITE = "model: openai:m\nprompt: [system: Be brief., user: 'Q: {{ input }}']\n"


class Place(pydantic.BaseModel):
    city: str


def calls_tool(call):
    if not call.body.get("stream"):
        return chat("Looking.", "tool_calls", tool_calls=[CALL])
    head = {**CALL, "index": 0, "function": {"name": "weather", "arguments": '{"city": '}}
    tail = {"index": 0, "function": {"arguments": '"Łódź"}'}}
    parts = [event({"tool_calls": [part]}) for part in (head, tail)]
    return stream(event({"role": "assistant"}), "Looking.", *parts, end("tool_calls"))


@pytest.fixture(params=["m", "suite"])
def model(request):
    return request.param


@pytest.fixture
def door(gateway):
    return gateway(suite=SUITE, allow=["*"])


def test_chat_completions(door, server, model):
    server.reply = "Hello there, world"
    client = door.openai()
    reply = client.chat.completions.create(model=model, messages=HI)
    assert reply.choices[0].message.content == "Hello there, world"
    assert reply.usage.total_tokens == 12
    chunks = client.chat.completions.create(model=model, messages=HI, stream=True, seed=1)
    words = [chunk.choices[0].delta.content for chunk in chunks]
    assert words == ["Hello", " there,", " world", None]


def test_chat_tool_calls_make_the_round_trip(door, server, model):
    server.script(calls_tool)
    client, tools = door.openai(), [{"type": "function", "function": {**FUNCTION, "strict": True}}]
    with client.chat.completions.stream(model=model, messages=HI, tools=tools) as events:
        call = events.get_final_completion().choices[0].message.tool_calls[0]
    assert (call.id, json.loads(call.function.arguments)) == ("call_1", {"city": "Łódź"})
    turns = [
        {"role": "assistant", "tool_calls": [CALL]},
        {"role": "tool", "tool_call_id": "call_1", "content": "rain"},
    ]
    client.chat.completions.create(model=model, messages=HI + turns, tools=tools)
    assert server.calls[1].body["messages"][-2:] == turns
    assert server.calls[1].body["tools"] == tools


def test_responses(door, server, model):
    server.reply = "Hello there"
    client = door.openai()
    reply = client.responses.create(model=model, input="hi", instructions="Be brief.")
    openai.types.responses.Response.model_validate(reply.to_dict())
    assert (reply.output_text, reply.status) == ("Hello there", "completed")
    assert (reply.usage.input_tokens, reply.usage.output_tokens) == (10, 2)
    assert server.calls[0].body["messages"][0] == {"role": "system", "content": "Be brief."}


@pytest.mark.parametrize("cached", [False, True])
def test_responses_stream_text_and_tool_calls(door, server, model, cached):
    server.reply = calls_tool
    client = door.openai()
    request = {"model": model, "input": "hi", "temperature": 0}
    request["tools"] = [{"type": "function", **FUNCTION}]
    if cached:
        client.responses.create(**request)
    with client.responses.stream(**request) as events:
        seen = list(events)
        final = events.get_final_response()
    assert [event.sequence_number for event in seen] == list(range(len(seen)))
    assert [e.delta for e in seen if e.type == "response.output_text.delta"] == ["Looking."]
    assert final.output_text == "Looking."
    assert (final.output[1].call_id, final.output[1].arguments) == ("call_1", '{"city": "Łódź"}')
    assert len(server.calls) == 1
    assert server.calls[0].body["tools"] == [{"type": "function", "function": FUNCTION}]


def test_responses_take_back_their_own_output(door, server, model):
    server.script(calls_tool)
    client = door.openai()
    first = client.responses.create(model=model, input="hi")
    result = {"type": "function_call_output", "call_id": "call_1", "output": "rain"}
    client.responses.create(model=model, input=[*HI, *first.output, result])
    assert server.calls[1].body["messages"][-2:] == [
        {"role": "assistant", "content": "Looking.", "tool_calls": [CALL]},
        {"role": "tool", "tool_call_id": "call_1", "content": "rain"},
    ]


def test_responses_carry_images_and_structured_output(door, server, model):
    server.reply = '{"city": "Oslo"}'
    content = [{"type": "input_text", "text": "where?"}, {"type": "input_image", "image_url": PNG}]
    input = [{"role": "user", "content": content}]
    reply = door.openai().responses.parse(model=model, input=input, text_format=Place)
    assert reply.output_parsed == Place(city="Oslo")
    assert server.calls[0].text[1] == {"type": "image_url", "image_url": {"url": PNG}}
    assert server.calls[0].body["response_format"]["json_schema"]["name"] == "Place"


def test_messages(door, server, model):
    server.reply = "Hello there"
    reply = door.anthropic().messages.create(
        model=model, max_tokens=50, system="Be brief.", messages=HI, stop_sequences=["END"]
    )
    anthropic.types.Message.model_validate(reply.to_dict())
    assert (reply.content[0].text, reply.stop_reason) == ("Hello there", "end_turn")
    assert (reply.usage.input_tokens, reply.usage.output_tokens) == (10, 2)
    sent = server.calls[0].body
    assert sent["messages"][0] == {"role": "system", "content": "Be brief."}
    assert (sent["max_tokens"], sent["stop"]) == (50, ["END"])


@pytest.mark.parametrize("cached", [False, True])
def test_messages_stream_text_and_tool_calls(door, server, model, cached):
    server.script(calls_tool)
    client = door.anthropic()
    request = {"model": model, "max_tokens": 50, "extra_body": {"temperature": 0}}
    request["tools"] = [{"name": "weather", "input_schema": SCHEMA}]
    if cached:
        client.messages.create(**request, messages=HI)
    with client.messages.stream(**request, messages=HI) as events:
        assert list(events.text_stream) == ["Looking."]
        final = events.get_final_message()
    assert (final.stop_reason, final.content[1].input) == ("tool_use", {"city": "Łódź"})
    assert (final.usage.input_tokens, final.usage.output_tokens) == (10, 2)

    result = {"type": "tool_result", "tool_use_id": "call_1", "content": "rain"}
    turns = [{"role": "assistant", "content": final.content}, {"role": "user", "content": [result]}]
    client.messages.create(**request, messages=HI + turns)
    assert len(server.calls) == 2
    assert server.calls[1].body["tools"] == [{"type": "function", "function": FUNCTION}]
    assert server.calls[1].body["messages"][-2:] == [
        {"role": "assistant", "content": "Looking.", "tool_calls": [CALL]},
        {"role": "tool", "tool_call_id": "call_1", "content": "rain"},
    ]


def test_messages_carry_images_and_structured_output(door, server, model):
    server.reply = '{"city": "Oslo"}'
    source = {"type": "base64", "media_type": "image/png", "data": "AAAA"}
    content = [{"type": "text", "text": "where?"}, {"type": "image", "source": source}]
    reply = door.anthropic().messages.parse(
        model=model,
        max_tokens=50,
        messages=[{"role": "user", "content": content}],
        output_format=Place,
    )
    assert reply.parsed_output == Place(city="Oslo")
    assert server.calls[0].text[1] == {"type": "image_url", "image_url": {"url": PNG}}
    assert "city" in server.calls[0].body["response_format"]["json_schema"]["schema"]["properties"]


def each_api(door, **options):
    """Each API's call, and the SDK whose errors it raises."""
    chat, claude = door.openai(), door.anthropic()
    options["model"] = "m"
    return [
        (openai, lambda: chat.chat.completions.create(messages=HI, **options)),
        (openai, lambda: chat.responses.create(input="hi", **options)),
        (anthropic, lambda: claude.messages.create(messages=HI, max_tokens=9, **options)),
    ]


@pytest.mark.parametrize("streams", [False, True])
def test_sdks_raise_their_own_errors_and_add_no_retries(door, server, streams):
    server.reply = error(429, "Slow down.", {"retry-after": "0"})
    for sdk, call in each_api(door, stream=streams):
        server.calls.clear()
        with pytest.raises(sdk.RateLimitError, match="Slow down") as raised:
            call()
        assert raised.value.response.json()["error"]["code"] == "rate_limited"
        assert len(server.calls) == 3


def test_sdks_raise_when_a_stream_breaks(door, server):
    server.reply = stream("One", " two", 0.02, CUT)
    for sdk, call in each_api(door, stream=True):
        with pytest.raises(sdk.APIError, match="stream"):
            list(call())


def test_embeddings_pass_through_and_are_cached(door, server):
    data = [{"object": "embedding", "index": 0, "embedding": [0.5, 0.25]}]
    server.reply = as_json({"object": "list", "data": data, "usage": {"prompt_tokens": 1}})
    for _ in range(2):
        reply = door.openai().embeddings.create(model="small", input="hi", encoding_format="float")
        assert reply.data[0].embedding == [0.5, 0.25]
    [call] = server.calls
    assert call.path == "/v1/embeddings"
    assert call.body == {"model": "small", "input": "hi", "encoding_format": "float"}


def test_both_sdks_list_the_models(gateway):
    door = gateway(suite=SUITE, allow=["openai:org/m", "ollama:*"])
    for client in (door.openai(), door.anthropic()):
        assert [model.id for model in client.models.list()] == ["suite", "openai:org/m"]
    assert door.openai().models.retrieve("openai:org/m").id == "openai:org/m"
    with pytest.raises(anthropic.NotFoundError):
        door.anthropic().models.retrieve("other")


@pytest.mark.real
def test_the_npm_package(door, server, program):
    replies = {"tool": calls_tool, "cut": stream("One", 0.02, CUT), "missing": error(404)}

    def reply(call):
        found = replies.get(call.text.removeprefix("Q: "), "Hello there")
        return found(call) if callable(found) else found

    server.reply = reply
    script = Path(__file__).with_name("drive.js")
    printed = subprocess.check_output([program("node"), script, door.url], timeout=120)
    assert json.loads(printed) == {
        "plain": "Hello there",
        "streamed": ["Hello", " there"],
        "tool": {"city": "Łódź"},
        "response": "Hello there",
        "streamedResponse": ["message", "function_call"],
        "missing": [404, "bad_request"],
        "cut": [None, "provider_error"],
    }


def test_the_calls_in_the_docs_work(gateway, server, program):
    page = (Path(__file__).parents[2] / "docs/reference/gateway.md").read_text(encoding="utf-8")
    suite, _, _, python, curl, *_ = re.findall(r"^```\w.*?\n(.*?)^```", page, re.M | re.S)
    server.reply = "negative"
    port = str(gateway(sentiment=suite).port)
    exec(python.replace("8787", port) + "client.close()", {})
    command = curl.replace("8787", port).replace("curl", program("curl"))
    assert b"negative" in subprocess.check_output(command, shell=True)
    assert [call.text for call in server.calls] == ["it arrived broken"] * 2
