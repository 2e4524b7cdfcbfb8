"""Keys go to their own endpoint and nowhere else."""

import json
import logging

import pytest

import evalship
from evalship.core.settings import ModelSettings
from evalship.providers import PRESETS, connect, default_model
from scripted import Response, chat, error


def model(id, **settings):
    return connect(ModelSettings(id, **settings))


def test_an_echoed_credential_is_in_no_output_log_or_file(
    server, write, cli, project, caplog, monkeypatch
):
    caplog.set_level(logging.DEBUG)
    logging.getLogger("aiohttp.access").disabled = True  # The scripted server's own log.
    secrets = ["sekret-in-env", "sekret-in-header", "sekret-typed", "sekret/query", "sekret-login"]
    monkeypatch.setenv("OPENAI_API_KEY", secrets[0])
    monkeypatch.setenv("TEAM", secrets[1])
    headers = {"X-Team": "${TEAM}", "X-Token": f"Token {secrets[2]}"}
    url = server.url.replace("//", f"//me:{secrets[4]}@")
    models = {
        "a": {"id": "openai:m", "base_url": f"{server.url}?key=sekret%2Fquery", "headers": headers},
        "b": {"id": "openai:m", "base_url": url},
    }
    write(
        "a.eval.yaml",
        {"models": models, "model": ["a", "b"], "cases": [{"input": "a", "expect": "b"}]},
    )
    server.reply = lambda call: error(401, f"{secrets} {call.path} {call.headers['authorization']}")

    ran = cli("run", "a.eval.yaml", "--json", "out/a.json")
    traces = cli("traces", "--evals", "--json", "-")
    logging.getLogger("aiohttp.access").disabled = False

    first, second = server.calls
    assert first.headers["authorization"] == f"Bearer {secrets[0]}"
    assert first.headers["x-team"] == secrets[1]
    assert first.path == "/v1/chat/completions?key=sekret%2Fquery"
    files = [f for f in project.rglob("*") if f.is_file() and f.name != "a.eval.yaml"]
    kept = "".join(
        [ran.out, ran.err, traces.out, caplog.text, *(str(f.read_bytes()) for f in files)]
    )
    assert "HTTP 401" in kept
    assert "sekret" not in kept
    assert second.headers["authorization"].removeprefix("Basic ") not in kept


def test_a_key_is_masked_before_a_long_error_is_cut(server, client, ask, monkeypatch):
    key = "sekret-" + "k" * 60
    monkeypatch.setenv("OPENAI_API_KEY", key)
    for status in (200, 400):
        for start in (470, 8170):
            server.reply = Response([(" " * (start - 470) + "x" * 470 + key).encode()], status)
            assert "sekret" not in ask(client()).reason


def test_a_default_key_stays_away_from_other_servers(server, client, ask, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "key-for-openai")
    monkeypatch.setenv("http_proxy", server.origin)  # So the scripted server plays a far host.
    server.reply = error(401, "who are you?")
    failure = ask(client(base_url="http://other.test/v1"))
    ask(client("ollama:m")), ask(client("groq:m")), ask(client("anthropic:m"))
    assert len(server.calls) == 4
    assert "key-for-openai" not in json.dumps([call.headers for call in server.calls])
    assert "OPENAI_API_KEY is not sent to other.test" in failure.reason
    assert "api_key_env" in model("openai:m", base_url=PRESETS["groq"].url).missing


def test_the_environment_can_pair_a_key_with_another_server(server, client, ask, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", " key-for-other\n")
    monkeypatch.setenv("OPENAI_BASE_URL", "http://other.test/v1")
    monkeypatch.setenv("http_proxy", server.origin)
    ask(client(base_url=None)), ask(client(base_url="${OPENAI_BASE_URL}"))
    assert [call.headers["authorization"] for call in server.calls] == ["Bearer key-for-other"] * 2


@pytest.mark.parametrize("provider", PRESETS)
def test_each_provider_says_what_it_lacks_and_then_finds_its_api(provider, monkeypatch):
    preset = PRESETS[provider]
    monkeypatch.setenv(preset.keys[-1], "")
    lacking = model(f"{provider}:m").missing
    assert bool(lacking) == bool(preset.hosts)
    assert not lacking or " is not set" in lacking
    monkeypatch.setenv(preset.keys[-1], "a-key-that-is-set")
    monkeypatch.setenv("AWS_REGION", "eu-west-1")
    monkeypatch.setenv("AZURE_OPENAI_ENDPOINT", "https://mine.openai.azure.com/")
    found = model(f"{provider}:m")
    assert found.missing is None
    assert model(f"{provider}:m", base_url=found.base_url).identity == found.identity
    assert default_model().startswith(f"{provider}:" if preset.cheap else "local:")


def test_a_missing_key_stops_a_run_but_not_a_dry_run(write, cli):
    write("a.eval.yaml", "model: anthropic:claude-haiku-5-5\ncases: [{input: a, expect: b}]")
    ran = cli("run", "a.eval.yaml")
    assert (ran.code, "ANTHROPIC_API_KEY is not set" in ran.err) == (3, True)
    assert cli("run", "a.eval.yaml", "--dry-run").code == 0


def test_identity_follows_the_endpoint_headers_and_key(monkeypatch):
    monkeypatch.setenv("A", "first-key"), monkeypatch.setenv("B", "second-key")
    same = {"base_url": "http://localhost:1/v1", "api_key_env": "A"}
    changes = [{}, {"api_key_env": "B"}, {"headers": {"x": "y"}}, {"api": "responses"}]
    changes += ({"base_url": f"http://localhost:{end}"} for end in ("2/v1", "1/v2", "1/v1?a=b"))
    assert len({model("openai:m", **same | change).identity for change in changes}) == len(changes)
    assert model("openai:m", **same).identity == model("openai:m", **same).identity


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"id": "opnai:m"}, 'Did you mean "openai"'),
        ({"id": "openai:"}, "provider:name"),
        ({"base_url": "localhost:8000?key=sekret"}, "is not an HTTP address"),
        ({"base_url": "http://me:sekret@host:port"}, "is not an HTTP address"),
        ({"base_url": "file:///etc/hosts"}, "is not an HTTP address"),
        ({"headers": {"x": "sekret\nHost: y"}}, "line break"),
        ({"headers": {"x y": "z"}}, "header's name"),
        ({"api_key_env": "sk-sekret-0123456789"}, "not a key"),
        ({"api_key_env": "gsk_sekret0123456789abcdefgh"}, "not a key"),
    ],
)
def test_bad_settings_are_refused_without_quoting_a_secret(client, settings, message):
    with pytest.raises(evalship.EvalshipError, match=message) as refused:
        client(**settings)
    assert "sekret" not in str(refused.value)


def test_a_baseline_tells_caches_upstream_to_stay_out(server, write, cli):
    server.reply = chat("b")
    write("a.eval.yaml", "model: openai:m\ncases: [{input: a, expect: b}]")
    cli("run", "a.eval.yaml"), cli("baseline", "a.eval.yaml")
    assert [call.headers.get("cache-control") for call in server.calls] == [None, *["no-store"] * 5]
