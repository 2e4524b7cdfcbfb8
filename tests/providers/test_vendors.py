"""What each vendor and model takes, against servers that refuse what those refuse."""

import json
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from evalship.providers import PRESETS
from evalship.providers.access import Address
from evalship.providers.http import Endpoint
from scripted import USAGE, as_json, chat, error
from wires.vendors import VENDORS

QUESTION = {"role": "user", "content": "Weather in Oslo?"}
CALL = {"id": "call_1", "type": "function", "function": {"name": "weather", "arguments": "{}"}}


def answer(call, text="ok", **fields):
    """A reply in the format that the call's path belongs to."""
    if call.path.endswith("/messages"):
        body = VENDORS["messages"].writes.body("end_turn")
        body["content"] = [{"type": "text", "text": text}]
    elif "generateContent" in call.path:
        body = VENDORS["gemini"].writes.body()
        body["candidates"][0]["content"]["parts"] = [{"text": text}]
    else:
        body = json.loads(chat(text).parts[1])
    return as_json(body | fields)


@pytest.mark.parametrize("provider", [name for name, preset in PRESETS.items() if preset.cheap])
def test_the_starter_runs_with_any_providers_key(server, cli, monkeypatch, provider):
    def strict(call):
        body = call.body
        refused = {
            "openai": "temperature" in body,
            "anthropic": "temperature" in body,
            "deepseek": body.get("response_format") != {"type": "json_object"},
            "together": body.get("model") == "openai/gpt-oss-20b",
        }
        if refused.get(provider):
            return error(400)
        assert '"enum"' in json.dumps(body).replace("\\", "")
        return answer(call, '{"sentiment": "positive"}')

    server.reply = strict
    monkeypatch.setenv(PRESETS[provider].keys[0], "a-key-for-tests")
    monkeypatch.setenv(PRESETS[provider].url_env, server.url)
    assert f"The model is {provider}:" in cli("init").out
    suite = cli("run", "--json", "-").suite
    assert suite["passed"] > 0
    assert (suite["unanswered"], len(server.calls)) == (0, suite["total"])
    assert suite["cost_usd"] > 0


@pytest.mark.parametrize("given", ["", "/v1", "/openai/v1", "/anthropic"])
@pytest.mark.parametrize(
    ("id", "path", "header"),
    [
        ("bedrock:us.anthropic.claude-haiku-5-5", "/anthropic/v1/messages", "authorization"),
        ("bedrock:openai.gpt-oss-20b", "/v1/chat/completions", "authorization"),
        ("bedrock:qwen.qwen3-32b", "/v1/chat/completions", "authorization"),
        ("bedrock:openai.gpt-6-luna", "/openai/v1/chat/completions", "authorization"),
        ("azure:claude-haiku-5-5", "/anthropic/v1/messages", "x-api-key"),
    ],
)
def test_a_model_is_called_where_its_cloud_serves_it(
    server, client, monkeypatch, given, id, path, header
):
    server.reply = answer
    monkeypatch.setenv("MY_KEY", "a-key-for-tests")
    assert client(id, base_url=server.origin + given, api_key_env="MY_KEY").ask("hi").text == "ok"
    [call] = server.calls
    assert (call.path, call.headers[header].split()[-1]) == (path, "a-key-for-tests")
    assert ("anthropic-version" in call.headers) == ("claude" in id)


def test_claude_on_azure_gets_its_key_in_the_header_that_azure_reads(server, client, monkeypatch):
    server.reply = lambda call: as_json(VENDORS["messages"].writes.body())
    monkeypatch.setenv("http_proxy", server.origin)  # The scripted server stands in for the host.
    monkeypatch.setenv("MY_KEY", "a-key-for-tests")
    url = "http://shop.services.ai.azure.com/anthropic"
    client("anthropic:support", base_url=url, api_key_env="MY_KEY").ask("hi")
    headers = server.calls[0].headers
    assert (headers["x-api-key"], "authorization" in headers) == ("a-key-for-tests", False)


@pytest.mark.parametrize(
    ("id", "own"),
    [
        ("mistral:m", set()),
        ("groq:m", {"reasoning"}),
        ("deepseek:m", {"reasoning_content"}),
        ("openrouter:m", {"reasoning", "reasoning_details", "annotations"}),
        ("openai:gpt-6-luna", set()),
        ("openai:kimi-k3", {"reasoning", "reasoning_content", "reasoning_details"}),
    ],
)
def test_each_vendor_gets_only_its_own_fields_of_an_earlier_turn(server, client, id, own):
    lists = ("annotations", "thinking_blocks", "reasoning_details", "reasoning_items")
    turn = {
        "role": "assistant",
        "content": None,
        "refusal": None,
        **dict.fromkeys(("reasoning", "reasoning_content"), "hm"),
        **{name: [{"type": "any"}] for name in lists},
        "tool_calls": [CALL | {"index": 0, "extra_content": {"google": {}}}],
    }
    before = json.dumps(turn)
    client(id).ask([QUESTION, turn, {"role": "tool", "tool_call_id": "call_1", "content": "Sun"}])
    plain = {"role": "assistant", "content": None, "tool_calls": [CALL]}
    assert server.calls[0].body["messages"][1] == plain | {name: turn[name] for name in own}
    assert json.dumps(turn) == before


def test_deepseek_gets_the_field_that_it_demands_with_anothers_call(server, client):
    client("deepseek:m").ask([QUESTION, {"role": "assistant", "tool_calls": [CALL]}, QUESTION])
    assert server.calls[0].body["messages"][1]["reasoning_content"] == ""


def test_a_field_that_one_of_a_vendors_models_refuses_is_left_out(server, client):
    server.script(error(400, "'messages.1': property 'reasoning' is unsupported"))
    turn = {"role": "assistant", "content": "Sun"}
    assert client("groq:m").ask([QUESTION, turn | {"reasoning": "hm"}, QUESTION]).text == "ok"
    assert server.calls[1].body["messages"][1] == turn


@pytest.mark.parametrize(
    ("id", "effort", "sent"),
    [
        ("gemini:gemini-3.5-flash-lite", "none", {"thinkingLevel": "MINIMAL"}),
        ("gemini:gemini-3.8-flash", "none", {"thinkingLevel": "LOW"}),
        ("gemini:models/gemini-4-carbon", "xhigh", {"thinkingLevel": "HIGH"}),
        ("gemini:gemini-2.5-flash-lite", "none", {"thinkingBudget": 0}),
        ("gemini:gemini-2.5-pro", "none", {"thinkingBudget": 512}),
        ("gemini:gemini-2.5-flash", "medium", {"thinkingBudget": 8192}),
        ("anthropic:claude-haiku-5-5", "none", {"type": "disabled"}),
        ("anthropic:claude-sonnet-5", "none", {"type": "disabled"}),
        ("anthropic:claude-sonnet-5-5", "none", {"type": "between_tools"}),
        ("anthropic:claude-sonnet-5-6", "none", {"effort": "low"}),
        ("bedrock:anthropic.claude-opus-5-5", "none", {"effort": "low"}),
        ("anthropic:claude-sonnet-4-6", "xhigh", {"effort": "max"}),
        ("openai:gpt-6-luna", "none", "none"),
        ("openai:gpt-6-luna", "minimal", "low"),
        ("openai:gpt-6.2-sol", "none", "low"),
        ("groq:openai/gpt-oss-20b", "none", "low"),
        ("openrouter:anthropic/claude-sonnet-5-5", "none", "none"),
    ],
)
def test_an_effort_is_sent_as_one_that_the_model_takes(server, client, id, effort, sent):
    server.reply = answer
    client(id, {"reasoning_effort": effort}).ask("hi")
    body = server.calls[0].body.get("generationConfig", server.calls[0].body)
    places = ("thinkingConfig", "thinking", "output_config", "reasoning_effort")
    assert [body[place] for place in places if place in body] == [sent]


@pytest.mark.parametrize(
    ("id", "params", "named"),
    [
        ("anthropic:claude-haiku-5-5", {"top_p": 0.9}, '"top_p"'),
        ("anthropic:claude-sonnet-4-6", {"top_k": 5}, '"top_k"'),
        ("anthropic:claude-haiku-4-5", {"reasoning_effort": "high"}, '"high"'),
        ("openai:gpt-6-luna", {"top_p": 0.9}, '"top_p"'),
        ("openai:gpt-5.4", {"top_p": 0.9, "reasoning_effort": "low"}, '"top_p"'),
        ("openai:gpt-6.2-sol", {"top_p": 0.9, "reasoning_effort": "none"}, '"top_p"'),
        ("gemini:gemini-3.8-flash", {"reasoning_effort": "hgih"}, "takes: low, medium, high"),
    ],
)
def test_what_a_model_refuses_is_named_before_any_call(server, client, ask, id, params, named):
    failure = ask(client(id, params))
    assert (failure.outcome, server.calls) == ("bad_request", [])
    assert named in failure.reason


@pytest.mark.parametrize(
    ("id", "params", "sent"),
    [
        ("openai:gpt-6-luna", {"top_p": 1}, None),
        ("openai:gpt-6-luna", {"top_p": 0.9, "reasoning_effort": "none"}, 0.9),
        ("openai:gpt-5.4", {"top_p": 0.9}, 0.9),
        ("openrouter:openai/gpt-6-luna", {"top_p": 0.9}, 0.9),
    ],
)
def test_top_p_is_no_error_where_it_is_taken_or_asks_for_nothing(server, client, id, params, sent):
    client(id, params).ask("hi")
    assert server.calls[0].body.get("top_p") == sent


def test_a_prompt_that_ollama_cut_is_a_failure(server, client, ask):
    server.script(*(chat("ok", usage=USAGE | {"prompt_tokens": n}) for n in (2050, 6010)))
    failure = ask(client("ollama:m"), "word " * 6000)
    assert failure.outcome == "bad_request"
    assert "OLLAMA_CONTEXT_LENGTH" in failure.reason
    assert ask(client("ollama:m"), "word " * 6000).text == "ok"


def test_a_reply_is_priced_by_the_model_and_tier_that_it_states(server, client):
    def cost(id, params=None, **stated):
        server.script(lambda call: answer(call, **stated))
        return client(id, params).ask("hi").cost_usd

    luna, opus = cost("openai:gpt-6-luna"), "anthropic:claude-opus-5-5"
    assert luna == pytest.approx((10 * 0.10 + 2 * 0.50) / 1e6)
    assert cost("azure:support", model="gpt-6-luna") == luna
    assert cost("azure:gpt-6.2-sol", model="gpt-6-luna") == luna
    assert cost("azure:gpt-6-luna", model="unheard-of") is None
    assert cost("openai:gpt-6-luna", service_tier="flex") == pytest.approx(luna / 2)
    assert cost("openai:gpt-6-luna", {"service_tier": "priority"}, service_tier="default") == luna
    assert cost("openai:gpt-6-luna", service_tier="scale") is None
    usage = {"input_tokens": 10, "output_tokens": 2}
    assert cost(opus, usage=usage | {"speed": "fast"}) > cost(opus, usage=usage)
    assert cost(opus, {"speed": "fast"}, usage=usage) == cost(opus, usage=usage | {"speed": "fast"})
    assert cost("anthropic:claude-haiku-5-5", usage=usage | {"speed": "fast"}) is None


@pytest.fixture
def deployment(server, write):
    cases = [{"input": f"case {number}", "expect": "ok"} for number in range(10)]
    model = {"id": "azure:support", "base_url": server.url}
    suite = {"models": {"it": model}, "model": "it", "cases": cases}
    write("a.eval.yaml", json.dumps(suite | {"gate": {"max_cost_increase": 0.2}}))


@pytest.mark.parametrize(("served", "calls"), [("gpt-6-luna", 3), ("unheard-of", 1)])
def test_max_cost_learns_a_deployments_price_from_one_case(server, cli, deployment, served, calls):
    server.reply = lambda call: answer(call, model=served)  # At $0.000002 a call, if it is listed.
    suite = cli("run", "a.eval.yaml", "--max-cost", "0.000007", "--json", "-").suite
    assert (suite["stopped"], len(server.calls)) == ("max_cost", calls)


def test_a_deployment_that_moves_to_a_dearer_model_fails_a_cost_gate(server, cli, deployment):
    server.reply = lambda call: answer(call, model="gpt-6-luna")
    assert cli("baseline", "a.eval.yaml").code == 0
    server.reply = lambda call: answer(call, model="gpt-6.2-sol")
    assert cli("gate", "a.eval.yaml").code == 1


def test_a_token_is_shared_renewed_when_refused_and_masked(server, client, ask):
    threads, valid = [], "Bearer token-number-1"

    def token():
        threads.append(threading.current_thread().name)
        return f"token-number-{len(threads)}"

    def reply(call):
        sent = call.headers["authorization"]
        return "ok" if sent == valid else error(401, f"{sent} has expired")

    server.reply = reply
    model = client(token_function=token, suite={"cache": {"mode": "auto"}})
    with ThreadPoolExecutor(8) as pool:
        assert {reply.text for reply in pool.map(model.ask, "abcdefgh")} == {"ok"}
    assert len(threads) == 1
    valid = "Bearer token-number-2"
    assert (model.ask("new").text, model.ask("a").cached) == ("ok", True)
    valid = "none"
    assert "Bearer [secret] has expired" in ask(model, "newer").reason
    assert len(threads) == 3


@pytest.mark.parametrize(
    ("body", "shown"),
    [
        ("return 'token-from-a-file'", "1/1"),
        ("raise OSError('not signed in')", "token_function raised OSError: not signed in"),
        ("return None", "must return the token"),
    ],
)
def test_a_suite_names_its_token_function(server, cli, write, body, shown):
    server.reply = lambda call: call.headers["authorization"][:12]
    write("evals/auth.py", f"async def token():\n    {body}\n")
    model = {"id": "azure:m", "base_url": server.url, "token_function": "auth.py:token"}
    cases = [{"input": "hi", "expect": "Bearer token"}]
    write("evals/a.eval.yaml", json.dumps({"models": {"it": model}, "model": "it", "cases": cases}))
    assert shown in " ".join(cli("run").out.split()).replace(" of ", "/")


@pytest.mark.parametrize(
    ("host", "direct"),
    [("10.1.2.3:8000", True), ("[fd00::1]", True), ("11.0.0.1", False), ("model.test", False)],
)
def test_no_proxy_takes_ranges(monkeypatch, host, direct):
    monkeypatch.setenv("HTTP_PROXY", "http://127.0.0.1:1")
    monkeypatch.setenv("NO_PROXY", "inside.test, 10.0.0.0/8,fd00::/8")
    assert (Endpoint(Address(f"http://{host}", {})).proxy is None) == direct


def test_a_worker_on_another_machine_opens_stores_of_its_own(server, write, monkeypatch):
    from evalship.core.store import home
    from evalship.evals import cluster

    write("a.eval.yaml", "{model: 'openai:m', cases: [{input: hi, expect: ok}]}")
    shared = home()
    monkeypatch.setenv("EVALSHIP_HOME", str(shared))
    cluster._case_runner(cluster._Job("a.eval.yaml", b"[]", False, (), shared, "another-machine"))
    assert home() == Path(shared, "hosts", socket.gethostname())
