"""Each side's figures, as the JSON report has them, and in words."""

from msgspec import Struct

from evalship.core.outcomes import Outcome
from evalship.reports.numbers import duration, money, percent
from evalship.rollout.evidence import Evidence, Measure, Side


class Figures(Struct, kw_only=True):
    """Of all of a side's requests, except that cost and latency leave out cached replies."""

    requests: int
    failures: int  # With those that a judge failed or, in a canary, that were flagged.
    outcomes: dict[Outcome, int]
    fresh: int  # The requests that are evidence.
    fresh_failures: int  # By an error or a guard.
    errors: int
    judged: int
    judged_wrong: int
    flagged: int
    cached: int
    cost_per_request_usd: float | None
    latency_p50: float | None  # Of the latest 10,000, as is `latency_p95`.
    latency_p95: float | None

    @classmethod
    def of(cls, side: Side) -> "Figures":
        times, asked = sorted(side.latencies), side.requests - side.cached
        return cls(
            requests=side.requests,
            failures=side.outcomes.total(),
            outcomes=dict(side.outcomes.most_common()),
            fresh=side.fresh,
            fresh_failures=side.fresh_failures,
            errors=side.errors,
            judged=side.judged,
            judged_wrong=side.judged_wrong,
            flagged=side.flagged,
            cached=side.cached,
            cost_per_request_usd=side.cost / asked if asked and not side.unpriced else None,
            latency_p50=times[len(times) // 2] if times else None,
            latency_p95=times[int(0.95 * len(times))] if times else None,
        )

    def share(self, measure: Measure) -> tuple[int, int]:
        """How many went wrong by this measure, and out of how many."""
        if measure == "judges":
            return self.judged_wrong, self.judged
        if measure == "failures":
            return self.fresh_failures, self.fresh
        return self.errors if measure == "errors" else self.flagged, self.requests

    def text(self, measure: Measure) -> str:
        if measure == "cost":
            return money(self.cost_per_request_usd) if self.requests else "–"
        if measure == "latency":
            return duration(self.latency_p50)
        wrong, total = self.share(measure)
        return percent(wrong / total) if total else "–"


_CLAUSES: dict[Measure, str] = {
    "failures": "{} of its requests failed",
    "errors": "{} of its requests got no answer",
    "judges": "judges failed {} of its replies",
    "flags": "{} of its replies were flagged",
    "cost": "it cost {} a request",
    "latency": "its median reply took {}",
}


def contrast(evidence: Evidence, measure: Measure) -> str:
    """As in "40% of its requests failed, against 16% for the present version"."""
    if not any(side.requests for side in evidence.sides):
        return "neither version has had a request"
    present, candidate = (Figures.of(side).text(measure) for side in evidence.sides)
    text = f"{_CLAUSES[measure].format(candidate)}, against {present} for the present version"
    terms = evidence.terms
    limits = {"cost": terms.max_cost_increase, "latency": terms.max_latency_increase}
    if (limit := limits.get(measure)) is not None:
        text += f", and the gate allows {percent(limit)} more"
    return text
