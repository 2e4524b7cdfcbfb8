"""Costs, against the price list's own arithmetic."""

import json
import shutil
import subprocess
import sys
from datetime import UTC, datetime
from pathlib import Path
from types import SimpleNamespace

import genai_prices
import pytest
from genai_prices.data_snapshot import get_snapshot

import evalship
from evalship.core.reply import Usage
from evalship.core.settings import ModelSettings
from evalship.providers import PRESETS, connect, prices
from scripted import as_json, chat, error
from wires.vendors import VENDORS

CACHED = {
    "prompt_tokens": 900,
    "completion_tokens": 10,
    "prompt_tokens_details": {"cached_tokens": 600},
}


def listed(provider, name, usage, when=None, **context):
    counts = genai_prices.Usage(
        input_tokens=usage.input_tokens,
        output_tokens=usage.output_tokens,
        cache_read_tokens=usage.cached_tokens,
        cache_write_tokens=usage.cache_write_tokens,
        output_reasoning_tokens=usage.reasoning_tokens,
    )
    price = genai_prices.calc_price(
        counts, name, provider_id=provider, genai_request_timestamp=when, price_context=context
    )
    return pytest.approx(float(price.total_price))


@pytest.mark.parametrize("imported", [{}, {"genai_prices": genai_prices}])
def test_every_listed_model_costs_what_the_list_says(monkeypatch, imported):
    monkeypatch.setattr(prices, "sys", SimpleNamespace(modules=imported))
    now = datetime.now(UTC)
    monkeypatch.setattr(prices, "time", SimpleNamespace(time=now.timestamp))
    compared = 0
    for provider, preset in PRESETS.items():
        known = get_snapshot().find_provider(None, preset.prices, None) if preset.prices else None
        for info in known.models if known else ():
            model = connect(ModelSettings(f"{provider}:{info.id}"))
            for size in (900, 200_000, 200_001, 900_000):
                usage = Usage(size, 50, 600, 100, 30)
                if (cost := model.cost(usage)) is not None:
                    assert cost == listed(preset.prices, info.id, usage, now), model.id
                    compared += size == 900
    assert compared > 1000


@pytest.mark.parametrize(
    ("id", "before", "after"),
    [
        ("gemini:gemini-3.8-flash", "2026-12-31 23:59:59", "2027-01-01 00:00:00"),
        ("deepseek:deepseek-flash", "2027-01-04 00:59:59", "2027-01-04 01:00:00"),
    ],
)
def test_a_running_process_sees_a_price_change(monkeypatch, id, before, after):
    model, usage, costs = connect(ModelSettings(id)), Usage(900, 50), []
    for moment in (before, after):
        when = datetime.fromisoformat(f"{moment}Z")
        monkeypatch.setattr(prices, "time", SimpleNamespace(time=when.timestamp))
        costs.append(model.cost(usage))
        assert costs[-1] == listed(PRESETS[id.partition(":")[0]].prices, model.name, usage, when)
    assert costs[1] == pytest.approx(2 * costs[0])


def test_cached_tokens_cost_less_and_our_own_cache_costs_nothing(server, client):
    server.reply = chat("ok", usage=CACHED)
    price = {"input": 10, "cached": 1, "output": 100}
    model = client("openai:gpt-6-luna", price=price, suite={"cache": {"mode": "auto"}})
    assert model.ask("hi").cost_usd == pytest.approx((300 * 10 + 600 * 1 + 10 * 100) / 1e6)
    assert (model.ask("hi").cost_usd, len(server.calls)) == (0, 1)


def test_a_service_tier_has_its_own_price(server, client):
    server.reply = chat("ok", usage=CACHED)
    cost = client("openai:gpt-6-luna", {"service_tier": "flex"}).ask("hi").cost_usd
    assert cost == listed("openai", "gpt-6-luna", Usage(900, 10, 600), service_tier="flex")
    assert cost < client("openai:gpt-6-luna").ask("hi").cost_usd


def test_an_unknown_price_or_usage_is_none_and_never_zero(server, client):
    assert client("openai:my-own").ask("hi").cost_usd is None
    assert client("ollama:deepseek-r1").ask("hi").cost_usd is None
    for usage in (None, {}, {"prompt_tokens": 0, "completion_tokens": 0, "total_tokens": 0}):
        server.reply = chat("ok", usage=usage)
        assert client("openai:gpt-6-luna").ask("hi").cost_usd is None


@pytest.mark.parametrize(
    ("wire", "fees"),
    [
        ("chat", {"usage": {"prompt_tokens": 9, "prompt_tokens_details": {"audio_tokens": 5}}}),
        ("responses", {"output": [{"type": "web_search_call"}]}),
        ("messages", {"usage": {"server_tool_use": {"web_search_requests": 1}}}),
        ("messages", {"usage": {"cache_creation": {"ephemeral_1h_input_tokens": 5}}}),
        ("gemini", {"candidates": [{"finishReason": "STOP", "groundingMetadata": {"a": 1}}]}),
    ],
)
def test_fees_that_the_list_lacks_make_a_cost_unknown_and_not_too_low(server, client, wire, fees):
    vendor = VENDORS[wire]
    listed = {"messages": "anthropic:claude-haiku-4-5", "gemini": "gemini:gemini-2.5-flash"}
    settings = {**vendor.settings, "id": listed.get(wire, "openai:gpt-6-luna")}
    server.script(vendor.reply())
    server.reply = as_json({**vendor.writes.body(), **fees})
    assert client(**settings).ask("hi").cost_usd > 0
    assert client(**settings).ask("hi").cost_usd is None
    assert client(**settings, price={"input": 0, "output": 0}).ask("hi").cost_usd == 0


def test_a_cost_that_the_provider_states_is_used(server, client):
    server.reply = chat("ok", usage={**CACHED, "cost": 0.25})
    assert client("openrouter:any/model").ask("hi").cost_usd == 0.25


def test_the_price_follows_the_model_that_ran(server):
    server.script(error(400))
    models = {"free": {"id": "openai:free", "price": {"input": 0, "output": 0}}}
    reply = evalship.Client(["free", "openai:gpt-6-luna"], models=models).ask("hi")
    assert reply.cost_usd == listed("openai", "gpt-6-luna", Usage(10, 2))


def test_a_first_process_loads_only_the_list_and_a_second_nothing(server, write):
    write(".evalship/prices.json", "{damaged")
    code = (
        "import sys, evalship; client = evalship.Client('openai:gpt-6-luna', cache={'mode': 'off'})"
        "\nprint(client.ask('hi').cost_usd, any('genai_prices' in it for it in sys.modules))"
        "\nassert not {'pydantic', 'httpx2'} & sys.modules.keys()"
    )
    first, second = (subprocess.check_output([sys.executable, "-c", code]).split() for _ in "12")
    assert (first[1], second[1]) == (b"True", b"False")
    assert float(first[0]) == float(second[0]) == listed("openai", "gpt-6-luna", Usage(10, 2))


def test_a_list_that_needs_more_than_its_copy_has_is_imported_whole(server):
    shutil.copytree(Path(genai_prices.__file__).parent, "later/genai_prices")
    with Path("later/genai_prices/types.py").open("a") as file:
        file.write("\npydantic.TypeAdapter(int).validate_python(1)\n")
    code = (
        "import sys, evalship; sys.path.insert(0, 'later')"
        "\nreply = evalship.Client('openai:gpt-6-luna').ask('hi')"
        "\nprint(reply.cost_usd, 'pydantic' in sys.modules)"
    )
    cost, is_whole = subprocess.check_output([sys.executable, "-c", code]).split()
    assert (float(cost), is_whole) == (listed("openai", "gpt-6-luna", Usage(10, 2)), b"True")


@pytest.mark.parametrize(
    ("model", "params", "served", "known"),
    [
        ("gpt-6-luna", {}, "gpt-6-luna-2099-01-01", True),
        ("gpt-6-luna", {}, "claude-opus-4-6", False),
        ("gpt-6-luna", {"web_search_options": {}}, "gpt-6-luna", False),
        ("gpt-4o-search-preview", {}, "gpt-4o-search-preview", False),
    ],
)
def test_another_vendors_model_or_a_search_has_no_known_cost(server, model, params, served, known):
    server.reply = as_json(json.loads(chat("ok").parts[1]) | {"model": served})
    reply = evalship.Client(f"openai:{model}", params=params).ask("Hi")
    assert (reply.cost_usd is not None) == known


def test_the_first_gpt_5_is_a_model_that_reasons(server):
    evalship.Client("openai:gpt-5-mini", params={"reasoning_effort": "none"}).ask("Hi")
    body = server.calls[0].body
    assert (body["reasoning_effort"], "temperature" in body) == ("minimal", False)
