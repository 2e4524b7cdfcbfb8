"""What a trial's evidence shows. Each answer stays valid however often it is asked for."""

from math import ceil, log
from typing import Literal

from msgspec import Struct

from evalship.core.sequential import Sample, exceeds, falls_short, needed
from evalship.rollout.evidence import Evidence, Measure, Terms
from evalship.suite import Suite

MARGIN = 0.02  # The rise that `no_worse` rules out.
# The chance that each measure stops a candidate which is no worse. With the watch's looks at the
# latest requests alone, they add up to under 1%.
FALSE_STOPS: dict[Measure, float] = {
    "failures": 0.006,
    "errors": 0.001,
    "judges": 0.0015,
    "flags": 0.0005,
    "cost": 0.00025,
    "latency": 0.00025,
}
_FALSE_PASS = 0.05
_FALSE_PRAISE = 0.001  # For each of three measures and each of `_GAINS`, which overlap.
_GAINS = (0.0, 0.1, 0.3)
_DOUBT = 0.2  # A measure that would stop the candidate at this level holds back a pass.


class Finding(Struct):
    verdict: Literal["better", "no_worse", "worse", "too_early"]
    measure: Measure | Literal["cache"] | None = None  # That decided, or that is waited for.
    more_requests: int | None = None  # To the candidate, if it is too early and that can be told.


def terms_of(suite: Suite) -> Terms:
    gate, has_judges = suite.settings.gate, any(it.sample for it in suite.settings.judges)
    limits = gate.max_cost_increase, gate.max_latency_increase
    return Terms(bool(suite.plan().guards), has_judges, *limits)


def reason_to_stop(evidence: Evidence, caution: float = 1.0) -> Measure | None:
    """The measure by which the candidate is worse, if any. `caution` divides the error."""
    for measure, error in FALSE_STOPS.items():
        # The candidate's own cache may be the warm one, as after a restart.
        excused = 0 if measure == "errors" else max(0, -evidence.hidden_rise(measure))
        if exceeds(evidence.sample(measure), excused, error / caution):
            return measure
    return None


def decide(evidence: Evidence) -> Finding:
    if reason := reason_to_stop(evidence):
        return Finding("worse", reason)
    # These must be shown to be within the margin. The rest must only not look worse.
    measures: list[Measure] = ["failures"]
    if evidence.terms.has_judges:
        measures.append("judges")
    if any(side.flagged for side in evidence.sides):
        measures.append("flags")
    samples = {measure: evidence.sample(measure) for measure in measures}
    better = _better(samples)
    if not better and (left := [it for it in measures if not _is_within(samples[it], MARGIN)]):
        more = {measure: _more_requests(evidence, samples[measure]) for measure in left}
        slowest = max(left, key=lambda measure: more[measure] or float("inf"))
        return Finding("too_early", slowest, more[slowest])
    for measure in FALSE_STOPS:
        if measure not in samples and exceeds(evidence.sample(measure), 0, _DOUBT):
            return Finding("too_early", measure, 3 * evidence.sides[1].requests)
    # A pass must hold both without the cached replies and with them.
    warm = {it: _raised(samples[it], max(0, evidence.hidden_rise(it))) for it in measures}
    if better and (better := _better(warm)):
        return Finding("better", better)
    if all(_is_within(sample, MARGIN) for sample in warm.values()):
        return Finding("no_worse")
    return Finding("too_early", "cache")


def _raised(sample: Sample, rise: float) -> Sample:
    return Sample(tuple(value + rise for value in sample.values), sample.counts)


def _is_within(sample: Sample, margin: float) -> bool:
    return falls_short(sample, margin, _FALSE_PASS)


def _better(samples: dict[Measure, Sample]) -> Measure | None:
    """The measure that has fallen, if the others are within the margin or within what it gained."""
    for measure, sample in samples.items():
        others = [one for name, one in samples.items() if name != measure]
        for gain in _GAINS:
            if falls_short(sample, -gain, _FALSE_PRAISE) and all(
                _is_within(one, max(MARGIN, gain / len(others))) for one in others
            ):
                return measure
    return None


def _more_requests(evidence: Evidence, sample: Sample) -> int | None:
    """To rule out the margin or to prove a rise, whichever is nearer, if things go on as so far."""
    size, requests = sum(sample.counts), evidence.sides[1].requests
    if not size and requests >= 20:
        return None
    squares = sum(value**2 * count for value, count in zip(*sample, strict=True))
    variance = squares / max(1, size) - sample.mean**2
    is_rising = sample.mean > MARGIN / 2
    gap = sample.mean if is_rising else MARGIN - sample.mean
    error = FALSE_STOPS["failures"] if is_rising else _FALSE_PASS
    # Without any noise, a comparison still multiplies the evidence by no more than 1 + gap.
    total = max(needed(gap, variance, error, 0.5), (1.5 - log(error)) / gap)
    more = max(total - size, size / 10, 1) * (requests / size if size else 1)
    step = 10 ** max(1, len(str(ceil(more))) - 2)
    return int(ceil(more / step) * step)
