"""The pages of runs: each suite's history, one run, and two side by side."""

from evalship.core.errors import UsageError
from evalship.evals import SuiteResult, runs
from evalship.evals.compare import compare
from evalship.evals.history import by_suite, counterpart, load_with_totals, partial_label
from evalship.reports import html
from evalship.reports.builders.compare import comparison_report
from evalship.reports.builders.gate import stored_report
from evalship.reports.numbers import local_time, percent
from evalship.reports.report import Sentence
from evalship.reports.text import line
from evalship.viewer.pages import NotFound, Page, PageRequest, page

_LATEST = 5  # How many runs of each suite the front page lists.


def history_page(request: PageRequest) -> Page:
    stored, errors = runs.history()
    name = request.query.get("suite")
    suites = by_suite([run for run in stored if name in (None, run.name)])
    problems = [Sentence(str(error)) for error in errors]
    return page("runs.html", suites=suites, errors=problems, most=None if name else _LATEST)


def run_page(request: PageRequest) -> Page:
    other = counterpart(request.id, runs.history()[0])
    return Page(html.suites([stored_report(_load(request.id))], served=True, other=other))


def compare_page(request: PageRequest) -> Page:
    """By default, the last two whole runs of a suite. Given one run, A is the older of the pair."""
    stored = runs.history()[0]
    a, b = request.query.get("a"), request.query.get("b")
    if not (a and b):
        whole = (run.run_id for run in stored if not partial_label(run))
        given = a or b or next((id for id in whole if counterpart(id, stored)), "")
        a, b = sorted([given, counterpart(given, stored)])
    found, problem = [], None
    try:
        found = [comparison_report(compare(_load(a), _load(b)))] if a and b else []
    except UsageError as error:
        problem = str(error)
    choices = {run.run_id: _choice(run) for run in stored} if len(stored) > 1 else {}
    return Page(html.comparisons(found, served=True, choices=choices, a=a, b=b, problem=problem))


def _choice(run: SuiteResult) -> str:
    started = local_time(run.started, "%b %d %H:%M:%S %Z")
    score = line(partial_label(run), 40) or percent(run.score)
    return f"{run.name} · {score} · {started} · {run.model}"


def _load(run_id: str) -> SuiteResult:
    if (run := load_with_totals(run_id)) is None:
        raise NotFound(f"No stored run has this id. Each suite keeps its last {runs.KEPT_RUNS}.")
    return run
