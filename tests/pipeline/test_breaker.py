"""A model that keeps failing is skipped while its ladder has another, and is tried again."""

import itertools
from concurrent.futures import ThreadPoolExecutor

import pytest

import evalship
from evalship.core.runtime import flush_all
from evalship.core.scope import InScope, Scope
from evalship.pipeline import Lease, breaker
from scripted import Server, chat, error

DOWN = error(503, headers={"retry-after-ms": "1"})
questions = map("question {}".format, itertools.count())


@pytest.fixture
def eu(server):
    server.reply = "eu"
    return server


@pytest.fixture
def us():
    server = Server()
    server.reply = "us"
    yield server
    server.close()


@pytest.fixture
def regions(eu, us, write):
    """A client for one model id in two regions."""

    def regions(more="retries: 0", model="[eu, us]"):
        suite = f"""
            models:
              eu: {{id: "openai:m", base_url: "{eu.url}"}}
              us: {{id: "openai:m", base_url: "{us.url}"}}
            model: {model}
            {more}
        """
        return evalship.Client.from_suite(write("a.eval.yaml", suite))

    return regions


@pytest.fixture
def wait(monkeypatch):
    """Moves the breakers' clock, which otherwise stands still."""
    waits = []
    monkeypatch.setattr(breaker, "monotonic", lambda: sum(waits))
    return waits.append


def ask(client, times=1):
    """The last of some new questions' replies, or its failure."""
    for _ in range(times):
        try:
            last = client.ask(next(questions))
        except evalship.RequestFailed as failure:
            last = failure
    return last


def path(reply):
    return [(one.alias, "skipped" if one.skipped else one.outcome) for one in reply.attempts]


@pytest.mark.parametrize(
    "outage", [DOWN, error(401), error(429), error(429, type="insufficient_quota")]
)
def test_a_model_is_skipped_after_five_outages(regions, eu, outage, wait):
    client, eu.reply = regions(), outage
    reply = ask(client, 8)
    assert (len(eu.calls), path(reply)) == (5, [("eu", "skipped"), ("us", "ok")])
    assert (reply.text, reply.model, reply.alias, reply.fallback) == ("us", "openai:m", "us", True)


def test_retries_count_and_stop_once_the_model_is_skipped(regions, eu, wait):
    client, eu.reply = regions("retries: 2"), DOWN
    assert [len(ask(client).attempts) for _ in range(3)] == [4, 3, 2]


def test_a_429_that_a_retry_gets_past_is_no_outage(regions, eu):
    client = regions("retries: 6")
    eu.script(*[error(429, headers={"retry-after-ms": "1"})] * 5)
    assert ask(client).text == "eu"


@pytest.mark.parametrize("answer", ["eu", error(400)])
def test_the_outages_must_be_in_a_row(regions, eu, answer):
    client = regions()
    eu.script(*[DOWN] * 4, answer, *[DOWN] * 4)
    assert ask(client, 10).text == "eu"


@pytest.mark.parametrize("reply", ["wrong", error(400), chat("e", "length")])
def test_a_failed_guard_or_a_bad_request_is_no_outage(regions, eu, reply):
    client, eu.reply = regions("checks: [{one_of: [eu, us]}]"), reply
    assert (ask(client, 8).text, len(eu.calls)) == ("us", 8)


def test_it_is_probed_ever_less_often_until_it_answers(regions, eu, wait):
    client, eu.reply = regions("retries: 2"), DOWN
    ask(client, 2)
    for probes, pause in enumerate([10, 20, 40, 60, 60]):
        wait(pause - 1)
        ask(client)
        assert len(eu.calls) == 5 + probes
        wait(1)
        assert path(ask(client)) == [("eu", "provider_error"), ("us", "ok")]
    eu.reply = "eu"
    wait(60)
    assert [path(ask(client)) for _ in range(2)] == [[("eu", "ok")]] * 2


def test_only_one_request_waits_for_a_probe(regions, eu, wait, until):
    client, eu.reply = regions(), DOWN
    ask(client, 5)
    eu.reply = chat("eu", delay=1)
    wait(10)
    with ThreadPoolExecutor() as pool:
        probe = pool.submit(ask, client)
        until(lambda: len(eu.calls) == 6)
        wait(1000)
        assert (ask(client).text, probe.result().text, len(eu.calls)) == ("us", "eu", 6)


@pytest.mark.parametrize("back", ["eu", "us"])
def test_when_all_are_failing_none_is_skipped(regions, eu, us, back, wait):
    client, eu.reply, us.reply = regions(), DOWN, DOWN
    assert path(ask(client, 7)) == [("eu", "provider_error"), ("us", "provider_error")]
    {"eu": eu, "us": us}[back].reply = back
    assert ask(client).text == back


def test_a_lone_model_is_never_skipped_and_keeps_its_retries(regions, eu):
    client, eu.reply = regions("retries: 2", model="eu"), DOWN
    assert path(ask(client, 4)) == [("eu", "provider_error")] * 3


def test_streams_count_and_skip(regions, eu, wait):
    client, eu.reply = regions(), DOWN
    assert ["".join(client.stream(next(questions))) for _ in range(7)] == ["us"] * 7
    assert len(eu.calls) == 5


def test_a_reply_that_came_by_skipping_is_not_cached(regions, eu, wait):
    client, eu.reply = regions(), DOWN
    ask(client, 5)
    assert client.ask("again").text == "us"
    eu.reply = "eu"
    wait(10)
    replies = [client.ask("again") for _ in range(2)]
    assert [(it.text, it.alias, it.cached) for it in replies] == [
        ("eu", "eu", False),
        ("eu", "eu", True),
    ]


def test_a_cached_reply_has_the_alias_that_wrote_it(regions, eu):
    client = regions("checks: [{one_of: [us]}]")
    assert [(it.alias, it.cached) for it in map(client.ask, "aa")] == [("us", False), ("us", True)]


def test_an_eval_never_skips(regions, eu, wait):
    client, eu.reply = regions(), DOWN
    ask(client, 5)
    eu.reply = "eu"
    with InScope(Scope("eval")):
        assert path(ask(client)) == [("eu", "ok")]


def test_nor_does_an_apps_own_thread_during_a_gate(regions, eu, wait):
    client, eu.reply = regions(), DOWN
    ask(client, 5)
    eu.reply = "eu"
    with Lease().hold():
        assert path(ask(client)) == [("eu", "ok")]


def test_a_run_asks_a_failing_model_every_case_and_says_so(regions, eu, cli, write):
    write("cases.jsonl", [{"input": next(questions)} for _ in range(8)])
    regions("cases: cases.jsonl\n            checks: [{one_of: [eu, us]}]\n            retries: 0")
    eu.reply = DOWN
    assert "8 cases went to another model" in cli("run", "a.eval.yaml").out
    assert len({call.text for call in eu.calls}) == 8


def test_failures_tells_of_a_hung_region(regions, eu, cli, wait):
    client, eu.reply = regions("timeout: 0.1\n            retries: 0"), chat("eu", delay=60)
    ask(client, 20)
    flush_all()
    assert len(eu.calls) == 5
    assert "15 skipped" in cli("failures").out
