"""Names the filters on a list of traces, and finds which of them left it empty."""

from typing import Any

from msgspec.structs import replace

from evalship.core.errors import UsageError, unknown
from evalship.reports.numbers import utc
from evalship.reports.text import line
from evalship.tracing.queries import Filter, get_trace, select, traced_suites
from evalship.tracing.search import is_id_start
from evalship.tracing.store import open_store

IF_ELSEWHERE = "If the app keeps them elsewhere, set EVALSHIP_HOME or EVALSHIP_TRACES_URL to match."
_LATEST = 10_000  # The traces in which to look for the name that was meant.
_MOST_NAMED = 20


def filters_of(chosen: Filter, period: str) -> str:
    """To follow a noun, as in "in the last 7d for suite refunds and one user"."""
    named = " and ".join(line(name, 80) for name in filter_names(chosen))
    return f"{period} {named and f'for {named}'}".strip()


def filter_names(chosen: Filter) -> list[str]:
    """A few words for each filter but the period."""
    names = ["evals"] * chosen.evals
    names += [f"{it} {getattr(chosen, it)}" for it in _given(chosen, "suite", "model", "route")]
    # An id may be personal data, and a report gets passed around.
    names += [f"one {it}" for it in _given(chosen, "user", "session")]
    names += [f"outcome {' or '.join(chosen.outcomes)}"] * bool(chosen.outcomes)
    names += ["failed requests"] * chosen.failed + ["flagged replies"] * chosen.flagged
    names += [f"the search “{search}”" for search in [(chosen.search or "").strip()] if search]
    return names


def nothing_found(chosen: Filter, period: str, *, in_viewer: bool = False) -> list[str]:
    """A line that names the filters, and one with the cause and what to do about it."""
    return [
        f"No trace matches {filters_of(chosen, period)}".strip() + ".",
        _cause(chosen, in_viewer),
    ]


def traces_place() -> str:
    store = open_store()
    return store.name if store.is_shared else str(store.path.parent)


def _cause(chosen: Filter, in_viewer: bool) -> str:
    kind = "eval" if chosen.evals else "production"
    if is_id_start(id := (chosen.search or "").strip().lower()) and (found := _of_id(id)):
        return found
    unsearched = replace(chosen, search=None)
    if unsearched != chosen and _latest(unsearched):
        return (
            "There are traces, but none has all of these words in its kept text or its note. "
            "Masked or expired text cannot be found."
        )
    broad = replace(unsearched, outcomes=(), failed=False, flagged=False)
    if broad != unsearched and _latest(broad):
        return "There are requests, but none of them ended that way."
    ever = replace(broad, since=None, until=None)
    if ever != broad and (time := _latest(ever)):
        return f"There are some outside this period, the latest at {utc(time)}. Widen the period."
    if _latest(replace(ever, evals=not chosen.evals)):
        other = "Production" if chosen.evals else "Evals and judges"
        flag = (
            "Leave out --evals for production's."
            if chosen.evals
            else "--evals shows those of evals."
        )
        hint = f"Choose the source “{other}”." if in_viewer else flag
        return f"There are no such {kind} traces. {hint}"
    given = _given(chosen, "suite", "model", "route", "user", "session")
    if not given or not select("SELECT 1 FROM traces LIMIT 1", []):
        where = "yet" if in_viewer else f"in {line(traces_place(), 500)}"
        return (
            f"There are no {kind} traces {where}. Each request through `evalship.Client` or "
            f"`evalship serve` leaves one. {IF_ELSEWHERE}"
        )
    for name in given:
        alone: dict[str, Any] = {name: getattr(chosen, name)}
        if len(given) == 1 or not any(_latest(Filter(evals=it, **alone)) for it in (False, True)):
            return _unknown(name, alone[name])
    return f"There are traces of that {' and of that '.join(given)}, but none of them together."


def _given(chosen: Filter, *names: str) -> list[str]:
    return [name for name in names if getattr(chosen, name) is not None]


def _latest(chosen: Filter) -> float | None:
    where, values = chosen.sql()
    rows = select(f"SELECT started FROM traces WHERE {where} ORDER BY id DESC LIMIT 1", values)
    return rows[0][0] if rows else None


def _of_id(id: str) -> str:
    try:
        trace = get_trace(id)
    except UsageError:
        return ""
    suite = f" of suite {line(trace.suite, 80)}" if trace.suite else ""
    return (
        f"The filters leave out the trace with this id: {trace.source}{suite}, "
        f"{trace.outcome}, at {utc(trace.started)}."
    )


def _unknown(name: str, value: str) -> str:
    if name in ("user", "session"):
        return f"No trace has this {name}. Give the whole id, or the hash that traces show."
    query = f"""SELECT DISTINCT {name} FROM (
        SELECT {name} FROM traces ORDER BY id DESC LIMIT {_LATEST}) AS it WHERE {name} > ''"""
    known = traced_suites() if name == "suite" else [it for (it,) in select(query, [])]
    message = unknown(name, line(value, 80), known, list_known=len(known) <= _MOST_NAMED)
    return line(f"U{message[1:]}", 2000)
