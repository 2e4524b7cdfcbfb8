"""Reads requests and their answers from production's traces, which are masked already."""

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path

from evalship.core.errors import UsageError
from evalship.core.jsontext import Json, as_text
from evalship.core.request import Chunk
from evalship.core.transcript import Transcript
from evalship.production.promotion import masked_defaults, own_variables, read_traces
from evalship.production.replay import replay
from evalship.production.requests import MASKED, distinct_requests, why_none
from evalship.review.queue import Item
from evalship.review.runs import calls_in
from evalship.review.sampling import POOL, Sampler
from evalship.suite import Suite
from evalship.tracing import ATTACHMENT, CUT, WITHHELD
from evalship.tracing.queries import Filter, Trace, find_traces, get_trace, one_connection


def read_traffic(sampler: Sampler, since: float, period: str, wanted: int) -> Iterator[Item]:
    """An app's suite gets whole runs, and a prompt's suite its own requests."""
    suite = sampler.suite
    if suite.settings.target:
        yield from _usable(sampler, _replayed(suite, _runs(suite, since)))
    else:
        yield from _usable(sampler, _requests(suite, since, wanted))
    if not sampler.read:
        raise UsageError(why_none(suite, since, period))


def is_export(path: Path) -> bool:
    """Whether `evalship traces --json` wrote this file."""
    with suppress(OSError), path.open("rb") as file:
        return bool(re.match(rb'\{\s*"format":\s*\d+,\s*"traces":', file.read(100)))
    return False


def read_export(sampler: Sampler, path: Path) -> Iterator[Item]:
    traces = (trace for trace in read_traces(path) if trace.source != "judge")
    return _usable(sampler, _replayed(sampler.suite, traces))


def _usable(sampler: Sampler, found: Iterable[tuple[Item, str]]) -> Iterator[Item]:
    for item, flaw in found:
        sampler.read += 1
        if flaw:
            sampler.skipped[f"with {flaw}"] += 1
        else:
            yield item


@one_connection()
def add_owners(items: list[Item]) -> None:
    """A request may be one step of a run, and only the run may say whose it is."""
    for item in items:
        with suppress(UsageError):  # It has just expired.
            item.owners = sorted({*item.owners, *_owners(get_trace(item.source.split()[1]))})


def _requests(suite: Suite, since: float, wanted: int) -> Iterator[tuple[Item, str]]:
    for found in distinct_requests(suite, since, wanted):
        item, case = _item(found.trace), found.case
        item.input, item.context = case.input, case.context
        item.vars = _read_by(suite, case.vars)
        is_whole = found.flaw in ("", MASKED) or (
            found.flaw == "missing chunks" and "context" not in suite.prompt.names
        )
        yield item, "" if is_whole and "[chunk " not in item.asked else found.flaw


def _runs(suite: Suite, since: float) -> Iterator[Trace]:
    """The newest under the suite's name or, if it has none, the newest runs of any app."""
    named = Filter(since=since, suite=suite.name)
    traces = find_traces(named)
    if not next(find_traces(named), None):
        every = islice(find_traces(Filter(since=since)), 10 * POOL)
        traces = (trace for trace in every if trace.steps[1:] or not trace.suite)
    return islice(traces, POOL)


def _replayed(suite: Suite, traces: Iterable[Trace]) -> Iterator[tuple[Item, str]]:
    """Each trace as `promote` would take it, and why it cannot be a case."""
    defaults = masked_defaults(suite).vars
    for trace in traces:
        item, asked = _item(trace), replay(suite, trace)
        item.input, item.vars = asked.input, own_variables(asked.vars, defaults)
        if suite.settings.target and asked.after:
            item.tool_calls = calls_in(suite, asked.after)
        if not suite.settings.target:
            item.vars = _read_by(suite, item.vars)
            kept = (id for id in asked.chunk_ids if id in trace.chunks)
            item.context = tuple(Chunk(trace.chunks[id], id) for id in kept)
            if "context" in suite.prompt.names and len(item.context) < len(asked.chunk_ids):
                yield item, "missing chunks"
                continue
        text = item.asked
        marks = (CUT, WITHHELD, "[chunk ", f"[{ATTACHMENT}]")
        is_whole = text and not any(mark in text for mark in marks)
        yield item, "" if is_whole else "text that was cut or not kept"


def _read_by(suite: Suite, vars: Json) -> Json:
    """The cases may have no place for a variable that nothing reads."""
    return {name: it for name, it in vars.items() if name in suite.variable_names}


def _item(trace: Trace) -> Item:
    calls = trace.tool_calls or Transcript(steps=trace.steps).tool_calls
    source, output = f"trace {trace.request_id}", as_text(trace.output)
    return Item("", output=output, tool_calls=calls, source=source, owners=_owners(trace))


def _owners(trace: Trace) -> list[str]:
    return [owner for owner in (trace.request_id, trace.user) if owner]
