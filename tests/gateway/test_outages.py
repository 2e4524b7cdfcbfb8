"""Gateways that share a real PostgreSQL, which may be down or silent."""

import json
import subprocess
import sys
import time
from pathlib import Path

import pytest

from evalship.core.steps import new_id
from evalship.tracing.store import open_store
from proxy import proxy
from scripted import chat
from spanned import export, model_span
from traced import failures, traces

__all__ = ["failures", "proxy", "traces"]
pytestmark = pytest.mark.real

FLEET = Path(__file__).parents[2] / "benchmarks/fleet.py"
JSON = {"Content-Type": "application/json"}


@pytest.fixture
def replica(serve, write):
    write("evals/a.eval.yaml", "model: openai:m")
    return lambda name, *more, **env: serve(
        "--allow-model", "*", *more, env={"EVALSHIP_HOME": name, **env}
    )


@pytest.mark.parametrize("mode", ["refuses", "hangs"])
def test_a_gateway_starts_and_serves_without_its_database(replica, proxy, traces, mode):
    proxy.mode = mode
    door = replica("one", EVALSHIP_TRACES_URL=proxy.url)
    asked = [door.ask(str(n), "a", user="pat@example.org")["request-id"] for n in range(20)]
    flag = {"request_id": asked[0]}
    refusals = [door.post("/v1/flag", flag), door.post("/v1/traces", export(model_span()), JSON)]
    assert [answer.status for answer in refusals] == [503, 503]
    door.wait_for("is down")

    proxy.mode = "up"
    door.wait_for("is back")
    assert door.post("/v1/flag", flag).status == 200
    assert door.stop() == 0
    found = traces("--user", "pat@example.org")
    assert sorted(one["request_id"] for one in found) == sorted(asked)
    assert (door.printed.count("is down"), door.printed.count("is back")) == (1, 1)
    assert proxy.password not in door.printed + str([answer.raw for answer in refusals])


@pytest.mark.parametrize("model", ["a", "openai:m"], ids=["suite", "passed through"])
@pytest.mark.parametrize("id", ["header", "body"])
def test_any_replica_takes_a_flag_and_local_caches_follow(
    postgres, replica, server, traces, until, model, id
):
    one, other = replica("one"), replica("other")
    server.reply = chat("wrong")
    answer = one.ask("?", model, temperature=0)
    server.reply = "better"
    flag = {"request_id": answer["request-id"] if id == "header" else answer.json["id"]}
    assert other.post("/v1/flag", flag).json["request_id"] == answer["request-id"]
    assert [trace["output"] for trace in traces("--flagged")] == ["wrong"]
    until(lambda: one.ask("?", model, temperature=0).text == "better")


def test_a_replica_that_was_away_follows_old_flags_whatever_each_suites_ttl(
    postgres, replica, server, write, until
):
    write("evals/a.eval.yaml", {"model": "openai:m", "cache": {"ttl": 60}})
    write("evals/b.eval.yaml", {"model": "openai:m", "cache": {"ttl": 86400}})
    one, server.reply = replica("one"), "wrong"
    flag = {"request_id": one.ask("?", "b")["request-id"]}
    assert one.stop() == 0
    assert replica("other").post("/v1/flag", flag).status == 200
    with open_store(postgres.url) as db:
        db.execute("UPDATE rejections SET id = ?", (new_id(time.time() - 3600),))
    one, server.reply = replica("one"), "better"
    until(lambda: one.ask("?", "b").text == "better")


def test_a_flag_finds_the_database_that_a_suite_names(postgres, serve, write, monkeypatch):
    monkeypatch.delenv("EVALSHIP_TRACES_URL")
    write("evals/a.eval.yaml", {"model": "openai:m", "trace": {"url": postgres.url}})
    one, other = (serve("--allow-model", "*", env={"EVALSHIP_HOME": it}) for it in "12")
    assert other.post("/v1/flag", {"request_id": one.ask("?", "a").json["id"]}).status == 200
    assert other.post("/v1/flag", {"request_id": one.ask("?", "openai:m").json["id"]}).status == 200


def test_a_small_fleet_loses_a_replica_and_its_database(postgres, program):
    program("redis-server")
    options = ["--requests", "1500", "--down", "0.5", "--cost-requests", "0", "--runs", "60"]
    ran = subprocess.run([sys.executable, FLEET, *options], capture_output=True, timeout=300)
    assert ran.stdout, ran.stderr
    found = json.loads(ran.stdout)
    assert (found["answered"], found["failed"], found["flags_work"]) == (1504, 0, True)
    assert (found["dropped"], found["missing_of_living_replicas"]) == (0, 0)
    assert found["traced_but_not_answered"] <= found["cut_off_by_the_kill_and_sent_again"]
    assert found["said_down_and_back"] == [[1, 1], [1, 1]]
