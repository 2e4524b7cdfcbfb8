"""The two rules that look at the first run as a whole: the floor, and too many flips."""

from collections import Counter
from collections.abc import Sequence
from fractions import Fraction
from math import floor

from evalship.evals.gate import noise
from evalship.evals.gate.tally import Run, Tally
from evalship.evals.gate.verdict import Flips, Rule


class Scores:
    """One run of some cases against their tallies. Amounts are in cases, and exact."""

    def __init__(self, pairs: Sequence[tuple[Tally, Run]], written: float | None) -> None:
        tallies = Counter([tally for tally, _ in pairs])
        passing = Counter([tally for tally, run in pairs if run.passed])
        self.cases = len(pairs)
        self.passed = passing.total()
        self.expected = sum(Fraction(n * t.passes, t.runs) for t, n in tallies.items())

        within, between = noise.run_variance(tallies), noise.day_variance(tallies)
        self._variance = within + between
        self._always = sum(n for t, n in tallies.items() if t.always)
        self.flips: Flips | None = None
        if written is not None:
            # By way of the text, so that 0.1 is a tenth and 14 of 20 meets 0.8 − 0.1.
            self.tolerance = Fraction(str(written)) * self.cases
            self._allowance = float(self.tolerance)
            return
        self._allowance = noise.allowance(self._variance)
        # In a tiny suite that may be more than there is to lose.
        self.tolerance = min(Fraction(self._allowance), Fraction(self.expected))

        # Any of a case's runs is as likely as any other to be the odd one out. So each case
        # with one odd run in the baseline stands for 1/runs of a flip in the new run.
        odd = Counter({t: n for t, n in tallies.items() if t.passes in (1, t.runs - 1)})
        usual = sum((-n if t.passes == 1 else n) / t.runs for t, n in odd.items())
        self._flip_variance = noise.run_variance(odd)
        if between:  # A bad day moves these cases in proportion to their part of the noise.
            self._flip_variance += between * (self._flip_variance / within) ** 2
        self._flip_allowance = noise.allowance(self._flip_variance)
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
        drop = noise.detectable(self._variance, self._allowance)
        if self.flips and self._always:
            flips = noise.detectable(self._flip_variance, self._flip_allowance)
            drop = min(drop, flips * self.expected / self._always)
        return self.share(drop) if drop <= self.expected else None
