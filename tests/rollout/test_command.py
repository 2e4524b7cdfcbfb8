"""`evalship rollout` and the automatic stop, on requests through real clients."""

import os
import time
from contextlib import nullcontext, suppress

import pytest

import evalship
from evalship.core.runtime import flush_all
from evalship.rollout import requests, watch
from evalship.rollout.shadow import shadows
from evalship.tracing.store import open_store, writing
from scripted import error

pytestmark = pytest.mark.usefixtures("engine")
SUITE = "evals/support.eval.yaml"


class App:
    """The candidate's prompt begins with "new", and its replies fail while `is_bad`."""

    def __init__(self, server, write, cli):
        self.server, self.write, self.cli = server, write, cli
        self.is_bad, self.asked = True, 0
        server.reply = lambda call: "no" if self.is_bad and call.text.startswith("new") else "yes"

    def start(self, prompt="new", share=1, shadow=True, **keys):
        candidate = {"suite": "next.eval.yaml", "share": share, "shadow": shadow}
        suite = {"model": "openai:m", "prompt": "old {{ input }}", "checks": [{"one_of": ["yes"]}]}
        self.write(SUITE, {**suite, "retries": 0, "candidate": candidate, **keys})
        changed = {"extends": "support.eval.yaml", "prompt": prompt + " {{ input }}"}
        self.write("evals/next.eval.yaml", changed)
        return evalship.Client.from_suite(SUITE)

    def ask(self, client, times=1, user=None):
        """The replies that passed."""
        replies = []
        for self.asked in range(self.asked + 1, self.asked + 1 + times):  # noqa: B020
            run = evalship.step("chat", user=user) if user else nullcontext()
            with suppress(evalship.RequestFailed), run:
                replies.append(client.ask(f"question {self.asked}"))
        return replies

    def reaches_candidate(self, client):
        self.settle()
        before = len(self.server.calls)
        self.ask(client)
        self.settle()
        return any(call.text.startswith("new") for call in self.server.calls[before:])

    def settle(self):
        shadows.wait(30)
        flush_all()

    def rollout(self, *options):
        self.settle()
        return self.cli("rollout", SUITE, *options)

    def status(self):
        return self.rollout("--json", "-").json


@pytest.fixture
def app(server, write, cli, monkeypatch):
    monkeypatch.setattr(watch, "_TICK_SECONDS", 0.05)
    return App(server, write, cli)


@pytest.fixture
def unwatched(monkeypatch):
    """Only the command judges, so that the figures are of all the requests that a test sends."""
    monkeypatch.setattr(watch.Watch, "poke", lambda self: None)


def test_a_worse_candidate_is_reported_with_both_sides_and_its_mistakes(app, unwatched):
    app.ask(app.start(), 15)
    ran = app.rollout("--json", "-")
    status = ran.json
    assert (ran.code, status["verdict"], status["stopped"]) == (1, "worse", True)
    sides = [(status[it]["requests"], status[it]["failures"]) for it in ("present", "candidate")]
    assert sides == [(15, 0), (15, 15)]
    assert "100% of its requests failed, against 0% for the present version" in ran.err
    assert "input      question 15\n    candidate  no\n    present    yes" in ran.err


def test_it_is_too_early_and_then_no_worse(app):
    app.is_bad, client = False, app.start()
    ran = app.rollout()
    assert (ran.code, "It has had none yet" in ran.out) == (3, True)
    app.ask(client, 30)
    status = app.status()
    assert (status["verdict"], status["stopped"]) == ("too_early", False)
    app.ask(client, status["more_requests"])
    ran = app.rollout()
    assert (ran.code, "a rise of 2 points in failures is ruled out" in ran.out) == (0, True)
    assert "only errors, cost and latency" not in ran.out


def test_a_suite_with_nothing_to_grade_by_is_told_so(app):
    app.ask(app.start(checks=[]), 3)
    assert "only errors, cost and latency can be compared" in " ".join(app.rollout().out.split())


def test_a_stop_comes_by_itself_reaches_others_and_outlives_its_traces(app, until, cli):
    client, idle = app.start(), app.start()
    until(lambda: not app.reaches_candidate(client))
    time.sleep(0.2)
    until(lambda: not app.reaches_candidate(idle))
    assert "was stopped" in cli("failures").out
    with writing(open_store()) as db:
        db.execute("DELETE FROM traces")
    assert not app.reaches_candidate(app.start())
    assert not app.reaches_candidate(app.start(share=0.999, shadow=False))
    ran = app.rollout()
    assert (ran.code, "100% of its requests failed" in ran.out) == (1, True)
    assert app.reaches_candidate(app.start(prompt="newer"))


@pytest.mark.sqlite
@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_worker_that_was_idle_during_a_stop_asks_no_candidate(app, until):
    client, (wait, go) = app.start(), os.pipe()
    if not (child := os.fork()):
        try:
            os.read(wait, 1)
            watch.state.read = lambda *_: time.sleep(60)  # The store is slower than the request.
            client.ask("from the child")
            client.flush()
        finally:
            os._exit(0)
    until(lambda: not app.reaches_candidate(client))
    time.sleep(0.2)
    os.write(go, b"!")
    os.waitpid(child, 0)
    os.close(wait)
    os.close(go)
    assert [it.text for it in app.server.calls if "child" in it.text] == ["old from the child"]


def test_a_restart_lifts_the_stop_and_sets_the_evidence_aside(app, until, cli):
    client = app.start()
    until(lambda: not app.reaches_candidate(client))
    app.is_bad = False
    assert app.rollout("--restart").code == 0
    until(lambda: app.reaches_candidate(client))
    status = app.status()
    assert (status["verdict"], status["candidate"]["failures"]) == ("too_early", 0)
    assert "was stopped" not in cli("failures").out


def test_evidence_carries_over_a_new_share_and_across_pages(app, unwatched, monkeypatch):
    monkeypatch.setattr(requests, "PAGE", 3)
    app.ask(app.start(share=0.9999999), 6)
    assert app.status()["verdict"] == "too_early"
    app.ask(app.start(), 6)
    status = app.status()
    assert (status["verdict"], status["comparisons"]) == ("worse", 12)


def test_repeats_cached_replies_and_a_busy_user_count_once(app):
    uncached, client = app.start(cache={"mode": "off"}), app.start()
    for _ in range(15):
        client.ask("again")
        uncached.ask("afresh")
    app.ask(client, 15, user="busy")
    status = app.status()
    assert (status["verdict"], status["comparisons"]) == ("too_early", 3)
    assert status["ignored"] == {"cached": 14, "repeated": 14, "same_user": 14}


def test_a_shadow_is_paired_with_one_call_of_a_run(app, unwatched):
    client = app.start()
    for _ in range(12):
        with evalship.step("run"):
            app.ask(client, 2)
    status = app.status()
    assert (status["verdict"], status["comparisons"]) == ("worse", 12)
    assert (status["present"]["requests"], status["candidate"]["requests"]) == (24, 24)


def test_late_flags_stop_a_canary_even_on_a_users_later_request(app, until):
    app.is_bad, client = False, app.start(share=0.5, shadow=False)
    seconds = [app.ask(client, 2, user=f"user {number}")[1] for number in range(70)]
    status = app.status()
    assert status["verdict"] == "too_early"
    for reply in seconds:
        if reply.version == status["trial"]["candidate"]:
            client.flag(reply.request_id)
    until(lambda: "were flagged" in app.cli("failures").out)


def test_sampled_judges_stop_a_shadow(app, server, until):
    def reply(call):
        if call.body["model"] == "judge":
            return "Curt.\nFAIL" if "go away" in call.text else "Kind.\nPASS"
        return "go away" if call.text.startswith("new") else "gladly"

    server.reply = reply
    judge = {"name": "polite", "question": "Is it polite?", "model": "openai:judge", "sample": 1}
    client = app.start(checks=[], judges=[judge])
    until(lambda: not app.reaches_candidate(client))
    assert app.status()["measure"] == "judges"


def test_an_unreadable_verdict_is_no_error_and_no_verdict(app, server):
    server.reply = lambda call: "Hmm." if call.body["model"] == "judge" else "yes"
    judge = {"name": "polite", "question": "Is it polite?", "model": "openai:judge", "sample": 1}
    client = app.start(judges=[judge])
    app.ask(client, 10)
    client.flush()
    status = app.status()
    assert (status["verdict"], status["comparisons"], status["ignored"]) == ("too_early", 10, {})
    for side in status["present"], status["candidate"]:
        assert side["failures"] == side["errors"] == side["judged"] == 0


@pytest.mark.parametrize("page", [2000, 144])
@pytest.mark.parametrize("edge", ["start", "end"])
def test_the_requests_in_flight_at_an_outages_edge_decide_nothing(
    app, server, unwatched, monkeypatch, edge, page
):
    """As an outage starts, only their shadows fail. As it ends, only their shadows pass."""
    monkeypatch.setattr(requests, "PAGE", page)
    monkeypatch.setattr(requests, "_OUTAGE_SLACK", 60)  # They are sent in turn, and not at once.
    client, down = app.start(), set()
    server.reply = lambda call: error(500) if call.text[:3] in down else "yes"
    phases = [({"new"}, 18), ({"new", "old"}, 15)]
    if edge == "end":
        phases = [({"new", "old"}, 15), ({"old"}, 50)]
    for down, times in [(set(), 55), *phases]:  # noqa: B007
        app.ask(client, times)
        app.settle()
    status = app.status()
    assert (status["verdict"], status["comparisons"]) == ("too_early", 55)
    assert status["candidate"]["requests"] == status["present"]["requests"] == app.asked


def test_a_new_process_stops_what_one_that_ended_had_no_time_to(app, unwatched):
    app.ask(app.start(), 15)
    app.settle()
    assert not app.reaches_candidate(app.start())


def test_a_candidates_own_guards_are_said_to_be_untried(app, caplog):
    app.start()
    assert "other guards" not in app.rollout().err + caplog.text
    app.write("evals/next.eval.yaml", {"extends": "support.eval.yaml", "checks": []})
    assert "other guards" in app.rollout().err + caplog.text


def test_a_long_trial_is_stopped_by_its_latest_requests(app, until, monkeypatch):
    """The pass over all requests is made to stand still, as if it had millions to read."""
    monkeypatch.setattr(requests.Reader, "read_page", lambda self: True)
    client = app.start()
    until(lambda: not app.reaches_candidate(client))
    assert app.asked > 30  # It takes more evidence than a test of the whole.


def test_a_dead_store_pauses_the_candidate_and_fails_no_request(
    app, engine, request, until, monkeypatch
):
    if engine == "sqlite":
        pytest.skip("a file does not go down")
    monkeypatch.setattr(watch, "_BLIND_SECONDS", 0.5)
    app.is_bad, client = False, app.start(share=0.999999, shadow=False)
    candidate, postgres = app.ask(client)[0].version, request.getfixturevalue("postgres")
    postgres.stop()
    until(lambda: app.ask(client)[0].version != candidate)
    assert app.ask(evalship.Client.from_suite(SUITE))[0].version != candidate
    postgres.start()
    until(lambda: app.ask(client)[0].version == candidate)


@pytest.mark.sqlite
def test_a_suite_without_a_usable_candidate_gets_a_message(app, cli, project):
    app.start()
    ran = cli("rollout", "evals/next.eval.yaml")
    assert (ran.code, "this suite has no candidate" in ran.err) == (2, True)
    (project / "evals/next.eval.yaml").unlink()
    ran = cli("rollout", SUITE)
    assert (ran.code, "next.eval.yaml" in ran.err) == (2, True)
