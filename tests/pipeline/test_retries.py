import itertools

import pytest

import evalship
from scripted import error

SOON = {"retry-after-ms": "1"}


def failure(client):
    with pytest.raises(evalship.RequestFailed) as raised:
        client.ask("hello")
    return raised.value


@pytest.mark.parametrize(
    ("reply", "outcome", "calls"),
    [
        (error(500, headers=SOON), "provider_error", 3),
        (error(429, headers=SOON), "rate_limited", 3),
        (error(404), "bad_request", 1),
        (error(401), "auth", 1),
        (error(429, type="insufficient_quota"), "quota", 1),
        (error(429, headers={"retry-after": "3600"}), "rate_limited", 1),
    ],
)
def test_only_what_may_pass_later_is_retried_and_twice(server, reply, outcome, calls):
    server.reply = reply
    failed = failure(evalship.Client("openai:m"))
    assert (failed.outcome, len(failed.attempts), len(server.calls)) == (outcome, calls, calls)


def test_retry_after_is_obeyed(server):
    server.script(error(429, headers={"retry-after": "1"}))
    assert evalship.Client("openai:m").ask("hello").text == "ok"
    assert server.calls[1].time - server.calls[0].time >= 1


def test_without_a_hint_each_wait_is_longer(server):
    server.reply = error(503)
    failure(evalship.Client("openai:m"))
    first, second = (b.time - a.time for a, b in itertools.pairwise(server.calls))
    assert (first >= 0.37, second >= 0.75) == (True, True)


def test_a_ladder_has_one_budget_of_retries(server):
    server.reply = error(500, headers=SOON)
    failure(evalship.Client(["openai:small", "openai:large"]))
    assert [call.body["model"] for call in server.calls] == ["small"] * 3 + ["large"]


def test_a_server_that_has_served_before_gets_no_more_retries(server):
    client = evalship.Client("openai:m")
    for number in range(6):
        server.script(error(429, headers=SOON))
        client.ask(str(number))
    server.reply = error(429, headers=SOON)
    assert len(failure(client).attempts) == 3


@pytest.mark.parametrize("refused", [1, 10, 40])
def test_cases_that_are_always_refused_keep_to_their_budget(server, cli, write, refused):
    cases = [{"input": str(number), "expect": "ok"} for number in range(40)]
    write("a.eval.yaml", {"model": "openai:m", "cases": cases})
    server.reply = lambda call: error(429, headers=SOON) if int(call.text) < refused else "ok"
    suite = cli("run", "a.eval.yaml", "--json", "-").suite
    assert (suite["passed"], len(server.calls)) == (40 - refused, 40 + 2 * refused)
