"""What is particular to a shared store. The other tests of traces run on both engines."""

import json
import os
import random
import sqlite3
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import pytest

import evalship
from evalship.tracing.retention import erase_traces
from evalship.tracing.store import open_store
from postgres import PASSWORD

VARIABLE = "EVALSHIP_TRACES_URL"
NOWHERE = f"postgresql://app:{PASSWORD}@127.0.0.1:%d/traces"
SUITE = """
model: openai:small
prompt: "{{ input }}"
cases: [{input: hello, expect: ok}]
trace: {url: "%s"}
"""
REPLICA = """
import sys, time
from pathlib import Path
from evalship.core.reply import Reply
from evalship.core.request import Request
from evalship.core.runtime import flush_all
from evalship.core.scope import Scope
from evalship.core.settings import TraceSettings
from evalship.core.steps import Step
from evalship.tracing import Tracer, dropped

me, tracer = int(sys.argv[1]), Tracer("a", TraceSettings(), Path())
print(flush=True), input()
for turn in range(10):
    reply = Reply.begin()
    reply.outcome = "ok"
    tracer.record(Request({}, ["Shared by all. " * 200, f"{me} {turn}"]), reply)
    flush_all()
    for trace in "abc"[:: 1 if me % 2 else -1]:
        step = Step(f"{me * 100 + turn:016x}", time.time(), "tool", "look", "f" * 16)
        step.outcome, step.input = "ok", "Shared by all. " * 200
        tracer.record_steps([step], Scope(trace=trace * 32))
    flush_all()
    tracer.flags.add("a" * 32, "wrong")
sys.exit(dropped())
"""
FORKS = """
import os, sys
if sys.argv[1] == "gevent first":
    from gevent import monkey; monkey.patch_all()
import evalship
from evalship.core.runtime import flush_all
app = evalship.Client("openai:small", cache={"mode": "off"})
ask = lambda text: app.flag(app.ask(text).request_id)
ask("parent")
if not os.fork():
    if "gevent" in sys.argv[1]:
        from gevent import joinall, monkey, spawn
        monkey.is_module_patched("threading") or monkey.patch_all()
        joinall([spawn(ask, "child") for _ in range(9)], raise_error=True)
    else:
        for _ in range(9):
            ask("child")
    flush_all()
    os._exit(0)
assert os.wait()[1] == 0
ask("parent")
"""


def everything(project):
    return b"".join(path.read_bytes() for path in project.rglob("*") if path.is_file())


@pytest.mark.real
def test_replicas_start_together_and_write_to_the_same_traces(postgres, traces):
    replicas = []
    for me in range(1, 5):
        command, home = [sys.executable, "-c", REPLICA, str(me)], {"EVALSHIP_HOME": f"home{me}"}
        replicas.append(subprocess.Popen(command, stdin=-1, stdout=-1, env=os.environ | home))
    for replica in replicas:
        replica.stdout.readline()
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda it: it.communicate(b"\n", timeout=100), replicas))

    assert [it.returncode for it in replicas] == [0] * 4
    found = traces()
    lone = {it["input"][1] for it in found if not it["trace_id"]}
    assert lone == {f"{me} {turn}" for me in range(1, 5) for turn in range(10)}
    trees = {it["trace_id"][0]: it for it in found if it["trace_id"]}
    assert len(found) == 43 and trees["a"]["flagged"]
    for tree in trees.values():
        assert [step["input"] for step in tree["steps"]] == ["Shared by all. " * 200] * 40
    assert postgres.sql("SELECT sum(deadlocks) FROM pg_stat_database") == [(0,)]


@pytest.mark.real
@pytest.mark.parametrize("way", ["threads", "gevent first", "gevent in the child"])
def test_a_child_and_its_greenlets_have_connections_of_their_own(postgres, server, traces, way):
    subprocess.run([sys.executable, "-c", FORKS, way], check=True, timeout=100)
    assert sorted(it["input"] for it in traces("--flagged")) == ["child"] * 9 + ["parent"] * 2


@pytest.mark.real
def test_a_connection_that_a_restart_closed_is_opened_again(postgres, client, traces):
    client().ask("before")
    assert len(traces()) == 1
    postgres.stop(), postgres.start()
    assert len(traces()) == 1


def test_odd_characters_lose_no_trace(engine, client, fail, traces):
    odd = "a\0b ' ? % \\u0000 $1"
    with evalship.step(odd, kind="tool", user="\ud800", session=odd):
        client(name="s\0").ask(odd)
    app = client(name="s\0")
    app.flag(app.ask(odd * 500).request_id, f"{odd}\udc00")
    fail(app, "\ud800")

    _, lone, tree = traces()
    assert (lone["input"], lone["note"], tree["messages"][0]["content"]) == (
        odd * 500,
        f"{odd}?",
        odd,
    )
    assert traces("--user", "\ud800") == traces("--session", odd) == [tree]
    assert traces("--search", odd.upper()[:8]) == [lone, tree]
    assert len(traces("--suite", "s\0")) == 3 and traces("--search", "\udc00\udc00") == []


def test_an_erased_trace_leaves_no_text_and_takes_no_other(engine, client, traces, disk):
    chance, app, shared = random.Random(0), client(), "Shared by all. " * 200
    for number in range(40):
        user = chance.choice(["zebra", "horse"])
        text = [chance.choice(["", shared]), f"{user} {number} " * chance.choice([1, 30])]
        if number % 3:
            reply = app.ask(json.dumps(text))
        else:
            with evalship.step("run"):
                reply = app.ask([{"role": "user", "content": one} for one in text])
        if number % 4 == 0:
            app.flag(reply.request_id, user)
    horses, zebras = traces("--search", "horse"), traces("--search", "zebra")

    erase_traces(open_store(), [it["request_id"] for it in zebras])
    assert zebras and traces() == horses and b"zebra" not in disk()


@pytest.mark.real
def test_commands_find_a_suites_url_and_evals_keep_out_of_it(
    postgres, server, write, cli, traces, monkeypatch
):
    monkeypatch.delenv(VARIABLE)
    monkeypatch.setenv("DATABASE", postgres.url)
    write("evals/base.yaml", SUITE % "${DATABASE}")
    suite = write("evals/shop.eval.yaml", "extends: base.yaml")
    write(
        "evals/app.py",
        f"import evalship\napp = evalship.Client.from_suite({str(suite)!r})\n"
        "answer = evalship.step('run')(lambda text: app.ask(text).text)",
    )
    write(
        "evals/app.eval.yaml",
        "{target: {python: 'app.py:answer'}, cases: [{input: a, expect: ok}]}",
    )
    assert cli("run").code == 0
    reply = evalship.Client.from_suite(suite).ask("a question")

    assert [it["request_id"] for it in traces()] == [reply.request_id]
    assert postgres.sql("SELECT source FROM traces") == [("production",)]
    of_eval, _ = traces("--evals")
    assert traces(of_eval["request_id"]) == [of_eval]
    write("evals/more.eval.yaml", "{model: 'openai:small', cases: more.jsonl}")
    write("evals/more.jsonl", [{"input": "hello", "expect": "ok"}])
    ran = cli("promote", reply.request_id, "--to", "evals/more.eval.yaml", "--expect", "yes")
    assert ran.code == 0 and "a question" in Path("evals/more.jsonl").read_text()

    write("evals/zoo.eval.yaml", SUITE % (NOWHERE % 1))
    ran = cli("traces")
    assert ran.code == 2 and "zoo.eval.yaml:4: its trace.url differs" in ran.err
    assert len(traces("--suite", "shop")) == 1 and traces("--suite", "more") == []
    assert "Queued 1 distinct request" in cli("review", str(suite), "--traces", "1d").out


def test_a_laptop_needs_no_database(project, server, write, cli, traces, free_port, caplog):
    suite = write("evals/shop.eval.yaml", SUITE % (NOWHERE % free_port()))
    ran = cli("baseline"), cli("gate", "--json", "a.json", "--html", "a.html")
    assert [it.code for it in ran] == [0, 0] and traces("--evals") and not caplog.text
    suite.write_text(SUITE % "${PRODUCTION_DATABASE}")
    assert PASSWORD.encode() not in everything(project)

    evalship.Client.from_suite(suite).ask("hi")
    assert len(traces()) == 1 and "PRODUCTION_DATABASE is not set" in caplog.text


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        (NOWHERE, "cannot use postgresql://127.0.0.1:%d/traces: Connection refused."),
        (f"mysql://app:{PASSWORD}@127.0.0.1:%d/traces", "must look like"),
        (f"host=127.0.0.1 port=%d password={PASSWORD}", "must look like"),
        (f"postgresql://app:a@{PASSWORD}@127.0.0.1:%d/traces", "write @ as %%40"),
        (f"postgresql://app:a/{PASSWORD}@127.0.0.1:%d/traces", "write @ as %%40"),
        (f"postgresql://app:%%zz{PASSWORD}@127.0.0.1:%d/traces", "not a URL that"),
        (f"postgresql://127.0.0.1:{PASSWORD}/%d", "not a URL that"),
        (f"{NOWHERE}?sslmod=require", "not a URL that"),
    ],
)
def test_a_wrong_url_gets_a_message_without_its_password(cli, monkeypatch, free_port, url, cause):
    port = free_port()
    monkeypatch.setenv(VARIABLE, url % port)
    monkeypatch.setenv("EVALSHIP_DEBUG", "1")
    ran = cli("traces")
    assert ran.code == 2 and cause.replace("%d", str(port)).replace("%%", "%") in ran.err
    assert PASSWORD not in ran.err


def test_a_url_in_the_wrong_place_is_not_quoted(cli, write):
    write("evals/a.eval.yaml", f"model: openai:small\ntrace: {NOWHERE % 1}")
    assert 'must be a mapping, not "postgresql://...".' in cli("run").err


def test_a_missing_extra_says_how_to_install_it(cli, monkeypatch):
    monkeypatch.setenv(VARIABLE, NOWHERE % 1)
    monkeypatch.setitem(sys.modules, "psycopg", None)
    assert 'needs the "postgres" extra' in cli("failures").err


@pytest.mark.real
def test_a_database_that_cannot_be_used_says_why(postgres, client, cli, traces, monkeypatch):
    def error(url):
        monkeypatch.setenv(VARIABLE, url)
        ran = cli("traces")
        assert ran.code == 2 and ran.err.count("\n") == 1 and PASSWORD not in ran.err
        return ran.err

    url, limited = postgres.url, postgres.url.replace("postgres:", "app:")
    assert "password authentication failed" in error(url.replace(PASSWORD, PASSWORD + "x"))
    assert "does not exist" in error(url + "x")
    postgres.sql(f"CREATE ROLE app LOGIN PASSWORD '{PASSWORD}'")
    assert 'must own the schema "evalship"' in error(limited)
    postgres.sql("CREATE TABLE public.traces (); CREATE SCHEMA evalship AUTHORIZATION app")
    client().ask("hi")
    assert len(traces()) == 1
    postgres.sql("UPDATE format SET version = 99")
    assert "newer evalship (format 99)" in error(url)
    assert "LATIN1" in error(postgres.database("ENCODING LATIN1 TEMPLATE template0"))


@pytest.mark.real
def test_a_role_that_only_reads_can_read(postgres, client, traces, monkeypatch, wait_days):
    client().ask("hi")
    found = traces()
    postgres.sql(f"CREATE ROLE reader LOGIN PASSWORD '{PASSWORD}' IN ROLE pg_read_all_data")
    monkeypatch.setenv(VARIABLE, postgres.url.replace("postgres:", "reader:"))
    assert traces() == found


@pytest.mark.real
def test_files_are_copied_in_whole_and_once(postgres, client, cli, traces, monkeypatch):
    monkeypatch.delenv(VARIABLE)
    before = []
    for home in "ab":
        monkeypatch.setenv("EVALSHIP_HOME", home)
        app = client()
        app.flag(app.ask("A long one. " * 300).request_id, "wrong")
        with evalship.step("support", user="pat@example.org"):
            app.ask(f"short {home}")
        before = traces() + before
    monkeypatch.setenv(VARIABLE, postgres.url)

    assert [cli("import", "traces", f"{it}/traces.db").out[:9] for it in "aba"] == [
        f"Copied {count} " for count in (2, 2, 0)
    ]
    assert traces() == before
    with evalship.step("support", user="pat@example.org"):
        client().ask("new")
    new, _, first = found = traces("--user", "pat@example.org")
    assert new["user"] == first["user"]
    erase_traces(open_store(), [it["request_id"] for it in found])
    cli("import", "traces", "a/traces.db")
    assert traces("--user", "pat@example.org") == []


@pytest.mark.real
@pytest.mark.parametrize("format", ["1", "2"])
def test_an_older_file_is_copied_and_left_as_it_is(postgres, cli, traces, wait_days, format):
    sample = Path(__file__).parents[1] / "formats/samples" / format
    then = json.loads((sample / "traces.json").read_bytes())["traces"]
    wait_days((then[0]["started"] - time.time()) / 86400 + 0.001)
    with closing(sqlite3.connect("old.db")) as db:
        db.executescript((sample / "home/traces.sql").read_text(encoding="utf-8"))
    file = Path("old.db").read_bytes()

    assert [cli("import", "traces", "old.db").code for _ in range(2)] == [0, 0]
    assert [{key: now[key] for key in then[0]} for now in traces()] == then
    assert Path("old.db").read_bytes() == file


def test_a_copy_needs_a_database_and_a_file_of_traces(cli, write, monkeypatch):
    write("notes.db", "not a database" * 99)
    assert "Set EVALSHIP_TRACES_URL" in cli("import", "traces", "notes.db").err
    monkeypatch.setenv(VARIABLE, NOWHERE % 1)
    assert "notes.db: cannot read traces from it" in cli("import", "traces", "notes.db").err
    assert "no such file" in cli("import", "traces", "other.db").err
