"""Two runs, case by case, and whether they differ by more than noise."""

from collections import Counter
from collections.abc import Iterable
from math import sqrt

from msgspec import Struct

from evalship.core.errors import UsageError
from evalship.core.intervals import Z95
from evalship.core.jsontext import canonical
from evalship.evals.result import CaseResult, SuiteResult

SIGNIFICANT = 0.05


class Change(Struct):
    """A case that the two sides do not pass equally often."""

    before: CaseResult
    after: CaseResult


class Comparison(Struct):
    a: SuiteResult
    b: SuiteResult
    paired: int  # Cases that both sides have and answered.
    unanswered: int
    only_a: int
    only_b: int
    fixed: list[Change]
    broke: list[Change]

    @property
    def p(self) -> float:
        return sign_test(len(self.fixed), len(self.broke))

    @property
    def difference(self) -> float:
        """Fixed less broken, as a share of the paired cases."""
        return (len(self.fixed) - len(self.broke)) / (self.paired or 1)

    @property
    def interval(self) -> tuple[float, float]:
        """Of the difference, at 95% (Bonett and Price's adjusted Wald interval for pairs)."""
        up, down = ((len(side) + 1) / (self.paired + 2) for side in (self.fixed, self.broke))
        spread = Z95 * sqrt((up + down - (up - down) ** 2) / (self.paired + 2))
        return max(-1.0, up - down - spread), min(1.0, up - down + spread)

    @property
    def verdict(self) -> str:
        """What B is, beside A."""
        if not self.paired or not (self.a.complete and self.b.complete):
            return "unmeasured"
        if self.p >= SIGNIFICANT:
            return "same"
        return "better" if self.difference > 0 else "worse"


def sign_test(fixed: int, broke: int) -> float:
    """McNemar's exact test, two-sided: the chance of so uneven a split if neither were better."""
    changed, ways, tail = fixed + broke, 1, 0
    for taken in range(min(fixed, broke) + 1):
        tail += ways
        ways = ways * (changed - taken) // (taken + 1)
    return min(1.0, 2 * tail / 2**changed)


class _Side(Struct):
    """One case's repeats on one side."""

    shown: CaseResult  # A failure, if there was one.
    passed: int = 0
    answered: int = 0

    @property
    def rate(self) -> float:
        return self.passed / self.answered


def compare(a: SuiteResult, b: SuiteResult) -> Comparison:
    first, second = _sides(a.cases), _sides(b.cases)
    if first.keys().isdisjoint(second):  # Ids hash every column, and two files may differ in one.
        first, second = _by_input(first.values()), _by_input(second.values())
    shared = [(side, second[key]) for key, side in first.items() if key in second]
    if not shared:
        raise UsageError("these have no case in common. Compare runs of the same cases.")
    answered = [(old, new) for old, new in shared if old.answered and new.answered]
    moved = [(old, new, new.rate - old.rate) for old, new in answered]
    return Comparison(
        a,
        b,
        paired=len(answered),
        unanswered=len(shared) - len(answered),
        only_a=len(first) - len(shared),
        only_b=len(second) - len(shared),
        fixed=[Change(old.shown, new.shown) for old, new, rise in moved if rise > 0],
        broke=[Change(old.shown, new.shown) for old, new, rise in moved if rise < 0],
    )


def pair_up(a: list[SuiteResult], b: list[SuiteResult]) -> list[tuple[SuiteResult, SuiteResult]]:
    """One suite goes with one, whatever their names. Several are matched by name, then by path."""
    if len(a) == len(b) == 1:
        return [(a[0], b[0])]
    pairs = [(old, new) for old in a for new in b if old.name == new.name]
    if not pairs:
        raise UsageError("these have no suite in common. Compare runs of the same suites.")
    return [(old, new) for old, new in pairs if old.path == new.path] or pairs


def _sides(cases: Iterable[CaseResult]) -> dict[object, _Side]:
    sides: dict[object, _Side] = {}
    for case in cases:
        side = sides.setdefault(case.id, _Side(case))
        if case.answered:
            if not case.passed or not side.answered:
                side.shown = case
            side.answered += 1
            side.passed += case.passed
    return sides


def _by_input(sides: Iterable[_Side]) -> dict[object, _Side]:
    seen: Counter[bytes] = Counter()
    keyed: dict[object, _Side] = {}
    for side in sides:
        key = canonical(side.shown.input)
        seen[key] += 1
        keyed[key, seen[key]] = side
    return keyed
