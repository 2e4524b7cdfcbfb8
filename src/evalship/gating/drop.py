"""A general drop in score, settled by rounds beside the control, or against the baseline."""

from collections.abc import Mapping, Sequence
from math import sqrt

from evalship.core.sequential import exceeds, falls_short, pair_up
from evalship.evals import Rounds
from evalship.gating.baseline import Record
from evalship.gating.noise import DROP_ALARMS, MISSES, Scores, Z, case_variance
from evalship.gating.pairs import OldVersion, State
from evalship.gating.tally import CaseRun, Reruns


class Drop:
    """What the rounds so far show. Round n is each case's nth rerun, and the control's nth run.

    While `state` is "open", run `for_control` if it has any cases, and otherwise `to_rerun`.
    """

    def __init__(
        self,
        cases: Sequence[Record],
        first: Mapping[str, CaseRun],
        reruns: Reruns,
        old: OldVersion,
        detect: float | None,
    ) -> None:
        self._cases, self._first, self._reruns, self._old = cases, first, reruns, old
        self._detect = detect * len(cases) if detect else None
        self._scores = self._score(0)
        self._margin = self._scores.margin(self._detect)
        self._most = self._scores.most_rounds(self._detect)
        self.for_control: list[str] = []
        self.to_rerun: list[str] = []
        self.excused: list[str] = []  # Cases whose low score is as low in the old version.
        self.unanswered: list[str] = []  # In the last round.
        self.rounds: Rounds | None = None
        self.state = self._settle()

    def _settle(self) -> State:
        old, has_failed = self._old, bool(self._scores.failed())
        if not has_failed and not self._scores.looks_low(self._detect):
            return "cleared"
        # A case that never passed can show no drop.
        passing = [case for case in self._cases if case.passed.passes]
        paired = [case for case in passing if old.can_run(case.id)]
        if 2 * len(paired) < len(passing):
            paired = []
        # An old version that may be running the new code cannot show that there is no drop.
        by_baseline = bool(self._detect) and not (paired and old.may_excuse)
        ids = [case.id for case in (self._cases if by_baseline else paired)]
        done = min((len(self._reruns.get(id, ())) for id in ids), default=0)
        self.unanswered = [id for id in ids if done and not self._reruns[id][done - 1].answered]
        if 2 * len(self.unanswered) > len(ids):
            return "unknown"
        matched = min([done, *(len(old.runs.get(case.id, ())) for case in paired)])
        beside = self._beside_control(paired, matched) if paired else "unknown"
        if beside == "confirmed" or (beside != "open" and not by_baseline):
            return beside
        scores = self._score(done) if done else self._scores
        if by_baseline and done and scores.has_dropped(self._most):
            means = scores.share(scores.expected), scores.share(scores.passed)
            self.rounds = Rounds(rounds=done + 1, cases=len(ids), old=means[0], new=means[1])
            return "confirmed"
        if not has_failed and not scores.looks_low(self._detect):
            return "cleared"
        if beside == "open" and matched < done:
            self.for_control = [c.id for c in paired if len(old.runs.get(c.id, ())) <= matched]
        elif done < self._most:
            self.to_rerun = [id for id in ids if len(self._reruns.get(id, ())) <= done]
        return "open" if self.for_control or self.to_rerun else "cleared"

    def _score(self, rounds: int) -> Scores:
        """The first run and these rounds together, against the baseline."""

        def share(id: str) -> float:
            later = [run.passed for run in self._reruns.get(id, ())[:rounds] if run.answered]
            return (self._first[id].passed + sum(later)) / (1 + len(later))

        first = self._first
        pairs = [(c.passed, share(c.id) if rounds else first[c.id].passed) for c in self._cases]
        return Scores(pairs, None, rounds + 1)

    def _beside_control(self, cases: Sequence[Record], rounds: int) -> State:
        if not rounds:
            return "open"
        old = self._old
        pairs = [
            (case.id, was, now)
            for case in cases
            for was, now in zip(old.runs[case.id][:rounds], self._reruns[case.id], strict=False)
            if was.answered and now.answered
        ]
        if not pairs:
            return "unknown"
        self.rounds = Rounds(
            rounds=rounds,
            cases=len(cases),
            old=sum([was.passed for _, was, _ in pairs]) / len(pairs),
            new=sum([now.passed for _, _, now in pairs]) / len(pairs),
        )
        given_up, noise = self._recorded(cases)
        seen = pair_up((not was.passed, not now.passed) for _, was, now in pairs)
        if exceeds(seen, max(0, given_up + noise) / len(cases), DROP_ALARMS):
            return "confirmed"
        if old.may_excuse:
            failures = [(id, not a.passed and bool(old.failed_checks(a)), b) for id, a, b in pairs]
        else:
            failures = [(id, not was.passed, now) for id, was, now in pairs]
        is_last = rounds >= self._most

        def rules_out(drop: float, among: Sequence[Record]) -> bool:
            ids = {case.id for case in among}
            seen = pair_up((failed, not now.passed) for id, failed, now in failures if id in ids)
            # A gain that the baseline has recorded must still be there.
            level, margin = min(0, self._recorded(among)[0]) / len(among), drop / len(among)
            return falls_short(seen, level + margin, MISSES) or (
                is_last and seen.mean < level + margin / 2
            )

        # Flips can be fewer than the margin, so they are ruled out among the cases that can flip.
        has_flips = old.may_excuse and "flips" in self._scores.failed()
        always = [case for case in cases if has_flips and case.passed.always]
        if rules_out(self._margin, cases) and (
            not always or rules_out(self._scores.flip_allowance, always)
        ):
            self.excused = list({id for id, _, _ in pairs}) if old.may_excuse else []
            return "cleared"
        return "cleared" if is_last else "open"

    def _recorded(self, cases: Sequence[Record]) -> tuple[float, float]:
        """The passes that this baseline gave up since the old one, and how far off that may be."""
        tallies = ((self._old.records[case.id].passed, case.passed) for case in cases)
        changed = [(was, now) for was, now in tallies if was is not now]
        variance = sum(case_variance(tally) / tally.runs for pair in changed for tally in pair)
        return sum(was.share - now.share for was, now in changed), Z * sqrt(variance)
