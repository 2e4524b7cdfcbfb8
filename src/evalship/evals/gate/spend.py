"""The cost and latency gates. Each allows the written increase, or the noise if that is more."""

from collections.abc import Callable, Sequence
from math import hypot, pi, sqrt
from statistics import fmean, median
from typing import Annotated

from msgspec import Meta

from evalship.evals.gate.noise import Z
from evalship.evals.gate.tally import LEAST_RUNS
from evalship.evals.gate.verdict import Spend

Amount = Annotated[float, Meta(ge=0, le=1e9)]
Typical = tuple[Amount, Amount]  # A case's usual value, and its standard deviation between runs.

UNNOTICED = 0.05  # Seconds. A busy CI machine adds this much by itself.
NOISE = Z * sqrt(1 + 1 / LEAST_RUNS)  # The baseline is a sample too.


def typical(values: list[float], centre: Callable[[list[float]], float] = fmean) -> Typical:
    mean = fmean(values)
    spread = hypot(*[value - mean for value in values]) / sqrt(max(1, len(values) - 1))
    return _rounded(centre(values), spread)


def pool(old: Typical | None, new: Typical | None, weight: float) -> Typical | None:
    """Two days as one, the first with this weight. The step between them counts as spread."""
    if old is None or new is None:
        return new
    rest = 1 - weight
    variance = weight * old[1] ** 2 + rest * new[1] ** 2 + weight * rest * (old[0] - new[0]) ** 2
    return _rounded(weight * old[0] + rest * new[0], sqrt(variance))


def _rounded(usual: float, spread: float) -> Typical:
    return float(f"{usual:.4g}"), float(f"{round(spread, 12):.2g}")


def compare_cost(pairs: Sequence[tuple[Typical, float | None]], increase: float) -> Spend:
    """The mean cost of a case, since that is what the bill follows."""
    before = fmean([usual for (usual, _), _ in pairs])
    noise = NOISE * hypot(*[spread for (_, spread), _ in pairs]) / len(pairs)
    rounding = before / 1000
    costs = [cost for _, cost in pairs if cost is not None]
    now = fmean(costs) if len(costs) == len(pairs) else None
    return Spend(baseline=before, now=now, allowed=before + max(increase * before, noise, rounding))


def compare_latency(pairs: Sequence[tuple[Typical, float]], increase: float) -> Spend:
    """The median case, and its median change, so that a few slow calls decide nothing."""
    before = median([usual for (usual, _), _ in pairs])
    noise = NOISE * median([spread for (_, spread), _ in pairs]) * sqrt(pi / 2 / len(pairs))
    now = max(0.0, before + median([latency - usual for (usual, _), latency in pairs]))
    allowed = before + max(increase * before, noise, UNNOTICED)
    return Spend(baseline=before, now=now, allowed=allowed)


def is_over(spend: Spend | None) -> bool:
    return spend is not None and spend.now is not None and spend.now > spend.allowed
