"""Which figures have moved from one period to the next, by more than chance would explain."""

from collections.abc import Iterator

from msgspec import Struct

from evalship.core.intervals import wilson
from evalship.production.totals import TraceTotals

# Fewer requests than this say little about a 95th percentile or a mean cost.
_MIN_REQUESTS = 40
_NOTABLE_RATIO = 1.25  # A figure that moves by a smaller factor is not reported as a change.


class FigureChange(Struct):
    """A figure that moved by more than chance would explain."""

    name: str  # A figure such as "latency_p95", or an outcome, in which case it is that one's rate.
    before: float
    now: float


def changes(before: TraceTotals, now: TraceTotals) -> Iterator[FigureChange]:
    old, new = _rates(before), _rates(now)
    for name in new | old:
        a, b = old.get(name, 0.0), new.get(name, 0.0)
        low_a, high_a = wilson(a * before.requests, before.requests)
        low_b, high_b = wilson(b * now.requests, now.requests)
        # With many requests any difference is more than chance, so it must be sizeable too.
        if (high_a < low_b or high_b < low_a) and _is_notable(a, b):
            yield FigureChange(name, a, b)
    if min(before.requests, now.requests) >= _MIN_REQUESTS:
        old, new = _amounts(before), _amounts(now)
        for name in new:
            if name in old and _is_notable(old[name], new[name]):
                yield FigureChange(name, old[name], new[name])


def _rates(totals: TraceTotals) -> dict[str, float]:
    return {
        "failure_rate": totals.failure_rate,
        **{outcome: count / totals.requests for outcome, count in totals.outcomes.items()},
        "cache_rate": totals.cache_rate,
        "escalation_rate": totals.escalation_rate,
        "failover_rate": totals.failed_over / totals.requests,
    }


def _amounts(totals: TraceTotals) -> dict[str, float]:
    amounts = {
        "latency_p50": totals.latency_p50,
        "latency_p95": totals.latency_p95,
        "first_word_p95": totals.first_word_p95,
        "cost_per_request": totals.cost_usd and totals.cost_usd / totals.requests,
    }
    return {name: amount for name, amount in amounts.items() if amount is not None}


def _is_notable(a: float, b: float) -> bool:
    return max(a, b) > _NOTABLE_RATIO * min(a, b)
