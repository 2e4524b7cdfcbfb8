"""The pages of runs: each suite's history, one run, and two side by side."""

import time

from evalship.core.errors import UsageError
from evalship.evals import SuiteResult, runs
from evalship.evals.compare import compare
from evalship.evals.history import by_suite, load_with_totals, previous
from evalship.reports import html
from evalship.reports.builders.compare import comparison_report
from evalship.reports.builders.gate import stored_report
from evalship.reports.numbers import percent
from evalship.reports.report import Sentence
from evalship.viewer.pages import NotFound, Page, PageRequest, page

_LATEST = 5  # How many runs of each suite the front page lists.


def history_page(request: PageRequest) -> Page:
    stored, errors = runs.history()
    name = request.query.get("suite")
    suites = by_suite([run for run in stored if name in (None, run.name)])
    problems = [Sentence(str(error)) for error in errors]
    return page("runs.html", suites=suites, errors=problems, most=None if name else _LATEST)


def run_page(request: PageRequest) -> Page:
    return Page(html.suites([stored_report(_load(request.id))], served=True))


def compare_page(request: PageRequest) -> Page:
    """By default, B is the latest run that has an earlier one of its suite, and A is that one."""
    stored = runs.history()[0]
    b = request.query.get("b") or next((x.run_id for x in stored if previous(x.run_id, stored)), "")
    a = request.query.get("a") or previous(b, stored)
    found, problem = [], None
    try:
        found = [comparison_report(compare(_load(a), _load(b)))] if a and b else []
    except UsageError as error:
        problem = str(error)
    choices = {run.run_id: _choice(run) for run in stored} if len(stored) > 1 else {}
    return Page(html.comparisons(found, served=True, choices=choices, a=a, b=b, problem=problem))


def _choice(run: SuiteResult) -> str:
    started = time.strftime("%b %d %H:%M:%S", time.localtime(run.started))
    return f"{run.name} · {started} · {percent(run.score)} · {run.model}"


def _load(run_id: str) -> SuiteResult:
    if (run := load_with_totals(run_id)) is None:
        raise NotFound(f"No stored run has this id. Each suite keeps its last {runs.KEPT_RUNS}.")
    return run
