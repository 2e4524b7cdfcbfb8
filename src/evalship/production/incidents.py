"""What went wrong in a period without failing a request, and so is in no failure rate."""

from typing import Any

import msgspec
from msgspec import Struct

from evalship.core.outcomes import Outcome
from evalship.core.steps import id_prefix, time_of
from evalship.tracing.queries import Filter, get_trace, select

MOST_TOOLS = 10  # That a report shows, each with its latest error.
_MOST_SERVED_MODELS = 50  # A router may name any number of them.


class ToolFailures(Struct):
    """A tool that raised or reported an error, whether or not its traces failed."""

    name: str
    calls: int  # Those that were seen as steps of their own.
    failures: int
    latest: str  # The id of the last trace in which it failed.
    reason: str = ""  # Its error there.


class Failover(Struct):
    """A model that could not be reached, so that requests went on to the next in their ladder."""

    model: str  # Its alias, if it has one.
    requests: int = 0
    skipped: int = 0  # Those that did not try it, since it kept failing.
    outcomes: dict[Outcome, int] = {}  # How it failed the others.
    answered_by: dict[str, int] = {}  # A request that no model answered is not here.
    time: float = 0.0  # Of the latest.
    latest: str = ""  # The id of that trace.


class ServedModelChange(Struct):
    """The provider has begun to answer for a model with another, such as a new snapshot."""

    model: str
    before: str
    now: str
    time: float
    first: str  # The id of the first trace that shows it.


class StoppedCandidate(Struct):
    suite: str
    version: str
    time: float
    reason: str


def tools_and_failovers(chosen: Filter) -> tuple[list[ToolFailures], list[Failover]]:
    """Each with the most failures first. They share a query, which reads the whole period."""
    where, values = chosen.sql()
    query = f"""SELECT tools, failovers, count(*), max(id) FROM traces
        WHERE (tools IS NOT NULL OR failovers IS NOT NULL) AND {where} GROUP BY 1, 2"""
    rows = select(query, values)
    return _failing_tools(rows), _failovers(rows)


def _failing_tools(rows: list[Any]) -> list[ToolFailures]:
    tools: dict[str, ToolFailures] = {}
    for listed, _, traces, latest in rows:
        for name, failed, calls in msgspec.json.decode(listed or "[]"):
            tool = tools.setdefault(name, ToolFailures(name, 0, 0, ""))
            tool.calls += calls * traces
            if failed:
                tool.failures += calls * traces
                tool.latest = max(tool.latest, latest)
    failing = [tool for tool in tools.values() if tool.failures]
    failing.sort(key=lambda tool: (-tool.failures, tool.name))
    for tool in failing[:MOST_TOOLS]:
        steps = (it for it in get_trace(tool.latest).steps if it.outcome == "crashed")
        tool.reason = next((it.reason for it in steps if it.name == tool.name), "")
    return failing


def _failovers(rows: list[Any]) -> list[Failover]:
    models: dict[str, Failover] = {}
    for _, listed, traces, latest in rows:
        # A run counts once for a model, however many of its calls failed over.
        items = {item[0]: item for item in msgspec.json.Decoder().decode_lines(listed or "")}
        for name, outcome, skipped, answerer in items.values():
            one = models.setdefault(name, Failover(name))
            one.requests += traces
            if skipped:
                one.skipped += traces
            else:
                one.outcomes[outcome] = one.outcomes.get(outcome, 0) + traces
            if answerer:
                one.answered_by[answerer] = one.answered_by.get(answerer, 0) + traces
            one.latest = max(one.latest, latest)
    for one in models.values():
        one.time = time_of(one.latest)
        one.outcomes, one.answered_by = most_first(one.outcomes), most_first(one.answered_by)
    return sorted(models.values(), key=lambda one: (-one.requests, one.model))


def served_model_changes(chosen: Filter, earliest: float | None) -> list[ServedModelChange]:
    """Each served model's first reply of the period, if the reply before it named another.

    That reply may be as old as `earliest`. The period is read once, and is never sorted.
    """
    # A reply from the cache names the model that wrote it long ago, and after a failover
    # another region may answer under the same name.
    asked = "served_model IS NOT NULL AND cache NOT IN ('hit', 'semantic') AND failovers IS NULL"
    where, values = msgspec.structs.replace(chosen, since=None).sql()
    seen: list[str] = []
    changes, after = [], id_prefix(chosen.since or 0)
    for number in range(_MOST_SERVED_MODELS):
        is_new = "(served_model != ? OR model != ?) AND " * number
        query = f"""SELECT id, served_model, model FROM traces
            WHERE {is_new} {asked} AND {where} AND id > ? ORDER BY id LIMIT 1"""
        if not (rows := select(query, [*seen, *values, after])):
            break
        [(after, served, model)] = rows
        seen += [served, model]
        query = f"""SELECT served_model FROM traces WHERE id > ? AND id < ? AND model = ?
            AND {asked} AND {where} ORDER BY id DESC LIMIT 1"""
        for (before,) in select(query, [id_prefix(earliest or 0), after, model, *values]):
            if before != served:
                changes.append(ServedModelChange(model, before, served, time_of(after), after))
    return changes[::-1]


def drops(chosen: Filter, until: float) -> tuple[int, float | None]:
    """How many traces were lost, and the last time that the store had fallen behind."""
    query = """SELECT coalesce(sum(count), 0), max(time) FROM drops
        WHERE time BETWEEN ? AND ? AND suite = coalesce(?, suite)"""
    rows = select(query, [chosen.since or 0, until, chosen.suite])
    return (rows[0][0], rows[0][1]) if rows else (0, None)


def most_first(counts: dict[Any, int]) -> dict[Any, int]:
    """Ties go by name, since the engines return rows in different orders."""
    return dict(sorted(counts.items(), key=lambda item: (-item[1], item[0])))


def stopped_candidates(chosen: Filter, until: float) -> list[StoppedCandidate]:
    if chosen.evals or not select("SELECT 1 FROM state WHERE name LIKE ? LIMIT 1", ["rollout %"]):
        return []
    from evalship.rollout.state import stops  # It is slow to import.

    return [
        StoppedCandidate(suite, version, stop.time, stop.reason)
        for suite, version, stop in stops(chosen.since or 0, until)
        if chosen.suite in (None, suite)
    ]
