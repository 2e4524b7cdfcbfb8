"""How a trial stands now. `TrialStatus` is also the JSON report."""

import time
from contextlib import suppress
from typing import Literal

from msgspec import Struct

from evalship.core.errors import UsageError
from evalship.rollout import state
from evalship.rollout.evidence import Answer, Evidence, Ignored, Measure, Terms
from evalship.rollout.figures import Figures, contrast
from evalship.rollout.requests import Reader
from evalship.rollout.state import Standing, Stop
from evalship.rollout.trial import Trial
from evalship.rollout.verdict import MARGIN, Finding, decide
from evalship.tracing.queries import FORMAT, get_trace, select
from evalship.tracing.store import open_store
from evalship.tracing.trace import Trace


class Mistake(Struct):
    """A request that the candidate got wrong."""

    candidate: Trace
    present: Trace | None  # In a shadow, the reply that passed.


class TrialStatus(Struct, kw_only=True):
    format: int = FORMAT
    verdict: Literal["better", "no_worse", "worse", "too_early"]
    stopped: bool
    present: Figures
    candidate: Figures
    measure: Measure | Literal["cache"] | None  # That decided, or that is waited for.
    reason: str  # Both sides' figures by that measure.
    margin: float = MARGIN
    more_requests: int | None  # To the candidate, if it is too early and that can be told.
    comparisons: int
    ignored: dict[Ignored, int]
    trial: Trial
    terms: Terms
    stopped_at: float | None
    restarted_at: float | None
    mistakes: list[Mistake]


def trial_status(trial: Trial, terms: Terms, *, may_stop: bool = False) -> TrialStatus:
    """Read all of a trial's requests. With `may_stop`, a candidate that is worse is stopped."""
    store, standing, evidence = open_store(), Standing(), Evidence(trial.shadow, terms)
    if select("SELECT 1", []):  # Like any query, it first stores the traces that were spooled.
        standing = state.read(store, trial)[0]
        reader = Reader(store, trial, terms, standing.since)
        while reader.read_page():
            pass
        evidence = reader.evidence
    stop = standing.stop
    finding = Finding("worse", stop.measure) if stop else decide(evidence)
    measure = finding.measure if finding.measure and finding.measure != "cache" else "failures"
    reason = stop.reason if stop else contrast(evidence, measure)
    if finding.verdict == "worse" and may_stop and not stop:
        state.record_stop(store, trial, standing, Stop(time.time(), measure, reason))
        stop = state.read(store, trial)[0].stop
    return TrialStatus(
        verdict=finding.verdict,
        stopped=stop is not None,
        present=Figures.of(evidence.sides[0]),
        candidate=Figures.of(evidence.sides[1]),
        measure=finding.measure,
        reason=reason,
        more_requests=finding.more_requests,
        comparisons=sum(evidence.sample("failures").counts),
        ignored=dict(evidence.ignored.most_common()),
        trial=trial,
        terms=terms,
        stopped_at=stop.time if stop else None,
        restarted_at=standing.since or None,
        mistakes=[
            Mistake(trace, _trace(present))
            for candidate, present in reversed(evidence.examples)
            if (trace := _trace(candidate))
        ],
    )


def _trace(answer: Answer | None) -> Trace | None:
    with suppress(UsageError):  # It has just expired, or been erased.
        return get_trace(answer.id) if answer else None
    return None
