"""What is sent: parameters that a model refuses, features that a format lacks, native bodies."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import pytest

import evalship
from evalship.core.errors import CallFailed
from evalship.core.reply import Usage
from evalship.core.request import Native, Request
from evalship.core.settings import ModelSettings, Price
from evalship.providers import connect
from scripted import as_json, error
from wires.vendors import TEXT, VENDORS

TOOLS = [{"type": "function", "function": {"name": "weather"}}]
NO_TEMPERATURE = [
    error(400, "Unsupported value: 'temperature' does not support 0", param="temperature"),
    error(400, "Unsupported parameter: 'temperature' is not supported with this model."),
    error(400, "`temperature` is deprecated for this model."),
    as_json({"detail": [{"type": "extra_forbidden", "loc": ["body", "temperature"]}]}, 422),
    error(400, "Provider returned error", metadata={"raw": "Unsupported parameter: temperature"}),
]
NO_MAX_TOKENS = error(
    400,
    "Unsupported parameter: 'max_tokens' is not supported. Use 'max_completion_tokens' instead.",
    param="max_tokens",
)


def refusing(**refusals):
    return lambda call: next((r for name, r in refusals.items() if name in call.body), "fine")


@pytest.mark.parametrize("refusal", NO_TEMPERATURE)
def test_a_refused_temperature_is_left_out_and_remembered(server, client, ask, refusal, streams):
    server.reply = refusing(temperature=refusal)
    model = client()
    replies = [ask(model, streams=streams), ask(model, streams=streams)]
    assert [(r.text, r.attempts[0].temperature) for r in replies] == [("fine", None)] * 2
    assert ["temperature" in call.body for call in server.calls] == [True, False, False]


def test_several_refusals_are_met_by_calls_that_run_at_once(server, client):
    server.reply = refusing(max_tokens=NO_MAX_TOKENS, temperature=NO_TEMPERATURE[0])
    model = client(params={"max_tokens": 64})
    with ThreadPoolExecutor(8) as threads:
        assert {reply.text for reply in threads.map(model.ask, "abcdefgh")} == {"fine"}
    assert server.calls[-1].body.keys() == {"model", "messages", "max_completion_tokens"}


def test_a_server_that_refuses_both_caps_ends_the_request(server, client, ask):
    newer = error(400, "Unrecognized request argument supplied: max_completion_tokens")
    server.reply = refusing(max_tokens=NO_MAX_TOKENS, max_completion_tokens=newer)
    assert ask(client(params={"max_tokens": 64})).outcome == "bad_request"
    assert len(server.calls) == 2


@pytest.mark.parametrize(
    "refusal",
    [
        error(400, "Invalid 'temperature': above the maximum of 2.", param="temperature"),
        error(400, "temperature 5 is not allowed: it must be at most 1"),
        error(400, "Only a max_tokens between 1 and 8 is supported."),
    ],
)
def test_a_value_out_of_range_is_reported_and_not_dropped(server, client, ask, refusal):
    server.reply = refusal
    assert ask(client(params={"temperature": 5, "max_tokens": 9})).outcome == "bad_request"
    assert len(server.calls) == 1


def test_a_server_that_refuses_stream_options_still_streams(server, client, ask):
    server.reply = refusing(stream_options=error(400, "Unknown parameter: 'stream_options'."))
    assert ask(client(), streams=True).text == "fine"


@pytest.mark.parametrize(
    ("id", "params", "headers", "sent"),
    [
        ("openai:m", {}, {}, 0),
        ("openai:gpt-6-luna", {}, {}, None),
        ("openai:ft:gpt-6-luna:shop::a1", {}, {}, None),
        ("openai:us.openai.gpt-6-luna", {}, {}, None),
        ("openai:gpt-6-luna", {"reasoning_effort": "none"}, {}, 0),
        ("anthropic:claude-haiku-5-5", {}, {}, None),
        ("anthropic:claude-sonnet-4-6", {}, {"Anthropic-Version": "2023-06-01"}, 0),
        ("gemini:gemini-2.5-flash", {}, {}, 0),
        ("gemini:gemini-3.8-flash", {}, {}, None),
    ],
)
def test_the_temperature_recorded_is_the_one_sent(server, client, id, params, headers, sent):
    wire = {"openai": "chat", "anthropic": "messages", "gemini": "gemini"}[id.partition(":")[0]]
    server.reply = VENDORS[wire].reply()
    reply = client(id, params, headers=headers).ask("hi")
    [call] = server.calls
    assert call.body.get("generationConfig", call.body).get("temperature") == sent
    assert reply.attempts[0].temperature == sent


@pytest.mark.parametrize("provider", ["ollama", "deepseek", "mistral", "together", "openrouter"])
def test_a_cap_goes_under_the_name_that_the_provider_obeys(server, client, provider):
    client(f"{provider}:m", {"max_completion_tokens": 64, "seed": 7}).ask("hi")
    body = server.calls[0].body
    assert (body["max_tokens"], "max_completion_tokens" in body) == (64, False)
    assert body["random_seed" if provider == "mistral" else "seed"] == 7


@pytest.mark.parametrize(
    ("base_url", "name"), [(None, "max_completion_tokens"), ("http://localhost/v1", "max_tokens")]
)
def test_only_openai_itself_is_trusted_with_the_newer_cap(base_url, name):
    body = {"max_tokens": 64}  # Nothing is sent: no test may call a hosted model.
    connect(ModelSettings("openai:m", base_url))._quirks.apply(body, streams=False)
    assert body == {name: 64}


def test_a_models_params_win_and_null_removes_one(server, client):
    own = {"max_completion_tokens": 9, "seed": None, "top_k": 3}
    models = {"it": {"id": "openai:m", "params": own}}
    evalship.Client("it", models=models, params={"max_tokens": 64, "seed": 1}).ask("hi")
    sent = server.calls[0].body
    assert sent.keys() - {"model", "messages", "temperature"} == {"max_completion_tokens", "top_k"}


def test_a_model_that_takes_tools_only_on_responses_is_called_there(server, client, ask, streams):
    refusal = error(
        400, "Function tools with reasoning are not supported.", param="reasoning_effort"
    )
    answer = VENDORS["responses"].reply()
    server.reply = lambda call: answer(call) if "responses" in call.path else refusal
    model = client("openai:gpt-6.2-sol", {"tools": TOOLS})
    assert [ask(model, streams=streams).text for _ in range(2)] == [TEXT, TEXT]
    assert [call.path for call in server.calls] == ["/v1/chat/completions", *["/v1/responses"] * 2]
    assert ask(client("openai:gpt-6.2-sol", {"tools": TOOLS}, api="chat")).outcome == "bad_request"


@pytest.mark.parametrize(
    ("wire", "params", "part", "named"),
    [
        ("messages", {"seed": 1}, None, "seed"),
        ("messages", {"n": 2}, None, '"n"'),
        ("messages", {"response_format": {"type": "json_object"}}, None, "json_object"),
        ("messages", {}, {"type": "input_audio", "input_audio": {}}, "input_audio"),
        ("messages", {}, {"type": "file", "file": {"file_id": "file-1"}}, "file_id"),
        ("responses", {"stop": "\n"}, None, "stop"),
        ("gemini", {"logit_bias": {"1": 2}}, None, "logit_bias"),
        ("gemini", {"tools": TOOLS, "parallel_tool_calls": False}, None, "parallel_tool_calls"),
        ("gemini", {}, {"type": "image_url"}, "malformed"),
    ],
)
def test_what_a_format_cannot_carry_is_refused_by_name(
    server, client, ask, wire, params, part, named
):
    input = [{"role": "user", "content": [part]}] if part else "hi"
    failure = ask(client(**VENDORS[wire].settings, params=params), input)
    assert (failure.outcome, server.calls) == ("bad_request", [])
    assert named in failure.reason


def test_defaults_need_no_counterpart_and_a_providers_own_params_pass(server, client, vendor):
    server.reply = vendor.reply()
    client(**vendor.settings, params={"n": 1, "presence_penalty": 0, "theirs": {"a": 1}}).ask("hi")
    assert server.calls[0].body["theirs"] == {"a": 1}


def test_the_results_of_parallel_calls_share_one_turn(server, client):
    server.reply = VENDORS["messages"].reply()
    calls = [{"id": id, "function": {"name": "f", "arguments": ""}} for id in "ab"]
    results = [{"role": "tool", "tool_call_id": id, "content": id} for id in "ab"]
    asked = {"role": "assistant", "content": "", "tool_calls": calls}
    client("anthropic:m").ask([{"role": "user", "content": "hi"}, asked, *results])
    _, asked, told = server.calls[0].body["messages"]
    assert [block["input"] for block in asked["content"]] == [{}, {}]
    assert [block["tool_use_id"] for block in told["content"]] == ["a", "b"]


def complete(server, settings, native, emit=None):
    model = connect(ModelSettings(**settings, base_url=server.url))
    request = Request({"messages": [{"role": "user", "content": "translated"}]}, native=native)
    return asyncio.run(model.complete(request, emit))


@pytest.mark.parametrize("wire", ["chat", "responses", "messages"])
def test_a_native_body_and_its_events_pass_unchanged(server, wire):
    vendor, deltas = VENDORS[wire], []
    server.reply = vendor.reply()
    body = {"model": "alias", "temperature": 1, "new_feature": None}

    async def emit(delta):
        deltas.append(delta)

    complete(server, vendor.settings, Native(wire, body, {"x-beta": "on"}, "new_feature"), emit)
    assert server.calls[0].body == {**body, "model": "m", "stream": True}
    assert server.calls[0].headers["x-beta"] == "on"
    assert [delta.raw for delta in deltas] == vendor.writes.events()
    assert {delta.wire for delta in deltas} == {wire}
    assert "".join(delta.reasoning for delta in deltas) == "hm"


def test_a_body_of_another_wire_is_translated_or_refused(server):
    complete(server, {"id": "openai:m"}, Native("messages", {}))
    assert server.calls[0].text == "translated"
    with pytest.raises(CallFailed, match="web_search cannot be sent to openai:m"):
        complete(server, {"id": "openai:m"}, Native("messages", {}, untranslatable="web_search"))


def test_embeddings_pass_through_and_are_priced(server):
    server.reply = as_json({"data": [{"embedding": [0.5]}], "usage": {"prompt_tokens": 8}})
    native = Native("embeddings", {"input": "hi"})
    done = complete(server, {"id": "openai:e", "price": Price(1e6, 0)}, native)
    assert (server.calls[0].path, done.raw) == ("/v1/embeddings", server.reply.parts[1])
    assert (done.usage, done.cost_usd) == (Usage(8), 8)
    with pytest.raises(CallFailed, match="no embeddings"):
        complete(server, {"id": "anthropic:m"}, native)


def test_a_choice_among_no_tools_is_not_sent_to_anthropic(server, client):
    server.reply = VENDORS["messages"].reply()
    client("anthropic:m", params={"tools": [], "tool_choice": "auto"}).ask("hi")
    assert "tool_choice" not in server.calls[0].body
