"""Fixtures for the tests of judges and of their audit."""

import pytest

POLITE = {"name": "polite", "question": "Is it polite?", "model": "openai:judge"}


@pytest.fixture
def suite(write, server):
    """Writes a suite of recorded outputs with one judge. `judge` changes the judge's keys."""

    def suite(outputs=("Thank you.",), judge=None, **keys):
        cases = [
            {
                "id": f"c{at}",
                "input": f"q{at}",
                **(row if isinstance(row, dict) else {"output": row}),
            }
            for at, row in enumerate(outputs)
        ]
        judges = [{**POLITE, **(judge or {})}]
        base = {"target": {"recorded": "output"}, "cases": cases, "judges": judges, "retries": 0}
        return write("a.eval.yaml", {k: v for k, v in {**base, **keys}.items() if v is not None})

    return suite
