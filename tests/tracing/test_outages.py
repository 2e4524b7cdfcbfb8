"""A client whose PostgreSQL is down, silent, or cut off in the middle of a commit."""

import os
import subprocess
import sys

import pytest

import evalship
from evalship import tracing
from proxy import proxy
from scripted import chat

__all__ = ["proxy"]
pytestmark = pytest.mark.real

JUDGE = {"name": "true", "question": "Is it true?", "model": "openai:judge", "sample": 1}
USER = "pat@example.org"


@pytest.fixture
def app(client, proxy, monkeypatch):
    """Makes a client that goes through the proxy. Commands read the database directly."""

    def app(**keys):
        with monkeypatch.context() as patch:
            patch.setenv("EVALSHIP_TRACES_URL", proxy.url)
            return client(**keys)

    return app


def test_traces_wait_out_a_restart(postgres, client, traces, until, caplog):
    app = client()
    asked = [app.ask("before").request_id]
    app.flush()
    postgres.stop()
    try:
        asked += [app.ask(str(n)).request_id for n in range(10)]
        until(lambda: tracing.store_is_down() and tracing.waiting() == 10)
        with pytest.raises(evalship.EvalshipError, match="cannot use"):
            app.flag(asked[0])
    finally:
        postgres.start()
    app.flag(asked[-1])
    assert sorted(trace["request_id"] for trace in traces()) == sorted(asked)
    assert (caplog.text.count("is down"), caplog.text.count("is back")) == (1, 1)


def test_a_flush_meanwhile_saves_verdicts_on_disk(app, proxy, server, postgres, project, until):
    server.reply = lambda call: chat("FAIL" if call.body["model"] == "judge" else "ok")
    proxy.mode = "refuses"
    client = app(judges=[JUDGE])
    client.ask("hello")
    client.flush()
    assert tracing.waiting() == 0 and list(project.glob(".evalship/*.batches"))

    proxy.acks_to_lose, proxy.mode = 1, "up"
    until(lambda: not (tracing.store_is_down() or list(project.glob(".evalship/*.batches"))))
    judged = "SELECT judged, judge_unpriced FROM traces WHERE source = 'production'"
    assert postgres.sql(judged) == [(0, 1)]


def test_what_does_not_fit_is_counted_once(app, proxy, failures, until, monkeypatch):
    monkeypatch.setattr("evalship.tracing.outbox._MOST_BYTES", 1)
    client, before = app(), tracing.dropped()
    client.ask("first")
    client.flush()
    proxy.mode = "refuses"
    for count in range(1, 5):
        client.ask("hello")
        until(lambda count=count: tracing.waiting() + tracing.dropped() - before == count)
    proxy.acks_to_lose, proxy.mode = 3, "up"
    until(lambda: not (tracing.store_is_down() or proxy.acks_to_lose))
    found = failures().json
    assert (found["requests"], found["dropped"], tracing.dropped() - before) == (2, 3, 3)


def test_a_commit_that_is_not_acknowledged_counts_once(app, proxy, server, postgres, until):
    server.reply = lambda call: chat("FAIL" if call.body["model"] == "judge" else "ok")
    client = app(judges=[JUDGE])
    client.ask("first")
    client.flush()
    for lost in (1, 2, 3):
        proxy.acks_to_lose = lost
        client.ask(str(lost))
        client.flush()
        until(lambda: not (proxy.acks_to_lose or tracing.store_is_down()))
    client.flush()
    judged = "SELECT judged, judge_unpriced FROM traces WHERE source = 'production'"
    assert postgres.sql(judged) == [(0, 1)] * 4


def test_a_connection_that_falls_silent_is_replaced(app, proxy, traces, until, monkeypatch):
    monkeypatch.setattr("evalship.tracing.postgres._WRITE_SECONDS", 3)
    client = app()
    client.ask("before")
    client.flush()
    proxy.mode = "hangs"
    client.ask("during")
    with pytest.raises(evalship.EvalshipError, match="does not answer"):
        client.flag("0" * 24)
    if not (child := os.fork()):  # It must not wait for the thread that hangs.
        os._exit(0)
    os.waitpid(child, 0)
    proxy.mode = "up"
    until(lambda: len(traces()) == 2 and not tracing.store_is_down())


ASK = f"with evalship.step('chat', user={USER!r}): evalship.Client('openai:m', **keys).ask('hello')"
FORK = f"if os.fork(): exit(os.wait()[1])\n{ASK}\nos._exit(0)"
SCRIPTS = {
    "exit": f"keys = {{}}\n{ASK}",
    "fork": f"keys = {{}}\n{FORK}",
    "fork that masks": f"keys = {{'trace': {{'redact': [{{'python': 'own.py:mask'}}]}}}}\n{FORK}",
}


@pytest.mark.parametrize("mode", ["refuses", "hangs"])
@pytest.mark.parametrize("script", SCRIPTS.values(), ids=SCRIPTS)
def test_a_process_that_ends_meanwhile_leaves_its_traces_to_the_next(
    server, proxy, traces, project, write, monkeypatch, mode, script
):
    write("own.py", "def mask(text): return text")
    monkeypatch.setenv("EVALSHIP_TRACES_URL", proxy.url)
    proxy.mode = mode
    command = [sys.executable, "-c", f"import os, evalship\n{script}"]
    ran = subprocess.run(command, capture_output=True, check=True, timeout=60)
    kept = b"".join(path.read_bytes() for path in project.glob(".evalship/traces*"))
    assert b"hello" in kept and USER.encode() not in kept
    assert proxy.password.encode() not in ran.stderr + kept

    proxy.mode = "up"
    assert [trace["input"] for trace in traces("--user", USER)] == ["hello"]
