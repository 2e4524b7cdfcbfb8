"""What a reply says of its model, its cost and its end, and what a wire refuses to send."""

import json

import pytest

from evalship.core.reply import Usage
from scripted import as_json, chat, event, stream
from wires.vendors import VENDORS, sse, streamed

MODELS = {
    "chat": {"id": "openai:gpt-4o"},
    "responses": {"id": "openai:gpt-4o", "api": "responses"},
    "messages": {"id": "anthropic:claude-sonnet-4-6"},
    "gemini": {"id": "gemini:gemini-2.5-flash"},
}
STEP = {"input_tokens": 1000, "output_tokens": 100}


def stating(wire, usage, **fields):
    """The vendor's usual reply, with more in its usage or at its top."""
    body = VENDORS[wire].writes.body() | fields
    key = "usageMetadata" if wire == "gemini" else "usage"
    return as_json(body | {key: body[key] | usage})


def test_the_model_that_answered_is_read(server, client, ask, vendor, streams):
    def named(raw):
        raw = raw.replace(b'"responseId"', b'"model": "m", "responseId"')
        name = b"modelVersion" if vendor.wire == "gemini" else b"model"
        return raw.replace(b'"model": "m"', b'"%b": "m-2026"' % name)

    whole = as_json(json.loads(named(json.dumps(vendor.writes.body()).encode())))
    server.reply = streamed(map(named, vendor.writes.events())) if streams else whole
    model = client(**vendor.settings, suite={"cache": {"mode": "always"}})
    first, again = ask(model, streams=streams), model.ask("hi")
    assert (first.served_model, first.attempts[0].served_model) == ("m-2026", "m-2026")
    assert (again.cached, again.served_model) == (True, "m-2026")


@pytest.mark.parametrize(
    ("wire", "usage", "fields", "tier"),
    [
        ("chat", {}, {"service_tier": "priority"}, "priority"),
        ("chat", {}, {"service_tier": ""}, None),
        ("responses", {}, {"service_tier": "flex"}, "flex"),
        ("messages", {"speed": "fast", "service_tier": "standard"}, {}, "fast"),
        ("messages", {"speed": "standard", "service_tier": "priority"}, {}, "priority"),
        ("gemini", {"serviceTier": "flex"}, {}, "flex"),
        ("gemini", {"trafficType": "ON_DEMAND_PRIORITY"}, {}, "priority"),
    ],
)
def test_the_tier_that_a_reply_states_is_read(server, client, wire, usage, fields, tier):
    server.reply = stating(wire, usage, **fields)
    assert client(**VENDORS[wire].settings).ask("hi").completion.tier == tier


@pytest.mark.parametrize("wire", ["chat", "responses", "messages"])
@pytest.mark.parametrize(
    ("fee", "own_key", "upstream", "cost"),
    [
        (0, True, 2, 2),
        (0.5, True, 2, 2.5),
        (2, False, 2, 2),
        (0, None, 2, 2),
        (0, True, None, None),
    ],
)
def test_openrouters_cost_includes_what_the_users_own_key_paid(
    server, client, wire, fee, own_key, upstream, cost
):
    details = {"upstream_inference_cost": upstream}
    server.reply = stating(wire, {"cost": fee, "is_byok": own_key, "cost_details": details})
    assert client(**MODELS[wire]).ask("hi").cost_usd == cost


@pytest.mark.parametrize(
    ("wire", "usage", "known"),
    [
        ("chat", {"prompt_tokens_details": {"image_tokens": 5}}, True),
        ("chat", {"completion_tokens_details": {"image_tokens": 5}}, False),
        ("chat", {"num_sources_used": 2}, False),
        ("gemini", {"promptTokensDetails": [{"modality": "IMAGE", "tokenCount": 9}]}, True),
        ("gemini", {"promptTokensDetails": [{"modality": "AUDIO", "tokenCount": 9}]}, False),
        ("gemini", {"candidatesTokensDetails": [{"modality": "IMAGE", "tokenCount": 9}]}, False),
        ("messages", {"iterations": [{"type": "message", **STEP}]}, True),
        ("messages", {"iterations": [{"type": "fallback_message", **STEP}]}, False),
        ("messages", {"inference_geo": "global"}, True),
        ("messages", {"inference_geo": "us"}, False),
    ],
)
def test_a_cost_that_the_tokens_do_not_give_is_unknown(server, client, wire, usage, known):
    server.reply = stating(wire, usage)
    assert (client(**MODELS[wire]).ask("hi").cost_usd is not None) == known


def test_a_search_on_chat_makes_the_cost_unknown(server, client, ask, streams):
    cited = {"annotations": [{"type": "url_citation"}]}
    last = event(finish="stop", usage={"prompt_tokens": 9})
    server.reply = stream("x", event(cited), last) if streams else chat("x", **cited)
    reply = ask(client("openai:gpt-4o"), streams=streams)
    assert (reply.text, reply.cost_usd) == ("x", None)


@pytest.mark.parametrize("kind", ["compaction", "advisor_message"])
def test_claudes_other_iterations_are_counted(server, client, kind):
    steps = [{"type": kind, **STEP}, {"type": "message", "input_tokens": 300, "output_tokens": 50}]
    server.reply = stating("messages", {"iterations": steps})
    reply = client(**MODELS["messages"]).ask("hi")
    assert (reply.usage, reply.cost_usd) == (Usage(1900, 150, 600, reasoning_tokens=30), None)


@pytest.mark.parametrize(("cap", "outcome"), [(6, "ok"), (5, "truncated")])
def test_a_whole_reply_needs_no_finish_reason(server, client, ask, streams, cap, outcome):
    usage = {"prompt_tokens": 22, "completion_tokens": 5}
    events = [{"choices": [{"delta": {"content": "4"}}]}, {"choices": [], "usage": usage}]
    plain = chat("4", "", usage)
    server.reply = stream(*map(sse, events), b"data: [DONE]\n\n") if streams else plain
    assert ask(client(params={"max_tokens": cap}), streams=streams).outcome == outcome


def test_a_stream_that_promised_a_finish_reason_needs_one(server, client, ask):
    server.reply = stream("4", event(choices=[], usage={"prompt_tokens": 9}), b"data: [DONE]\n\n")
    assert ask(client(), streams=True).outcome == "provider_error"


def test_a_background_job_is_never_started(server, client, ask):
    failure = ask(client(api="responses", params={"background": True}, suite={"retries": 2}))
    assert (failure.outcome, server.calls) == ("bad_request", [])
    assert '"background"' in failure.reason


def wanting(inner):
    schema = {"type": "object", "properties": {"tags": {"type": "array", "items": inner}}}
    return {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}


@pytest.mark.parametrize(
    ("inner", "named"),
    [
        ({"properties": {"a": {}}, "additionalProperties": True}, "`additionalProperties: true`"),
        ({"type": "object", "additionalProperties": {}}, "`additionalProperties`"),
        ({"type": "object", "patternProperties": {"^a": {}}}, "`patternProperties`"),
        ({"type": ["object", "null"]}, "an object with no `properties`"),
    ],
)
def test_an_open_object_is_not_closed_for_claude(server, client, ask, inner, named):
    failure = ask(client("anthropic:m", wanting(inner)))
    assert (failure.outcome, server.calls) == ("bad_request", [])
    assert failure.reason.startswith(named)


def test_an_object_made_of_alternatives_is_not_emptied_for_claude(server, client):
    one = {"type": "object", "properties": {"a": {"type": "string"}}}
    server.reply = VENDORS["messages"].reply()
    client("anthropic:m", wanting({"type": "object", "oneOf": [one]})).ask("hi")
    sent = server.calls[0].body["output_config"]["format"]["schema"]["properties"]["tags"]
    assert sent["items"] == {"anyOf": [{**one, "additionalProperties": False}]}
