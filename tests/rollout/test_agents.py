"""A candidate of a suite that has a target is gated on its own prompt, and can then be served."""

import sys

import pytest

import evalship

APP = """
import sys
import evalship

client = evalship.Client.from_suite(__file__.replace("app.py", "help.eval.yaml"))

def answer(question):
    return client.ask(question).text

def streamed(question):
    return "".join(client.stream(question))

def elsewhere(question):
    return "yes"

if __name__ == "__main__":
    print(answer(sys.stdin.read()))
"""
NEXT = "evals/next.eval.yaml"


@pytest.fixture
def suites(write, server):
    server.reply = lambda call: "no" if "Refuse" in call.text else "yes"
    write("evals/app.py", APP)

    def suites(target, edit, **more):
        cases = [{"input": "hi", "expect": "yes"}]
        keys = {"model": "openai:small", "prompt": "Agree: {{ input }}", "cases": cases}
        write("evals/help.eval.yaml", keys | {"target": target} | more)
        write(NEXT, {"extends": "help.eval.yaml", **edit})

    return suites


@pytest.mark.parametrize(
    "target",
    [
        {"python": "app.py:answer"},
        {"python": "app.py:streamed"},
        {"command": [sys.executable, "app.py"]},
    ],
)
def test_the_app_is_tested_with_the_edit_and_then_without(suites, cli, target):
    suites(target, {"prompt": "Refuse: {{ input }}"})

    ran = cli("run", NEXT, "evals/help.eval.yaml", "--json", "-")

    outputs = {suite["name"]: suite["cases"][0]["output"] for suite in ran.json["suites"]}
    assert outputs == {"next": "no", "help": "yes"}


def test_an_edit_of_the_model_reaches_the_app_unless_model_is_given(suites, cli, server):
    suites({"python": "app.py:answer"}, {"model": "openai:large"})

    assert cli("run", NEXT).code == cli("run", NEXT, "--model", "openai:other").code == 0
    assert [call.body["model"] for call in server.calls] == ["large", "other"]


def test_an_edit_that_the_app_never_tries_does_not_pass(suites, cli, project):
    suites({"python": "app.py:elsewhere"}, {"prompt": "Refuse: {{ input }}"})
    assert cli("baseline", "evals/help.eval.yaml").code == 0
    assert cli("baseline", NEXT).code == 3
    (project / "evals/help.baseline.json").rename(project / "evals/next.baseline.json")

    for command in ("run", "gate"):
        ran = cli(command, NEXT)
        assert ran.code == 3 and 'did not use its "prompt"' in ran.out
        assert "partial" not in ran.out

    suites({"python": "app.py:elsewhere"}, {"cases": [{"input": "bye", "expect": "yes"}]})
    ran = cli("run", NEXT)
    assert ran.code == 0 and "prompt may not have been tested" in ran.out


def test_a_candidate_that_inherits_a_target_answers_users(suites):
    candidate = {"suite": "next.eval.yaml", "share": 1}
    suites({"python": "app.py:answer"}, {"prompt": "Refuse: {{ input }}"}, candidate=candidate)

    assert evalship.Client.from_suite("evals/help.eval.yaml").ask("hi").text == "no"
