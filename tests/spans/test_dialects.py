"""Each emitter's way of recording a run gives the same steps."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from opentelemetry.sdk.trace import TracerProvider

from evalship.core.dialogue import lines
from evalship.core.linking import link
from evalship.core.request import Chunk
from evalship.core.steps import Usage
from evalship.spans import dialects, read_body, read_span
from spanned import export, model_span, said, span

CITY = {"city": "Oslo"}
FUNCTION = {"name": "weather", "arguments": '{"city": "Oslo"}'}
QUESTION = {"role": "user", "content": "Weather in Oslo?"}


def steps(*spans):
    return [one.step for one in read_body(json.dumps(export(*spans)).encode())]


def langchain(kind, content, **fields):
    return {"lc": 1, "type": "constructor", "kwargs": {"type": kind, "content": content, **fields}}


def flat(prefix, *messages):
    return {
        f"{prefix}.{at}.{name}": value
        for at, message in enumerate(messages)
        for name, value in message.items()
    }


# A request that has the question, the call and its result, and the answer "It is sunny."
SECOND_CALLS = {
    "OpenLLMetry, flattened": {
        "llm.request.type": "chat",
        **flat(
            "gen_ai.prompt",
            QUESTION,
            {"role": "assistant", **flat("tool_calls", {"id": "c1", **FUNCTION})},
            {"role": "tool", "content": "sunny", "tool_call_id": "c1"},
        ),
        "gen_ai.completion.0.content": "It is sunny.",
    },
    "OpenInference, with Anthropic's request": {
        "openinference.span.kind": "LLM",
        "input.value": {
            "model": "claude",
            "messages": [
                QUESTION,
                {
                    "role": "assistant",
                    "content": [{"type": "tool_use", "id": "c1", "name": "weather", "input": CITY}],
                },
                {
                    "role": "user",
                    "content": [{"type": "tool_result", "tool_use_id": "c1", "content": "sunny"}],
                },
            ],
        },
        "llm.output_messages.0.message.role": "assistant",
        "llm.output_messages.0.message.contents.0.message_content.type": "text",
        "llm.output_messages.0.message.contents.0.message_content.text": "It is sunny.",
    },
    "Langfuse, with the Responses API": {
        "langfuse.observation.type": "generation",
        "langfuse.observation.input": [
            QUESTION,
            {"type": "function_call", "call_id": "c1", **FUNCTION},
            {"type": "function_call_output", "call_id": "c1", "output": "sunny"},
            {"role": "tool", "content": {"type": "function", "function": {"name": "weather"}}},
        ],
        "langfuse.observation.output": "It is sunny.",
    },
    "LangSmith": {
        "langsmith.span.kind": "llm",
        "gen_ai.prompt": {
            "messages": [
                [
                    langchain("human", "Weather in Oslo?"),
                    langchain("ai", "", tool_calls=[{"name": "weather", "args": CITY, "id": "c1"}]),
                    langchain("tool", "sunny", tool_call_id="c1"),
                ]
            ]
        },
        "gen_ai.completion": {"generations": [[{"message": langchain("ai", "It is sunny.")}]]},
    },
    "Google ADK": {
        "gen_ai.request.model": "gemini-2.5-flash",
        "gcp.vertex.agent.llm_request": {
            "contents": [
                {"role": "user", "parts": [{"text": "Weather in Oslo?"}]},
                {"role": "model", "parts": [{"function_call": {"name": "weather", "args": CITY}}]},
                {
                    "role": "user",
                    "parts": [{"function_response": {"name": "weather", "response": "sunny"}}],
                },
            ]
        },
        "gcp.vertex.agent.llm_response": {
            "content": {"parts": [{"text": "Hm.", "thought": True}, {"text": "It is sunny."}]}
        },
    },
    "Logfire, as a list of events": {
        "gen_ai.request.model": "m",
        "events": [
            {"event.name": "gen_ai.user.message", **QUESTION},
            {
                "event.name": "gen_ai.assistant.message",
                "tool_calls": [{"id": "c1", "function": FUNCTION}],
            },
            {"event.name": "gen_ai.tool.message", "id": "c1", "content": "sunny"},
            {"event.name": "gen_ai.assistant.message", "content": "It is sunny."},
        ],
    },
}
STRANDS_EVENTS = [
    ("gen_ai.user.message", {"content": [{"text": "Weather in Oslo?"}]}),
    (
        "gen_ai.assistant.message",
        {"content": [{"toolUse": {"toolUseId": "c1", "name": "weather", "input": CITY}}]},
    ),
    (
        "gen_ai.tool.message",
        {"content": [{"toolResult": {"toolUseId": "c1", "content": [{"text": "sunny"}]}}]},
    ),
    ("gen_ai.choice", {"message": [{"text": "It is sunny."}]}),
]


@pytest.mark.parametrize(
    "call",
    [
        *(span(name, attributes) for name, attributes in SECOND_CALLS.items()),
        span("Strands", {"gen_ai.operation.name": "chat"}, events=STRANDS_EVENTS),
    ],
    ids=lambda call: call["name"],
)
def test_messages_become_chat_json(call):
    [step] = steps(call)
    question, asked, result = step.input
    [function] = (one["function"] for one in asked["tool_calls"])
    assert (step.kind, question) == ("model", QUESTION)
    assert (function["name"], json.loads(function["arguments"])) == ("weather", CITY)
    assert (result["role"], result["content"]) == ("tool", "sunny")
    assert step.output == {"role": "assistant", "content": "It is sunny."}


def test_flattened_messages_are_in_the_order_of_their_numbers():
    messages = [{"message.role": "user", "message.content": str(n)} for n in range(12)]
    attributes = dict(sorted(flat("llm.input_messages", *messages).items()))
    [step] = steps(span("chat", {"openinference.span.kind": "LLM", **attributes}))
    assert [one["content"] for one in step.input] == [str(n) for n in range(12)]


def test_messages_that_were_cut_short_are_unknown():
    [step] = steps(model_span(more={"gen_ai.input.messages": '[{"role": "user", "par'}))
    assert (step.input, step.output["content"]) == (None, "It is sunny.")


@pytest.mark.parametrize(
    ("given", "result", "outcome"),
    [
        (CITY, '"sunny"', "ok"),
        ({"args": [], "kwargs": CITY}, {"raw_output": "sunny", "tool_name": "weather"}, "ok"),
        ({"input_str": "Oslo", "inputs": CITY}, {"output": langchain("tool", "sunny")}, "ok"),
        (CITY, {"type": "tool", "data": {"content": "sunny", "status": "error"}}, "crashed"),
        (CITY, {"content": [{"type": "text", "text": "sunny"}], "isError": True}, "crashed"),
    ],
)
def test_a_tools_values_are_taken_out_of_the_frameworks_wrapping(given, result, outcome):
    attributes = {"openinference.span.kind": "TOOL", "input.value": given, "output.value": result}
    [step] = steps(span("weather", attributes))
    assert (step.name, step.input, step.output, step.outcome) == ("weather", CITY, "sunny", outcome)


@pytest.mark.parametrize(
    "attributes",
    [
        {
            "openinference.span.kind": "RETRIEVER",
            "input.value": "Oslo",
            **flat("retrieval.documents", {"document.id": "d1", "document.content": "Sunny."}),
        },
        {
            "gen_ai.operation.name": "retrieval",
            "gen_ai.retrieval.query.text": "Oslo",
            "gen_ai.retrieval.documents": [{"id": "d1", "content": "Sunny."}],
        },
        {
            "langsmith.span.kind": "retriever",
            "gen_ai.operation.name": "embeddings",
            "gen_ai.prompt": {"query": "Oslo"},
            "gen_ai.completion": {
                "documents": [{"page_content": "Sunny.", "metadata": {"id": "d1"}}]
            },
        },
    ],
)
def test_a_retrieval_has_its_chunks(attributes):
    [step] = steps(span("search", attributes))
    assert (step.kind, step.input, step.output) == ("retrieval", "Oslo", [Chunk("Sunny.", "d1")])


@pytest.mark.parametrize(
    "tokens",
    [
        {"gen_ai.usage.input_tokens": 1000, "gen_ai.usage.cache_read.input_tokens": 600},
        {"gen_ai.usage.prompt_tokens": 400, "gen_ai.usage.cache_read_input_tokens": 600},
        {"llm.token_count.prompt": 1000, "llm.token_count.prompt_details.cache_read": 600},
        {"ai.usage.inputTokens": 1000.0, "ai.usage.cachedInputTokens": "600"},
        {"langfuse.observation.usage_details": {"input": 400, "input_cache_read": 600}},
    ],
)
def test_cached_tokens_are_priced_as_cached(tokens):
    [step] = steps(span("chat", {"gen_ai.request.model": "gpt-4o-mini", **tokens}))
    assert (step.name, step.usage) == ("openai:gpt-4o-mini", Usage(1000, 0, 600))
    assert step.cost_usd == pytest.approx(400 * 0.15e-6 + 600 * 0.075e-6)


def test_a_model_with_no_published_price_costs_what_its_span_says_or_is_unknown():
    ours = {"gen_ai.request.model": "in-house"}
    found = steps(model_span(more=ours | {"llm.cost.total": 0.25}), model_span(more=ours))
    assert [step.cost_usd for step in found] == [0.25, None]


def test_only_calls_cost_anything():
    totals = {"gen_ai.request.model": "gpt-4o-mini", "gen_ai.usage.input_tokens": 1000}
    found = steps(
        span("agent", {"gen_ai.operation.name": "invoke_agent", **totals}),
        span("POST", {"http.request.method": "POST"}),
        span("OpenAI._prepare_chat_with_tools", {"openinference.span.kind": "LLM"}),
    )
    assert [(step.kind, step.cost_usd) for step in found] == [("app", 0.0)] * 3


def test_an_embedding_is_a_call_without_its_text():
    attributes = {
        "openinference.span.kind": "EMBEDDING",
        "input.value": {"model": "text-embedding-3-small", "input": "A chunk's text."},
        "llm.token_count.prompt": 1000,
    }
    [step] = steps(span("CreateEmbeddings", attributes))
    assert (step.kind, step.input, step.cost_usd) == ("model", None, pytest.approx(2e-5))


def test_a_stream_that_logfire_records_twice_is_one_call():
    call = {"request_data": {"model": "m"}, "gen_ai.operation.name": "chat"}
    opening = span("Chat Completion", call | {"logfire.span_type": "span"})
    whole = model_span(more=call | {"logfire.span_type": "log", "duration": 1.5})
    assert [(s.kind, round(s.latency, 1)) for s in steps(opening, whole)] == [
        ("app", 0.0),
        ("model", 1.5),
    ]


@pytest.mark.parametrize(
    ("kind", "message", "outcome"),
    [
        ("openai.RateLimitError", "Error code: 429 - slow down", "rate_limited"),
        ("openai.RateLimitError", "Error code: 429 - {'code': 'insufficient_quota'}", "quota"),
        ("ModelHTTPError", "status_code: 503, model_name: m", "provider_error"),
        ("ClientError", "401 UNAUTHENTICATED.", "auth"),
        ("openai.APITimeoutError", "Request timed out.", "timeout"),
        ("openai.APIConnectionError", "Connection error.", "provider_error"),
        ("openai.BadRequestError", "Error code: 400 - the timeout field is unknown", "crashed"),
        ("KeyError", "'choices'", "crashed"),
    ],
)
def test_a_models_outage_is_told_from_a_crash(kind, message, outcome):
    events = [("exception", {"exception.type": kind, "exception.message": message})]
    model, tool = steps(
        model_span(events=events), span("refund", {"gen_ai.tool.name": "refund"}, events=events)
    )
    assert (model.outcome, tool.outcome) == (outcome, "crashed")
    assert tool.reason == f"{kind.rpartition('.')[2]}: {message}"


def test_a_span_that_recovered_is_ok_and_a_cut_reply_is_not():
    recovered = span("agent", events=[("exception", {})], status={"code": "STATUS_CODE_OK"})
    cut = model_span(more={"gen_ai.response.finish_reasons": ["length"]})
    assert [step.outcome for step in steps(recovered, cut)] == ["ok", "truncated"]


def test_a_graphs_state_reads_as_one_turn():
    state = {"messages": [langchain("human", "Weather in Oslo?"), langchain("ai", "It is sunny.")]}
    root = span("graph", {"input.value": {"messages": [QUESTION]}, "output.value": state})
    node = span("node", {"input.value": state}, root)
    found = steps(root, node, model_span(parent=node))
    assert found[1].input is None
    assert [(line.role, line.text) for line in lines(link(found))] == [
        ("user", "Weather in Oslo?"),
        ("assistant", "It is sunny."),
    ]


def test_a_decorated_functions_lone_argument_is_its_input():
    given = {"args": ["Weather in Oslo?"], "kwargs": {}}
    [step] = steps(span("agent", {"langfuse.observation.input": given}))
    assert step.input == "Weather in Oslo?"


def test_a_span_of_the_sdk_reads_as_it_would_have_over_http():
    with TracerProvider().get_tracer("app").start_as_current_span("chat") as made:
        made.set_attribute("gen_ai.request.model", "m")
        made.set_attribute("gen_ai.output.messages", json.dumps([said("assistant", "It is")]))
        made.set_attribute("gen_ai.response.finish_reasons", ["length"])
        made.set_attribute("session.id", 3)
    found = read_span(made)
    assert (found.trace, found.session) == (f"{made.context.trace_id:032x}", "3")
    assert (found.step.output["content"], found.step.outcome) == ("It is", "truncated")


WORDS = st.sampled_from(
    [
        *("role", "content", "contents", "parts", "type", "text", "user", "assistant", "tool"),
        *("tool_calls", "tool_call", "function", "name", "id", "arguments", "messages", "message"),
        *("choices", "output", "model", "usage", "kwargs", "tool-result", "response", "documents"),
        *("function_call", "tool_use", "event.name", "gen_ai.choice", "gen_ai.user.message"),
    ]
)
VALUES = st.recursive(
    WORDS | st.integers(-1, 2) | st.booleans() | st.just(""),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(WORDS, inner, max_size=4),
    max_leaves=12,
)
NAMES = [
    *dialects._INPUT,
    *dialects._OUTPUT,
    *("events", "gen_ai.system_instructions", "ai.response.toolCalls", "gen_ai.request.model"),
    *("llm.input_messages.0", "llm.output_messages.0.message.tool_calls", "gen_ai.prompt.0.role"),
    *("langfuse.observation.usage_details", "gen_ai.usage.input_tokens", "evalship.outcome"),
]


@given(
    st.sampled_from(["chat", "execute_tool", "retrieval", "invoke_agent"]),
    st.dictionaries(st.sampled_from(NAMES), VALUES, max_size=4),
)
def test_no_attribute_costs_a_span_its_step(operation, attributes):
    made = span("odd", attributes | {"gen_ai.operation.name": operation})
    found = link(steps(made))
    assert found[0].id == made["spanId"]
    assert all(isinstance(line.text, str) for line in lines(found))
