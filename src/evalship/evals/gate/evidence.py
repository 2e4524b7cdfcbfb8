"""The runs behind a verdict or a baseline: making them, and keeping what the gate needs."""

from collections.abc import Collection, Iterable
from itertools import chain
from typing import Any

from msgspec.structs import replace

from evalship.core.reply import total_cost
from evalship.evals.gate.tally import Run
from evalship.evals.gate.verdict import Failure, Loss
from evalship.evals.result import CaseResult, SuiteResult
from evalship.evals.runner import Runner
from evalship.evals.runner.budget import BudgetSpent
from evalship.suite.case import Case


class Evidence:
    """Each case's runs, in order. Reruns are paid for by `result`, and never change its score."""

    def __init__(self, runner: Runner, result: SuiteResult) -> None:
        self.result = result
        self.runs: dict[str, list[Run]] = {}
        self.unanswered: dict[str, CaseResult] = {}  # The latest such run of each case.
        self._runner = runner
        self._cases: dict[str, Case] = {}
        self._failed_reruns: dict[str, CaseResult] = {}
        self._patterns: dict[tuple[tuple[str, bool], ...], dict[str, bool]] = {}
        self._take(result.cases)

    def _take(self, cases: Iterable[CaseResult]) -> None:
        for case in cases:
            known = case.answered
            if not known:
                self.unanswered[case.id] = case
            # Runs share the few patterns of passed and failed checks that there are.
            pattern = tuple([(each.name, each.passed) for each in case.checks + case.judges])
            if (checks := self._patterns.get(pattern)) is None:
                checks = self._patterns[pattern] = dict(pattern)
            run = Run(case.passed and known, checks, known, case.cost_usd, case.latency)
            self.runs.setdefault(case.id, []).append(run)

    async def rerun(self, ids: Collection[str], times: int = 1) -> None:
        """Run these cases again, never from a cache. Raises BudgetSpent if it cannot finish."""
        runner = self._runner
        if not runner.examiner.fresh:
            runner = self._runner = Runner(runner.suite, replace(runner.options, fresh=True))
        if missing := set(ids) - self._cases.keys():
            self._cases.update({case.id: case for case in runner.cases if case.id in missing})
        more = await runner.run([self._cases[id] for id in ids], times)
        self._take(more.cases)
        for case in more.cases:
            if case.answered and not case.passed:
                self._failed_reruns.setdefault(case.id, case)
        result = self.result
        result.calls += more.calls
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

    def inputs(self, ids: Collection[str]) -> dict[str, Any]:
        return {case.id: case.input for case in self._runner.cases if case.id in ids} if ids else {}

    def name(self, losses: list[Loss]) -> list[Loss]:
        """These losses with their inputs, where the suite still has the case."""
        inputs = self.inputs({loss.id for loss in losses})
        return [replace(loss, input=inputs.get(loss.id)) for loss in losses]

    def describe(self, failures: list[Failure]) -> None:
        """Fill in each failure from the first answered run in which it failed."""
        waiting = {failure.id: failure for failure in failures}
        for case in chain(self.result.cases if waiting else (), self._failed_reruns.values()):
            if case.id in waiting and case.answered and not case.passed:
                failure = waiting.pop(case.id)
                failure.input, failure.expect, failure.output = case.input, case.expect, case.output
                failure.tool_calls = case.tool_calls
                failure.outcome, failure.reason = case.outcome, case.reason
                if failure.counted:  # What was always wrong with it would hide what is new.
                    lost = [v for v in case.checks + case.judges if v.name in failure.checks]
                    reasons = [f"{v.name}: {v.reason}" for v in lost if not v.passed]
                    failure.reason = "; ".join(reasons) or case.reason
