"""How much an unchanged feature moves between runs, worked out from its baseline."""

from collections import Counter
from functools import cache
from math import ceil, comb, exp, lgamma, log, sqrt
from statistics import NormalDist, variance

from evalship.evals.gate.tally import LEAST_RUNS, Tally

# An unchanged suite may fail one gate in a hundred. The floor, the breaks, the flips, and cost
# with latency each get a quarter of that.
FALSE_ALARMS = 0.01 / 4
Z = NormalDist().inv_cdf(1 - FALSE_ALARMS)
POWER = NormalDist().inv_cdf(0.8)

Tallies = Counter[Tally]  # How many cases have each tally.


def case_variance(tally: Tally) -> float:
    """The variance of one run of a case."""
    passes, runs = tally.total
    return passes * (runs - passes) / (runs * (runs - 1)) if tally.flaky else 0.0


def run_variance(tallies: Tallies) -> float:
    """The variance of (passes in a new run − passes that the baseline expects)."""
    return sum(count * case_variance(t) * (1 + 1 / t.runs) for t, count in tallies.items())


def day_variance(tallies: Tallies) -> float:
    """What shifts between days add to that. Days move many cases at once, which no sum over
    single cases can show."""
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
    # A spread seen on few days is itself a guess, so it is widened by as much as it may be off.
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
