import pytest

import evalship


@pytest.fixture
def verdict(project):
    """Grades one output with one check, as written in a suite."""

    def verdict(spec, output, *, context=(), tool_calls=(), vars=None, timeout=30, **fields):
        chunks = [{"text": chunk.text, "id": chunk.id} for chunk in context]
        returned = evalship.Output(output, chunks, tool_calls)
        case = {"input": "question", **(vars or {}), **fields}
        result = evalship.evaluate(lambda _: returned, [case], [spec], timeout=timeout)
        return result.cases[0].checks[0]

    return verdict


@pytest.fixture
def run(cli, write):
    """Runs a suite of recorded outputs with these checks, through the command line."""

    def run(checks, cases, *options, recorded="output", **keys):
        suite = {"target": {"recorded": recorded}, "cases": cases, "checks": checks, **keys}
        return cli("run", write("a.eval.yaml", suite), *options)

    return run
