"""Keys and personal data stay out of all that is kept, and text stays text."""

import json
import logging
import re
from contextlib import closing
from pathlib import Path
from urllib.error import HTTPError
from urllib.request import urlopen
from xml.etree import ElementTree

import pytest

import evalship
from evalship.core.runtime import flush_all
from scripted import Server, chat, end, error, stream

SUITE = "evals/a.eval.yaml"
REPORTS = "--json out/r.json --html out/r.html --junit out/r.xml --markdown out/r.md"


@pytest.fixture
def kept(project, caplog):
    """All that was logged, at any level, and every byte that evalship wrote."""
    caplog.set_level(logging.DEBUG)
    caplog.handler.addFilter(
        lambda record: record.name != "aiohttp.access"
    )  # The scripted model's.

    def kept():
        flush_all()
        files = (path for path in project.rglob("*") if path.is_file())
        return caplog.text + "".join(path.read_bytes().decode("latin-1") for path in files)

    return kept


def test_each_key_goes_to_its_own_server_and_into_nothing_that_is_kept(
    write, server, cli, kept, monkeypatch
):
    keys = {name: f"sekret-{name}-{'k' * 40}" for name in ("MODEL", "HEADER", "QUERY", "JUDGE")}
    for name, value in {**keys, "GITHUB_ACTIONS": "true", "GITHUB_STEP_SUMMARY": "s.md"}.items():
        monkeypatch.setenv(name, value)
    model = {
        "id": "openai:m",
        "base_url": server.url + "?key=${QUERY}",
        "api_key_env": "MODEL",
        "headers": {"x-team": "${HEADER}"},
    }

    def echo(call):
        return f"{call.headers['authorization']} {call.path} {call.headers.get('x-team')}"

    def answer(call):
        tool = {"name": "f", "arguments": json.dumps({"key": echo(call)})}
        return {
            "tool": chat(None, "tool_calls", tool_calls=[{"id": "c", "function": tool}]),
            "text": echo(call),
            "refused": error(400, echo(call)),
        }.get(call.text, "fine")

    with closing(Server()) as court:
        judge = {"id": "openai:j", "base_url": court.url, "api_key_env": "JUDGE"}
        suite = {
            "models": {"m": model, "j": judge},
            "model": "m",
            "cases": [{"input": it, "expect": "fine"} for it in ("tool", "text", "refused", "ok")],
            "checks": ["equals", {"one_of": ["fine"], "enforce": False}],
            "judges": [{"name": "polite", "question": "Is it polite?", "model": "j"}],
        }
        write(SUITE, suite)
        write("labels.csv", "input,output,label\na,b,PASS\n")
        server.reply, court.reply = answer, lambda call: f"{echo(call)}\nPASS"
        commands = ["baseline --json out/b.json", f"audit {SUITE} --labels labels.csv"]
        ran = [cli(*command.split()) for command in (*commands, f"run {REPORTS}")]
        before = kept()
        server.script(lambda call: error(401, echo(call)))
        court.reply = lambda call: error(401, echo(call))
        ran += [cli("gate", *REPORTS.split()), cli("traces", "--evals", "--json", "-")]
        ran += [cli("failures", "--evals", "--html", "out/f.html")]

    assert [one.code for one in ran] == [0, 0, 1, 3, 0, 0]
    everything = before + kept() + str(ran)
    assert "HTTP 401: Bearer [secret]" in everything
    assert "sekret" not in everything
    assert "sekret-JUDGE" not in str(server.calls)
    assert [name for name, key in keys.items() if key in str(court.calls)] == ["JUDGE"]


def test_a_short_key_is_masked_but_a_placeholder_is_not(server, monkeypatch):
    server.reply = lambda call: error(401, f"{call.headers['authorization']} is refused")
    for key, shown in {"sk-9753": "[secret]", "ollama": "ollama"}.items():
        monkeypatch.setenv("OPENAI_API_KEY", key)
        with pytest.raises(evalship.RequestFailed) as failure:
            evalship.Client("openai:m").ask("hi")
        assert f"Bearer {shown} is refused" in failure.value.reason


def test_an_address_is_in_no_log_or_trace(server, kept):
    client = evalship.Client("openai:m", cache="off")
    server.script(stream("pat@exa", "mple.org", end()), error(400, "not pat@example.org"))
    assert "".join(client.stream("who?")) == "pat@example.org"
    with pytest.raises(evalship.RequestFailed):
        client.ask("I am pat@example.org")
    assert "[email]" in kept()
    assert "pat@" not in kept()


@pytest.mark.parametrize("private", ["pat.smithson@example.org", "4111 1111 1111 1111"])
def test_a_reason_that_cuts_its_quotation_leaves_no_half_unmasked(server, cli, private):
    client = evalship.Client("openai:m", checks=[{"one_of": ["yes"]}])
    for before in range(38, 52):
        server.reply = f"{'x' * before} {private} and so on"
        with pytest.raises(evalship.RequestFailed):
            client.ask("well?")
    flush_all()
    traces = cli("traces", "--json", "-").json["traces"]
    assert len(traces) == 14
    assert [trace["reason"] for trace in traces if private[:8] in trace["reason"]] == []


def test_every_file_is_utf8_in_a_legacy_locale(write, server, finish, monkeypatch):
    text = "Łódź 東京 🚢"
    legacy = {"PYTHONIOENCODING": "cp1252", "LC_ALL": "C", "PYTHONCOERCECLOCALE": "0"}
    for name, value in {**legacy, "PYTHONUTF8": "0"}.items():
        monkeypatch.setenv(name, value)
    write("evals/cases.csv", f"id,input,expect\n{text},{text},{text}\n")
    write("evals/prompt.txt", text + " {{ input }}")
    write(SUITE, f"model: openai:m  # {text}\nprompt: {{file: prompt.txt}}\ncases: cases.csv")
    server.reply = lambda call: text if len(server.calls) <= 5 else f"not {text}"

    commands = ["init starter", "baseline", f"gate {REPORTS}", "traces --evals"]
    assert [finish(command).returncode for command in commands] == [0, 0, 1, 0]
    assert server.calls[0].text == f"{text} {text}"
    for path in (*Path("out").iterdir(), Path("evals/a.baseline.json")):
        assert text in path.read_text(encoding="utf-8")


def test_a_case_name_and_an_output_stay_text_in_every_report(write, server, cli):
    server.reply = text = "=SUM(1)</td><script>alert(1)</script>\x1b[2J\0[/red]"
    write("evals/cases.jsonl", [{"id": text, "input": text, "expect": "ok", "tags": [text]}])
    write(SUITE, "model: openai:m\ncases: cases.jsonl")
    ran = cli("run", *REPORTS.split())
    files = {path.suffix: path.read_text(encoding="utf-8") for path in Path("out").iterdir()}
    assert json.loads(files.pop(".json"))["suites"][0]["cases"][0]["output"] == text
    for report in (ran.out, *files.values()):
        assert "[/red]" in report
        assert not {"\x1b", "\0"} & set(report)
    assert "<script>alert" not in files[".html"]
    assert "<script>" in ElementTree.fromstring(files[".xml"]).find(".//testcase").get("name")


def test_the_gateway_keeps_an_embedding_calls_key_to_itself(server, kept, start, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sekret-of-the-gateway")
    server.reply = lambda call: error(401, call.headers["authorization"])
    debug = "import logging; logging.basicConfig(level=logging.DEBUG)"
    gateway = start("serve --port 0 --log", debug)
    url = re.search(r"http://\S+", next(line for line in gateway.stderr if "Serving on" in line))[0]
    with pytest.raises(HTTPError) as refusal:
        urlopen(f"{url}/embeddings", b'{"model": "small", "input": "hi"}', timeout=60)
    with refusal.value as answer:
        said = answer.read().decode()
    gateway.terminate()
    assert server.calls[0].headers["authorization"] == "Bearer sekret-of-the-gateway"
    assert "Bearer [secret]" in said
    assert "sekret" not in str([said, gateway.communicate(timeout=60), kept()])
