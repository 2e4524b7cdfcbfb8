"""How much an unchanged feature moves between runs: in its score, its cost and its latency."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Sequence
from fractions import Fraction
from functools import cache
from math import ceil, comb, exp, floor, hypot, lgamma, log, pi, sqrt
from statistics import NormalDist, fmean, median, variance
from typing import Annotated

from msgspec import Meta

from evalship.core.sequential import needed
from evalship.evals import Flips, Rule, Spend
from evalship.gating.tally import LEAST_RUNS, Tally

# An unchanged suite may fail one gate in a hundred. The floor, the breaks, the flips, and cost
# with latency each get a quarter of that.
FALSE_ALARMS = 0.01 / 4
Z = NormalDist().inv_cdf(1 - FALSE_ALARMS)
POWER = NormalDist().inv_cdf(0.8)
# Further rounds test what the floor and the flips do, so they get the budget of both.
DROP_ALARMS = 2 * FALSE_ALARMS
MISSES = 0.05  # How often a sequential test may rule out a loss that is really there.
# The first run may rule out a drop of `detect`, and so may the rounds after it: each gets half.
Z_MISS = NormalDist().inv_cdf(1 - MISSES / 2)
# One unchanged run in twenty is low enough, in its score or its flips, for further rounds.
Z_LOOK = NormalDist().inv_cdf(1 - 0.05 / 2)
# In a noisy suite that can be a very large fall, so a score this far down gets them too.
LOOK_AT = 0.05
MOST_ROUNDS = 200  # A `detect` that would take more is refused.

Tallies = Counter[Tally]  # How many cases have each tally.


Amount = Annotated[float, Meta(ge=0, le=1e9)]
Typical = tuple[Amount, Amount]  # A case's usual value, and its standard deviation between runs.

UNNOTICED = 0.05  # Seconds of extra latency always allowed, since a busy CI machine adds as much.
NOISE = Z * sqrt(1 + 1 / LEAST_RUNS)  # The baseline is a sample too.


def case_variance(tally: Tally) -> float:
    """The variance of one run of a case."""
    passes, runs = tally.total
    return passes * (runs - passes) / (runs * (runs - 1)) if tally.flaky else 0.0


def run_variance(tallies: Tallies, runs: int = 1) -> float:
    """The variance of (mean passes in these new runs − passes that the baseline expects)."""
    return sum(count * case_variance(t) * (1 / runs + 1 / t.runs) for t, count in tallies.items())


def _noise_left(runs: int) -> float:
    """The share of one run's variance that the mean of these runs has. The baseline's stays."""
    return (1 / runs + 1 / LEAST_RUNS) / (1 + 1 / LEAST_RUNS)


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


def _last_allowance(variance: float) -> float:
    """The same for the mean of many runs, where nearly all the noise left is the baseline's."""
    return max(1.0, _solve(variance, Z, 1 / LEAST_RUNS**2))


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
    """Some cases' tallies, against the share of `runs` new runs that each passed.

    Amounts are in cases, and exact for one run.
    """

    def __init__(
        self, pairs: Sequence[tuple[Tally, float]], written: float | None, runs: int = 1
    ) -> None:
        self._tallies = tallies = Counter([tally for tally, _ in pairs])
        passing = [(tally, count * share) for (tally, share), count in Counter(pairs).items()]
        self._runs = runs
        self.cases = len(pairs)
        self.passed = sum(passes for _, passes in passing)
        self.expected = sum(Fraction(n * t.passes, t.runs) for t, n in tallies.items())

        within, between = run_variance(tallies, runs), day_variance(tallies)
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
        self._flip_variance = run_variance(odd, runs)
        if between:  # A bad day moves these cases in proportion to their part of the noise.
            self._flip_variance += between * (self._flip_variance / within) ** 2
        self.flip_allowance = allowance(self._flip_variance)
        down = self._always - sum(passes for t, passes in passing if t.always)
        up = sum(passes for t, passes in passing if not t.passes)
        self._extra_flips = down - up - usual
        allowed = max(2, floor(usual + self.flip_allowance))
        self.flips = Flips(down=round(down), up=round(up), allowed=allowed)

    def failed(self) -> list[Rule]:
        rules: list[Rule] = ["floor"] if self.passed < self.expected - self.tolerance else []
        if self.flips and self.flips.down - self.flips.up > self.flips.allowed:
            rules.append("flips")
        return rules

    def looks_low(self, detect: float | None) -> bool:
        """Whether more runs are worth their cost: a drop is likely, or `detect` not ruled out."""
        drop = float(self.expected - self.passed)
        if detect and drop > detect - Z_MISS * sqrt(self._variance + self._added(detect)):
            return True
        # The bar stays where it was for one run, so that bad luck soon falls below it.
        z = Z_LOOK / sqrt(_noise_left(self._runs))
        is_low = drop > max(1, min(z * sqrt(self._variance), LOOK_AT * self.cases))
        return is_low or self._extra_flips > max(1, z * sqrt(self._flip_variance))

    def _added(self, drop: float) -> float:
        """The variance that a drop adds. It is that of steady cases which now fail at random."""
        steady = max(0.0, self.expected - 3 * run_variance(self._tallies))
        return drop * float(steady / (self.expected or 1)) / self._runs

    def margin(self, detect: float | None) -> float:
        """The drop that paired rounds must rule out: the least that one run is not allowed.

        A long baseline allows few flips however noisy its other cases are, and ruling out so small
        a drop among all of them would take hundreds of rounds. Half the tolerance takes about 25.
        """
        least = min(self._allowance, max(self.flip_allowance, self._allowance / 2))
        return min(least, detect or least)

    def most_rounds(self, detect: float | None) -> int:
        """How many rounds of both versions it takes to show that drop, or too many flips."""
        one_run = sum(count * case_variance(t) for t, count in self._tallies.items())
        drops = (self.margin(detect), one_run), (self.flip_allowance, self._flip_variance)
        return max(needed(drop, 2 * each + drop, DROP_ALARMS, 2 * MISSES) for drop, each in drops)

    def least_detect(self) -> float:
        """The smallest `detect`, in thousandths, that takes at most MOST_ROUNDS."""

        def fits(thousandths: int) -> bool:
            return self.most_rounds(thousandths / 1000 * self.cases) <= MOST_ROUNDS

        return bisect_left(range(1000), True, lo=1, key=fits) / 1000

    def has_dropped(self, most_rounds: int) -> bool:
        """Rule 1 for the mean of several runs, with the tolerance that the last round will have.

        Earlier rounds need a larger drop, by O'Brien and Fleming's boundary, so that stopping
        early adds few false alarms.
        """
        left = _noise_left(most_rounds + 1) / _noise_left(self._runs)
        allowed = _last_allowance(self._last_variance(most_rounds))
        return float(self.expected - self.passed) * left > allowed

    def _last_variance(self, most_rounds: int) -> float:
        return run_variance(self._tallies, most_rounds + 1) + day_variance(self._tallies)

    def share(self, amount: float | Fraction) -> float:
        return float(amount / self.cases) if self.cases else 0.0

    def detectable(self, detect: float | None, has_control: bool) -> float | None:
        """The least drop in score, spread over all cases, that fails four gates in five."""
        drop = detectable(self._variance, self._allowance)
        if self.flips and self._always:
            flips = detectable(self._flip_variance, self.flip_allowance)
            drop = min(drop, flips * self.expected / self._always)
        if detect:
            wanted = detect * self.cases
            variance = self._last_variance(self.most_rounds(wanted))
            alone = _last_allowance(variance) + POWER * sqrt(variance)
            drop = min(drop, wanted if has_control else max(wanted, alone))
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
