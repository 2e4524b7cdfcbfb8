import asyncio

import pytest

from evalship.checks import Subject, build_check, grade


@pytest.fixture
def verdict(project):
    """Grades one output with one check, as written in a suite."""

    def verdict(spec, output, *, embed=None, timeout=30, **case):
        check, subject = build_check(spec, folder=project, embed=embed), Subject(output, **case)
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
