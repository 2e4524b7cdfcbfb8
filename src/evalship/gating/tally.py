"""Runs of one case, and the counts that a baseline keeps of them."""

import re
from collections.abc import Mapping, Sequence
from functools import cache

from msgspec import Struct

# With fewer runs than this, a baseline cannot tell a steady case from a flaky one.
LEAST_RUNS = 5

OUTPUT = "(output)"  # Used in place of a check's name, for whether the case gave any output at all.


class CaseRun(Struct, frozen=True, gc=False):
    """One run of one case, as far as the gate cares."""

    passed: bool
    checks: dict[str, bool] = {}  # Judges too. One that did not run is absent.
    answered: bool = True  # False after an outage. `passed` is then false too.
    cost: float | None = None
    latency: float = 0.0

    @property
    def crashed(self) -> bool:
        return self.answered and not self.passed and not self.checks

    @property
    def failed_checks(self) -> list[str]:
        return [name for name, passed in self.checks.items() if not passed]

    def result(self, check: str | None) -> bool | None:
        """Whether the case (None), or one of its checks, passed, if this run can tell."""
        if check is None:
            return self.passed
        # A run with no output, as after a crash, fails every check.
        if self.crashed:
            return False
        return True if check == OUTPUT and self.answered else self.checks.get(check)


Reruns = Mapping[str, Sequence[CaseRun]]


def results(check: str | None, runs: Sequence[CaseRun]) -> list[bool]:
    """Whether the case (None), or one of its checks, passed in each run that can tell."""
    return [seen for run in runs if run.answered and (seen := run.result(check)) is not None]


def unreachable(runs: Sequence[CaseRun]) -> bool:
    return len(runs) > 1 and not runs[-1].answered and not runs[-2].answered


class Tally:
    """Passes and runs, day by day: "5/5 4/5". Equal tallies are one object: see `tally`."""

    __slots__ = ("days", "passes", "runs", "steady", "text")

    def __init__(self, days: Sequence[tuple[int, int]]) -> None:
        self.days = tuple(days)
        self.passes = sum(passes for passes, _ in days)
        self.runs = sum(runs for _, runs in days)
        # At least four passes are needed, since a judge may have been asked in only a few runs.
        self.steady = self.passes >= max(self.runs, LEAST_RUNS) - 1
        self.text = " ".join(f"{passes}/{runs}" for passes, runs in days)

    @property
    def always(self) -> bool:
        return self.passes == self.runs

    @property
    def flaky(self) -> bool:
        return 0 < self.passes < self.runs

    @property
    def share(self) -> float:
        return self.passes / self.runs

    @property
    def total(self) -> tuple[int, int]:
        return self.passes, self.runs

    def __repr__(self) -> str:
        return self.text


@cache
def tally(*days: tuple[int, int]) -> Tally:
    """The one Tally with these counts. Sharing them makes sums over a large suite fast."""
    return Tally(days)


@cache
def parse_tally(text: str) -> Tally:
    counts = [re.fullmatch(r"(\d{1,6})/([1-9]\d{0,5})", day) for day in text.split(" ")]
    days = [(int(count[1]), int(count[2])) for count in counts if count]
    if len(days) < len(counts) or any(passes > runs for passes, runs in days):
        raise ValueError(f'"{text[:40]}" is not a count of passes and runs, such as "4/5"')
    return tally(*days)
