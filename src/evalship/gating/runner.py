"""`gate`: run a suite, rerun what looks broken, and compare with the baseline."""

import asyncio
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path

from evalship.core.errors import UsageError
from evalship.evals import MOST_CASES_NAMED, CaseResult, GateResult, Runner, SuiteResult, runs
from evalship.gating.balance import weigh
from evalship.gating.baseline import (
    Baseline,
    Damaged,
    baseline_path,
    command_line,
    find_baseline,
    is_baseline,
    read_baseline,
    require_suite,
    short_path,
)
from evalship.gating.commit import Commit
from evalship.gating.control import Control
from evalship.gating.decision import CaseRuns, decide
from evalship.gating.footprint import footprint, is_unchanged
from evalship.gating.history import (
    OldSuite,
    compare_baselines,
    loosened,
    no_longer_critical,
    old_suite,
)
from evalship.gating.inventory import Inventory
from evalship.gating.noise import MOST_ROUNDS, Scores
from evalship.gating.release import changed_parts, unfit
from evalship.gating.reuse import save_gate
from evalship.gating.tally import LEAST_RUNS, results
from evalship.suite import Suite, files_under, namesakes, search_paths
from evalship.suite.prompt import Prompt

MOST_LOSSES_RUN = 20  # Cases given up whose old output is fetched, for the reviewer.


class GateRunner:
    """The gate of one suite. Creating it checks the baseline, and calls no model."""

    def __init__(
        self,
        runner: Runner,
        *,
        base: Commit | str | None = None,
        removed_suites: Sequence[str] = (),
        only_if_changed: bool = False,
    ) -> None:
        self.runner = runner
        self.inventory = Inventory(runner)
        self.path, self.baseline = require_baseline(runner.suite, self.inventory)
        self._validate()
        if isinstance(base, str):
            base = Commit(base, runner.suite.folder) if base else None
        self.base = base
        self.removed_suites = list(removed_suites)
        self.skipped: SuiteResult | None = None  # Its result, if it cannot have changed.
        self.earlier: Baseline | None = None
        self.control: Control | None = None
        self._old_suite: OldSuite | None = None
        self._notes: list[str] = []
        if self.base:
            self._read_base(self.base, only_if_changed)

    def _read_base(self, base: Commit, only_if_changed: bool) -> None:
        suite = self.runner.suite
        assert suite.path is not None
        today = footprint(suite.path)
        has_weights = any(model.folder for model in self.runner.models())
        may_skip = only_if_changed and not (suite.settings.target or suite.chosen or has_weights)
        if may_skip and is_unchanged(suite.path, today, self.path, base):
            gate = GateResult(verdict="pass", baseline=0, tolerance=0, floor=0, skipped=True)
            gate.base, gate.removed_suites = base.ref, self.removed_suites
            self._add_version(gate)
            self.skipped = SuiteResult(
                name=suite.name,
                path=str(suite.path),
                model=suite.label,
                started=time.time(),
                complete=True,
                gate=gate,
            )
            return
        with self._noting(f"The baseline cannot be read at {base.ref}, so its records"):
            if earlier := base.baseline(suite):
                self.earlier = self.inventory.match(earlier)
        self.control = Control(base, self.runner, self.inventory, self.earlier, today)
        unread = f"The suite cannot be read at {base.ref}, so its critical cases and gate settings"
        with self._noting(unread):
            self._old_suite = old_suite(base, suite, today.files)

    @contextmanager
    def _noting(self, unread: str) -> Iterator[None]:
        """A mistake at the base is no error, since this change may be the one that fixes it."""
        try:
            yield
        except UsageError as error:
            self._notes.append(f"{unread} were not compared: {error.message}")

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
        if settings.detect is not None and (settings.tolerance is not None or not settings.detect):
            raise UsageError(
                '"detect" takes a share above 0, such as 0.1, and no written "tolerance".',
                suite.where("gate", "detect"),
            )
        if settings.detect:
            least = Scores([(case.passed, 0) for case in shared], None).least_detect()
            if settings.detect < least:
                raise UsageError(
                    f'"detect: {settings.detect:g}" is too small for this suite, since a gate runs '
                    f"at most {MOST_ROUNDS} rounds. Write {least:g} or more, or add cases.",
                    suite.where("gate", "detect"),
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

    def most_runs(self) -> float:
        """How many times over the suite is run, in both versions, if it takes every round."""
        settings, old = self.runner.suite.settings.gate, self.control and self.control.old
        shared = self.baseline.shared(self.inventory.digests)
        paired = sum(bool(c.passed.passes) and c.id in old.records for c in shared) if old else 0
        if settings.tolerance is not None or not (paired or settings.detect):
            return 1
        scores = Scores([(case.passed, 0) for case in shared], None)
        rounds = scores.most_rounds(settings.detect and settings.detect * len(shared))
        each = paired + (len(shared) if settings.detect else paired)
        return 1 + rounds * each / len(self.inventory.digests)

    async def run(self) -> SuiteResult:
        result, control = await self.runner.run(), self.control
        with saving(result), control or nullcontext():
            case_runs, settings = CaseRuns(self.runner, result), self.runner.suite.settings.gate
            gate = await decide(self.baseline, self.inventory, case_runs, settings, control=control)
            if self.base and control:
                self._add_history(gate, self.base, case_runs)
                await _add_old_runs(gate, control, case_runs)
            self._add_version(gate)
            result.gate = gate
        if settings.detect and (gate.detectable or 1) > settings.detect * 1.1:
            result.notes.append(
                f'A baseline of {gate.runs} runs is too rough for "detect: {settings.detect:g}". '
                "Gate with --base, or record it with more --runs."
            )
        save_gate(self.runner, self.inventory, self.baseline, result, case_runs.runs)
        return result

    def _add_version(self, gate: GateResult) -> None:
        suite = self.runner.suite
        if suite.settings.model and not suite.chosen:  # Otherwise it is not what would be served.
            gate.needs_update = bool(unfit(suite, self.baseline))
        if not (gate.changed or gate.changed_checks):  # As when a file that a guard imports has.
            gate.changed = changed_parts(suite, self.baseline.fingerprint)

    def _add_history(self, gate: GateResult, base: Commit, case_runs: CaseRuns) -> None:
        suite = self.runner.suite
        gate.base, gate.removed_suites = base.ref, self.removed_suites
        if self.earlier:
            compare_baselines(gate, self.earlier, self.baseline, case_runs.result.cases)
            gate.inputs |= case_runs.inputs(gate.gained[:MOST_CASES_NAMED])
        case_runs.result.notes += self._notes
        if old := self._old_suite:
            gate.loosened = loosened(old.gate, suite.settings.gate)
            removed = no_longer_critical(old.critical, self.runner.cases)
            gate.removed_critical = list(removed)
            gate.inputs |= {id: case.given for id, case in removed.items()}
            if old.prompt and (texts := (_text(old.prompt), _text(suite.prompt)))[0] != texts[1]:
                gate.prompts = texts


async def _add_old_runs(gate: GateResult, control: Control, case_runs: CaseRuns) -> None:
    """Run the old version on what the report shows, and on what the balance would count."""
    shown = [one for one in gate.failures if one.kind in ("critical", "broke", "drifted")]
    lost = [loss for loss in gate.given_up or () if loss.kind == "worse"][:MOST_LOSSES_RUN]
    gains = [*gate.fixed, *(() if gate.broke else gate.gained)]
    old, ids = control.old, [*gains, *(one.id for one in shown)]
    ids = [id for id in dict.fromkeys([*ids, *(loss.id for loss in lost)]) if id not in old.runs]
    if ids and gate.verdict != "unmeasured":
        with case_runs.after_verdict():
            await case_runs.run_control(control, ids)

    def example(id: str, passed: bool) -> CaseResult | None:
        return control.examples.get((id, passed)) or control.examples.get((id, not passed))

    for failure in shown:
        if case := example(failure.id, failure.id not in gate.drifted):
            seen = results(failure.counted, old.runs[failure.id])
            failure.fill_old(case)
            failure.old = sum(seen), len(seen)
    for loss in lost:
        if case := example(loss.id, True):
            loss.old_output = case.output
    gate.control = control.use
    # Where there is a control, a fix counts only once the old version has been seen to fail.
    unproven = [id for id in gains if set(results(None, old.runs.get(id, ()))) != {False}]
    weigh(gate, case_runs.cases, unproven if old.records else ())


def _text(prompt: Prompt) -> str:
    return "\n".join(f"{role}: {text.source}".removesuffix("\n") for role, text in prompt.turns)


def gates(
    runners: Sequence[Runner], paths: Sequence[str], base: str | None, only_if_changed: bool = False
) -> list[GateRunner]:
    """A gate for each suite. Raises UsageError if these paths hold a baseline with no suite."""
    folders = [path for path in search_paths(paths) if path.is_dir()]
    suites = [runner.suite.path for runner in runners if runner.suite.path]
    for folder in folders:
        for baseline in sorted(filter(is_baseline, files_under(folder))):
            require_suite(baseline, suites)
    if not base:
        return [GateRunner(runner) for runner in runners]
    by_root: dict[Path, Commit] = {}  # So that a large repository is listed once.

    def commit(folder: Path) -> Commit:
        found = Commit(base, folder)
        return by_root.setdefault(found.root, found)

    removed = [name for folder in folders for name in commit(folder).removed_suites(folder)]
    return [
        GateRunner(
            runner,
            base=commit(runner.suite.folder),
            removed_suites=() if at else removed,
            only_if_changed=only_if_changed,
        )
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
