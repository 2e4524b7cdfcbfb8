"""How far a judge agrees with people, and a run's score once corrected for its errors."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from random import Random
from statistics import fmean
from typing import NamedTuple

from msgspec import Struct

from evalship.core.intervals import Interval
from evalship.evals.judges.judge import NOT_JUDGED, Judges
from evalship.evals.judges.labels import Label
from evalship.evals.result import SuiteResult

_DRAWS = 1000
# A judge that is less informative than this cannot be corrected for: that would only magnify noise.
_LEAST_SKILL = 0.2


class Table(NamedTuple):
    """Counts or shares of outputs, by the judge's verdict and whether it was right."""

    true_pass: float
    false_pass: float
    false_fail: float
    true_fail: float


class Agreement(Struct, kw_only=True):
    """Counts are of the labels. Rates are weighted for how those were sampled."""

    name: str
    labelled: int
    agreement: float
    agreement_interval: Interval
    kappa: float | None  # None when both sides only ever gave one grade.
    kappa_interval: Interval
    true_pass: int
    false_pass: int
    false_fail: int
    true_fail: int
    unreadable: int  # Counted as fails.
    false_pass_rate: float | None  # Of the outputs that people fail.
    false_pass_interval: Interval
    false_fail_rate: float | None  # Of the outputs that people pass.
    false_fail_interval: Interval


class Trust(Struct, kw_only=True):
    """How far one judge of a run can be believed."""

    name: str
    fingerprint: str
    audit: Agreement | None = None
    outdated: int = 0  # Labels on which the judge has not been scored since it changed.
    corrected_score: float | None = None  # The run's score, had people graded for this judge.
    corrected_interval: Interval | None = None


class ErrorRates:
    """A judge's error rates, estimated from people's labels.

    An audit samples the judge's passes and its fails apart, so each group counts by its share of
    the run, not of the sample. An interval reaches as far as the labels would with one more in any
    one cell, as in Fay and Feuer (1997). For a plain proportion that is Clopper and Pearson's exact
    interval, so it holds with few labels and with no error seen.
    """

    def __init__(self, labels: Sequence[Label]) -> None:
        self._labels = labels
        groups = list(_groups(labels))
        self._table = _blend((weight, counts) for weight, counts, _ in groups)
        random = Random(0)
        # For each cell of each group, tables drawn with one more label in that cell.
        draws: dict[tuple[int, int], list[Table]] = defaultdict(list)
        for _ in range(_DRAWS):
            drawn = [
                (weight, [n and random.gammavariate(n, 1) for n in counts])
                for weight, counts, _ in groups
            ]
            one_more = random.expovariate(1)
            for at, (weight, counts) in enumerate(drawn):
                for cell in groups[at][2]:
                    more = [n + one_more * (place == cell) for place, n in enumerate(counts)]
                    draws[at, cell].append(_blend([*drawn[:at], (weight, more), *drawn[at + 1 :]]))
        self._draws = list(draws.values())

    def agreement(self) -> Agreement:
        true_pass, false_pass, false_fail, true_fail = _count(self._labels)
        return Agreement(
            name=self._labels[0].judge,
            labelled=len(self._labels),
            agreement=_agreement(self._table),
            agreement_interval=self._interval(_agreement),
            kappa=_kappa(self._table),
            kappa_interval=self._interval(_kappa),
            true_pass=true_pass,
            false_pass=false_pass,
            false_fail=false_fail,
            true_fail=true_fail,
            unreadable=sum(label.verdict == "unreadable" for label in self._labels),
            false_pass_rate=_false_pass_rate(self._table),
            false_pass_interval=self._interval(_false_pass_rate),
            false_fail_rate=_false_fail_rate(self._table),
            false_fail_interval=self._interval(_false_fail_rate),
        )

    def corrected(self, judged: float) -> tuple[float, Interval]:
        """The share of outputs that people would pass, when the judge passes this share."""
        return _corrected(self._table, judged), self._interval(lambda t: _corrected(t, judged))

    def _interval(self, measure: Callable[[Table], float | None]) -> Interval:
        ends = [measure(self._table)]
        for tables in self._draws:
            if values := sorted(value for value in map(measure, tables) if value is not None):
                tail = len(values) // 40
                ends += values[tail], values[-1 - tail]
        known = [end for end in ends if end is not None]
        return min(known), max(known)


def _groups(labels: Sequence[Label]) -> Iterable[tuple[float, list[int], Sequence[int]]]:
    """Each group's weight, counts and possible cells. Imported labels count as a random sample."""
    anything = range(4)
    if imported := [label for label in labels if not label.drawn]:
        yield len(imported), _count(imported), anything
    drawn = [(label, label.drawn) for label in labels if label.drawn]
    if not drawn:
        return
    passes = fmean(how.share if how.among == "PASS" else 1 - how.share for _, how in drawn)
    same_judge = all((label.verdict == "PASS") == (how.among == "PASS") for label, how in drawn)
    for among, share, cells in (("PASS", passes, (0, 1)), ("FAIL", 1 - passes, (2, 3))):
        counts = _count(label for label, how in drawn if how.among == among)
        # A group that was absent from the audited run gets a tiny weight, to keep its uncertainty.
        yield len(drawn) * max(share, 1e-9), counts, cells if same_judge else anything


def _count(labels: Iterable[Label]) -> list[int]:
    """In the order of a Table."""
    counts = Counter((label.verdict == "PASS", label.label == "PASS") for label in labels)
    return [counts[True, True], counts[True, False], counts[False, True], counts[False, False]]


def _blend(groups: Iterable[tuple[float, Sequence[float]]]) -> Table:
    rows = [[weight * n / sum(counts) for n in counts] for weight, counts in groups if any(counts)]
    total = sum(map(sum, rows))
    return Table(*(sum(column) / total for column in zip(*rows, strict=True)))


def _share(part: float, rest: float) -> float | None:
    return part / (part + rest) if part + rest else None


def _agreement(table: Table) -> float:
    return table.true_pass + table.true_fail


def _false_pass_rate(table: Table) -> float | None:
    return _share(table.false_pass, table.true_fail)


def _false_fail_rate(table: Table) -> float | None:
    return _share(table.false_fail, table.true_pass)


def _kappa(table: Table) -> float | None:
    judge, people = table.true_pass + table.false_pass, table.true_pass + table.false_fail
    by_chance = judge * people + (1 - judge) * (1 - people)
    return (_agreement(table) - by_chance) / (1 - by_chance) if by_chance < 1 - 1e-12 else None


def _corrected(table: Table, judged: float) -> float:
    false_pass, false_fail = _false_pass_rate(table), _false_fail_rate(table)
    if false_pass is not None and false_fail is not None:
        skill = 1 - false_pass - false_fail
        if skill >= _LEAST_SKILL:  # Rogan and Gladen's estimate holds when the true rate moves.
            return min(1.0, max(0.0, (judged - false_pass) / skill))
    wrong_passes = _share(table.false_pass, table.true_pass) or 0.0
    wrong_fails = _share(table.false_fail, table.true_fail) or 0.0
    return judged * (1 - wrong_passes) + (1 - judged) * wrong_fails


def trust(judges: Judges, result: SuiteResult | None = None) -> list[Trust]:
    found = []
    for name, fingerprint in judges.fingerprints.items():
        entry = Trust(name=name, fingerprint=fingerprint)
        found.append(entry)
        labels = [label for label in judges.labels if label.judge == name]
        entry.outdated = sum(label.judged_by != fingerprint for label in labels)
        if not labels or entry.outdated:
            continue
        estimate = ErrorRates(labels)
        entry.audit = estimate.agreement()
        decided, passed = _decided_by(name, result) if result else (0, 0)
        if result and decided:
            rate, (low, high) = estimate.corrected(passed / decided)
            share = decided / result.total
            entry.corrected_score = rate * share
            entry.corrected_interval = low * share, high * share
    return found


def _decided_by(name: str, result: SuiteResult) -> tuple[int, int]:
    """How many cases this judge's verdict alone decided, and how many of those it passed."""
    decided = passed = 0
    for case in result.cases:
        others_passed = all(verdict.passed for verdict in case.judges if verdict.name != name)
        # A case that had no context or no steps failed without the judge being asked.
        if case.judges and others_passed and case.outcome not in NOT_JUDGED:
            decided += 1
            passed += case.passed
    return decided, passed
