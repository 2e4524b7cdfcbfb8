import random
import re
import time
from pathlib import Path

import pytest

from evalship.core.reply import Reply
from evalship.core.request import Request
from evalship.core.runtime import flush_all
from evalship.core.settings import TraceSettings
from evalship.core.store import bytes_used
from evalship.tracing import Tracer
from evalship.tracing.store import open_store
from scripted import error

pytestmark = pytest.mark.usefixtures("engine")


def record(tracer, text, outcome="ok"):
    reply = Reply.begin()
    reply.outcome = outcome
    tracer.record(Request({}, text), reply)


def test_text_of_a_success_goes_after_three_days_and_a_trace_after_thirty(
    server, client, fail, traces, disk, wait_days
):
    server.script(error(400))
    app = client()
    fail(app, "a failure")
    app.ask("a success")
    app.flag(app.ask("a wrong answer").request_id)

    wait_days(2.9)
    assert {it["input"] for it in traces()} == {"a failure", "a success", "a wrong answer"}
    wait_days(0.2)
    app.ask("later")
    assert b"a success" not in disk()
    assert {it["input"] for it in traces()} == {"a failure", None, "a wrong answer", "later"}
    wait_days(28)
    assert len(traces()) == 1
    assert b"a failure" not in disk() and b"a wrong answer" not in disk()


def test_keep_text_sets_how_long_a_success_has_text(client, traces, wait_days):
    for days in (0.5, 10, 90):
        client(trace={"keep_text": days}).ask(f"for {days}")

    wait_days(1)
    assert [trace["input"] for trace in traces()] == ["for 90", "for 10", None]
    wait_days(11)
    assert [trace["input"] for trace in traces()] == ["for 90", None, None]
    wait_days(31)
    assert traces() == []


def test_each_suite_keeps_its_traces_for_its_own_time(client, traces, wait_days):
    for name, keep in (("long", 90), ("short", 1)):
        client(name=name, trace={"keep": keep}).ask("hello")
    wait_days(2)
    assert [trace["suite"] for trace in traces()] == ["long"]
    wait_days(60)
    assert [trace["suite"] for trace in traces()] == ["long"]


def test_no_copy_of_erased_text_is_left_between_the_rows_that_stay(traces, disk, wait_days):
    chance = random.Random(0)
    tracers = {days: Tracer("a", TraceSettings(keep=days), Path()) for days in (1, 2, 4, 8)}
    for _ in range(12):
        for days, tracer in tracers.items():
            for _ in range(chance.randrange(150)):
                words = chance.choice((2, 20, 40, 900))
                record(tracer, f"<{days} days> " * words, "timeout")
        for tracer in tracers.values():
            tracer._batches.flush()
    wait_days(0.5)

    for days, left in ((1, b"248"), (1, b"48"), (2, b"8"), (4, b"")):
        wait_days(days)
        traces("--limit", 1)
        assert set(b"".join(re.findall(rb"<(\d) days>", disk()))) == set(left)


@pytest.mark.sqlite
def test_a_full_store_gives_up_the_text_of_old_successes_first(traces, project, monkeypatch):
    with open_store() as db:
        most = bytes_used(db) + 900_000
    monkeypatch.setattr("evalship.tracing.retention._MOST_BYTES", most)
    monkeypatch.setattr("evalship.tracing.retention._ROWS_A_STEP", 10)
    tracer = Tracer("a", TraceSettings(), Path())
    record(tracer, "the first failure", "timeout")
    time.sleep(0.002)  # Ids sort by the millisecond.
    for batch in range(12):
        for number in range(25):
            record(tracer, ["Shared by all. " * 20, f"{batch}, {number}: " + "word " * 1000])
        flush_all()
        time.sleep(0.002)

    kept = traces()
    assert (project / ".evalship/traces.db").stat().st_size < most + 100_000
    assert len(kept) == 301 and kept[-1]["input"] == "the first failure"
    assert kept[0]["has_text"] and not kept[-2]["has_text"]
    assert [it["input"][0] for it in kept[:100]] == ["Shared by all. " * 20] * 100
