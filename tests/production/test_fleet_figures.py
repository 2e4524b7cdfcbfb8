"""Who asked and spent, and what `failures` says of trouble that fails no request."""

import functools
import random
import re
import subprocess
import sys
import time
from pathlib import Path

import pytest

import evalship
from evalship.core.reply import Attempt, Reply
from evalship.core.request import Request
from evalship.core.runtime import flush_all
from evalship.core.scope import Scope
from evalship.core.settings import TraceSettings
from evalship.core.steps import new_id
from evalship.tracing import Tracer
from evalship.tracing.load_errors import record_reload
from evalship.tracing.store import open_store, writing
from scripted import error

HOUR = 3600
PRICED = {"id": "openai:small", "price": {"input": 1e5, "output": 0}}


@pytest.fixture
def record(project):
    """Records a request that ended some hours ago, and returns its id."""

    def record(*attempts, hours=0.0, now=None, cache="off", **scope):
        started = (now or time.time()) - hours * HOUR
        attempts = list(attempts or [answer()])
        last = attempts[-1]
        reply = Reply(new_id(started), started, name=last.model, outcome=last.outcome)
        reply.attempts, reply.latency, reply.cache = attempts, last.latency, cache
        request = Request({"messages": []}, "hello")
        request.scope = Scope(**scope)
        tracer_of(open_store().name).record(request, reply)
        return reply.id

    tracer_of = functools.cache(lambda store: Tracer("desk", TraceSettings(), Path()))
    return record


@pytest.fixture
def reports(cli, failures):
    """The JSON of `failures`, once the terminal and the page have been seen to say these things."""

    def reports(*said, options=()):
        ran = failures(*options)
        page = cli("failures", *options, "--html", "-").out
        for text in said:
            assert text in ran.err and text in page
        assert not said or "verdict good" not in page
        return ran.json

    return reports


def answer(outcome="ok", cost=1.0, model="openai:small", **more):
    return Attempt(model, outcome, cost_usd=cost, **more)


def test_a_hung_region_is_reported_although_no_request_fails(engine, record, reports, cli):
    hung, rescue = answer("timeout", 0, alias="eu"), answer(alias="us")
    record(answer(alias="eu"))
    record(hung, hung, rescue)
    last = record(answer("timeout", 0, alias="eu", skipped=True), rescue)

    found = reports(
        "0 of 3 requests failed in the last 7d, but 2 failed over",
        "eu failed over in 2 of 3 requests (1 timeout, 1 skipped); us answered 2.",
    )
    [eu] = found["failovers"]
    assert (found["failed_over"], eu["model"], eu["answered_by"]) == (2, "eu", {"us": 2})
    shown = cli("traces", last).out
    assert "eu (openai:small)" in shown and "skipped" in shown


def test_a_retry_or_a_failed_guard_is_no_failover(engine, record, failures):
    record(answer("timeout"), answer())
    record(answer("invalid_output"), answer(model="openai:large"))

    assert (failures().json["failed_over"], failures().json["failovers"]) == (0, [])


def test_a_failover_that_rescued_nothing_says_so(engine, record, reports):
    record(answer("timeout", alias="eu"), answer("provider_error", alias="us"))

    reports("eu failed over in 1 of 1 request (1 timeout); no model answered 1.")


def test_a_run_shows_the_failovers_of_all_its_calls(engine, server, client, failures):
    server.reply = lambda call: error(500) if call.body["model"] == "down" else "ok"
    ladder, plain = client(["openai:down", "openai:small"]), client()
    with evalship.step("agent"):
        ladder.ask("one"), ladder.ask("two"), plain.ask("three")

    [down] = failures().json["failovers"]
    assert (down["requests"], down["outcomes"]) == (1, {"provider_error": 1})


def test_a_change_of_served_model_is_named_with_its_first_trace(engine, record, reports):
    record(answer(served_model="small-may"), hours=30)
    record(answer(served_model="large-may", model="openai:large"), hours=9)
    first = record(answer(served_model="small-june"), hours=8)
    record(answer(served_model="small-may"), hours=7, cache="hit")
    record(answer(served_model="large-may", model="openai:large"), hours=6)
    record(answer("timeout", alias="eu"), answer(alias="us", served_model="small-us"), hours=6)
    record(answer(served_model="small-june"), hours=5)

    for since in ("1d", "7d"):
        found = reports("openai:small is served by small-june", options=("--since", since))
        [change] = found["served_model_changes"]
        assert (change["before"], change["first"]) == ("small-may", first)
    assert reports(options=("--since", "7.5h"))["served_model_changes"] == []


def test_a_failed_reload_is_reported_even_with_no_requests(engine, reports, cli, wait_days):
    record_reload("pod-1:4000", "a.eval.yaml:3: <img>\x1b[2J")
    record_reload("pod-2:4000", None)

    [failed] = reports("The gateway pod-1:4000 could not reload")["failed_reloads"]
    assert failed["fixed"] is None and "\x1b" not in cli("failures").out
    assert "<img>" not in cli("failures", "--html", "-").out
    record_reload("pod-1:4000", None)
    assert reports("kept its old suites until")["failed_reloads"][0]["fixed"]
    wait_days(8)
    assert reports()["failed_reloads"] == []


@pytest.mark.parametrize(("lost", "said"), [(0, "No trace was lost"), (7, "7 traces could not")])
def test_a_store_that_was_down_is_reported(engine, record, reports, lost, said):
    record(hours=1)
    with writing(open_store()) as db:
        db.execute("INSERT INTO drops VALUES (?, 'desk', ?)", [time.time() - 60, lost])

    found = reports(said)
    assert found["dropped"] == lost and found["store_down_until"] < time.time()


@pytest.mark.real
def test_a_store_that_is_down_gives_no_figures(postgres, cli):
    postgres.stop()

    ran = cli("failures", "--json", "-")
    assert ran.code == 2 and "trace store is down" in ran.err and not ran.out


def test_spend_by_user_holds_what_judges_spent(engine, server, client, failures, traces, cli):
    server.reply = "PASS"
    judge = {"name": "true", "question": "Is it true?", "model": "small", "sample": 1}
    judged = client("small", models={"small": PRICED}, judges=[judge])
    with evalship.step("chat", user="u-1"):
        judged.ask("hello")
    judged.flush()
    client(PRICED).ask("hello")

    slices = failures("--by", "user").json["slices"]
    assert {it["key"]: it["cost_usd"] for it in slices} == {"u-1": 2, None: 1}
    assert [it["judge_cost_usd"] for it in traces("--user", "u-1")] == [1]
    assert "u-1  1 listed, cost $2.00" in cli("traces", "--by", "user").out


def test_keys_and_versions_each_get_a_row_with_their_spend(engine, record, failures, traces):
    record(answer(cost=2), key="search", session="s-1")
    record(answer("timeout", cost=3), key="billing")
    flush_all()
    with writing(open_store()) as db:
        db.execute("UPDATE traces SET version = 'a1b2', flagged = 0 WHERE outcome = 'ok'")

    def spent(by):
        return [
            (it["key"], it["cost_usd"], it["good"]) for it in failures("--by", by).json["slices"]
        ]

    assert spent("key") == [("billing", 3, 0), ("search", 2, 1)]
    assert spent("version") == [(None, 3, 0), ("a1b2", 2, 1)]
    [trace] = traces("--session", "s-1")
    assert (trace["version"], trace["good"], trace["flagged"]) == ("a1b2", True, False)
    assert "thumbs-up" in failures().err


def test_many_users_are_cut_and_counted_but_a_big_spender_shows(engine, record, cli, failures):
    for number in range(100):
        record(answer("timeout"), user=f"u-{number}")
    record(answer(cost=50), user="u-dear")

    ran = failures("--by", "user")
    assert len(ran.json["slices"]) == 101
    for shown in (ran.err, cli("failures", "--by", "user", "--html", "-").out):
        assert "u-dear" in shown and "53 more (53 requests, 53 failures, cost $53.00)" in shown


def test_until_ends_the_period(engine, record, traces, failures, cli):
    old, middle, _ = (record(hours=hours) for hours in (200, 30, 1))

    assert [it["request_id"] for it in traces("--until", "1d")] == [middle, old]
    assert [it["request_id"] for it in traces("--since", "2d", "--until", "1d")] == [middle]
    assert "0 of 1 request failed in the 7d before 8d ago" in failures("--until", "8d").err
    assert failures("--until", "2999-01-01").json["requests"] == 2
    ran = cli("failures", "--since", "1h", "--until", "2h")
    assert ran.code == 2 and "not earlier" in ran.err


def test_a_report_names_its_filters_but_not_the_user(engine, record, reports, cli):
    record(answer("truncated"), user="pat@example.org")

    options = ("--user", "pat@example.org", "--outcome", "timeout")
    found = reports("failed with timeout in the last 7d for one user", options=options)
    assert "pat@" not in str(found)
    page = cli("failures", "--suite", "dsek", "--html", "-").out
    assert "for suite dsek" in page and "evalship serve" not in page


@pytest.mark.parametrize("shape", ["random", "rising", "ties", "periodic"])
def test_percentiles_of_many_requests_are_exact(failures, shape):
    chance = random.Random(shape)
    draw = {
        "random": lambda n: int(chance.lognormvariate(12, 1)),
        "rising": lambda n: n,
        "ties": lambda n: chance.randrange(3),
        "periodic": lambda n: n if n % 4 else 10**9 + n,  # A regular sample misleads.
    }[shape]
    latencies, now = [draw(n) for n in range(20_001)], time.time()
    columns = "id, source, outcome, escalated, latency"
    rows = [
        (new_id(now - 60 + n / 500), "production", "ok", 0, it) for n, it in enumerate(latencies)
    ]
    with writing(open_store()) as db:
        db.insert("traces", columns, rows)

    found = failures().json
    latencies.sort()
    assert found["latency_p50"] == latencies[10_000] / 1e6
    assert found["latency_p95"] == latencies[19_000] / 1e6


@pytest.mark.real
def test_both_engines_give_the_same_figures(postgres, record, failures, monkeypatch):
    def figures():
        chance = random.Random(0)
        for _ in range(400):
            outcome = chance.choice(["ok", "ok", "timeout", "truncated"])
            last = answer(outcome, chance.random() / 7, alias="us", latency=chance.random())
            record(
                *[answer("quota", alias=chance.choice("ab"))] * (chance.random() < 0.2),
                last,
                hours=chance.uniform(0, 300),
                now=now,
                user=chance.choice([None, "u-1", "U-2", "é"]),
                key=chance.choice([None, "search", "billing"]),
            )
        flush_all()
        period = ("--since", since, "--until", until)
        found = [failures(*period, "--by", by).json for by in ("user", "key", "version", "day")]
        for one in found:  # Ids end at random.
            one["latest"] = {kind: trace["started"] for kind, trace in one["latest"].items()}
            one["failovers"] = [it | {"latest": ""} for it in one["failovers"]]
            one["causes"] = [
                it | {"cases": [id[:12] for id in it["cases"]]} for it in one["causes"]
            ]
        return found

    now = time.time()
    since, until = (
        time.strftime("%Y-%m-%dT%H:%MZ", time.gmtime(now - hours * HOUR)) for hours in (100, 1)
    )
    shared = figures()
    monkeypatch.delenv("EVALSHIP_TRACES_URL")
    assert shared == figures() and shared[0]["failovers"] and shared[0]["before"]


def test_a_region_that_is_down_is_named_by_its_alias(engine, server, client, reports):
    server.reply = lambda call: error(500) if call.body["model"] == "down" else "ok"
    models = {"eu": PRICED | {"id": "openai:down"}, "us": PRICED}
    app = client(["eu", "us"], models=models)
    for _ in range(8):
        app.ask("hello")

    said = "eu failed over in 8 of 8 requests (5 provider_error, 3 skipped); us answered 8."
    assert reports(said)["cost_usd"] == 8


def test_the_chart_counts_each_hour_and_past_three_days_each_day(engine, record, cli):
    def bars(*options):
        flush_all()
        page = cli("failures", "--since", "30d", *options, "--html", "-").out
        return re.findall(r"<title>[^<]+: (\d+ of \d+[^<]*)</title>", page)

    noon = time.time() // (24 * HOUR) * 24 * HOUR - 12 * HOUR
    for hours, outcome in [(2.5, "ok"), (0.5, "ok"), (0.5, "timeout"), (0.5, "truncated")]:
        record(answer(outcome), hours=hours, now=noon)
    assert bars() == ["0 of 1", "2 of 3, 1 timeout, 1 truncated"]
    assert bars("--outcome", "timeout") == ["0 of 1", "1 of 3, 1 timeout"]
    record(answer("timeout"), hours=96, now=noon)
    assert bars() == ["1 of 1, 1 timeout", "2 of 4, 1 timeout, 1 truncated"]


@pytest.mark.real
def test_a_summary_does_not_connect_anew_for_each_query(postgres, record):
    record(answer("timeout"))
    flush_all()
    count = "SELECT sessions FROM pg_stat_database WHERE datname = current_database()"
    [(before,)] = postgres.sql(count)
    # In this process, the tracer would hold a connection for it.
    command = [sys.executable, "-m", "evalship", "failures"]
    assert "timeout" in subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert postgres.sql(count)[0][0] - before <= 5  # The tracer's and this test's count too.
