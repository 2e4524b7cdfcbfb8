"""Scores a way of choosing between models, against sending requests to them at random."""

from collections.abc import Sequence
from math import ceil, floor, fsum, sqrt
from statistics import fmean, stdev
from typing import Literal

from msgspec import Struct

from evalship.core.intervals import Z95, Interval, wilson
from evalship.core.reply import total_cost
from evalship.routing.survey import CaseTrial

# "other" is a model between the small and the large one. "best" is an oracle: for each case, the
# cheapest model that turned out to pass.
StrategyKind = Literal["small", "large", "other", "rules", "escalation", "proposed", "best"]


class Strategy(Struct, kw_only=True):
    """One way of choosing a model, and how it did."""

    kind: StrategyKind
    name: str
    current: bool = False  # Whether this is what the suite does today.
    total: int
    passed: int
    score: float
    score_interval: Interval
    large_share: float  # The share of requests that call the large model.
    cost_usd: float | None  # The mean for one request, without judges.
    cost_interval: Interval | None
    latency_p50: float
    latency_interval: Interval  # Of the median.
    latency_p95: float
    gap_recovered: float | None  # 0 at the small model's score, and 1 at the large one's.
    # Its score minus that of sending requests to the large model at random for the same money.
    edge: float
    edge_interval: Interval


def escalate(rungs: Sequence[CaseTrial]) -> CaseTrial:
    """Simulate a ladder: return the first reply that passes the guards, paying for each call."""
    asked = next((at for at, rung in enumerate(rungs, 1) if not rung.escalates), len(rungs))
    rungs = rungs[:asked]
    return CaseTrial(
        rungs[-1].passed,
        total_cost(rung.cost_usd for rung in rungs),
        sum(rung.latency for rung in rungs),
        large=any(rung.large for rung in rungs),
    )


def oracle(cheapest_first: Sequence[CaseTrial]) -> CaseTrial:
    """The cheapest model that passed, or else the cheapest of all."""
    return next((one for one in cheapest_first if one.passed), cheapest_first[0])


class RandomSplit:
    """The baseline that a strategy has to beat.

    Sending a random 30% of requests to the large model gains 30% of its lead over the small one.
    A strategy is worth having only if it scores more than that for the same money.
    """

    def __init__(self, small: Sequence[CaseTrial], large: Sequence[CaseTrial]) -> None:
        self._small = small
        self._costs = mean_cost(small), mean_cost(large)
        self.leads = [big.passed - little.passed for little, big in zip(small, large, strict=True)]

    def edges(self, trials: Sequence[CaseTrial]) -> list[float]:
        """For each case, how much more the strategy scored than a random split of the same cost."""
        (least, most), cost = self._costs, mean_cost(trials)
        if least is None or most is None or cost is None or most <= least:
            share = fmean(one.large for one in trials)  # With no prices, count calls instead.
        else:
            share = min(max((cost - least) / (most - least), 0), 1)
        if sum(self.leads) < 0:  # If the large model is worse, the baseline never calls it.
            share = 0
        return [
            one.passed - small.passed - share * lead
            for one, small, lead in zip(trials, self._small, self.leads, strict=True)
        ]

    def measure(self, kind: StrategyKind, name: str, trials: Sequence[CaseTrial]) -> Strategy:
        total, passed = len(trials), sum(one.passed for one in trials)
        gain, lead = passed - sum(one.passed for one in self._small), sum(self.leads)
        latencies, edges = sorted(one.latency for one in trials), self.edges(trials)
        ranks = Z95 * sqrt(total) / 2  # How far from the middle the true median may lie.
        low, high = max(floor(total / 2 - ranks) - 1, 0), min(ceil(total / 2 + ranks), total - 1)
        return Strategy(
            kind=kind,
            name=name,
            total=total,
            passed=passed,
            score=passed / total,
            score_interval=wilson(passed, total),
            large_share=fmean(one.large for one in trials),
            cost_usd=mean_cost(trials),
            cost_interval=_cost_interval(trials),
            latency_p50=latencies[total // 2],
            latency_interval=(latencies[low], latencies[high]),
            latency_p95=latencies[total * 95 // 100],
            gap_recovered=gain / lead if lead > 0 else None,
            edge=fmean(edges),
            edge_interval=difference_interval(edges),
        )


def difference_interval(differences: Sequence[float]) -> Interval:
    """The 95% interval of the mean of case-by-case differences in score.

    It first adds half a win, half a loss and one tie (Agresti and Min's adjustment). Without
    that, a few cases that happen to agree would give an interval of no width.
    """
    total = len(differences) + 2
    mean = fsum(differences) / total
    variance = (fsum(difference**2 for difference in differences) + 1) / total - mean**2
    spread = Z95 * sqrt(variance / total)
    return mean - spread, mean + spread


def mean_cost(trials: Sequence[CaseTrial]) -> float | None:
    total = total_cost(one.cost_usd for one in trials)
    return None if total is None else total / len(trials)


def _cost_interval(trials: Sequence[CaseTrial]) -> Interval | None:
    mean = mean_cost(trials)
    if mean is None or len(trials) < 2:
        return None
    spread = Z95 * stdev(one.cost_usd or 0.0 for one in trials) / sqrt(len(trials))
    return max(mean - spread, 0.0), mean + spread
