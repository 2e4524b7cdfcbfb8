"""Promises that reach across several parts of the product."""

import json
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest

import evalship
from evalship.core.runtime import flush_all
from scripted import Response, chat

SUITE = "evals/a.eval.yaml"
CENT = {"input": 1000, "output": 0}  # For a call of the scripted model.


@pytest.mark.parametrize("check", ["equals", "contains", "number"])
def test_a_blank_output_matches_nothing(check):
    cases = [{"input": blank, "expect": "Lisbon 8"} for blank in ("", " \n")]
    assert evalship.evaluate(lambda text: text, cases, checks=[check]).score == 0


def test_a_blank_cell_in_a_checks_argument_is_refused_by_its_line(write, server, cli):
    write("evals/cases.csv", "input,city\na,Lisbon\nb,\n")
    write(
        SUITE, {"model": "openai:m", "cases": "cases.csv", "checks": [{"contains": "{{ city }}"}]}
    )
    ran = cli("run")
    assert (ran.code, server.calls) == (2, [])
    assert "cases.csv:3" in ran.err


@pytest.mark.parametrize("parts", [[60], [b" ", 0.05] * 1200], ids=["silent", "dripping"])
def test_a_last_case_that_hangs_times_out_and_the_run_reports(write, server, cli, parts):
    server.reply = lambda call: Response(parts) if call.text == "last" else "ok"
    cases = [{"input": text, "expect": "ok"} for text in ("first", "last")]
    write(SUITE, {"model": "openai:m", "cases": cases, "timeout": 1, "retries": 0})
    ran = cli("run", "--json", "-")
    assert [case["outcome"] for case in ran.suite["cases"]] == ["ok", "timeout"]
    assert (ran.code, ran.suite["complete"]) == (3, True)


def test_a_case_pays_for_its_escalation_and_its_judge_once(write, server, cli):
    replies = {"small": "dunno", "large": "yes", "judge": "PASS"}
    server.reply = lambda call: replies[call.body["model"]]
    suite = {
        "models": {name: {"id": f"openai:{name}", "price": CENT} for name in replies},
        "model": ["small", "large"],
        "cases": [{"input": "a"}],
        "checks": [{"one_of": ["yes"]}],
        "judges": [{"name": "polite", "question": "Is it polite?", "model": "judge"}],
    }
    write(SUITE, suite)
    costs = [cli("run", "--json", "-").suite["cost_usd"] for _ in range(2)]
    assert costs == [pytest.approx(0.03), 0]


def test_a_spending_limit_follows_a_free_model_to_a_paid_one(write, server, cli):
    server.reply = lambda call: chat("ok", "length" if call.body["model"] == "free" else "stop")
    prices = {"free": {"input": 0, "output": 0}, "paid": CENT}
    models = {name: {"id": f"openai:{name}", "price": price} for name, price in prices.items()}
    cases = [{"input": str(n), "expect": "ok"} for n in range(20)]
    write(SUITE, {"models": models, "model": ["free", "paid"], "cases": cases})
    ran = cli("run", "--max-cost", "0.055", "--json", "-")
    assert ran.code == 3
    assert 0 < sum(call.body["model"] == "paid" for call in server.calls) <= 5


def test_a_locked_store_of_traces_does_not_keep_a_script_alive(server):
    evalship.Client("openai:m").ask("first")
    flush_all()
    script = "import evalship; print(evalship.Client('openai:m').ask('second').text)"
    with closing(sqlite3.connect(".evalship/traces.db")) as db:
        db.execute("BEGIN IMMEDIATE")
        ran = subprocess.run([sys.executable, "-c", script], capture_output=True, timeout=60)
    assert (ran.returncode, ran.stdout.strip()) == (0, b"ok")
    assert b"traces are not being saved" in ran.stderr


def test_importing_every_name_changes_nothing_in_the_process():
    script = """if True:
        import asyncio, json, logging, os, sys, threading

        def state():
            hooks = logging.root.handlers, logging.root.level, sys.gettrace(), sys.excepthook
            return repr((hooks, asyncio.run, dict(os.environ), threading.enumerate()))

        before, reached = state(), []
        network = ("socket.connect", "socket.getaddrinfo")
        sys.addaudithook(lambda event, _: event in network and reached.append(event))
        from evalship import *
        print(json.dumps([state() == before, reached, "opentelemetry" in sys.modules]))
    """
    ran = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (json.loads(ran.stdout), ran.stderr) == ([True, [], False], "")
    assert list(Path().iterdir()) == []


@pytest.mark.parametrize(("mebibytes", "cached"), [(3.9, True), (4.1, False)])
def test_a_reply_too_large_to_cache_is_still_served(server, mebibytes, cached):
    server.reply = text = "x" * int(mebibytes * 2**20)  # An entry holds it twice.
    client = evalship.Client("openai:m")
    client.ask("a")
    reply = client.ask("a")
    assert (reply.text == text, reply.cached) == (True, cached)
