import json
import logging
import sqlite3
import subprocess
import sys
import threading
from contextlib import closing
from dataclasses import make_dataclass
from functools import reduce

import pytest

import evalship
from evalship import tracing
from evalship.core import runtime
from scripted import chat, end, error, stream

pytestmark = pytest.mark.usefixtures("engine")

EMAIL = "pat@example.org"
RAG = "{{ context }}\n\nQuestion: {{ input }}"
CHUNKS = [
    {"id": "policy-7", "text": 'Refunds take "five" days.\nNo more.'},
    "Shipping is free above fifty euros.",
]


def test_a_trace_has_every_attempt_and_keeps_input_apart_from_the_prompt(server, client, traces):
    server.script(error(503, "overloaded"), chat("maybe"), chat("yes"))
    price = {"input": 1, "output": 2}
    ladder = [{"id": f"openai:{name}", "price": price} for name in ("down", "small", "large")]
    app = client(ladder, prompt="{{ tone }}: {{ input }}", checks=[{"one_of": ["yes", "no"]}])
    reply = app.ask("Is it late?", tone="Briefly")

    [trace] = traces()
    assert trace["request_id"] == reply.request_id
    assert (trace["input"], trace["vars"]) == ("Is it late?", {"tone": "Briefly"})
    assert trace["messages"] == [{"role": "user", "content": "Briefly: Is it late?"}]
    assert (trace["output"], trace["model"], trace["outcome"]) == ("yes", "openai:large", "ok")
    assert (trace["temperature"], trace["finish_reason"]) == (0, "stop")
    assert trace["usage"]["input_tokens"] == 10
    assert trace["cost_usd"] == pytest.approx(28e-6)
    down, small, large = trace["attempts"]
    assert (down["status"], small["outcome"], large["outcome"]) == (503, "invalid_output", "ok")
    assert "overloaded" in down["reason"] and "maybe" in small["reason"]


def test_what_the_caller_changes_afterwards_is_not_in_the_trace(client, traces):
    history, profile = [{"role": "user", "content": "first"}], {"plan": "free"}
    client().ask(history, vars={"profile": profile}).attempts.clear()
    history[0]["content"], profile["plan"] = "second", "paid"

    [trace] = traces()
    assert trace["input"] == [{"role": "user", "content": "first"}]
    assert trace["vars"] == {"profile": {"plan": "free"}}
    assert len(trace["attempts"]) == 1


def test_an_address_is_masked_on_every_path_but_the_callers(server, client, fail, disk, traces):
    arguments = json.dumps({"to": f"cc:\n{EMAIL}", "card": 4111111111111111})
    call = {"id": "c", "type": "function", "function": {"name": "mail", "arguments": arguments}}
    server.script(
        stream("Write to pat@exa", "mple.org now", end()),
        error(400, f"cannot serve {EMAIL}"),
        chat(None, "tool_calls", tool_calls=[call]),
        chat(EMAIL),
    )
    app = client()
    pieces = app.stream("who?")
    assert "".join(pieces) == f"Write to {EMAIL} now"
    fail(app, f"I am {EMAIL}")
    user = {EMAIL: [EMAIL], "phone": 5550123, "order": 4155550123, "password": "abc"}
    app.ask("mail", vars={"user": user})
    app.flag(fail(client(checks=[{"one_of": ["yes"]}]), "yes?"), note=f"{EMAIL} complained")

    for private in (b"pat@", b"example.org", b"41111111", b":5550123"):
        assert private not in disk()
    [tool] = traces("--search", "cc:")
    assert tool["vars"]["user"] == {
        "[email]": ["[email]"],
        "phone": "[phone]",
        "order": 4155550123,
        "password": "[secret]",
    }
    [streamed] = traces(pieces.reply.request_id)
    assert streamed["output"] == "Write to [email] now"
    assert 0 < streamed["first_word"] <= streamed["latency"]


def test_a_key_that_the_provider_echoes_is_kept_nowhere(
    server, client, fail, disk, traces, monkeypatch, caplog
):
    caplog.set_level(logging.DEBUG)
    keys = ["kumquat.one", "kumquat-two", "kumquat_3"]  # Nothing about them looks like a key.
    monkeypatch.setenv("OPENAI_API_KEY", keys[0])
    monkeypatch.setenv("TENANT", keys[1])
    url = f"{server.url}?api-key={keys[2]}"
    app = client({"id": "openai:small", "base_url": url, "headers": {"X-Tenant": "${TENANT}"}})
    server.script(error(401, f"bad {' or '.join(keys)}"), chat(keys[0]))
    fail(app, "hello")
    app.ask(f"is {keys[1]} mine?")

    assert len(traces()) == 2
    ours = "".join(r.getMessage() for r in caplog.records if not r.name.startswith("aiohttp"))
    assert [key for key in keys if key.encode() in disk() or key in ours] == []


@pytest.mark.parametrize("prompt", [RAG, "{{ context | map(attribute='text') | list | tojson }}"])
def test_chunks_are_kept_by_id_only(server, client, traces, disk, prompt):
    server.reply = f"It says: {CHUNKS[1]}"
    client(prompt=prompt).ask("How long?", context=CHUNKS)

    [trace] = traces()
    assert trace["chunk_ids"] == ["policy-7", "2"]
    assert "[chunk policy-7]" in trace["messages"][0]["content"]
    assert b"Refunds take" not in disk() and b"fifty euros" not in disk()


def test_attachments_are_not_kept(client, traces, write):
    picture = write("receipt.png", b"\x89PNG\r\n\x1a\n" + b"pixels" * 9)
    client().ask("What is this?", files=[picture])

    assert [part["text"] for part in traces()[0]["messages"][0]["content"]] == [
        "What is this?",
        "[attachment]",
    ]


def test_a_long_text_is_cut_and_no_cut_leaves_half_a_secret(client, traces, disk):
    app = client(trace={"redact": ["Project Blue Heron"]})
    for edge in (20_000, 21_000):
        for secret in ("4111 1111 1111 1111", EMAIL, "Project Blue Heron"):
            app.ask(" " * (edge - 11) + secret + " and so on" * 500)

    assert [len(it["input"]) < 20_100 and it["input"][-5:] for it in traces()] == ["[cut]"] * 6
    assert [half for half in (b"4111 1", b"pat@", b"Project") if half in disk()] == []


def test_a_huge_conversation_is_traced_in_bounded_space(client, traces):
    app = client()
    shortened, lost = (
        app.ask([{"role": "user", "content": "word " * words}] * turns).request_id
        for turns, words in ((110, 4_000), (2_100, 200))
    )

    assert [it["content"] for it in traces(shortened)[0]["input"]] == [
        "word " * 400 + "[cut]"
    ] * 110
    assert traces(lost)[0]["input"] == "[cut]"


def test_a_value_that_json_cannot_hold_costs_only_the_text(client, traces):
    loop = []
    loop.append(loop)
    deep = reduce(lambda inner, _: [inner], range(5000), EMAIL)
    app = client()
    box = make_dataclass("Box", ["value"])  # Bare, the client itself would refuse the first two.
    for value in (loop, deep, "plain"):
        app.ask("hello", vars={"value": box(value)})

    assert sorted(it["input"] for it in traces()) == ["[withheld]", "[withheld]", "hello"]


def test_users_patterns_and_functions_mask_more(client, traces, write):
    write("names.py", "def mask(text):\n    return text.replace('Robin', '[name]')\n")
    rules = [r"EMP-\d+", "^77$", {"python": "names.py:mask"}]
    client(trace={"redact": rules}).ask(f"Robin, EMP-12, {EMAIL}", vars={"desk": 77})

    [trace] = traces()
    assert trace["messages"] == [{"role": "user", "content": "[name], [redacted], [email]"}]
    assert trace["vars"] == {"desk": "[redacted]"}


@pytest.mark.parametrize(
    "rule",
    [{"python": int}, {"python": lambda text: None}, {"python": sys.exit}, r"(\w|\w\w)+$"],
    ids=["raises", "returns nothing", "exits", "backtracks"],
)
def test_a_rule_that_fails_withholds_the_text(client, traces, disk, caplog, monkeypatch, rule):
    monkeypatch.setattr("evalship.tracing.masker.REGEX_SECONDS", 0.02)
    assert client(trace={"redact": [rule]}).ask("Robin" * 20 + "!").text == "ok"

    assert traces()[0]["input"] == "[withheld]"
    assert b"Robin" not in disk()
    assert "trace.redact failed" in caplog.text and "Robin" not in caplog.text


def test_a_function_that_hangs_withholds_the_text(client, traces, monkeypatch):
    monkeypatch.setattr("evalship.tracing.masker._FUNCTION_SECONDS", 0.05)
    release = threading.Event()
    client(trace={"redact": [{"python": lambda text: release.wait()}]}).ask("Robin")

    assert traces()[0]["input"] == "[withheld]"
    release.set()


def test_a_bad_pattern_is_refused_before_any_call(client):
    with pytest.raises(evalship.UsageError, match="not a regular expression"):
        client(trace={"redact": ["(open"]})


def test_each_suite_decides_whose_text_is_kept(server, client, fail, traces, disk):
    server.reply = lambda call: call.text
    for text in ("all", "failures", "none"):
        app = client(name=text, trace={"text": text}, checks=[{"forbid": ["bad"]}])
        app.ask(f"good-{text}")
        fail(app, f"bad-{text}")

    assert len(traces()) == 6
    assert {it["input"] for it in traces()} == {"good-all", "bad-all", "bad-failures", None}
    assert b"-none" not in disk() and b"good-failures" not in disk()


@pytest.mark.parametrize("fork", [False, True])
def test_a_script_that_exits_at_once_keeps_its_trace(server, traces, fork):
    script = f"""
import evalship, multiprocessing
client = evalship.Client("openai:small")
client.ask("first")
if {fork}:
    multiprocessing.get_context("fork").Process(target=client.ask, args=["second"]).start()
else:
    client.ask("second")
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=60)

    assert sorted(trace["input"] for trace in traces()) == ["first", "second"]


@pytest.mark.sqlite
def test_a_broken_store_fails_no_request_and_its_drops_are_counted(
    client, write, failures, cli, caplog
):
    broken, before = write(".evalship/traces.db", b"not a database" * 99), tracing.dropped()
    app = client()
    assert [app.ask("hello").text for _ in range(3)] == ["ok"] * 3
    runtime.flush_all()
    assert tracing.dropped() - before == 3
    assert caplog.text.count("traces are not being saved") == 1
    assert "traces.db" in cli("failures").err

    broken.unlink()
    app.ask("again")
    ran = failures()
    assert (ran.json["requests"], ran.json["dropped"]) == (1, 3)
    assert "3 traces could not be saved" in ran.err


@pytest.mark.sqlite
def test_the_queue_is_bounded_while_the_store_is_locked(client, failures, monkeypatch):
    monkeypatch.setattr(runtime, "_MAX_QUEUED_BYTES", 5_000)
    app = client()
    app.ask("first")
    runtime.flush_all()
    other = sqlite3.connect(".evalship/traces.db", isolation_level=None)
    other.execute("BEGIN IMMEDIATE")
    for _ in range(99):
        app.ask("hello")
    other.close()

    found = failures().json
    assert found["requests"] + found["dropped"] == 100 and found["dropped"] > 50


@pytest.fixture
def short_queue(monkeypatch):
    """One long prompt puts the writer behind, and three do not fit."""
    monkeypatch.setattr(runtime, "_BATCH_SECONDS", 5)
    monkeypatch.setattr(runtime, "_BEHIND_BYTES", 10_000)
    monkeypatch.setattr(runtime, "_MAX_QUEUED_BYTES", 100_000)
    monkeypatch.setattr(runtime, "_CATCH_UP_SECONDS", 30)


@pytest.mark.parametrize("source", ["production", "eval"])
def test_requests_wait_for_a_long_queue_so_that_no_trace_is_dropped(client, short_queue, source):
    app, before = client(), tracing.dropped()
    app = app.for_request({"x-evalship-eval": "1"} if source == "eval" else {})
    for number in range(10):
        app.ask(f"{number} {'word ' * 4000}")
    app.flush()
    assert tracing.dropped() == before


@pytest.mark.sqlite
def test_only_one_request_waits_for_a_store_that_is_stuck(client, short_queue, monkeypatch):
    waits = []

    async def catch_up(batches, wait=runtime.Batches.catch_up):
        await wait(batches)
        waits.append(batches.queued_bytes)

    app = client()
    app.ask("first")
    app.flush()
    monkeypatch.setattr(runtime, "_CATCH_UP_SECONDS", 0.2)
    monkeypatch.setattr(runtime.Batches, "catch_up", catch_up)
    with closing(sqlite3.connect(".evalship/traces.db", isolation_level=None)) as other:
        other.execute("BEGIN IMMEDIATE")
        replies = [app.ask(f"{number} {'word ' * 4000}") for number in range(10)]
    app.flush()

    assert {reply.outcome for reply in replies} == {"ok"}
    assert len([left for left in waits if left]) == 1


@pytest.mark.sqlite
def test_a_store_from_a_newer_version_is_refused(client, traces, cli):
    client().ask("hello")
    traces()
    with sqlite3.connect(".evalship/traces.db") as db:
        db.execute("PRAGMA user_version = 99")
    db.close()

    ran = subprocess.run([sys.executable, "-m", "evalship", "traces"], capture_output=True)
    assert ran.returncode == 2 and b"newer evalship" in ran.stderr
