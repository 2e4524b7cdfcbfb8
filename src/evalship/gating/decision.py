"""Making the runs that the rules ask for, of both versions, and completing their verdict."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import chain
from typing import Any

from msgspec.structs import replace

from evalship.cases import Case
from evalship.core.reply import total_cost
from evalship.evals import (
    MOST_CASES_NAMED,
    BudgetSpent,
    CaseResult,
    Failure,
    GateResult,
    Runner,
    SuiteResult,
)
from evalship.gating.balance import weigh
from evalship.gating.baseline import Baseline
from evalship.gating.control import Control
from evalship.gating.inventory import Inventory, edits
from evalship.gating.rules import GateRules, Wanted
from evalship.gating.tally import CaseRun, Reruns
from evalship.suite import GateSettings

NOT_RUN = CaseRun(passed=False, answered=False)


class CaseRuns:
    """Each case's runs, in order. Reruns add to the cost of `result`, but not to its score."""

    def __init__(self, runner: Runner, result: SuiteResult) -> None:
        self.result = result
        self.cases = runner.cases
        self.runs: dict[str, list[CaseRun]] = {}
        self.unanswered: dict[str, CaseResult] = {}  # Each case's latest unanswered run.
        self._runner = runner
        self._cases: dict[str, Case] = {}
        self._failed_reruns: dict[str, CaseResult] = {}
        self._patterns: dict[tuple[tuple[str, bool], ...], dict[str, bool]] = {}
        self._take(result.cases)

    def _take(self, cases: Iterable[CaseResult]) -> None:
        for case in cases:
            if not case.answered:
                self.unanswered[case.id] = case
            self.runs.setdefault(case.id, []).append(self._case_run(case))

    def _case_run(self, case: CaseResult) -> CaseRun:
        # To save memory, runs with the same passed and failed checks share one dict.
        pattern = tuple([(each.name, each.passed) for each in case.checks + case.judges])
        if (checks := self._patterns.get(pattern)) is None:
            checks = self._patterns[pattern] = dict(pattern)
        known = case.answered
        return CaseRun(case.passed and known, checks, known, case.cost_usd, case.latency)

    async def rerun(self, ids: Collection[str], times: int = 1) -> None:
        """Run these cases again, never from a cache. Raises BudgetSpent if it cannot finish."""
        runner = self._runner
        if not runner.case_runner.fresh:
            runner = self._runner = Runner(runner.suite, replace(runner.options, fresh=True))
        if missing := set(ids) - self._cases.keys():
            self._cases.update({case.id: case for case in runner.cases if case.id in missing})
        more = await runner.run([self._cases[id] for id in ids], times)
        self._take(more.cases)
        for case in more.cases:
            if case.answered and not case.passed:
                self._failed_reruns.setdefault(case.id, case)
        self._count(more)

    async def run_control(self, control: Control, ids: Sequence[str]) -> None:
        """The same for the old version, whose runs the control keeps."""
        if more := await control.run(ids):
            for case in more.cases:
                control.old.runs.setdefault(case.id, []).append(self._case_run(case))
            self._count(more)

    def _count(self, more: SuiteResult) -> None:
        result = self.result
        result.calls += more.calls
        result.user_calls += more.user_calls
        result.user_cost_usd = total_cost((result.user_cost_usd, more.user_cost_usd))
        result.judge_calls += more.judge_calls
        result.cost_usd = total_cost((result.cost_usd, more.cost_usd))
        result.uncached_cost_usd = total_cost((result.uncached_cost_usd, more.uncached_cost_usd))
        result.judge_cost_usd = total_cost((result.judge_cost_usd, more.judge_cost_usd))
        result.known_cost_usd += more.known_cost_usd
        result.seconds += more.seconds
        if not more.complete:
            result.complete, result.stopped = False, more.stopped
            result.notes += [note for note in more.notes if note not in result.notes]
            raise BudgetSpent

    @contextmanager
    def after_verdict(self) -> Iterator[None]:
        """Around runs that only add detail, so running out of money leaves the gate complete."""
        with suppress(BudgetSpent):
            yield
        if self.result.stopped == "max_cost":
            self.result.complete, self.result.stopped = True, None

    def inputs(self, ids: Collection[str]) -> dict[str, Any]:
        return {case.id: case.input for case in self._runner.cases if case.id in ids} if ids else {}

    def describe(self, failures: list[Failure]) -> None:
        """Fill in each failure from the first answered run in which it failed."""
        waiting = {failure.id: failure for failure in failures}
        for case in chain(self.result.cases if waiting else (), self._failed_reruns.values()):
            if case.id in waiting and case.answered and not case.passed:
                waiting.pop(case.id).fill(case)


async def decide(
    baseline: Baseline,
    inventory: Inventory,
    case_runs: CaseRuns,
    settings: GateSettings,
    *,
    control: Control | None = None,
    reports_a_pass: bool = True,
) -> GateResult:
    """Compare each case's first run with the baseline, rerun as needed, and give the verdict.

    Later runs that `case_runs` already has count as reruns. With `reports_a_pass=False`, a passing
    gate skips the reruns that would only confirm fixed cases.
    """
    result = case_runs.result
    before, now = baseline.fingerprint, inventory.fingerprint
    judges = edits(before.judges, now.judges)

    def seen(id: str) -> list[CaseRun]:
        made = case_runs.runs.get(id, [NOT_RUN])
        return [_without(judges, run) for run in made] if judges else made

    first = {id: seen(id)[0] for id in inventory.digests}
    old = control.old if control else None
    gate = GateRules(baseline, inventory.digests, first, settings, inventory.critical, old)
    reruns = {id: seen(id)[1:] for id, made in case_runs.runs.items() if len(made) > 1}

    async def run(wanted: Callable[[Reruns], Wanted]) -> None:
        while result.complete and any(ids := wanted(reruns)):
            if control and ids.old:
                await case_runs.run_control(control, ids.old)
            else:
                await case_runs.rerun(ids.new)
                reruns.update({id: seen(id)[1:] for id in ids.new})

    with suppress(BudgetSpent):
        await run(gate.next_runs)
    verdict = gate.verdict(reruns)
    if result.complete and (reports_a_pass or verdict.verdict != "pass"):
        with case_runs.after_verdict():
            await run(gate.fixes_to_rerun)
        confirmed = gate.verdict(reruns)
        verdict.fixed, verdict.reruns = confirmed.fixed, confirmed.reruns
    verdict.has_target = "target" in now.feature
    verdict.changed = list(edits(before.feature, now.feature))
    verdict.changed_checks, verdict.changed_judges = edits(before.checks, now.checks), judges
    if judges:
        _set_apart(verdict, gate, case_runs)
    _add_uncompared(verdict, gate, inventory)
    if not result.complete:
        verdict.verdict = "unmeasured"
    case_runs.describe(verdict.failures)
    lists = verdict.fixed, verdict.added, verdict.edited, verdict.unanswered
    verdict.inputs = case_runs.inputs({id for ids in lists for id in ids[:MOST_CASES_NAMED]})
    verdict.served_models = baseline.served_changes(result.cases)
    weigh(verdict, case_runs.cases)
    return verdict


def _add_uncompared(verdict: GateResult, gate: GateRules, inventory: Inventory) -> None:
    """List the added and edited cases that fail. They are reported, but are not regressions."""
    new, listed = [*verdict.added, *verdict.edited], set(verdict.critical)
    runs = {id: gate.first[id] for id in new if id not in listed}
    verdict.failing = [id for id, run in runs.items() if run.answered and not run.passed]
    verdict.failures += [Failure(id=id, kind="failing") for id in verdict.failing]
    before = gate.baseline
    lost = [id for id in verdict.removed + verdict.edited if before.cases[id].passed.passes]
    if before.columns is None and lost and verdict.verdict == "pass":
        verdict.unmatched = inventory.with_notes(set(verdict.failing))
        verdict.verdict = "unmeasured" if verdict.unmatched else "pass"


def _without(judges: Collection[str], run: CaseRun) -> CaseRun:
    """A run without these judges' verdicts. If it fails only those, it cannot be compared."""
    checks = {name: passed for name, passed in run.checks.items() if name not in judges}
    by_judge = all(checks.values()) and not all(run.checks.values())
    return replace(run, checks=checks, answered=run.answered and not by_judge)


def _set_apart(verdict: GateResult, gate: GateRules, case_runs: CaseRuns) -> None:
    """Move the cases that only a changed judge decides out of `fixed` and `unanswered`."""
    judges = verdict.changed_judges

    def failed_them(id: str) -> bool:
        return any(n in judges and not t.always for n, t in gate.baseline.cases[id].checks.items())

    verdict.fixed = [id for id in verdict.fixed if not failed_them(id)]
    judged = {id for id in verdict.unanswered if id in case_runs.runs} - case_runs.unanswered.keys()
    listed = {failure.id for failure in verdict.failures}
    verdict.rejudged = [
        id
        for id in verdict.unanswered
        if id in judged and id not in listed and (id in gate.suspects or id in gate.critical)
    ]
    verdict.unanswered = [id for id in verdict.unanswered if id not in judged]
    for id in verdict.rejudged:
        made, before = case_runs.runs[id], gate.baseline.cases.get(id)
        now = sum(run.passed for run in made), len(made)
        total = before.passed.total if before else None
        verdict.failures.append(Failure(id=id, kind="rejudged", before=total, now=now))
