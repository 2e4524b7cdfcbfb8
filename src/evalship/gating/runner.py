"""`gate`: run a suite, rerun what looks broken, and compare with the baseline."""

import asyncio
import shlex
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import chain
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from evalship.cases import Case
from evalship.core.errors import UsageError
from evalship.core.reply import total_cost
from evalship.evals import (
    MOST_CASES_NAMED,
    BudgetSpent,
    CaseResult,
    Failure,
    GateResult,
    Loss,
    Runner,
    SuiteResult,
    runs,
)
from evalship.gating.balance import weigh
from evalship.gating.baseline import (
    Baseline,
    Damaged,
    baseline_path,
    find_baseline,
    is_baseline,
    namesakes,
    read_baseline,
    require_suite,
    short_path,
)
from evalship.gating.commit import Commit
from evalship.gating.history import compare_baselines, loosened, no_longer_critical
from evalship.gating.inventory import Inventory, edits
from evalship.gating.reuse import save_gate
from evalship.gating.rules import GateRules, Reruns
from evalship.gating.tally import LEAST_RUNS, CaseRun
from evalship.suite import GateSettings, Suite, files_under, search_paths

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
            known = case.answered
            if not known:
                self.unanswered[case.id] = case
            # To save memory, runs with the same passed and failed checks share one dict.
            pattern = tuple([(each.name, each.passed) for each in case.checks + case.judges])
            if (checks := self._patterns.get(pattern)) is None:
                checks = self._patterns[pattern] = dict(pattern)
            run = CaseRun(case.passed and known, checks, known, case.cost_usd, case.latency)
            self.runs.setdefault(case.id, []).append(run)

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

    def with_inputs(self, losses: list[Loss]) -> list[Loss]:
        """These losses with their inputs, where the suite still has the case."""
        inputs = self.inputs({loss.id for loss in losses})
        return [replace(loss, input=inputs.get(loss.id)) for loss in losses]

    def describe(self, failures: list[Failure]) -> None:
        """Fill in each failure from the first answered run in which it failed."""
        waiting = {failure.id: failure for failure in failures}
        for case in chain(self.result.cases if waiting else (), self._failed_reruns.values()):
            if case.id in waiting and case.answered and not case.passed:
                waiting.pop(case.id).fill(case)


class GateRunner:
    """The gate of one suite. Creating it checks the baseline, and calls no model."""

    def __init__(
        self, runner: Runner, *, base: str | None = None, removed_suites: Sequence[str] = ()
    ) -> None:
        self.runner = runner
        self.inventory = Inventory(runner)
        self.path, self.baseline = require_baseline(runner.suite, self.inventory)
        self._validate()
        self.base = Commit(base, runner.suite.folder) if base else None
        self.earlier = self.base.baseline(runner.suite) if self.base else None
        self.removed_suites = list(removed_suites)

    def _validate(self) -> None:
        suite, where = self.runner.suite, str(self.path)
        settings, record = suite.settings.gate, command(suite, "baseline")
        shared, total = self.baseline.shared(self.inventory.digests), len(self.baseline.cases)
        if 2 * len(shared) < total:
            raise UsageError(
                f"only {len(shared):,} of this baseline's {total:,} cases are still in the suite "
                f"unedited, which is too few to compare. If that is meant, run: {record}",
                where,
            )
        fewest = min(case.passed.runs for case in shared)
        if settings.tolerance is None and fewest < LEAST_RUNS:
            raise UsageError(
                f"noise cannot be measured from {fewest} of the {LEAST_RUNS} runs that it takes. "
                f'Write a "tolerance" under "gate", or run: {record}',
                where,
            )
        for name in "cost", "latency":
            key = f"max_{name}_increase"
            if getattr(settings, key) is None:
                continue
            if not all(getattr(case, name) for case in shared):
                message = f'this baseline has no {name} for "{key}" to compare. Run: {record}'
                raise UsageError(message, where)
            if not self.runner.options.fresh:
                message = f'a cached reply has no {name} for "{key}" to compare. Leave out --cache.'
                raise UsageError(message, suite.where("gate", key))

    async def run(self) -> SuiteResult:
        result = await self.runner.run()
        with saving(result):
            case_runs, settings = CaseRuns(self.runner, result), self.runner.suite.settings.gate
            gate = result.gate = await decide(self.baseline, self.inventory, case_runs, settings)
            if self.base:
                self._add_history(gate, self.base, case_runs)
        save_gate(self.runner, self.inventory, self.baseline, result, case_runs.runs)
        return result

    def _add_history(self, gate: GateResult, base: Commit, case_runs: CaseRuns) -> None:
        gate.base, gate.removed_suites = base.ref, self.removed_suites
        if self.earlier:
            earlier = self.inventory.match(self.earlier)
            compare_baselines(gate, earlier, self.baseline, case_runs.result.cases)
            weigh(gate, self.runner.cases)
        try:
            rules = base.rules(self.runner.suite)
        # Not an error, since this change may be the one that fixes the suite.
        except UsageError as error:
            case_runs.result.notes.append(
                f"The suite cannot be read at {base.ref}, so its critical cases and gate settings "
                f"were not compared: {error.message}"
            )
            return
        if rules:
            settings, critical = rules
            gate.loosened = loosened(settings, self.runner.suite.settings.gate)
            removed = no_longer_critical(critical, self.runner.cases)
            gate.removed_critical = list(removed)
            gate.inputs |= {id: case.given for id, case in removed.items()}


def gates(runners: Sequence[Runner], paths: Sequence[str], base: str | None) -> list[GateRunner]:
    """A gate for each suite. Raises UsageError if these paths hold a baseline with no suite."""
    folders = [path for path in search_paths(paths) if path.is_dir()]
    suites = [runner.suite.path for runner in runners if runner.suite.path]
    for folder in folders:
        for baseline in sorted(filter(is_baseline, files_under(folder))):
            require_suite(baseline, suites)
    removed = [name for at in folders if base for name in Commit(base, at).removed_suites(at)]
    return [
        GateRunner(runner, base=base, removed_suites=() if at else removed)
        for at, runner in enumerate(runners)
    ]


def require_baseline(suite: Suite, inventory: Inventory) -> tuple[Path, Baseline]:
    """The suite's baseline and its file, with each record matched to today's case."""
    path, own, short = find_baseline(suite), baseline_path(suite), short_path(suite)
    if path is None:
        remedy = f"Record one, and commit it: {command(suite, 'baseline')}"
        if short.exists():
            remedy = f"If {short.name} is this suite's, rename it. Otherwise: {remedy}"
        raise UsageError(f"this suite has no baseline ({own}). {remedy}", str(suite.path or ""))
    baseline = read_baseline(path)
    others = namesakes(suite) if baseline.columns is None and path == short else []
    if others and baseline.fingerprint.feature != inventory.fingerprint.feature:
        raise Damaged(
            f"this baseline may be that of {others[0].name}, which once shared its name. Record "
            f"one for {suite.path}: {command(suite, 'baseline')} --accept",
            str(path),
        )
    return path, inventory.match(baseline)


def command(suite: Suite, name: str) -> str:
    return command_line(name, str(suite.path), suite.chosen_ids)


def command_line(name: str, path: str, models: Sequence[str]) -> str:
    """A command to suggest, with the same `--model` options as this run."""
    return shlex.join(["evalship", name, path, *(f"--model={model}" for model in models)])


@contextmanager
def saving(result: SuiteResult) -> Iterator[None]:
    """Save the run once its reruns end. If they are interrupted, it is saved as partial."""
    try:
        yield
    except asyncio.CancelledError:
        result.complete, result.stopped = False, "interrupted"
        raise
    finally:
        runs.save(result)


async def decide(
    baseline: Baseline,
    inventory: Inventory,
    case_runs: CaseRuns,
    settings: GateSettings,
    *,
    reports_a_pass: bool = True,
) -> GateResult:
    """Compare each case's first run with the baseline, rerun as needed, and give the verdict.

    Later runs that `evidence` already has count as reruns. With `reports_a_pass=False`, a passing
    gate skips the reruns that would only confirm fixed cases.
    """
    result = case_runs.result
    before, now = baseline.fingerprint, inventory.fingerprint
    judges = edits(before.judges, now.judges)

    def seen(id: str) -> list[CaseRun]:
        made = case_runs.runs.get(id, [NOT_RUN])
        return [_without(judges, run) for run in made] if judges else made

    first = {id: seen(id)[0] for id in inventory.digests}
    gate = GateRules(baseline, inventory.digests, first, settings, inventory.critical)
    watched = [*gate.suspects, *gate.critical, *gate.timed_again, *(c.id for c in gate.maybe_fixed)]
    reruns = {id: later for id in watched if (later := seen(id)[1:])}

    async def rerun(wanted: Callable[[Reruns], list[str]]) -> None:
        with suppress(BudgetSpent):
            while result.complete and (ids := wanted(reruns)):
                await case_runs.rerun(ids)
                reruns.update({id: seen(id)[1:] for id in ids})

    await rerun(gate.cases_to_rerun)
    verdict = gate.verdict(reruns)
    if result.complete and (reports_a_pass or verdict.verdict != "pass"):
        await rerun(gate.fixes_to_rerun)
        # The verdict is final already, so running out of money here does not change it.
        if result.stopped == "max_cost":
            result.complete, result.stopped = True, None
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
