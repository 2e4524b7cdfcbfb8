"""The pages about production: failures over time, the list of traces, and one trace."""

import re
import time
from itertools import islice
from pathlib import Path
from typing import Any, get_args

from evalship.checks import cell_json
from evalship.core.errors import EvalshipError, UsageError
from evalship.core.outcomes import OUTCOMES
from evalship.production import traces_report
from evalship.production.failures_page import failures_page as render_failures
from evalship.production.promotion import describe, promote
from evalship.production.replay import count_turns
from evalship.production.summary import By, summarise
from evalship.tracing.queries import Filter, Trace, find_traces, get_trace, traced_suites
from evalship.viewer.pages import NotFound, Page, PageRequest, page

_PAGE_SIZE = 100
# The choices of period, each with its name and its length in hours.
_PERIODS = {
    "1h": ("hour", 1),
    "24h": ("24 hours", 24),
    "7d": ("7 days", 168),
    "30d": ("30 days", 720),
}


def failures_page(request: PageRequest) -> Page:
    query = {"since": "7d", **{name: value for name, value in request.query.items() if value}}
    groups = get_args(By)
    by: Any = query["by"] if query.get("by") in groups else "model"
    chosen = _filter(query)
    menus = _menus() | {"by": ("Group", {group: f"By {group}" for group in groups})}
    period = f"in the last {_PERIODS[query['since']][0]}"
    found = summarise(chosen, by)
    values = {"served": True, "read_only": request.read_only, "menus": menus, "query": query}
    return Page(render_failures(found, chosen, period, "", **values))


def traces_page(request: PageRequest) -> Page:
    query = request.query
    before = query.get("before", "g")  # Ids are hexadecimal, so they all sort before "g".
    found = list(islice(find_traces(_filter(query), before=before), _PAGE_SIZE + 1))
    kinds = {"": "Any outcome", "failed": "Any failure", "flagged": "Flagged"}
    menus = {"show": ("Outcome", kinds | {name: name for name in OUTCOMES}), **_menus()}
    menus["since"] = ("Period", {"": "Any time", **menus["since"][1]})
    values: dict[str, Any] = {"read_only": request.read_only, "menus": menus, "query": query}
    return page("traces.html", traces=found[:_PAGE_SIZE], older=found[_PAGE_SIZE:], **values)


def trace_page(request: PageRequest) -> Page:
    return _render_trace(request, _find(request))


def promote_trace(request: PageRequest) -> Page:
    """Make the trace a golden case, and show it again with what happened."""
    trace, name = _find(request), request.form.get("suite", "")
    expect = request.form.get("expect", "").replace("\r\n", "\n").strip()
    turn = request.form.get("turn", "").strip()
    try:
        if not re.fullmatch("[1-9][0-9]{0,5}|", turn):
            raise UsageError("The turn must be a whole number, from 1.")
        suite = request.project.load(name)
        chosen = get_trace(trace.request_id, suite.name)
        added = promote(suite, [chosen], cell_json(expect or None), int(turn) if turn else None)
    except EvalshipError as error:
        typed = {"expect": expect, "chosen": name, "turn": turn}
        return _render_trace(request, trace, status=400, problem=str(error), **typed)
    return _render_trace(request, trace, promoted=describe(added, name), chosen=name)


def _render_trace(request: PageRequest, trace: Trace, **more: Any) -> Page:
    suites = [] if request.read_only else request.project.suites()
    own = next((path for path in suites if Path(path).name.startswith(f"{trace.suite}.")), None)
    values: dict[str, Any] = {"promoted": None, "problem": None, "expect": "", "chosen": own}
    values |= {"turns": count_turns(trace), "turn": "", "read_only": request.read_only}
    choices = {path: path for path in suites}
    return page("trace.html", trace=trace, report=traces_report, suites=choices, **values | more)


def _find(request: PageRequest) -> Trace:
    try:
        return get_trace(request.id)
    except UsageError as error:
        gone = "No trace has this id. It may have expired, or been erased."
        raise NotFound(gone if request.read_only else str(error)) from error


def _filter(query: dict[str, str]) -> Filter:
    since, show = query.get("since"), query.get("show", "")
    if since and since not in _PERIODS:
        raise UsageError(f"The period must be one of {', '.join(_PERIODS)}.")
    return Filter(
        evals=query.get("source") == "evals",
        since=time.time() - 3600 * _PERIODS[since][1] if since else None,
        suite=query.get("suite") or None,
        user=query.get("user") or None,
        session=query.get("session") or None,
        outcomes=(show,) if show in OUTCOMES else (),
        failed=show == "failed",
        flagged=show == "flagged",
        search=query.get("q"),
    )


def _menus() -> dict[str, tuple[str, dict[str, str]]]:
    """The drop-down filters: for each query parameter, its title and its options."""
    return {
        "since": ("Period", {key: f"Last {text}" for key, (text, _) in _PERIODS.items()}),
        "source": ("Source", {"": "Production", "evals": "Evals and judges"}),
        "suite": ("Suite", {"": "Any suite"} | {name: name for name in traced_suites()}),
    }
