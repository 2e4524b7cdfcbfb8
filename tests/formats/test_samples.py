"""What earlier versions stored still opens. `record.py` made the samples: never edit them."""

import json
import shutil
import sqlite3
import time
from contextlib import closing
from pathlib import Path

import openpyxl
import pytest

import evalship

SUITE = "evals/shop.eval.yaml"
SAMPLES = sorted(Path(__file__).with_name("samples").iterdir())


@pytest.fixture(autouse=True, params=SAMPLES, ids=lambda folder: folder.name)
def sample(request, project, server, monkeypatch):
    """The sample as a project, a minute after it was recorded."""
    shutil.copytree(request.param, project, dirs_exist_ok=True)
    monkeypatch.setenv("EVALSHIP_HOME", "home")
    for dump in project.glob("home/*.sql"):
        with closing(sqlite3.connect(dump.with_suffix(".db"))) as db:
            db.executescript(dump.read_text(encoding="utf-8"))
    clock = time.time
    age = clock() - stored("traces.json")["traces"][0]["started"]
    monkeypatch.setattr(time, "time", lambda: clock() - age + 60)
    server.reply = lambda call: "PASS" if call.body["model"] == "judge" else "billing"


def stored(name):
    return json.loads(Path(name).read_bytes())


def test_a_baseline_still_gates(cli):
    gate = cli("gate", "--json", "-").suite["gate"]
    assert (gate["verdict"], gate["broke"], gate["fixed"]) == ("regression", ["late"], ["twice"])


def test_labels_still_score_a_judge(cli):
    [judge] = cli("audit", SUITE, "--json", "-").json["judges"]
    assert (judge["labelled"], judge["agreement"], judge["false_pass"]) == (2, 0.5, 1)


def test_a_run_still_says_what_failed(cli):
    assert [case["id"] for case in cli("run", "--failed", "--json", "-").suite["cases"]] == [
        "twice"
    ]


def test_results_still_compare(cli):
    cli("run", "--no-cache", "--json", "new.json")
    [found] = cli("compare", "results.json", "new.json", "--json", "-").json["comparisons"]
    assert (found["broke"], found["fixed"]) == (["late"], ["twice"])


def test_traces_still_hold_all_that_they_did(cli):
    found = cli("traces", "--json", "-").json["traces"]
    for now, then in zip(found, stored("traces.json")["traces"], strict=True):
        assert {key: now[key] for key in then} == then
    assert [trace["input"] for trace in found] == ["Where is my parcel?", "Refund [email]"]


def test_exported_traces_still_become_cases(cli):
    assert cli("promote", "--from", "traces.json", "--to", SUITE, "--expect", "billing").code == 0
    assert cli("run", "--json", "-").suite["total"] == 4


def test_a_cached_reply_is_still_served(cli, monkeypatch):
    with monkeypatch.context() as patch:  # A key covers the server's address, which is new.
        patch.setenv("EVALSHIP_HOME", "elsewhere")
        key = evalship.Client.from_suite(SUITE).ask("Where is my parcel?").cache_key
    with closing(sqlite3.connect("home/cache.db")) as db, db:
        db.execute("UPDATE replies SET key = ? WHERE length(value)", [key])
    assert cli("cache", "stats", "--json", "-").json["entries"] == 1
    reply = evalship.Client.from_suite(SUITE).ask("Where is my parcel?")
    assert (reply.text, reply.cached) == ("delivery", True)


def test_the_semantic_caches_questions_are_still_found(cli):
    assert cli("cache", "clear", "--json", "-").json["questions"] == 2


def test_a_review_still_has_its_queue(cli):
    if not Path("home/review.db").exists():
        pytest.skip("this version had no review")
    assert cli("review", SUITE, "--sheet", "sheet.xlsx").code == 0
    rows = list(openpyxl.load_workbook("sheet.xlsx").worksheets[0].values)
    assert [row[1:3] for row in rows[1:]] == [("My card was declined", "billing")]
