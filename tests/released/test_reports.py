"""Whole terminal, Markdown and JUnit reports, against the files in `reports/`.

When a report is meant to change, `EVALSHIP_REPIN=1 pytest tests/released` writes them again.
"""

import os
import re
from pathlib import Path

import pytest

from scripted import chat, error

PINNED = Path(__file__).with_name("reports")
REPIN = "EVALSHIP_REPIN" in os.environ
SUITE = "evals/shop.eval.yaml"
TEAMS = ["delivery", "billing", "returns"]


@pytest.fixture
def answers(write, server):
    """Twelve cases that pass, until a test gives one of them another reply."""
    rows = [
        {"input": f"Ticket {at}", "expect": TEAMS[at % 3], "tags": ["mail", "chat"][at % 2]}
        for at in range(12)
    ]
    write("evals/shop.jsonl", rows)
    suite = """
        models:
          small: {id: "openai:small", price: {input: 1, output: 2}}
          large: {id: "openai:large", price: {input: 10, output: 20}}
        model: small
        prompt: "Which team? {{ input }}"
        cases: shop.jsonl
        checks: [{one_of: [delivery, billing, returns]}, equals]
        retries: 0
        concurrency: 1
        """
    write(SUITE, suite)
    answers = {}

    def reply(call):
        at = int(call.text.split()[-1])
        return answers.get((call.body["model"], at)) or answers.get(at) or TEAMS[at % 3]

    server.reply = reply
    return answers


@pytest.fixture
def pinned(cli, project):
    def pinned(name, *command, files=("--markdown=report.md", "--junit=report.xml")):
        ran = cli(*command, *files)
        reports = {"txt": f"{ran.out}{ran.err}exit {ran.code}\n"}
        for file in (project / option.partition("=")[2] for option in files):
            reports[file.suffix[1:]] = file.read_text(encoding="utf-8")
        for suffix, text in reports.items():
            path = PINNED / f"{name}.{suffix}"
            if REPIN:
                path.write_text(timeless(text), encoding="utf-8")
            assert timeless(text) == path.read_text(encoding="utf-8")

    return pinned


def timeless(text):
    """Times differ from run to run, and the padding of a table's columns with them."""
    text = re.sub(r'time="[\d.]+"', 'time="TIME"', re.sub(r"\b[\d.]+ m?s\b", "TIME", text))
    return re.sub(r"(?m)^.*(TIME  |  TIME|  p50).*$", lambda row: " ".join(row[0].split()), text)


def test_a_run_that_passes(answers, pinned):
    pinned("run-pass", "run")


def test_a_run_that_fails_in_several_ways(answers, pinned):
    answers |= {0: "billing", 3: "billing", 4: "No <idea> & `none`", 5: chat("ret", "length")}
    answers[7] = error(503, "overloaded")
    pinned("run-fail", "run")


def test_a_run_with_repeats(answers, pinned):
    answers[0] = "billing"
    pinned("run-repeat", "run", "--repeat", 2, "--limit", 3)


def test_a_baseline(answers, pinned):
    answers[0] = "billing"
    pinned("baseline", "baseline", files=())


def test_a_gate_that_passes(answers, cli, pinned):
    answers[0] = "billing"
    cli("baseline")
    pinned("gate-pass", "gate")


def test_a_gate_that_finds_a_regression(answers, cli, pinned, project):
    answers[0] = "billing"
    cli("baseline")
    suite = project / SUITE
    suite.write_text(suite.read_text().replace("Which team?", "Which desk?"))
    answers |= {0: "delivery", 1: "returns", 2: "I cannot say"}
    pinned("gate-regression", "gate")


def test_a_gate_in_an_outage(answers, cli, pinned):
    cli("baseline")
    answers |= dict.fromkeys(range(4), error(503, "overloaded"))
    pinned("gate-outage", "gate")


def test_a_comparison(answers, pinned):
    answers |= {("small", 0): "billing", ("small", 1): "returns", ("large", 2): "billing"}
    pinned("compare", "compare", SUITE, "--model", "small", "--model", "large")
