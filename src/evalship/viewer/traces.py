"""The pages about production: failures over time, the list of traces, and one trace."""

import re
import time
from collections.abc import Collection
from itertools import islice
from typing import Any, get_args

from evalship.checks import cell_json
from evalship.core.errors import EvalshipError, UsageError, unknown
from evalship.core.outcomes import OUTCOMES
from evalship.core.steps import time_of
from evalship.production import traces_report
from evalship.production.failures_page import failures_page as render_failures
from evalship.production.filters import By
from evalship.production.no_match import filters_of, nothing_found
from evalship.production.promotion import describe, promote
from evalship.production.replay import said_by_user
from evalship.production.summary import summarise
from evalship.reports.numbers import utc
from evalship.tracing.queries import (
    Filter,
    Trace,
    count_traces,
    get_trace,
    one_connection,
    trace_pages,
    traced_suites,
)
from evalship.tracing.search import is_id_start
from evalship.viewer.pages import NotFound, Page, PageRequest, page

_PAGE_SIZE = 100
_SEARCH_SECONDS = 1.0
_QUICK_TRACES = 100_000  # Adding up this many takes about a second.
_KINDS = {"": "Any outcome", "failed": "Any failure", "flagged": "Flagged"}
# The choices of period, each with its name and its length in hours.
_PERIODS = {
    "1h": ("hour", 1),
    "24h": ("24 hours", 24),
    "7d": ("7 days", 168),
    "30d": ("30 days", 720),
}


@one_connection()
def failures_page(request: PageRequest) -> Page:
    # A search or a choice of outcome would change what the rates are of, so neither is taken.
    names = ("since", "source", "suite", "user", "session", "by")
    query = {it: request.query[it] for it in names if request.query.get(it)}
    query["since"] = query.get("since") or _default_period(query)
    groups = {group: f"By {group}" for group in get_args(By)}
    by: Any = _choice(query, "by", groups) or "model"
    chosen, period = _filter(query), _period(query)
    found = summarise(chosen, by)
    empty = [] if found.requests else nothing_found(chosen, period, in_viewer=True)
    menus = _menus(query) | {"by": ("Group", groups)}
    values = {"served": True, "read_only": request.read_only, "menus": menus, "query": query}
    return Page(render_failures(found, chosen, period, empty, **values))


def _default_period(query: dict[str, str]) -> str:
    """A week, or less if that would be slow to add up. It is never cut to an empty period."""
    period = "7d"
    for shorter in ("24h", "1h"):
        whole, part = (_filter(query | {"since": it}) for it in (period, shorter))
        if count_traces(whole, _QUICK_TRACES + 1) <= _QUICK_TRACES or not count_traces(part, 1):
            break
        period = shorter
    return period


@one_connection()
def traces_page(request: PageRequest) -> Page:
    query = request.query
    chosen, period = _filter(query), _period(query)
    before = query.get("before") or "g"  # Ids are hexadecimal, so they all sort before "g".
    found, paused_at = _listed(chosen, before)
    menus = {"show": ("Outcome", _KINDS | {name: name for name in OUTCOMES}), **_menus(query)}
    menus["since"] = ("Period", {"": "Any time", **menus["since"][1]})
    values: dict[str, Any] = {"read_only": request.read_only, "menus": menus, "query": query}
    values |= {"report": traces_report, "filters": filters_of(chosen, period)}
    older, last = "", paused_at
    if found[_PAGE_SIZE:]:
        older = traces_report.older(chosen, found[_PAGE_SIZE - 1])
        last = found[_PAGE_SIZE - 1].request_id
    elif paused_at:
        older = f"The search has gone back to {utc(time_of(paused_at))}."
        values["empty"] = ["No trace matches so far.", "Older traces have not been searched yet."]
    elif not found and before == "g":
        values["empty"] = nothing_found(chosen, period, in_viewer=True)
    elif not found:
        values["empty"] = ["There are no older traces.", "They may have expired."]
    return page("traces.html", traces=found[:_PAGE_SIZE], older=older, last=last, **values)


def _listed(chosen: Filter, before: str) -> tuple[list[Trace], str | None]:
    """One more trace than a page holds. If a search runs out of time, also the id it got to."""
    found: list[Trace] = []
    deadline = time.monotonic() + _SEARCH_SECONDS
    is_id = is_id_start((chosen.search or "").lower())  # Its trace is wanted, however old it is.
    for traces, reached in trace_pages(chosen, before):
        found += islice(traces, _PAGE_SIZE + 1 - len(found))
        if len(found) > _PAGE_SIZE:
            break
        if chosen.search and time.monotonic() > deadline and (found or not is_id):
            return found, reached
    return found, None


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
        if not name:
            raise UsageError("Choose the suite that gets the case.")
        suite = request.project.load(name)
        chosen = get_trace(trace.request_id, suite.name)
        added, refused = promote(suite, [chosen], cell_json(expect or None), int(turn or 0) or None)
        if refused:
            raise UsageError(refused[0].reason)
    except EvalshipError as error:
        typed = {"expect": expect, "chosen": name, "turn": turn}
        return _render_trace(request, trace, status=400, problem=str(error), **typed)
    return _render_trace(request, trace, promoted=describe(added, name), chosen=name, turn=turn)


def _render_trace(request: PageRequest, trace: Trace, **more: Any) -> Page:
    suites = [] if request.read_only else request.project.suites()
    own = request.project.serving(trace.suite, trace.version) if suites else None
    values: dict[str, Any] = {"promoted": None, "problem": None, "expect": "", "chosen": own}
    values |= {"turns": said_by_user(trace), "turn": "", "read_only": request.read_only}
    return page("trace.html", trace=trace, report=traces_report, suites=suites, **values | more)


def _find(request: PageRequest) -> Trace:
    try:
        return get_trace(request.id)
    except UsageError as error:
        gone = "No trace has this id. It may have expired, or been erased."
        raise NotFound(gone if request.read_only else str(error)) from error


def _filter(query: dict[str, str]) -> Filter:
    since = _choice(query, "since", _PERIODS)
    show = _choice(query, "show", [*OUTCOMES, "failed", "flagged"])
    return Filter(
        evals=_choice(query, "source", ["production", "evals"]) == "evals",
        since=time.time() - 3600 * _PERIODS[since][1] if since else None,
        suite=query.get("suite") or None,
        user=query.get("user", "").strip() or None,
        session=query.get("session", "").strip() or None,
        outcomes=(show,) if show in OUTCOMES else (),
        failed=show == "failed",
        flagged=show == "flagged",
        search=query.get("q", "").strip() or None,
    )


def _choice(query: dict[str, str], name: str, known: Collection[str]) -> str:
    """A mistyped filter is refused, or the page would seem to have applied it."""
    if (value := query.get(name, "")) and value not in known:
        raise UsageError(f"The address has an {unknown(name, value[:80], known)}")
    return value


def _period(query: dict[str, str]) -> str:
    return f"in the last {_PERIODS[query['since']][0]}" if query.get("since") else ""


def _menus(query: dict[str, str]) -> dict[str, tuple[str, dict[str, str]]]:
    """The drop-down filters: for each query parameter, its title and its options."""
    suites = filter(None, [*traced_suites(), query.get("suite")])  # Even one that has no traces.
    return {
        "since": ("Period", {key: f"Last {text}" for key, (text, _) in _PERIODS.items()}),
        "source": ("Source", {"": "Production", "evals": "Evals and judges"}),
        "suite": ("Suite", {"": "Any suite"} | {name: name for name in suites}),
    }
