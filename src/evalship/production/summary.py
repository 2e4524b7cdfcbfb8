"""All that `evalship failures` says of a period: its totals, causes, incidents and changes."""

import random
import time
from functools import partial

import msgspec
from msgspec.structs import replace

from evalship.core.outcomes import Outcome
from evalship.production import incidents
from evalship.production.changes import FigureChange, changes
from evalship.production.filters import By
from evalship.production.incidents import (
    Failover,
    ServedModelChange,
    StoppedCandidate,
    ToolFailures,
)
from evalship.production.no_match import filter_names
from evalship.production.totals import TraceTotals, add_up, totals_of
from evalship.reports.advice import advice
from evalship.reports.causes import Cause, Failed, find_causes
from evalship.reports.text import input_text
from evalship.tracing.load_errors import (
    FailedCandidate,
    FailedReload,
    failed_candidates,
    failed_reloads,
)
from evalship.tracing.queries import FORMAT, Filter, Trace, get_trace, get_traces, one_connection

_MOST_READ = 300  # Of the failures, to find their causes.


class FailureSummary(TraceTotals, kw_only=True):
    """The totals of a period, with its slices and changes. This is also the JSON report."""

    format: int = FORMAT
    since: float | None
    until: float
    filters: list[str]  # What narrows the requests, in words.
    only_outcomes: tuple[str, ...]  # If there are any, no others count as failures.
    dropped: int  # Traces that could not be saved, and so are in no figure here.
    store_down_until: float | None  # The last time that the store took traces again.
    failovers: list[Failover]  # The most requests first.
    served_model_changes: list[ServedModelChange]  # The latest first.
    failed_reloads: list[FailedReload]
    failed_candidates: list[FailedCandidate]
    stopped_candidates: list[StoppedCandidate]  # The latest first.
    latest: dict[Outcome, Trace]  # The latest example of each kind of failure.
    causes: list[Cause] = []  # The largest first.
    causes_among: int = 0  # The failures that were read for them: all, or a sample.
    tools: list[ToolFailures]  # The most failures first.
    by: By | None
    slices: list[TraceTotals]
    before: TraceTotals | None  # The equally long period that ends at `since`, if it has traces.
    changes: list[FigureChange]


@one_connection()
def summarise(chosen: Filter, by: By | None = None) -> FailureSummary:
    """Add up the chosen traces: `summarise(Filter(since=time.time() - 3600), by="model")`.

    `chosen.outcomes` narrows what counts as a failure. Other requests still count as requests.
    """
    until = time.time() if chosen.until is None else min(chosen.until, time.time())
    every = replace(chosen, outcomes=())
    period = add_up(chosen, by)
    now, failed = period.totals, period.failed
    before = earliest = None
    if chosen.since is not None:
        earliest = 2 * chosen.since - until
        before = totals_of(replace(chosen, since=earliest, until=chosen.since))
    latest = {kind: id for id, kind in failed}
    has_either = period.has_tools or now.failed_over
    tools, failovers = incidents.tools_and_failovers(every) if has_either else ([], [])
    served = incidents.served_model_changes(every, earliest) if now.requests else []
    dropped, store_down_until = incidents.drops(chosen, until)
    examples = {kind: get_trace(latest[kind]) for kind in now.outcomes}
    read = [id for id, _ in random.Random(0).sample(failed, min(len(failed), _MOST_READ))]
    traces = get_traces(sorted(read, reverse=True))
    return FailureSummary(
        **msgspec.structs.asdict(now),
        since=chosen.since,
        until=until,
        filters=filter_names(every),
        only_outcomes=chosen.outcomes,
        dropped=dropped,
        store_down_until=store_down_until,
        failovers=failovers,
        served_model_changes=served,
        failed_reloads=failed_reloads(chosen.since or 0, until),
        failed_candidates=failed_candidates(chosen.since or 0, until, chosen.suite),
        stopped_candidates=incidents.stopped_candidates(chosen, until),
        latest=examples,
        causes=find_causes(map(_failed, traces), partial(next_step, examples)),
        causes_among=len(read),
        tools=tools,
        by=by,
        slices=period.slices,
        before=before,
        changes=list(changes(before, now)) if before and now.requests else [],
    )


def next_step(latest: dict[Outcome, Trace], outcome: Outcome) -> str:
    """What to do about one kind of failure in production."""
    if outcome == "wrong_answer":  # These were flagged by someone, and have no `expect` yet.
        return "turn them into cases with evalship promote, and evalship run finds their causes"
    if outcome == "crashed":  # Production has no target or check.
        return "find the step that raised with evalship traces ID"
    return advice(outcome, latest[outcome].max_tokens if outcome in latest else None)


def _failed(trace: Trace) -> Failed:
    # A guard that is not enforced may have objected too, but did not fail the request.
    verdicts = [one for one in (*trace.guards, *trace.judges) if one.outcome == trace.outcome]
    texts = "" if trace.input is None else input_text(trace.input), trace.output
    return Failed(trace.request_id, trace.outcome, trace.reason, verdicts, trace.steps, *texts)
