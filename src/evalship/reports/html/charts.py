"""Positions in charts. They are percentages, so a chart fits any width without scaling its text."""

from collections import Counter
from collections.abc import Sequence
from math import ceil, floor, log10
from typing import NamedTuple

from evalship.reports.report import NO_LABEL

_MOST_LABELS = 6  # With more labels a matrix is mostly empty, so a list is shown instead.
_SHADES = 4


class Axis:
    """A range with round ends that holds these values, and is at least `least` long."""

    def __init__(self, values: Sequence[float], least: float = 0.0) -> None:
        low, high = min(values), max(values)
        if high - low < least:  # A narrow range would make noise look like a cliff.
            low = max(0.0, high - least)
            high = low + least
        rough = ((high - low) or 1) / 4
        power = 10.0 ** floor(log10(rough))
        step = next(size * power for size in (1, 2, 2.5, 5, 10) if size * power >= rough * 0.999)
        first = floor(low / step + 1e-9)
        last = max(first + 1, ceil(high / step - 1e-9))
        self.ticks = [round(number * step, 12) for number in range(first, last + 1)]
        self.low, self.high = self.ticks[0], self.ticks[-1]

    def x(self, value: float) -> str:
        return self.span(self.low, value)

    def y(self, value: float) -> str:
        return self.span(value, self.high)

    def span(self, start: float, end: float) -> str:
        return share((end - start) / (self.high - self.low))


def share(part: float) -> str:
    return f"{max(0.0, min(1.0, part)) * 100:.2f}%"


def scores(*values: float) -> Axis:
    """For scores, with a little room below the lowest."""
    return Axis([max(0.0, min(values) - 0.02), min(1.0, max(values))], least=0.1)


class Confusions(NamedTuple):
    pairs: Counter[tuple[str, str]]
    expected: list[str]  # Empty if there are too many labels for a matrix.
    given: list[str]

    def shade(self, expected: str, given: str) -> int:
        """How dark a cell is, from 0 to _SHADES, by its share of its row."""
        row = sum(self.pairs[expected, label] for label in self.given)
        return ceil(_SHADES * self.pairs[expected, given] / (row or 1))

    def mistakes(self) -> list[tuple[str, str, int]]:
        return [(a, b, number) for (a, b), number in self.pairs.most_common() if a != b]


def confusion(pairs: Counter[tuple[str, str]]) -> Confusions:
    labels = sorted({label for pair in pairs for label in pair}, key=lambda x: (x == NO_LABEL, x))
    expected = [label for label in labels if label != NO_LABEL]
    return Confusions(pairs, expected if len(expected) <= _MOST_LABELS else [], labels)
