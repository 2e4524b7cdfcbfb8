"""`baseline`: measure a suite, and write the result unless that would hide a loss."""

import os
from collections import Counter
from contextlib import nullcontext, suppress
from pathlib import Path
from statistics import median_low
from typing import Any, Literal

from msgspec import Struct
from msgspec.structs import replace

from evalship.core.errors import UsageError
from evalship.core.reply import Usage
from evalship.evals import BudgetSpent, CaseResult, GateResult, Runner, SuiteResult
from evalship.gating.balance import weigh
from evalship.gating.baseline import (
    Baseline,
    Conflicted,
    Damaged,
    Record,
    baseline_path,
    find_baseline,
    pooled,
    record,
    served_models,
    write_baseline,
)
from evalship.gating.decision import CaseRuns, decide
from evalship.gating.history import compare_baselines
from evalship.gating.inventory import Inventory
from evalship.gating.merge import resolve
from evalship.gating.reuse import Runs, recent_gate
from evalship.gating.rules import GateRules
from evalship.gating.runner import GateRunner, command, require_baseline, saving
from evalship.gating.tally import LEAST_RUNS, CaseRun, Tally

Mode = Literal["record", "update", "add"]
Refusal = Literal["partial", "unanswered", "unpriced", "zero", "gate"]
_LIMITS = (
    *("baseline", "tolerance", "floor", "compared", "written_tolerance", "max_broke"),
    *("protected", "detectable", "runs", "days"),
)


class Recording(Struct, kw_only=True):
    """What `baseline` did. For the refusal "gate", `result.gate` has the reason."""

    result: SuiteResult
    path: Path
    mode: Mode
    refusal: Refusal | None = None
    unanswered: list[CaseResult] = []
    baseline: Baseline | None = None  # As written.
    # The limits that gates will have, and what was gained and given up against the last baseline.
    outlook: GateResult | None = None
    measured: int = 0  # Cases that were run in full.
    reused: SuiteResult | None = None  # The gate whose runs were used.
    merged: bool = False  # Whether it started from a merge conflict.

    @property
    def exit_code(self) -> int:
        if self.result.stopped == "interrupted":
            return 130
        return {None: 0, "zero": 1, "gate": 1}.get(self.refusal, 3)


class Recorder:
    """Records one suite's baseline. Creating it checks the settings, and calls no model."""

    def __init__(
        self,
        runner: Runner,
        *,
        runs: int | None = None,
        mode: Mode = "record",
        accept: bool = False,
        reason: str | None = None,
        base: str | None = None,
    ) -> None:
        assert runner.case_runner.fresh, "replayed answers would measure the noise as zero"
        self.runner, self.mode, self.accept, self.reason = runner, mode, accept, reason
        self.settings = runner.suite.settings.gate
        self.runs = runs or self.settings.runs
        self.first_runs = 1 if mode == "update" else self.runs
        self.path = baseline_path(runner.suite)
        self.inventory = Inventory(runner)
        self.present: Baseline | None = None
        self.found = find_baseline(runner.suite)
        self.merged = False
        if mode != "record" or self.found:
            try:
                _, self.present = require_baseline(runner.suite, self.inventory)
            except Damaged as error:
                if self.found and mode == "update" and isinstance(error, Conflicted):
                    self.present, self.merged = resolve(self.found, self.inventory), True
                elif not (accept and mode == "record"):
                    raise
        shared = self.present.shared(self.inventory.digests) if self.present else []
        self.kept = {case.id: case for case in shared if mode != "record"}
        self._validate()
        # An app is never excused, so its old version would change nothing that is recorded.
        self.base = None if runner.suite.settings.target else base
        self.gate = GateRunner(runner, base=self.base) if self.base else None

    def _validate(self) -> None:
        suite, settings = self.runner.suite, self.settings
        only_adds = self.mode == "add" and len(self.kept) == len(self.inventory.digests)
        if self.runs < LEAST_RUNS and settings.tolerance is None and not only_adds:
            raise UsageError(
                f"noise cannot be measured from fewer than {LEAST_RUNS} runs. Make more, or write "
                'the drop to allow, as in "gate: {tolerance: 0.02}".',
                suite.where("gate", "runs"),
            )
        now = self.inventory.fingerprint
        same = now, replace(now, version="", version_parts={})  # Formats 1 and 2 have no version.
        if self.mode == "add" and self.present and self.present.fingerprint not in same:
            raise UsageError(
                "--add pools runs of one feature, but the prompt, models or checks have changed "
                f"since this baseline. Run: {command(suite, 'baseline')}",
                str(self.path),
            )
        pipeline = self.runner.case_runner.pipeline
        for model in pipeline.models.values() if pipeline else ():
            if settings.max_cost_increase is not None and model.cost(Usage()) is None:
                raise UsageError(
                    f"cost cannot be gated, because the price of {model.id} is unknown. Give it "
                    'one under "models", as in price: {input: 0.10, output: 0.50}.',
                    suite.where("gate", "max_cost_increase"),
                )
        if not os.access(self.path.parent, os.W_OK):
            raise UsageError(f"cannot write {self.path}: its folder is read-only.")

    async def run(self) -> Recording:
        gated = reused = self._recent_gate()
        if reused:
            result = _paid_for(reused[0])
        elif self.gate:
            result = await self.gate.run()
            if gated := self._recent_gate():
                result = replace(result, gate=None)
        else:
            result = await self.runner.run(repeats=self.first_runs)
        self.runner.last = result
        recording = Recording(
            result=result, path=self.path, mode=self.mode, refusal="partial", merged=self.merged
        )
        recording.reused = reused[0] if reused else None
        if result.complete and not result.gate:
            case_runs, gate = CaseRuns(self.runner, result), None
            if gated:
                gate, case_runs.runs = gated[0].gate, gated[1]
            # A gate stays in the store as it was.
            with nullcontext() if gated else saving(result), suppress(BudgetSpent):
                recording.refusal = await self._record(recording, case_runs, gate)
        return recording

    def _recent_gate(self) -> tuple[SuiteResult, Runs] | None:
        if not self.present or self.mode != "update":
            return None
        return recent_gate(self.runner, self.inventory, self.present, self.base)

    async def _record(
        self, recording: Recording, case_runs: CaseRuns, gate: GateResult | None
    ) -> Refusal | None:
        result, present, full = recording.result, self.present, list(self.inventory.digests)
        if gate and (refusal := self._refuse(gate, result)):
            return refusal
        missing = await _answer(case_runs, full, self.first_runs)
        if self.mode == "update" and not missing:
            full, missing = await self._update(case_runs, gate)
        if missing:
            recording.unanswered = [case_runs.unanswered[id] for id in missing]
            return "unanswered"
        costs = (run.cost for made in case_runs.runs.values() for run in made)
        if self.settings.max_cost_increase is not None and None in costs:
            return "unpriced"

        baseline = self._build(case_runs, set(full))
        if present and gate and (gate.drifted or gate.is_excused):
            # The records that were kept are the old model's, and the nightly gate should say so.
            known = present.served_models
            baseline.served_models = {m: known.get(m, n) for m, n in baseline.served_models.items()}
        if present and not gate and not self.accept:
            _lead_with_median(case_runs, self.first_runs)
            gate = await decide(
                present, self.inventory, case_runs, self.settings, reports_a_pass=False
            )
            if refusal := self._refuse(gate, result):
                return refusal
        if not self.accept and not any(case.passed.passes for case in baseline.cases.values()):
            return "zero"

        recording.outlook = self._outlook(baseline, case_runs, gate)
        # Running the same command again should leave the same file.
        if self.reason and (recording.outlook.given_up or baseline.reasons[-1:] != [self.reason]):
            baseline.reasons = [*baseline.reasons, self.reason]
        write_baseline(self.path, baseline)
        if self.found and self.found != self.path:
            self.found.unlink()
            result.notes.append(f"{self.found} is replaced by a file with the suite's whole name.")
        recording.baseline, recording.measured = baseline, len(full)
        return None

    def _refuse(self, gate: GateResult, result: SuiteResult) -> Refusal | None:
        """Why a result with this verdict may not be written, if it may not."""
        # In a merge, the fixes may be those of one side, which cannot pay for a new loss.
        may_trade = self.mode == "update" and not self.merged
        if self.accept or gate.verdict == "pass" or (may_trade and gate.is_trade):
            return None
        result.gate = gate
        is_loss = gate.verdict == "regression" or gate.rejudged or gate.unmatched
        return "gate" if is_loss else "partial"

    def _first_look(self, baseline: Baseline, case_runs: CaseRuns) -> GateRules:
        first = {id: made[0] for id, made in case_runs.runs.items()}
        return GateRules(baseline, self.inventory.digests, first, self.settings)

    def _outlook(
        self, baseline: Baseline, case_runs: CaseRuns, gate: GateResult | None
    ) -> GateResult:
        """The limits that later gates will have, and how this baseline differs from the last."""
        look = self._first_look(baseline, case_runs).verdict({})
        limits = {name: getattr(look, name) for name in _LIMITS}
        outlook = GateResult(verdict="pass", score=look.baseline, **limits)
        if self.present:
            broke = set(gate.broke if gate else ())
            compare_baselines(outlook, self.present, baseline, case_runs.result.cases, broke)
            weigh(outlook, self.runner.cases)
        if gate and (gate.broke or gate.drifted):
            outlook.balance, outlook.drifted = gate.balance, gate.drifted
            outlook.inputs = {one.id: one.input for one in gate.failures if one.kind == "drifted"}
        return outlook

    async def _update(
        self, case_runs: CaseRuns, gate: GateResult | None
    ) -> tuple[list[str], list[str]]:
        """Measure the cases whose record is out of date. Returns them, and the unanswered."""
        assert self.present is not None
        look = self._first_look(self.present, case_runs)
        failed, broke = (gate.failed_rules, set(gate.broke)) if gate else (look.failed, set())
        # The provider's bad day is no reason to stop protecting a case.
        spared = set(gate.drifted if gate else ())
        if gate and gate.is_excused and gate.rounds:
            spared.update(id for id in self.kept.keys() - broke if not look.first[id].passed)
        ids = [id for id in self.inventory.digests if id not in spared]
        stale = broke | self._stale(look)
        if "cost" in failed or look.timed_again:
            stale.update(ids)
        missing = await _answer(case_runs, [id for id in ids if id in stale], self.runs)
        if not missing and ("drop" in failed or "floor" in failed):
            # Flaky cases cost the most to measure, and show a fall only together.
            rest = self._first_look(self._build(case_runs, stale - spared), case_runs).scores
            if "drop" in failed or rest.expected - rest.passed > rest.tolerance / 2:
                stale.update(id for id, old in self.kept.items() if old.passed.flaky)
                missing = await _answer(case_runs, [id for id in ids if id in stale], self.runs)
        return [id for id in ids if id in stale], missing

    def _stale(self, look: GateRules) -> set[str]:
        """The cases that have no record, or one that their first run contradicts."""
        settings, critical = self.settings, set(self.inventory.critical)

        def is_current(old: Record, run: CaseRun) -> bool:
            return not (
                _flipped(old.passed, run.passed)
                or (old.id in critical and not old.passed.always and run.passed)
                or run.checks.keys() - old.checks.keys()
                or any(_flipped(was, run.result(name)) for name, was in old.checks.items())
                or (settings.tolerance is None and old.passed.runs < LEAST_RUNS)
                or (settings.max_cost_increase is not None and not old.cost)
                or (settings.max_latency_increase is not None and not old.latency)
            )

        current = {id for id, old in self.kept.items() if is_current(old, look.first[id])}
        return self.inventory.digests.keys() - current

    def _build(self, case_runs: CaseRuns, full: set[str]) -> Baseline:
        cost = self.settings.max_cost_increase is not None
        latency = self.settings.max_latency_increase is not None
        now = self.inventory.fingerprint
        was = self.present.fingerprint if self.present else now
        gone = {*was.checks, *was.judges} - {*now.checks, *now.judges}
        cases = {}
        for id, digest in self.inventory.digests.items():
            old = self.kept.get(id)
            if old and id not in full:
                cases[id] = replace(
                    old,
                    checks={name: t for name, t in old.checks.items() if name not in gone},
                    cost=old.cost if cost else None,
                    latency=old.latency if latency else None,
                )
            else:
                made = case_runs.runs[id][: self.runs]  # A reused gate may have made more.
                new = record(id, digest, made, cost=cost, latency=latency)
                cases[id] = pooled(old, new) if old and self.mode == "add" else new
        earlier = self.present.served_models if self.present and self.mode == "add" else {}
        served = served_models(case_runs.result.cases, earlier)
        reasons = self.present.reasons if self.present else []
        failing = sorted(id for id in self.inventory.critical if not cases[id].passed.always)
        return Baseline(now, cases, self.inventory.columns, served, reasons, failing)


def _paid_for(gate: SuiteResult) -> SuiteResult:
    """A gate's run with no verdict and no spending, so that only further calls are counted."""
    zeros: dict[str, Any] = {
        name: 0
        for name in gate.__struct_fields__
        if name.endswith(("calls", "cost_usd", "seconds"))
    }
    return replace(gate, gate=None, notes=[], **zeros)


def _lead_with_median(case_runs: CaseRuns, runs: int) -> None:
    """Put the run with the median score first, since the gate judges only the first."""
    scores = [sum(made[at].passed for made in case_runs.runs.values()) for at in range(runs)]
    middle = scores.index(median_low(scores))
    for made in case_runs.runs.values():
        made.insert(0, made.pop(middle))


def _flipped(was: Tally, passed: bool | None) -> bool:
    if passed is None:
        return False
    return not was.passes if passed else was.steady or was.always


async def _answer(case_runs: CaseRuns, ids: list[str], runs: int) -> list[str]:
    """Give each case this many answered runs, while trying helps. Returns those that lack some."""
    lacked = len(ids) * runs + 1
    while True:
        lacking = Counter[str]()
        for id in ids:
            case_runs.runs[id] = [run for run in case_runs.runs[id] if run.answered]
            lacking[id] = max(0, runs - len(case_runs.runs[id]))
        short = [id for id in ids if lacking[id] > 0]
        if not short or lacking.total() >= lacked:
            return short
        lacked = lacking.total()
        for times in {lacking[id] for id in short}:
            await case_runs.rerun([id for id in short if lacking[id] == times], times)
