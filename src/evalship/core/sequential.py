"""A test of a mean that stays valid however often it is looked at, by betting against it.

A gambler starts with 1, and stakes a fixed share of their wealth on each observation being above
`mean`. If the true mean is no higher, the game is at best fair, so the chance that they ever reach
1/error is at most `error` (Ville's inequality). The best share is unknown, so the wealth is
averaged over many. The order of the observations does not matter, so counts are enough.

    differences = paired(worse=14, better=1, level=40)
    exceeds(differences, 0, error=0.01)         # The new version fails more often.
    falls_short(differences, 0.02, error=0.05)  # A rise of 2 points in failures is ruled out.
"""

from collections.abc import Iterable
from functools import lru_cache
from math import ceil, exp, log, log1p, pi, sin, sqrt
from statistics import NormalDist
from typing import NamedTuple

# The quantiles of Jeffreys' prior, which has enough weight near both ends: a large and certain
# difference needs a stake of nearly everything, and a small one needs a tiny stake.
_STAKES = [sin((at + 0.5) * pi / 32) ** 2 for at in range(16)]
_UNKNOWN_STAKE = 1.5  # About what the averaging takes from the log of the best stake's wealth.


class Sample(NamedTuple):
    """How often each value was seen. Every possible value is listed, even if its count is 0."""

    values: tuple[float, ...]
    counts: tuple[int, ...]

    @property
    def mean(self) -> float:
        total = sum(value * count for value, count in zip(self.values, self.counts, strict=True))
        return total / max(1, sum(self.counts))


def rate(hits: int, trials: int) -> Sample:
    """A sample whose mean is the chance of a hit."""
    return Sample((1, 0), (hits, trials - hits))


def paired(worse: int, better: int, level: int) -> Sample:
    """Inputs that both versions answered: only the new one failed, only the old one, or neither or
    both. The mean is the rise in the share that fail."""
    return Sample((1, -1, 0), (worse, better, level))


def pair_up(failures: Iterable[tuple[bool, bool]]) -> Sample:
    """The paired sample of whether each input failed in the old version, and in the new."""
    rises = [new - old for old, new in failures]
    return paired(rises.count(1), rises.count(-1), rises.count(0))


@lru_cache(maxsize=4096)
def exceeds(sample: Sample, mean: float, error: float) -> bool:
    """Whether the true mean is above `mean`. If it is not, then the chance that this is ever true,
    as the sample grows, is at most `error`."""
    most_lost = mean - min(sample.values)
    if most_lost <= 0:
        return most_lost < 0 or (any(sample.counts) and sample.mean > mean)
    gains = [(value - mean) / most_lost for value in sample.values]
    seen = list(zip(gains, sample.counts, strict=True))
    logs = [sum(count * log1p(stake * gain) for gain, count in seen) for stake in _STAKES]
    best = max(logs)
    return best + log(sum(exp(each - best) for each in logs) / len(logs)) >= -log(error)


def falls_short(sample: Sample, mean: float, error: float) -> bool:
    """Whether the true mean is below `mean`, with the same guarantee as `exceeds`."""
    return exceeds(Sample(tuple(-value for value in sample.values), sample.counts), -mean, error)


def needed(difference: float, variance: float, error: float, miss: float) -> int:
    """About how many observations of this variance show a true difference, but for a `miss`."""
    distance = sqrt(2 * (_UNKNOWN_STAKE - log(error))) + NormalDist().inv_cdf(1 - miss)
    return ceil(distance**2 * variance / difference**2)
