"""Frameworks at their defaults, over two turns with a tool, against a Chat Completions provider."""

import asyncio
import json
import os
import subprocess
from pathlib import Path

import pytest

from scripted import chat, end, event, stream

SUITE = "model: openai:m\nprompt: [system: Be brief., user: '{{ input }}']\n"
FUNCTION = {"name": "weather", "arguments": '{"city":"Łódź"}'}
CALL = {"id": "call_1", "type": "function", "function": FUNCTION}
THOUGHT = {"reasoning_content": "I need the tool."}
ANSWERS = ["Take a coat.", "Sun tomorrow."]
CONVERSATION = [
    {"role": "user", "content": "Weather?"},
    {"role": "assistant", "content": "Let me look.", "tool_calls": [CALL], **THOUGHT},
    {"role": "tool", "tool_call_id": "call_1", "content": "Rain in Łódź"},
    {"role": "assistant", "content": "Take a coat."},
    {"role": "user", "content": "And tomorrow?"},
]
AI_SDK = {"User-Agent": "ai/6.0.0 ai-sdk/provider-utils/4.0.0"}
WEATHER = {"type": "function", "name": "weather", "parameters": {"type": "object"}}

each_model = pytest.mark.parametrize("model", ["suite", "openai:m"])
each_way = pytest.mark.parametrize("how", ["whole", "streamed"])


@pytest.fixture
def door(gateway, server):
    def calls_tool(call):
        if not call.body.get("stream"):
            return chat("Let me look.", "tool_calls", tool_calls=[CALL], **THOUGHT)
        called = event({"tool_calls": [{**CALL, "index": 0}]})
        return stream(event(THOUGHT), "Let me", " look.", called, end("tool_calls"))

    server.script(calls_tool, *ANSWERS)
    return gateway(suite=SUITE, allow=["*"])


def last_conversation(server):
    return [turn for turn in server.calls[-1].body["messages"] if turn["role"] != "system"]


def references(answer):
    return [{"type": "item_reference", "id": item["id"]} for item in answer.json["output"]]


@pytest.mark.real
@each_model
@each_way
def test_the_vercel_ai_sdk(door, server, program, model, how):
    command = [program("node"), Path(__file__).with_name("ai-sdk.js"), model, how]
    env = {**os.environ, "OPENAI_BASE_URL": door.url, "OPENAI_API_KEY": "unused"}
    assert json.loads(subprocess.check_output(command, env=env, timeout=120)) == ANSWERS
    assert last_conversation(server) == CONVERSATION


@pytest.mark.real
@each_model
@each_way
def test_the_openai_agents_sdk(door, server, monkeypatch, model, how):
    monkeypatch.setenv("OPENAI_AGENTS_DISABLE_TRACING", "1")
    import agents
    import openai

    @agents.function_tool
    def weather(city: str) -> str:
        return f"Rain in {city}"

    async def converse():
        agent = agents.Agent("guide", instructions="Be brief.", model=model, tools=[weather])
        items, answers = [], []
        async with openai.AsyncOpenAI(base_url=door.url, api_key="unused") as client:
            agents.set_default_openai_client(client, use_for_tracing=False)
            for question in ("Weather?", "And tomorrow?"):
                items.append({"role": "user", "content": question})
                if how == "whole":
                    result = await agents.Runner.run(agent, items)
                else:
                    result = agents.Runner.run_streamed(agent, items)
                    async for _ in result.stream_events():
                        pass
                items = result.to_input_list()
                answers.append(result.final_output)
        return answers

    agents.set_tracing_disabled(True)
    assert asyncio.run(converse()) == ANSWERS
    assert last_conversation(server) == CONVERSATION


@each_model
def test_another_gateway_resolves_the_ai_sdks_references(door, gateway, server, model):
    body = {"model": model, "input": CONVERSATION[:1], "tools": [WEATHER]}
    output = {"type": "function_call_output", "call_id": "call_1", "output": "Rain in Łódź"}
    referred = references(door.post("/v1/responses", body, AI_SDK))
    body["input"] += [*referred, *referred, output]
    assert gateway(allow=["*"]).post("/v1/responses", body, AI_SDK).status == 200
    assert last_conversation(server) == CONVERSATION[:3]


@each_model
@pytest.mark.parametrize(
    ("fields", "remedy"),
    [
        ({"input": [{"type": "item_reference", "id": "msg_1"}]}, "{openai: {store: false}}"),
        ({"previous_response_id": "resp_1"}, "send the earlier turns in `input`"),
        ({"conversation": "conv_1"}, "send the earlier turns in `input`"),
        ({"tools": [{"type": "web_search"}]}, "Remove it."),
        ({"input": [{"type": "item_reference", "id": "evalship-1:!"}]}, "damaged"),
    ],
)
def test_what_cannot_be_translated_gets_a_remedy(door, server, model, fields, remedy):
    answer = door.post("/v1/responses", {"model": model, "input": "hi", **fields})
    assert (answer.status, server.calls) == (400, [])
    assert remedy in answer.error["message"]


@each_model
def test_a_reasoning_summary_may_be_asked_for(door, server, model):
    reasoning = {"effort": "low", "summary": "auto"}
    reply = door.openai().responses.create(model=model, input="hi", reasoning=reasoning)
    assert (reply.output_text, server.calls[0].body["reasoning_effort"]) == ("Let me look.", "low")


@pytest.mark.parametrize(("model", "tokens"), [("openai:m", 101), ("suite", 103)])
def test_tokens_are_estimated_with_the_suites_prompt(door, server, model, tokens):
    turns = [{"role": "user", "content": "word" * 100}]
    assert (
        door.anthropic().messages.count_tokens(model=model, messages=turns).input_tokens == tokens
    )
    assert (
        door.openai().responses.input_tokens.count(model=model, input=turns).input_tokens == tokens
    )
    assert server.calls == []
