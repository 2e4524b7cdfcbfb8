"""Two runs, case by case, and whether they differ by more than noise."""

from collections import Counter
from collections.abc import Iterable
from fractions import Fraction
from math import erfc, sqrt
from typing import Any

from msgspec import Struct

from evalship.core.errors import UsageError
from evalship.core.intervals import Z95
from evalship.core.jsontext import canonical
from evalship.core.messages import function_of
from evalship.evals.result import CaseResult, SuiteResult

SIGNIFICANT = 0.05
_MOST_EXACT = 50
_STEPS = 120  # Parts of a pass rate, which most numbers of repeats divide.


class Change(Struct):
    """A case that the two sides do not pass equally often, with a run of each that shows it."""

    before: CaseResult
    after: CaseResult
    a: tuple[int, int]  # Passes, and answered runs.
    b: tuple[int, int]

    @property
    def rise(self) -> Fraction:
        return Fraction(*self.b) - Fraction(*self.a)


class Traffic(Struct):
    """The real requests that both sides were asked in place of cases."""

    period: str  # As in "in the last 1d".
    left_out: Counter[str]  # Those that were read but could not be replayed, by what they have.
    requests: int = 0
    masked: int = 0  # Of `requests`.
    misfit: str = ""  # The first error of a side that could not take a request.
    graded_by: list[str] = []  # The names of A's guards and judges.


class Comparison(Struct):
    a: SuiteResult
    b: SuiteResult
    paired: int  # Cases that both sides have and answered.
    unanswered: int
    only_a: int
    only_b: int
    fixed: list[Change]
    broke: list[Change]
    ids_in_a: dict[str, str] = {}  # By the id in B, for the cases that both sides have.
    traffic: Traffic | None = None

    @property
    def is_graded(self) -> bool:
        return not self.traffic or bool(self.traffic.graded_by)

    def changed(self) -> list[tuple[CaseResult, CaseResult]]:
        """The real requests whose answers differ, other than those that were fixed or broke."""
        before = {case.id: case for case in self.a.cases if case.answered} if self.traffic else {}
        pairs = (
            [(before[new.id], new) for new in self.b.cases if new.id in before] if before else []
        )
        return [
            (old, new)
            for old, new in pairs
            if new.answered and old.passed == new.passed and _answer(old) != _answer(new)
        ]

    @property
    def _rises(self) -> list[Fraction]:
        return [change.rise for change in self.fixed + self.broke]

    @property
    def p(self) -> float:
        rises = self._rises
        if len(set(map(abs, rises))) > 1:
            return _permutation_test(rises)
        return sign_test(len(self.fixed), len(self.broke))

    @property
    def difference(self) -> float:
        """The mean change in a paired case's pass rate."""
        return float(sum(self._rises) / (self.paired or 1))

    @property
    def interval(self) -> tuple[float, float]:
        """Of the difference, at 95% (Bonett and Price's adjusted Wald interval for pairs)."""
        rises, cases = [*map(float, self._rises), 1, -1], self.paired + 2
        mean = sum(rises) / cases
        spread = Z95 * sqrt((sum(rise**2 for rise in rises) / cases - mean**2) / cases)
        return max(-1.0, mean - spread), min(1.0, mean + spread)

    @property
    def verdict(self) -> str:
        """What B is, beside A."""
        if not self.paired or not (self.a.complete and self.b.complete):
            return "unmeasured"
        if self.p >= SIGNIFICANT:
            return "same" if self.is_graded else "ungraded"
        return "better" if self.difference > 0 else "worse"


def _answer(case: CaseResult) -> object:
    """Its text and its calls, without their ids, which differ each time."""
    calls = map(function_of, case.tool_calls)
    return (case.output or "").strip(), [(it.get("name"), it.get("arguments")) for it in calls]


def sign_test(fixed: int, broke: int) -> float:
    """McNemar's exact test, two-sided: the chance of so uneven a split if neither were better."""
    changed, ways, tail = fixed + broke, 1, 0
    for taken in range(min(fixed, broke) + 1):
        tail += ways
        ways = ways * (changed - taken) // (taken + 1)
    return min(1.0, 2 * tail / 2**changed)


def _permutation_test(rises: list[Fraction]) -> float:
    """The same test, for cases that moved by different amounts. Over many, it is approximate."""
    steps = [round(rise * _STEPS) for rise in rises]
    seen = abs(sum(steps))
    if len(steps) > _MOST_EXACT:
        return erfc(abs(float(sum(rises))) / sqrt(2 * sum(rise**2 for rise in rises)))
    ways = Counter([0])  # Of reaching each total, with every step taken up or down.
    for step in steps:
        up, down = ({total + move: n for total, n in ways.items()} for move in (step, -step))
        ways = Counter(up) + Counter(down)
    return sum(n for total, n in ways.items() if abs(total) >= seen) / ways.total()


class _Side(Struct):
    """One case's repeats on one side."""

    shown: dict[bool, CaseResult]  # A run that passed and one that failed, if there were such.
    id: str
    input: Any
    passed: int = 0
    answered: int = 0


def compare(a: SuiteResult, b: SuiteResult) -> Comparison:
    first, second = _sides(a.cases), _sides(b.cases)
    shared = [(first.pop(id), second.pop(id)) for id in list(first) if id in second]
    # An id can be a hash of every column, and two files may differ in one that nothing reads.
    first, second = _by_input(first.values()), _by_input(second.values())
    shared += [(first.pop(key), second.pop(key)) for key in list(first) if key in second]
    if not shared:
        raise UsageError("these have no case in common. Compare runs of the same cases.")
    answered = [(old, new) for old, new in shared if old.answered and new.answered]
    fixed: list[Change] = []
    broke: list[Change] = []
    for old, new in answered:
        if rise := new.passed * old.answered - old.passed * new.answered:
            runs = old.shown[rise < 0], new.shown[rise > 0]
            change = Change(*runs, (old.passed, old.answered), (new.passed, new.answered))
            (fixed if rise > 0 else broke).append(change)
    return Comparison(
        a,
        b,
        paired=len(answered),
        unanswered=len(shared) - len(answered),
        only_a=len(first),
        only_b=len(second),
        fixed=sorted(fixed, key=lambda change: -change.rise),
        broke=sorted(broke, key=lambda change: change.rise),
        ids_in_a={new.id: old.id for old, new in shared},
    )


def pair_runs(a: list[SuiteResult], b: list[SuiteResult]) -> list[tuple[SuiteResult, SuiteResult]]:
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
        side = sides.setdefault(case.id, _Side({}, case.id, case.input))
        if case.answered:
            side.shown[case.passed] = case
            side.answered += 1
            side.passed += case.passed
    return sides


def _by_input(sides: Iterable[_Side]) -> dict[object, _Side]:
    seen: Counter[bytes] = Counter()
    keyed: dict[object, _Side] = {}
    for side in sides:
        key = canonical(side.input)
        seen[key] += 1
        keyed[key, seen[key]] = side
    return keyed
