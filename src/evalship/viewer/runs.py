"""The pages of runs: each suite's history, one run, and two side by side."""

import os
import time

from evalship.core.errors import UsageError
from evalship.evals import SuiteResult, Totals, runs
from evalship.evals.compare import compare
from evalship.reports import html
from evalship.reports.builders.compare import comparison_report
from evalship.reports.builders.gate import stored_report
from evalship.reports.numbers import percent
from evalship.viewer.pages import Answer, NotFound, PageRequest, page

_LATEST = 5


def history(visit: PageRequest) -> Answer:
    stored, errors = runs.history()
    name = visit.query.get("suite")
    suites: dict[object, list[SuiteResult]] = {}
    for run in stored:
        if name in (None, run.name):
            suites.setdefault(_suite(run), []).append(run)
    return page("runs.html", suites=suites.values(), errors=errors, most=None if name else _LATEST)


def one(visit: PageRequest) -> Answer:
    return Answer(html.suites([stored_report(_load(visit.id))], served=True))


def two(visit: PageRequest) -> Answer:
    """By default, B is the latest run and A the one before it of the same suite."""
    stored = runs.history()[0]
    b = visit.query.get("b") or next((x.run_id for x in stored if _before(x.run_id, stored)), "")
    a = visit.query.get("a") or _before(b, stored)
    found, problem = [], None
    try:
        found = [comparison_report(compare(_load(a), _load(b)))] if a and b else []
    except UsageError as error:
        problem = str(error)
    choices = {run.run_id: _choice(run) for run in stored} if len(stored) > 1 else {}
    return Answer(html.comparisons(found, served=True, choices=choices, a=a, b=b, problem=problem))


def _before(run_id: str, stored: list[SuiteResult]) -> str:
    """A whole run, if there is one."""
    suite = next((_suite(run) for run in stored if run.run_id == run_id), None)
    earlier = [run for run in stored if run.run_id < run_id and _suite(run) == suite]
    earlier.sort(key=lambda run: bool(run.selection) or not run.complete)
    return earlier[0].run_id if earlier else ""


def _choice(run: SuiteResult) -> str:
    started = time.strftime("%b %d %H:%M:%S", time.localtime(run.started))
    return f"{run.name} · {started} · {percent(run.score)} · {run.model}"


def _load(run_id: str) -> SuiteResult:
    if (run := runs.load(run_id)) is None:
        raise NotFound(f"No stored run has this id. Each suite keeps its last {runs.KEPT_RUNS}.")
    if not run.finished:  # It is still running, or was killed before it could sum itself up.
        totals = Totals(run, judges=0)
        for case in run.cases:
            totals.add(case)
        totals.close()
    return run


def _suite(run: SuiteResult) -> tuple[str, str | None]:
    """Suites in two folders may share a name, and one file has many spellings."""
    return run.name, os.path.realpath(run.path) if run.path else None
