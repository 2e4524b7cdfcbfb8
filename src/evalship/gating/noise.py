"""How much an unchanged feature moves between runs: in its score, its cost and its latency."""

from collections import Counter
from collections.abc import Callable, Sequence
from fractions import Fraction
from functools import cache
from math import ceil, comb, exp, floor, hypot, lgamma, log, pi, sqrt
from statistics import NormalDist, fmean, median, variance
from typing import Annotated

from msgspec import Meta

from evalship.evals import Flips, Rule, Spend
from evalship.gating.tally import LEAST_RUNS, CaseRun, Tally

# An unchanged suite may fail one gate in a hundred. The floor, the breaks, the flips, and cost
# with latency each get a quarter of that.
FALSE_ALARMS = 0.01 / 4
Z = NormalDist().inv_cdf(1 - FALSE_ALARMS)
POWER = NormalDist().inv_cdf(0.8)

Tallies = Counter[Tally]  # How many cases have each tally.


Amount = Annotated[float, Meta(ge=0, le=1e9)]
Typical = tuple[Amount, Amount]  # A case's usual value, and its standard deviation between runs.

UNNOTICED = 0.05  # Seconds of extra latency always allowed, since a busy CI machine adds as much.
NOISE = Z * sqrt(1 + 1 / LEAST_RUNS)  # The baseline is a sample too.


def case_variance(tally: Tally) -> float:
    """The variance of one run of a case."""
    passes, runs = tally.total
    return passes * (runs - passes) / (runs * (runs - 1)) if tally.flaky else 0.0


def run_variance(tallies: Tallies) -> float:
    """The variance of (passes in a new run − passes that the baseline expects)."""
    return sum(count * case_variance(t) * (1 + 1 / t.runs) for t, count in tallies.items())


def day_variance(tallies: Tallies) -> float:
    """The extra variance between days. A bad day moves many cases together, which the variances of
    single cases do not show.
    """
    cases = tallies.total()

    def reaching(days: int) -> dict[Tally, int]:
        return {t: count for t, count in tallies.items() if len(t.days) >= days}

    # Cases that `--update` measured later have fewer days: use the days that most cases have.
    lengths = {len(t.days) for t in tallies}
    days = max((n for n in lengths if 2 * sum(reaching(n).values()) >= cases), default=1)
    if days < 2:
        return 0.0
    scores, chance = [0.0] * days, 0.0
    for t, count in reaching(days).items():
        for day, (passes, runs) in enumerate(t.days[-days:]):
            scores[day] += count * passes / runs
            chance += count * case_variance(t) / runs / days
    shift = max(0.0, variance(scores) - chance) * (cases / sum(reaching(days).values())) ** 2
    # An estimate from few days is rough, so its own uncertainty is added.
    return shift * (1 + 1 / days) * (1 + 2 * sqrt(2 / (days - 1)))


def allowance(variance: float) -> float:
    """The drop, in cases, that noise of this variance exceeds as rarely as the budget says.

    It solves t² = Z²(variance + t/5), as Wilson's interval does: flips in the new run are
    evidence of noise too, which matters when the baseline saw few. It is never under 2, since
    two rare failures both miss five baseline runs and hit the sixth one time in 36.
    """
    return max(2.0, _solve(variance, Z, 1 / LEAST_RUNS))


def detectable(variance: float, allowed: float) -> float:
    """The mean drop, in cases, that exceeds `allowed` four times in five."""
    return allowed + _solve(variance + allowed, POWER, 1)


def _solve(variance: float, z: float, growth: float) -> float:
    """The t that lies z standard deviations out, when the variance grows with t."""
    half = z * z * growth / 2
    return half + sqrt(half * half + z * z * variance)


@cache
def failures_to_confirm(passes: int, runs: int, flaky: int, among: int = 1) -> int:
    """How many failures in a row noise cannot explain, after this record in a baseline that
    has `flaky` flaky cases.

    At any true pass rate, a case gives this record and then that many failures at most `odds`
    times as often as it looks flaky. So false breaks number at most `odds` × the flaky cases,
    whatever the shape of the noise. "All" and "all but one" each get half of the budget.

    For a list of `among` such cases, the budget is the share of the list that may be false, as in
    Benjamini and Hochberg's test. So a long list takes few runs of each case.
    """
    failures = max(2, min(LEAST_RUNS, 100 // among))
    while _odds(range(passes, passes + 1), runs, failures) * (flaky + 1) > among * FALSE_ALARMS / 2:
        failures += 1
    return failures


def often_passes(tally: Tally) -> bool:
    return tally.passes >= _often(tally.runs)


@cache
def chance_of_collapse(cases: int, failures: int, flaky: int, runs: int) -> float:
    """At most how often noise makes `cases` of a baseline's `flaky` cases pass often in its `runs`
    and then fail this many times in a row. It is a binomial tail, whatever the true pass rates."""
    each = _odds(range(_often(runs), runs), runs, failures)
    if cases <= each * flaky:
        return 1.0
    return sum(
        exp(_log_ways(flaky, count) + count * log(each) + (flaky - count) * log(1 - each))
        for count in range(cases, flaky + 1)
    )


def _often(runs: int) -> int:
    return ceil(runs * 2 / 5)


def _log_ways(items: int, taken: int) -> float:
    return lgamma(items + 1) - lgamma(taken + 1) - lgamma(items - taken + 1)


@cache
def _odds(passes: range, runs: int, failures: int) -> float:
    """The chance of so many passes and then these failures, over the chance of looking flaky, at
    the pass rate where that is highest."""
    return max(
        sum(comb(runs, k) * p**k * (1 - p) ** (runs - k + failures) for k in passes)
        / (1 - p**runs - (1 - p) ** runs)
        for p in (step / 100 for step in range(1, 100))
    )


class Scores:
    """One run of some cases against their tallies. Amounts are in cases, and exact."""

    def __init__(self, pairs: Sequence[tuple[Tally, CaseRun]], written: float | None) -> None:
        tallies = Counter([tally for tally, _ in pairs])
        passing = Counter([tally for tally, run in pairs if run.passed])
        self.cases = len(pairs)
        self.passed = passing.total()
        self.expected = sum(Fraction(n * t.passes, t.runs) for t, n in tallies.items())

        within, between = run_variance(tallies), day_variance(tallies)
        self._variance = within + between
        self._always = sum(n for t, n in tallies.items() if t.always)
        self.flips: Flips | None = None
        if written is not None:
            # Converted through text, so that 0.1 is exactly a tenth and 14 of 20 meets 0.8 − 0.1.
            self.tolerance = Fraction(str(written)) * self.cases
            self._allowance = float(self.tolerance)
            return
        self._allowance = allowance(self._variance)
        # In a tiny suite, the allowance may exceed the whole score.
        self.tolerance = min(Fraction(self._allowance), Fraction(self.expected))

        # Any of a case's runs is as likely as any other to be the odd one out. So each case
        # with one odd run in the baseline stands for 1/runs of a flip in the new run.
        odd = Counter({t: n for t, n in tallies.items() if t.passes in (1, t.runs - 1)})
        usual = sum((-n if t.passes == 1 else n) / t.runs for t, n in odd.items())
        self._flip_variance = run_variance(odd)
        if between:  # A bad day moves these cases in proportion to their part of the noise.
            self._flip_variance += between * (self._flip_variance / within) ** 2
        self._flip_allowance = allowance(self._flip_variance)
        self.flips = Flips(
            down=self._always - sum(n for t, n in passing.items() if t.always),
            up=sum(n for t, n in passing.items() if not t.passes),
            allowed=max(2, floor(usual + self._flip_allowance)),
        )

    def failed(self) -> list[Rule]:
        rules: list[Rule] = ["floor"] if self.passed < self.expected - self.tolerance else []
        if self.flips and self.flips.down - self.flips.up > self.flips.allowed:
            rules.append("flips")
        return rules

    def share(self, amount: float | Fraction) -> float:
        return float(amount / self.cases) if self.cases else 0.0

    def detectable(self) -> float | None:
        """The least drop in score, spread over all cases, that fails four gates in five."""
        drop = detectable(self._variance, self._allowance)
        if self.flips and self._always:
            flips = detectable(self._flip_variance, self._flip_allowance)
            drop = min(drop, flips * self.expected / self._always)
        return self.share(drop) if drop <= self.expected else None


def typical(values: list[float], centre: Callable[[list[float]], float] = fmean) -> Typical:
    mean = fmean(values)
    spread = hypot(*[value - mean for value in values]) / sqrt(max(1, len(values) - 1))
    return _rounded(centre(values), spread)


def pool(old: Typical | None, new: Typical | None, weight: float) -> Typical | None:
    """Merge two days' values, giving the first this weight. Their difference adds to the spread."""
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
