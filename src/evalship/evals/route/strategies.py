"""Scoring a way of choosing models, from what each model did with each case. No I/O."""

from collections.abc import Sequence
from math import ceil, floor, fsum, sqrt
from statistics import fmean, stdev

from msgspec import Struct

from evalship.core.intervals import Z95, wilson
from evalship.core.reply import total_cost
from evalship.evals.route.result import Interval, Kind, Strategy


class Try(Struct, frozen=True, gc=False):
    """What a model, or a ladder of them, did with one case."""

    passed: bool
    cost_usd: float | None
    latency: float
    moves_on: bool = False  # A ladder would ask its next model.
    large: bool = False  # The large model was called.


def climb(rungs: Sequence[Try]) -> Try:
    """What a ladder does: it stands on the first reply that passes the guards, and pays for all."""
    asked = next((at for at, rung in enumerate(rungs, 1) if not rung.moves_on), len(rungs))
    rungs = rungs[:asked]
    return Try(
        rungs[-1].passed,
        total_cost(rung.cost_usd for rung in rungs),
        sum(rung.latency for rung in rungs),
        large=any(rung.large for rung in rungs),
    )


def hindsight(cheapest_first: Sequence[Try]) -> Try:
    return next((one for one in cheapest_first if one.passed), cheapest_first[0])


class Yardstick:
    """Chance. Sending a random share of requests to the large model buys that share of its lead,
    so a strategy is worth having only if it scores more than that for the same money."""

    def __init__(self, small: Sequence[Try], large: Sequence[Try]) -> None:
        self._small = small
        self._costs = mean_cost(small), mean_cost(large)
        self.leads = [big.passed - little.passed for little, big in zip(small, large, strict=True)]

    def edges(self, tries: Sequence[Try]) -> list[float]:
        """For each case, what the strategy scored beyond chance."""
        (least, most), cost = self._costs, mean_cost(tries)
        if least is None or most is None or cost is None or most <= least:
            share = fmean(one.large for one in tries)  # With no prices, calls stand for money.
        else:
            share = min(max((cost - least) / (most - least), 0), 1)
        if sum(self.leads) < 0:  # Nobody would pay for a share of a worse model.
            share = 0
        return [
            one.passed - small.passed - share * lead
            for one, small, lead in zip(tries, self._small, self.leads, strict=True)
        ]

    def measure(self, kind: Kind, name: str, tries: Sequence[Try]) -> Strategy:
        total, passed = len(tries), sum(one.passed for one in tries)
        gain, lead = passed - sum(one.passed for one in self._small), sum(self.leads)
        latencies, edges = sorted(one.latency for one in tries), self.edges(tries)
        ranks = Z95 * sqrt(total) / 2  # How far from the middle the true median may lie.
        low, high = max(floor(total / 2 - ranks) - 1, 0), min(ceil(total / 2 + ranks), total - 1)
        return Strategy(
            kind=kind,
            name=name,
            total=total,
            passed=passed,
            score=passed / total,
            score_interval=wilson(passed, total),
            large_share=fmean(one.large for one in tries),
            cost_usd=mean_cost(tries),
            cost_interval=_cost_interval(tries),
            latency_p50=latencies[total // 2],
            latency_interval=(latencies[low], latencies[high]),
            latency_p95=latencies[total * 95 // 100],
            gap_recovered=gain / lead if lead > 0 else None,
            edge=fmean(edges),
            edge_interval=difference_interval(edges),
        )


def difference_interval(differences: Sequence[float]) -> Interval:
    """For the mean of case-by-case differences in score.

    Half a case that went each way, and one that went neither, are added first (Agresti and Min),
    or a few cases that happen to agree would look like certainty.
    """
    total = len(differences) + 2
    mean = fsum(differences) / total
    variance = (fsum(difference**2 for difference in differences) + 1) / total - mean**2
    spread = Z95 * sqrt(variance / total)
    return mean - spread, mean + spread


def mean_cost(tries: Sequence[Try]) -> float | None:
    total = total_cost(one.cost_usd for one in tries)
    return None if total is None else total / len(tries)


def _cost_interval(tries: Sequence[Try]) -> Interval | None:
    mean = mean_cost(tries)
    if mean is None or len(tries) < 2:
        return None
    spread = Z95 * stdev(one.cost_usd or 0.0 for one in tries) / sqrt(len(tries))
    return max(mean - spread, 0.0), mean + spread
