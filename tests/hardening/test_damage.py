"""Stored files that are garbage, or that a newer version wrote."""

import random
import re
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

import evalship
from evalship.core.runtime import flush_all

SUITE = "evals/a.eval.yaml"
READERS = {
    "home/cache.db": "cache stats",
    "home/traces.db": "failures",
    "home/runs/*/*.json": "run --failed",
    "evals/a.baseline.json": "gate",
    "evals/a.audit.jsonl": "run",
    "report.json": "compare report.json report.json",
    "traces.json": f"promote --from traces.json --to {SUITE}",
}


def execute(path, statement):
    with closing(sqlite3.connect(path)) as db, db:
        db.execute(statement)


def garbage(path):
    path.write_bytes(random.Random(1).randbytes(5000))


def nested(path):
    path.write_bytes(b'{"format":1,"x":' + b"[" * 50_000 + b"\n")


def newer(path):
    if path.suffix == ".db":
        execute(path, "PRAGMA user_version = 99")
    else:
        path.write_bytes(re.sub(rb'"format":\d+', b'"format":99', path.read_bytes()))


@pytest.mark.parametrize("damage", [garbage, nested, newer])
def test_a_file_that_cannot_be_read_is_named_and_left_alone(home, cli, server, damage):
    for pattern, command in READERS.items():
        sound = {path: path.read_bytes() for path in Path().glob(pattern)}
        for path in sound:
            damage(path)
        damaged = {path: path.read_bytes() for path in sound}

        ran = cli(*command.split())
        assert (ran.code, server.calls, ran.err.count("\n")) == (2, [], 1)
        assert any(path.name in ran.err for path in sound)
        assert ("newer evalship" in ran.err) == (damage is newer)
        for path, content in sound.items():
            assert path.read_bytes() == damaged[path]
            path.write_bytes(content)


def test_damaged_stores_cost_no_result_and_say_what_to_do(home, cli, caplog):
    garbage(home / "cache.db"), garbage(home / "traces.db")
    assert cli("run", "--json", "-").suite["passed"] == 3
    assert "evalship cache clear" in caplog.text
    assert "Move it away" in caplog.text


@pytest.mark.parametrize(
    "change", ["value = CAST(replace(value, 'five', 'nine') AS BLOB)", "expires = 'soon'"]
)
def test_a_cached_reply_that_changed_on_disk_is_a_miss(server, change):
    server.reply = "It takes five days."
    client = evalship.Client("openai:m")
    client.ask("When?")
    flush_all()
    execute(".evalship/cache.db", f"UPDATE replies SET {change}")
    reply = client.ask("When?")
    assert (reply.text, reply.cached) == ("It takes five days.", False)


def test_a_damaged_trace_does_not_hide_the_others(server, cli):
    client = evalship.Client("openai:m")
    lost, _ = client.ask("first"), client.ask("second")
    flush_all()
    execute(".evalship/traces.db", f"UPDATE traces SET detail = 7 WHERE id = '{lost.request_id}'")
    assert {t["input"] for t in cli("traces", "--json", "-").json["traces"]} == {None, "second"}
    assert "damaged" in cli("traces", lost.request_id).out


@pytest.mark.parametrize("again", ["--failed", "--resume"])
def test_a_damaged_result_is_run_again_but_not_those_after_it(write, server, cli, again):
    server.reply = lambda call: call.text
    cases = [{"input": text, "expect": "right"} for text in ("wrong", "right", "Right", "last")]
    model = {"id": "openai:m", "price": {"input": 1000, "output": 0}}  # A cent a call.
    write(SUITE, {"model": model, "cases": cases, "cache": "off", "concurrency": 1})
    cli("run", "--max-cost", "0.035")
    [journal] = Path().glob(".evalship/runs/*/*.jsonl")
    journal.write_bytes(b"\0" * 20 + journal.read_bytes()[20:])

    assert cli("run", again).code == 1
    assert [call.text for call in server.calls[3:]] == ["wrong", "last"]
