"""One suspect against the control: whether the change broke it, or the provider did."""

from collections.abc import Collection, Mapping, Sequence
from typing import Literal

from msgspec import Struct

from evalship.core.sequential import exceeds, falls_short, needed, pair_up, rate
from evalship.gating.baseline import Record
from evalship.gating.noise import FALSE_ALARMS, MISSES
from evalship.gating.tally import OUTPUT, CaseRun, Tally, tally, unreachable

UNRELIABLE = 0.15  # A steady case that has fallen to this pass rate must be caught.
BREAK = 0.5  # A suspect is excused only once the change cannot have cost it this much of its rate.
# Enough to confirm a difference of that size in a case that always passed.
MOST_PAIRS = needed(BREAK, BREAK * (1 - BREAK), FALSE_ALARMS, MISSES)

State = Literal["confirmed", "cleared", "drifted", "open", "unknown"]
Lost = Mapping[str | None, Tally]  # What a suspect failed: the case itself (None), or its checks.


class OldVersion(Struct):
    """What the rules know of the control. With no `records`, there is none."""

    records: dict[str, Record] = {}  # From its own baseline, for the cases that both sides have.
    may_excuse: bool = False
    doubted: Collection[str] = ()  # Checks that it may fail for a reason that is in the change.
    runs: dict[str, list[CaseRun]] = {}

    def can_run(self, id: str) -> bool:
        return id in self.records and not unreachable(self.runs.get(id, []))

    def failed_checks(self, run: CaseRun) -> set[str]:
        """The failures in one of its runs that can be put down to the provider."""
        # Checks of one name are numbered, as in "python#2".
        names = run.failed_checks
        return {name for name in names if {name, name.partition("#")[0]}.isdisjoint(self.doubted)}

    def only_fails(self, id: str) -> bool:
        """Whether this case is on its way to being excused."""
        runs = [run for run in self.runs.get(id, ()) if run.answered]
        return self.may_excuse and bool(runs) and all(map(self.failed_checks, runs))


class Suspect:
    """A case that looks broken, with its reruns and the old version's runs of it."""

    def __init__(self, id: str, lost: Lost, reruns: Sequence[CaseRun], old: OldVersion) -> None:
        self._lost, self._old, self._record = lost, old, old.records[id]
        self._reruns, self._old_runs = reruns, old.runs.get(id, [])
        self._new = [run for run in reruns if run.answered]
        # The first run is in no pair, since the case was picked for failing it.
        self._pairs = list(zip([r for r in self._old_runs if r.answered], self._new, strict=False))

    def state(self, alone: State, suspects: int) -> State:
        """`alone` is its state without the control, which stands unless the pairs say otherwise."""
        if self._is_worse(FALSE_ALARMS / suspects):
            return "confirmed"
        passes = sum(not self._fails(run) for run in self._new)
        if alone == "cleared" and exceeds(rate(passes, len(self._new)), UNRELIABLE, 2 * MISSES):
            return alone
        may_excuse = self._old.may_excuse and self._passed_at_base()
        old_passes = sum(not self._fails(old) for old, _ in self._pairs)
        if alone == "confirmed" and (
            not may_excuse or tally((old_passes, len(self._pairs))).steady
        ):
            return alone
        unexplained = pair_up(
            (self._explains(old, new), self._fails(new)) for old, new in self._pairs
        )
        is_small = falls_short(unexplained, BREAK, MISSES)
        # While only the old version has ever passed, more pairs may yet confirm a break.
        is_level = is_small and (passes or not old_passes)
        if not is_level and len(self._old_runs) < MOST_PAIRS and not unreachable(self._reruns):
            return "open"
        explained = sum(self._explains(old, new) for old, new in self._pairs)
        return "drifted" if may_excuse and is_small and 2 * explained > len(self._pairs) else alone

    @property
    def awaits_control(self) -> bool:
        """Whether the old version has a rerun to match. It is not run for one failure alone."""
        is_behind = len(self._pairs) < len(self._new) and len(self._old_runs) < MOST_PAIRS
        return is_behind and any(map(self._fails, self._new))

    def _fails(self, run: CaseRun) -> bool:
        return any(run.result(name) is False for name in self._lost)

    def _explains(self, old: CaseRun, new: CaseRun) -> bool:
        """Whether the old version gave a reply that fails every check that the new one does."""
        failed = self._old.failed_checks(old)
        lost = {name for name in new.failed_checks if None in self._lost or name in self._lost}
        return self._fails(old) and bool(failed) and not new.crashed and lost <= failed

    def _is_worse(self, error: float) -> bool:
        # The change may have recorded a lower rate that still counts as steady.
        for was, now in self._tallies():
            if was is None or was.share > now.share:
                return False
        return exceeds(pair_up((self._fails(a), self._fails(b)) for a, b in self._pairs), 0, error)

    def _passed_at_base(self) -> bool:
        return all(was and (was.steady or was.share >= now.share) for was, now in self._tallies())

    def _tallies(self) -> list[tuple[Tally | None, Tally]]:
        """For each lost part, its tally in the old version's baseline and in this one."""
        record, runs = self._record, self._record.passed.runs
        whole = {None: record.passed, OUTPUT: tally((runs - record.crashes, runs))}
        return [
            (record.checks.get(name or "") or whole.get(name), now)
            for name, now in self._lost.items()
        ]
