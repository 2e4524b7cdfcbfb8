"""The verdict, and the reruns that it needs: pure functions of the baseline and the runs."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from evalship.evals import Failure, GateResult, Kind, Rule, Spend
from evalship.gating.baseline import Baseline, Record
from evalship.gating.drop import Drop
from evalship.gating.noise import (
    FALSE_ALARMS,
    Scores,
    chance_of_collapse,
    compare_cost,
    compare_latency,
    failures_to_confirm,
    is_over,
    often_passes,
)
from evalship.gating.pairs import OldVersion, State, Suspect
from evalship.gating.tally import (
    LEAST_RUNS,
    OUTPUT,
    CaseRun,
    Reruns,
    Tally,
    results,
    tally,
    unreachable,
)
from evalship.suite import GateSettings

CRITICAL_RUNS = 5
AT_ONCE = 4  # Suspects rerun in each round after their first rerun, on top of `max_broke`.
SPARE_RERUNS = 20  # Reruns that the suspects share once the gate is certain to fail.
MOST_RERUN = 100  # The most suspects that are rerun at that point. Each gets at least one rerun.
TIMED_AGAIN = 20  # The most cases that are rerun to confirm a latency regression.
SUSPICIOUS = 0.05  # Flaky cases that failed together are rerun if the chance of that is below this.
COLLAPSE_RUNS = 12  # The most runs that each of those cases gets.


SCORE_RULES = frozenset[Rule](["floor", "flips"])
_FAILING: tuple[State, ...] = "confirmed", "open", "unknown"

States = dict[str, State]


class Wanted(NamedTuple):
    """The cases to run next: in the new version, or in the old."""

    new: Sequence[str] = ()
    old: Sequence[str] = ()


class GateRules:
    """Compares the first run of every case with the baseline. Answers depend only on the runs.

    Make the runs that `next_runs` returns until it returns none: then `verdict` is final. Do the
    same with `fixes_to_rerun` to confirm the fixed cases. The control's runs go into `old`.

    A "suspect" is a case that may have broken. docs/reference/gate-statistics.md has the rules.
    """

    def __init__(
        self,
        baseline: Baseline,
        digests: Mapping[str, str],
        first: Mapping[str, CaseRun],
        settings: GateSettings,
        critical: Collection[str] = (),
        old: OldVersion | None = None,
    ) -> None:
        self.old = old or OldVersion()
        self.baseline = baseline
        self.digests = digests
        self.first = first
        self.settings = settings
        self.critical = critical
        self._known: dict[str, tuple[object, State]] = {}
        self.shared = baseline.shared(digests)
        self.answered = [case for case in self.shared if first[case.id].answered]

        self.scores = self._score(self.shared)
        self.failed, self.undecided = self._score_rules(self.shared, self.scores)

        self.confirming = settings.tolerance is None
        self.suspects = {case.id: lost for case in self.shared if (lost := self._lost(case))}
        self.maybe_fixed = [c for c in self.answered if not c.passed.passes and first[c.id].passed]
        self.flaky = sum(map(_flaky_parts, self.shared)) if self.suspects or self.maybe_fixed else 0
        self.flaky_suspects = self._flaky_suspects() if self.confirming else []
        self.suspects.update({id: {None: baseline.cases[id].passed} for id in self.flaky_suspects})
        self.cost = self._cost()
        if is_over(self.cost):
            self.failed.append("cost")
        elif self.cost and self.cost.now is None:
            self.undecided.append("cost")
        self.latency = self._latency({case.id: first[case.id] for case in self.answered})
        step = len(self.answered) // (TIMED_AGAIN + 1) + 1
        self.timed_again = (
            [case.id for case in self.answered[::step]] if is_over(self.latency) else []
        )

    def next_runs(self, reruns: Reruns) -> Wanted:
        """The cases to run once more, never from cache. The two versions take turns."""
        if self._fails_on_both_sides():
            return Wanted()
        breaks, critical = self._states(reruns)
        if behind := self._for_control(breaks, reruns):
            return Wanted(old=behind)
        if ids := self._to_rerun(breaks, critical, reruns):
            return Wanted(new=ids)
        drop = self._drop(breaks, critical, reruns)
        return Wanted(drop.to_rerun, drop.for_control) if drop else Wanted()

    def _for_control(self, breaks: States, reruns: Reruns) -> list[str]:
        old = self.old
        # If the score has failed, one run of each suspect shows at once whether to blame the day.
        at_once = old.may_excuse and not SCORE_RULES.isdisjoint(self.failed)
        return [
            id
            for id in _having(breaks, "open")
            if old.can_run(id)
            and ((at_once and id not in old.runs) or self._suspect(id, reruns).awaits_control)
        ]

    def _to_rerun(self, breaks: States, critical: States, reruns: Reruns) -> list[str]:
        suspects, old = _having(breaks, "open"), self.old
        drifting = [id for id in suspects if old.only_fails(id) and old.can_run(id)]
        drifting = [id for id in drifting if not unreachable(reruns.get(id, ()))]
        if not self.confirming:
            suspects = []
        if self._is_lost(breaks, critical):
            allowed = max(1, SPARE_RERUNS // max(1, len(_having(breaks, *_FAILING))))
            few = set(list(breaks)[:MOST_RERUN])
            suspects = [id for id in suspects if id in few and self._runs(id, reruns)[-1].answered]
            # A case that is far into its pairs is seen through, or it might be listed as flaky.
            spare = [
                id
                for id in suspects
                if len(reruns.get(id, ())) < allowed or len(old.runs.get(id, ())) >= LEAST_RUNS
            ]
            return list(dict.fromkeys(spare + drifting))
        pending = [*suspects, *_having(critical, "open")]
        if SCORE_RULES & set(self.undecided):  # An outage: no rerun can make this a pass.
            pending = [id for id in pending if self.first[id].answered]
        # Most flaky cases pass their first rerun. After that, rerun only the few that have failed
        # most often: one confirmed break decides the verdict, however many there are.
        together = {*critical, *self.flaky_suspects, *drifting}
        at_once = [id for id in pending if id not in reruns or id in together] + drifting
        longest = sorted(set(pending) - set(at_once), key=lambda id: (-len(reruns[id]), id))
        slow = [id for id in self.timed_again if id not in reruns]
        return list(dict.fromkeys(at_once + longest[: self.settings.max_broke + AT_ONCE] + slow))

    def _drop(self, breaks: States, critical: States, reruns: Reruns) -> Drop | None:
        """The rounds that settle a general drop, unless they could not change the verdict."""
        can_tell = self.confirming and (self.old.records or self.settings.detect)
        if not can_tell or self._is_lost(breaks, critical) or SCORE_RULES & set(self.undecided):
            return None
        # The breaks that `max_broke` allows are no drop, but nor do they excuse a failed score.
        allowed = _having(breaks, "confirmed") if SCORE_RULES.isdisjoint(self.failed) else []
        apart = {*_having(breaks, "drifted"), *allowed}
        cases = [case for case in self.answered if case.id not in apart]
        return Drop(cases, self.first, reruns, self.old, self.settings.detect) if cases else None

    def _fails_on_both_sides(self) -> bool:
        """Whether most steady cases fail in the old version too, so that today shows nothing."""
        old = self.old
        if not old.may_excuse or not old.runs:
            return False
        steady = [case.id for case in self.shared if case.passed.steady]
        both = [
            id
            for id in steady
            if id in self.suspects
            and old.records.get(id, self.baseline.cases[id]).passed.steady
            and results(None, [self.first[id], *old.runs.get(id, [])[:1]]) == [False, False]
        ]
        return 2 * len(both) > len(steady)

    def fixes_to_rerun(self, reruns: Reruns) -> Wanted:
        return Wanted(new=_having(self._fixes(reruns), "open"))

    def verdict(self, reruns: Reruns) -> GateResult:
        breaks, critical = self._states(reruns)
        drop, drifted = self._drop(breaks, critical, reruns), _having(breaks, "drifted")
        failed, undecided = self._unexcused({*drifted, *(drop.excused if drop else ())})
        failed += self._case_rules(breaks, critical)
        if drop and drop.state == "confirmed":
            failed.append("drop")
        elif drop and drop.state == "unknown" and self.settings.detect:
            undecided.append("drop")
        unanswered = set(drop.unanswered if drop and "drop" in undecided else ())
        # The control may have left a case open that has passed, which is no break without it.
        breaks |= {id: self._break(id, self._runs(id, reruns)) for id in self._unsettled(breaks)}
        doubtful = _having(breaks, "confirmed", "unknown")
        if self.confirming and "broke" not in failed and len(doubtful) > self.settings.max_broke:
            undecided.append("broke")
        if "critical" not in failed and "unknown" in critical.values():
            undecided.append("critical")
        if self.shared and not self.answered and "floor" not in undecided:
            undecided.append("floor")
        second = {id: reruns[id][0] for id in self.timed_again if id in reruns}
        latency = self._latency(second) or self.latency
        if second and is_over(latency):
            is_measured = any(run.answered for run in second.values())
            (failed if is_measured else undecided).append("latency")

        if self._fails_on_both_sides():
            failed, undecided, breaks, drifted = [], ["control"], {}, []

        def seen_failing(id: str) -> bool:
            return any(run.answered and not run.passed for run in self._runs(id, reruns))

        # These were flaky in the baseline too, so they are not listed as flaky.
        flaky_suspects = set(self.flaky_suspects)
        listed: dict[Kind, list[str]] = {
            "critical": _having(critical, "confirmed"),
            "broke": list(filter(seen_failing, _having(breaks, "confirmed", "open"))),
            "drifted": drifted,
            "flaky": [
                id
                for id in _having(breaks, "cleared")
                if seen_failing(id) and critical.get(id) != "confirmed" and id not in flaky_suspects
            ],
        }
        kinds = {}
        for kind, ids in listed.items():
            kinds.update({id: kind for id in ids if id not in kinds})
        scores, before = self.scores, self.baseline.cases
        compared = {case.id for case in self.shared}
        longest = max((case.passed for case in before.values()), key=lambda tally: tally.runs)
        return GateResult(
            verdict="regression" if failed else "unmeasured" if undecided else "pass",
            baseline=scores.share(scores.expected),
            tolerance=scores.share(scores.tolerance),
            floor=max(0.0, scores.share(scores.expected - scores.tolerance)),
            score=scores.share(scores.passed),
            compared=scores.cases,
            failed_rules=failed,
            undecided_rules=undecided,
            broke=listed["broke"],
            drifted=drifted,
            flaky=listed["flaky"],
            critical=listed["critical"],
            fixed=_having(self._fixes(reruns), "confirmed"),
            added=[id for id in self.digests if id not in before],
            removed=[id for id in before if id not in self.digests],
            edited=[id for id in self.digests if id in before and id not in compared],
            unanswered=[
                id
                for id, run in self.first.items()
                if not run.answered
                or id in unanswered
                or "unknown" in (breaks.get(id), critical.get(id))
            ],
            unconfirmed=[id for id in listed["broke"] if breaks[id] == "open"],
            failures=[self._failure(id, kind, reruns) for id, kind in kinds.items()],
            flips=scores.flips,
            rounds=drop.rounds if drop else None,
            cost=self.cost,
            latency=latency,
            written_tolerance=not self.confirming,
            max_broke=self.settings.max_broke,
            protected=sum([case.passed.steady for case in self.shared]) if self.confirming else 0,
            detectable=scores.detectable(self.settings.detect, bool(self.old.records)),
            reruns=sum(map(len, reruns.values())),
            runs=longest.runs,
            days=len(longest.days),
        )

    def _score(self, cases: Sequence[Record]) -> Scores:
        pairs = [(case.passed, self.first[case.id].passed) for case in cases]
        return Scores(pairs, self.settings.tolerance)

    def _score_rules(
        self, cases: Sequence[Record], scores: Scores
    ) -> tuple[list[Rule], list[Rule]]:
        """The rules that fail, and those that fail only if unanswered cases count as failed."""
        failed = without = scores.failed()
        if len(answered := [case for case in cases if self.first[case.id].answered]) < len(cases):
            without = self._score(answered).failed()
        return [r for r in failed if r in without], [r for r in failed if r not in without]

    def _unexcused(self, excused: Collection[str]) -> tuple[list[Rule], list[Rule]]:
        """The first run's failed and undecided rules, if these cases are left out of the score."""
        rules = [*self.failed, *self.undecided]
        if not excused or SCORE_RULES.isdisjoint(rules):
            return list(self.failed), list(self.undecided)
        rest = [case for case in self.shared if case.id not in excused]
        failed, undecided = self._score_rules(rest, self._score(rest))
        still = {*failed, *undecided, "cost"}
        failed = [rule for rule in self.failed if rule in failed or rule == "cost"]
        return failed, [rule for rule in rules if rule in still and rule not in failed]

    def _lost(self, case: Record) -> dict[str | None, Tally]:
        """What was steady and failed the first run: the case itself (None), or its checks."""
        run = self.first[case.id]
        if run.passed:
            return {}
        lost: dict[str | None, Tally] = {None: case.passed}
        lost.update({name: t for name, t in case.checks.items() if run.result(name) is False})
        short = case.passed.runs < LEAST_RUNS  # Only under a written tolerance, for the report.
        lost = {name: t for name, t in lost.items() if t.steady or (short and t.always)}
        if run.crashed and case.passed.passes and not lost and not case.crashes:
            return {OUTPUT: tally((case.passed.runs, case.passed.runs))}
        return lost

    def _flaky_suspects(self) -> list[str]:
        """The flaky cases to rerun together, because too many of them failed at once."""
        flaky = [c for c in self.shared if c.passed.flaky and c.id not in self.suspects]
        if not self.scores.passed:
            return [case.id for case in flaky]
        ids = [c.id for c in flaky if often_passes(c.passed) and not self.first[c.id].passed]
        return ids if ids and self._chance(len(ids), 1) < SUSPICIOUS else []

    def _chance(self, cases: int, failures: int) -> float:
        flaky = Counter(case.passed.runs for case in self.shared if case.passed.flaky)
        return max(chance_of_collapse(cases, failures, flaky.total(), runs) for runs in flaky)

    def _runs(self, id: str, reruns: Reruns) -> list[CaseRun]:
        return [self.first[id], *reruns.get(id, ())]

    def _states(self, reruns: Reruns) -> tuple[States, States]:
        together = self._collapse(reruns)
        breaks = {id: self._state(id, together.get(id), reruns) for id in self.suspects}
        return breaks, {id: _critical(self._runs(id, reruns)) for id in self.critical}

    def _state(self, id: str, together: State | None, reruns: Reruns) -> State:
        # A step reruns only a few of the suspects, so the others' states are kept.
        runs, old = self._runs(id, reruns), self.old
        control = [*old.runs.get(id, ())], old.records.get(id), old.may_excuse, {*old.doubted}
        evidence = together, runs, control
        if (known := self._known.get(id)) and known[0] == evidence:
            return known[1]
        state = together or self._break(id, runs)
        if old.can_run(id) and state != "unknown" and together != "cleared":
            state = self._suspect(id, reruns).state(state, len(self.suspects))
        self._known[id] = evidence, state
        return state

    def _suspect(self, id: str, reruns: Reruns) -> Suspect:
        return Suspect(id, self.suspects[id], reruns.get(id, ()), self.old)

    def _unsettled(self, breaks: States) -> list[str]:
        return [id for id in _having(breaks, "open") if id in self.old.records]

    def _break(self, id: str, runs: list[CaseRun]) -> State:
        """Rule 2: whether this suspect has failed too often for noise to explain."""
        state: State = "cleared"
        for name, before in self.suspects[id].items():
            seen = results(name, runs)
            if True in seen:
                continue
            if not self.confirming:
                return "open"
            needed = failures_to_confirm(*before.total, self.flaky)
            if len(seen) >= needed:
                return "confirmed"
            # A judge is skipped whenever a free check fails, so its reruns need a limit.
            if name is None or len(runs) < 3 * needed:
                state = "unknown" if unreachable(runs) else "open"
        return state

    def _collapse(self, reruns: Reruns) -> States:
        """Rule 2, for flaky cases that failed together: whether noise can explain them all."""
        states: States = dict.fromkeys(self.flaky_suspects, "cleared")
        runs = {id: self._runs(id, reruns) for id in self.flaky_suspects}
        failing = {id: seen for id in runs if True not in (seen := results(None, runs[id]))}
        lost = {id for id in failing if unreachable(runs[id])}
        often = {id for id in failing if often_passes(self.baseline.cases[id].passed)}
        # If no case passes any more, also rerun the cases that seldom passed in the baseline.
        nothing_passes = not self.scores.passed and len(failing) == len(runs)
        failures = min((len(failing[id]) for id in failing.keys() - lost), default=0)
        counted = len(often - lost)
        state: State = "open"
        if failures >= LEAST_RUNS and self._chance(counted, failures) <= FALSE_ALARMS / 2:
            state = "confirmed"
        elif nothing_passes:
            state = "confirmed" if failures >= COLLAPSE_RUNS else "open"
        elif not often or self._chance(len(often), COLLAPSE_RUNS) > FALSE_ALARMS / 2:
            return states
        elif failures >= COLLAPSE_RUNS:
            state = "cleared"
        return states | {id: "unknown" if id in lost else state for id in failing}

    def _fixes(self, reruns: Reruns) -> States:
        """A case that never passed is fixed once it has passed too often for noise to explain."""
        runs = {case.id: self._runs(case.id, reruns) for case in self.maybe_fixed}
        passing = [case for case in self.maybe_fixed if False not in results(None, runs[case.id])]
        states: States = {}
        for case in passing:
            before = case.passed.runs
            needed = failures_to_confirm(before, before, self.flaky, len(passing))
            if not self.confirming or len(results(None, runs[case.id])) >= needed:
                states[case.id] = "confirmed"
            elif not unreachable(runs[case.id]):
                states[case.id] = "open"
        return states

    def _is_lost(self, breaks: States, critical: States) -> bool:
        """Whether the gate is certain to fail."""
        excusable = SCORE_RULES if self.old.may_excuse else ()
        failed = [rule for rule in self.failed if rule not in excusable]
        return bool(failed or self._case_rules(breaks, critical))

    def _case_rules(self, breaks: States, critical: States) -> list[Rule]:
        failed: list[Rule] = []
        if self.confirming and len(_having(breaks, "confirmed")) > self.settings.max_broke:
            failed.append("broke")
        if "confirmed" in critical.values():
            failed.append("critical")
        return failed

    def _failure(self, id: str, kind: Kind, reruns: Reruns) -> Failure:
        runs, lost = self._runs(id, reruns), self.suspects.get(id, {})
        if kind == "broke":  # Only the control confirms a break in which every part has passed.
            lost = {name: t for name, t in lost.items() if True not in results(name, runs)} or lost
        # The counts are of the case, or of its first lost check if it was failing already.
        name = None if kind == "critical" else next(iter(lost))
        name = None if name == OUTPUT and kind == "broke" else name
        seen, before = results(name, runs), self.baseline.cases.get(id)
        return Failure(
            id=id,
            kind=kind,
            checks=[name for name in lost if name and name != OUTPUT],
            counted=name,
            before=lost.get(name, before.passed).total if before else None,
            now=(sum(seen), len(seen)),
        )

    def _cost(self) -> Spend | None:
        limit = self.settings.max_cost_increase
        if limit is None:
            return None
        pairs = [(case.cost, self.first[case.id].cost) for case in self.answered if case.cost]
        return compare_cost(pairs, limit) if pairs else None

    def _latency(self, runs: Mapping[str, CaseRun]) -> Spend | None:
        limit = self.settings.max_latency_increase
        if limit is None:
            return None
        timed = [(self.baseline.cases[id].latency, run) for id, run in runs.items() if run.answered]
        pairs = [(usual, run.latency) for usual, run in timed if usual]
        return compare_latency(pairs, limit) if pairs else None


def _critical(runs: list[CaseRun]) -> State:
    """Rule 4: a critical case must pass CRITICAL_RUNS answered runs. One failure is a break."""
    seen = results(None, runs)[:CRITICAL_RUNS]
    if False in seen:
        return "confirmed"
    if len(seen) == CRITICAL_RUNS:
        return "cleared"
    return "unknown" if unreachable(runs) else "open"


def _flaky_parts(case: Record) -> int:
    """How many flaky results a case has: each is one chance of a false break."""
    return max(case.passed.flaky, sum([tally.flaky for tally in case.checks.values()]))


def _having(states: States, *wanted: State) -> list[str]:
    return [id for id, state in states.items() if state in wanted]
