import asyncio

import pytest

from evalship.checks import build_check, grade
from evalship.core.reply import Attempt, Reply
from evalship.core.transcript import Transcript


@pytest.fixture
def verdict(project):
    """Grades one output with one check, as written in a suite."""

    def verdict(spec, output, *, embed=None, timeout=30, **case):
        if "cost_usd" in case:
            case["steps"] = [
                Reply.begin(attempts=[Attempt("m", "ok", cost_usd=case.pop("cost_usd"))])
            ]
        check = build_check(spec, folder=project, embed=embed)
        subject = Transcript.of_answer(output, **case)
        check.validate(subject)
        return asyncio.run(grade([check], subject, timeout))[0]

    return verdict


@pytest.fixture
def run(cli, write):
    """Runs a suite of recorded outputs with these checks, through the command line."""

    def run(checks, cases, *options, recorded="output", **keys):
        suite = {"target": {"recorded": recorded}, "cases": cases, "checks": checks, **keys}
        return cli("run", write("a.eval.yaml", suite), *options)

    return run
