"""Killed writers, full disks, homes that cannot be written, and many processes at once."""

import json
import signal
import subprocess
from pathlib import Path

import pytest

from scripted import chat

SUITE = "evals/a.eval.yaml"
PROMOTE = f"promote --from traces.json --to {SUITE} --expect PASS"
WRITES = {
    "evals/a.baseline.json": "baseline --runs 6",
    "evals/a.audit.jsonl": f"audit {SUITE} --labels more.csv",
    "evals/cases.csv": PROMOTE,
    "report.json": "run --json report.json",
}
FULL = "resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))"
KILL_AT_RENAME = """
sys.addaudithook(
    lambda event, args: event == "os.rename" and str(args[1]).endswith({!r}) and os.kill(me, 9)
)
me = os.getpid()
"""
KILL_AT_COMMIT = """
import sqlite3

def connect(path, connect=sqlite3.connect, **options):
    db = connect(path, **options)
    if path.name == {!r}:
        db.set_trace_callback(
            lambda sql: sql == "COMMIT" and db.total_changes and os.kill(os.getpid(), 9)
        )
    return db

sqlite3.connect = connect
"""


@pytest.mark.parametrize(("file", "command"), WRITES.items())
def test_a_file_is_replaced_whole_or_not_at_all(feature, finish, write, cli, file, command):
    write("more.csv", "input,output,label\ne,f,PASS\n")
    before = Path(file).read_bytes()

    killed = finish(command, KILL_AT_RENAME.format(file))
    assert (killed.returncode, Path(file).read_bytes()) == (-signal.SIGKILL, before)

    full = finish(command, FULL)
    assert (full.returncode, Path(file).read_bytes()) == (2, before)
    assert f"{file}: " in full.err

    assert cli(*command.split()).code == 0
    assert Path(file).read_bytes() != before


@pytest.mark.parametrize("store", ["cache.db", "traces.db"])
def test_a_kill_inside_a_transaction_leaves_the_store_sound(feature, finish, cli, server, store):
    killed = finish("run --repeat 3", KILL_AT_COMMIT.format(store))
    assert killed.returncode == -signal.SIGKILL
    server.calls.clear()
    ran = finish("run")
    assert (ran.returncode, ran.err, server.calls) == (0, "", [])
    assert [trace["input"] for trace in cli("traces", "--json", "-").json["traces"]] == ["new"]


def test_a_home_begun_on_a_full_disk_is_ignored_by_git_afterwards(feature, finish, monkeypatch):
    monkeypatch.setenv("EVALSHIP_HOME", "state")
    full = finish("gate", FULL)
    assert (full.returncode, "not being saved" in full.err) == (0, True)
    assert finish("gate").err == ""
    assert Path("state/.gitignore").read_text() == "*\n"


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="It writes to /dev/full.")
@pytest.mark.parametrize("command", ["run", "run --json -"])
def test_output_that_is_lost_is_an_error_but_no_regression(feature, finish, command):
    with Path("/dev/full").open("wb") as full:
        ran = finish(command, stdout=full)
    assert (ran.returncode, "No space left on device" in ran.err) == (3, True)


@pytest.mark.parametrize("mode", ["a-w", "a-rwx"], ids=["read-only", "another user's"])
def test_a_home_that_is_closed_to_us_costs_no_result(home, finish, server, unprivileged, mode):
    subprocess.run(["chmod", mode, *home.rglob("*.db*"), *home.glob("runs/*"), home], check=True)
    try:
        gate = finish("gate --json -", through=unprivileged)
        report = finish(f"run --json {home}/report.json", through=unprivileged)
        clear = finish("cache clear", through=unprivileged)
    finally:
        subprocess.run(["chmod", "-R", "u+rwX", home], check=True)
    assert (gate.returncode, json.loads(gate.out)["suites"][0]["passed"]) == (0, 3)
    assert "this run is not being saved" in gate.err
    assert (report.returncode, len(server.calls)) == (2, 6)
    assert clear.returncode in (2, 3)
    assert "cache.db" in clear.err


def test_eight_processes_begin_one_home_and_lose_nothing(write, server, start, finish, cli):
    server.reply = lambda call: call.text
    cases = [{"input": str(n), "expect": str(n)} for n in range(100)]
    write(SUITE, {"model": "openai:m", "cases": cases})
    for ran in map(finish, [start("run --json -") for _ in range(8)]):
        assert (ran.returncode, ran.err.count("evalship:")) == (0, 0)
        outputs = [case["output"] for case in json.loads(ran.out)["suites"][0]["cases"]]
        assert outputs == [case["input"] for case in cases]
    assert cli("failures", "--evals", "--json", "-").json["requests"] == 800
    assert cli("cache", "stats", "--json", "-").json["entries"] == 100


def test_people_who_label_at_once_lose_no_label(feature, write, start, finish):
    slow_disk = "import time; os.fsync = lambda _: time.sleep(0.3)"
    for n in range(4):
        write(f"{n}.csv", f"input,output,label\nq{n},a{n},PASS\n")
    audits = [start(f"audit {SUITE} --labels {n}.csv", slow_disk) for n in range(4)]
    assert [finish(audit).returncode for audit in audits] == [0] * 4
    assert Path("evals/a.audit.jsonl").read_bytes().count(b"\n") == 2 + 4


def test_two_processes_may_resume_one_run(write, server, start, finish, cli):
    server.reply = lambda call: chat(call.text, delay=0.01)
    cases = [{"input": str(n), "expect": str(n)} for n in range(100)]
    model = {"id": "openai:m", "price": {"input": 1000, "output": 0}}
    write(SUITE, {"model": model, "cases": cases, "cache": "off", "concurrency": 1})
    assert cli("run", "--max-cost", "0.05").code == 3
    for ran in map(finish, [start("run --resume --json -") for _ in range(2)]):
        outputs = [case["output"] for case in json.loads(ran.out)["suites"][0]["cases"]]
        assert outputs == [case["input"] for case in cases]
