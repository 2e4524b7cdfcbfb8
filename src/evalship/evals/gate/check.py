"""`gate`: run a suite, rerun what looks broken, and compare with the baseline."""

import asyncio
import shlex
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress

from msgspec.structs import replace

from evalship.core.errors import UsageError
from evalship.evals import runs
from evalship.evals.gate.baseline import Baseline
from evalship.evals.gate.evidence import Evidence
from evalship.evals.gate.file import baseline_path, read_baseline
from evalship.evals.gate.history import baseline_at, losses
from evalship.evals.gate.inventory import Inventory, edits
from evalship.evals.gate.rules import Gate
from evalship.evals.gate.tally import LEAST_RUNS, Run
from evalship.evals.gate.verdict import NAMED, Failure, GateResult
from evalship.evals.result import SuiteResult
from evalship.evals.runner import Runner
from evalship.evals.runner.budget import BudgetSpent
from evalship.suite.settings import GateSettings
from evalship.suite.suite import Suite

NOT_RUN = Run(passed=False, known=False)


class GateCheck:
    """Making one finds all that would keep the gate from deciding, and calls nothing."""

    def __init__(self, runner: Runner, *, base: str | None = None) -> None:
        self.runner = runner
        self.path = baseline_path(runner.suite)
        self.baseline = require_baseline(runner.suite)
        self.inventory = Inventory(runner)
        self._validate()
        self.base = base
        self.earlier = baseline_at(self.path, base) if base else None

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
            evidence, settings = Evidence(self.runner, result), self.runner.suite.settings.gate
            gate = result.gate = await compare(self.baseline, self.inventory, evidence, settings)
            gate.base = self.base
            if self.earlier:
                gate.given_up = evidence.name(losses(self.earlier, self.baseline))
                was, now = self.earlier.fingerprint, self.baseline.fingerprint
                found = edits(was.checks | was.judges, now.checks | now.judges)
                gate.checks_given_up = {name: e for name, e in found.items() if e != "added"}
        return result


def require_baseline(suite: Suite) -> Baseline:
    path = baseline_path(suite)
    if not path.exists():
        remedy = f"Record one, and commit it: {command(suite, 'baseline')}"
        raise UsageError(f"this suite has no baseline ({path}). {remedy}", str(suite.path or ""))
    return read_baseline(path)


def command(suite: Suite, name: str) -> str:
    return command_line(name, str(suite.path), suite.chosen_ids)


def command_line(name: str, path: str, models: Sequence[str]) -> str:
    """A command to suggest. Without the same `--model`, it would measure another feature."""
    return shlex.join(["evalship", name, path, *(f"--model={model}" for model in models)])


@contextmanager
def saving(result: SuiteResult) -> Iterator[None]:
    """Store a run with what its reruns added. Ctrl-C among them leaves it marked as partial."""
    try:
        yield
    except asyncio.CancelledError:
        result.complete, result.stopped = False, "interrupted"
        raise
    finally:
        runs.save(result)


async def compare(
    baseline: Baseline, inventory: Inventory, evidence: Evidence, settings: GateSettings
) -> GateResult:
    """The verdict on each case's first run. Any later runs that it has count as its reruns."""
    before, now = baseline.fingerprint, inventory.fingerprint
    judges = edits(before.judges, now.judges)

    def seen(id: str) -> list[Run]:
        made = evidence.runs.get(id, [NOT_RUN])
        return [_without(judges, run) for run in made] if judges else made

    first = {id: seen(id)[0] for id in inventory.digests}
    gate = Gate(baseline, inventory.digests, first, settings, inventory.critical)
    watched = [*gate.suspects, *gate.critical, *gate.timed_again]
    reruns = {id: later for id in watched if (later := seen(id)[1:])}
    with suppress(BudgetSpent):
        while evidence.result.complete and (wanted := gate.wanted(reruns)):
            await evidence.rerun(wanted)
            reruns.update({id: seen(id)[1:] for id in wanted})

    verdict = gate.verdict(reruns)
    verdict.changed = list(edits(before.feature, now.feature))
    verdict.changed_checks, verdict.changed_judges = edits(before.checks, now.checks), judges
    if judges:
        _set_apart(verdict, gate, evidence)
    if not evidence.result.complete:
        verdict.verdict = "unmeasured"
    evidence.describe(verdict.failures)
    lists = verdict.fixed, verdict.added, verdict.edited, verdict.unanswered
    verdict.inputs = evidence.inputs({id for ids in lists for id in ids[:NAMED]})
    return verdict


def _without(judges: Collection[str], run: Run) -> Run:
    """A changed judge is another ruler: a case that fails only by it has not been compared."""
    checks = {name: passed for name, passed in run.checks.items() if name not in judges}
    by_judge = all(checks.values()) and not all(run.checks.values())
    return replace(run, checks=checks, known=run.known and not by_judge)


def _set_apart(verdict: GateResult, gate: Gate, evidence: Evidence) -> None:
    """Keep what changed judges did out of the fixed and the unanswered cases."""
    judges = verdict.changed_judges

    def failed_them(id: str) -> bool:
        return any(n in judges and not t.always for n, t in gate.baseline.cases[id].checks.items())

    verdict.fixed = [id for id in verdict.fixed if not failed_them(id)]
    judged = {id for id in verdict.unanswered if id in evidence.runs} - evidence.unanswered.keys()
    listed = {failure.id for failure in verdict.failures}
    verdict.rejudged = [
        id
        for id in verdict.unanswered
        if id in judged and id not in listed and (id in gate.suspects or id in gate.critical)
    ]
    verdict.unanswered = [id for id in verdict.unanswered if id not in judged]
    for id in verdict.rejudged:
        made, before = evidence.runs[id], gate.baseline.cases.get(id)
        now = sum(run.passed for run in made), len(made)
        total = before.passed.total if before else None
        verdict.failures.append(Failure(id=id, kind="rejudged", before=total, now=now))
