"""Finding stored runs to show: by suite, two to compare, and one that never finished."""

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


def partial_label(run: SuiteResult) -> str:
    """Why a run's score is not its suite's. Blank for a whole run."""
    if not run.complete:
        return "partial: it has not finished"
    return f"partial: {run.selection}" if run.selection else ""


def counterpart(run_id: str, stored: Sequence[SuiteResult]) -> str:
    """The id of the whole run to compare this one with, or "". `stored` is newest first.

    It is the one before it in the same suite, or for the oldest, the one after.
    """
    suite = next((_suite_key(run) for run in stored if run.run_id == run_id), None)
    whole = [run.run_id for run in stored if _suite_key(run) == suite and not partial_label(run)]
    earlier, later = [id for id in whole if id < run_id], [id for id in whole if id > run_id]
    return max(earlier, default=min(later, default=""))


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
