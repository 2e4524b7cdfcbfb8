"""Finding stored runs to show: by suite, the run before another, and one that never finished."""

import os
from collections.abc import Sequence

from evalship.evals import runs
from evalship.evals.result import SuiteResult
from evalship.evals.runner import Totals


def by_suite(stored: Sequence[SuiteResult]) -> list[list[SuiteResult]]:
    """A list of runs for each suite, in the order given."""
    suites: dict[object, list[SuiteResult]] = {}
    for run in stored:
        suites.setdefault(_suite_key(run), []).append(run)
    return list(suites.values())


def previous(run_id: str, stored: Sequence[SuiteResult]) -> str:
    """The id of the same suite's run before this one, or "". `stored` is newest first.

    A complete run of all the cases is preferred to a later one that is not.
    """
    suite = next((_suite_key(run) for run in stored if run.run_id == run_id), None)
    earlier = [run for run in stored if run.run_id < run_id and _suite_key(run) == suite]
    earlier.sort(key=lambda run: bool(run.selection) or not run.complete)
    return earlier[0].run_id if earlier else ""


def load_with_totals(run_id: str) -> SuiteResult | None:
    """A stored run. If it is still running or was killed, its cases so far are added up."""
    run = runs.load(run_id)
    if run is not None and not run.finished:
        totals = Totals(run, judges=0)
        for case in run.cases:
            totals.add(case)
        totals.close()
    return run


def _suite_key(run: SuiteResult) -> tuple[str, str | None]:
    # Suites in two folders may share a name, and several paths may lead to one file.
    return run.name, os.path.realpath(run.path) if run.path else None
