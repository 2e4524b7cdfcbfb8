"""Running a suite's cases concurrently, and adding up their results."""

import asyncio
import sys
import time
from array import array
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from contextlib import nullcontext, suppress
from functools import partial
from hashlib import sha256

from msgspec import Struct, field

from evalship.cases import Case
from evalship.core.errors import UsageError
from evalship.core.jsontext import canonical
from evalship.core.reply import Usage, total_cost
from evalship.core.runtime import run_workers
from evalship.core.steps import new_id
from evalship.evals import runs
from evalship.evals.case_runner import CaseRunner
from evalship.evals.cost import Budget, BudgetSpent, estimate, unpriced
from evalship.evals.result import CaseResult, Slice, SuiteResult, Summary
from evalship.evals.runs import Journal
from evalship.evals.selection import Selection, passed_before, to_resume
from evalship.pipeline import Lease
from evalship.providers import Model
from evalship.suite import Suite
from evalship.suite.fingerprint import fingerprint

_MOST_UNWRITTEN = 64
_PARTIAL = (
    "The cost is unknown: the target may have paid for calls that are not among its steps. "
    "Trace them, or return the run's cost as cost_usd."
)


class Totals:
    def __init__(self, summary: Summary, judges: int) -> None:
        self._summary = summary
        self._judges = judges
        self._latencies = array("d")
        self._unpriced = False
        self._passes = Counter[str]()
        summary.uncached_cost_usd = 0.0

    def add(self, case: CaseResult) -> None:
        summary = self._summary
        summary.finished += 1
        if case.passed:
            summary.passed += 1
            if summary.repeats > 1:
                self._passes[case.id] += 1
        else:
            summary.outcomes[case.outcome] = summary.outcomes.get(case.outcome, 0) + 1
        summary.unanswered += not case.answered
        summary.fallbacks += case.fallback
        if len(case.steps) > 1:
            for name in dict.fromkeys(step.name for step in case.failed_calls):
                summary.failed_tools[name] = summary.failed_tools.get(name, 0) + 1
        for tag in case.tags:
            part = summary.tags.setdefault(tag, Slice())
            part.total += 1
            part.passed += case.passed
        summary.calls += case.calls + case.judge_calls + case.user_calls
        summary.cached += case.cached
        if case.latency and case.output is not None:
            self._latencies.append(case.latency)
        if case.cost_usd is None:
            self._unpriced = True
            summary.known_cost_usd += case.partial_cost_usd or 0
        else:
            summary.known_cost_usd += case.cost_usd
        summary.uncached_cost_usd = total_cost((summary.uncached_cost_usd, case.uncached_cost_usd))
        if case.partial_cost_usd is not None and _PARTIAL not in summary.notes:
            summary.notes.append(_PARTIAL)
        if self._judges:
            summary.judge_calls += case.judge_calls
            summary.judge_calls_saved += self._judges - len(case.judges)
            summary.judge_cost_usd = self._add_cost(summary.judge_cost_usd, case.judge_cost_usd)
        if case.user_calls:
            summary.user_calls += case.user_calls
            summary.user_cost_usd = self._add_cost(summary.user_cost_usd, case.user_cost_usd)

    def _add_cost(self, subtotal: float | None, cost: float | None) -> float | None:
        """Count a cost in the run's total, and return the subtotal with it."""
        self._unpriced |= cost is None
        self._summary.known_cost_usd += cost or 0
        return total_cost((subtotal, cost))

    def close(self) -> None:
        summary = self._summary
        summary.complete = summary.finished == summary.total and not summary.stopped
        summary.cost_usd = None if self._unpriced else summary.known_cost_usd
        if ranked := sorted(self._latencies):
            summary.latency_p50 = ranked[len(ranked) // 2]
            summary.latency_p95 = ranked[len(ranked) * 95 // 100]
        if summary.complete and summary.repeats > 1 and summary.total:
            summary.pass_k = self._pass_k(summary.total // summary.repeats, summary.repeats)

    def _pass_k(self, cases: int, repeats: int) -> list[float]:
        """The unbiased estimate of pass^k (Yao and others, 2024), for each k up to `repeats`."""
        tally = Counter(self._passes.values())
        ways = dict.fromkeys([*tally, repeats], 1)  # C(n, k) for each n, each from the last.
        found = []
        for k in range(1, repeats + 1):
            ways = {n: last * (n - k + 1) // k for n, last in ways.items()}
            passing = sum(count * ways[passes] for passes, count in tally.items())
            found.append(passing / (cases * ways[repeats]))
        return found


class Options(Struct, kw_only=True):
    fresh: bool = False  # Never from a cache.
    concurrency: int | None = None
    budget: Budget | None = None  # One for all the suites of a command.
    only: Sequence[str] = ()
    failed: bool = False
    limit: int | None = None
    resume: bool = False
    ray: str | None = None
    progress: bool = False
    hold: bool = False  # Keep the results in memory, so that they hold the caller's own objects.
    batch: str = field(default_factory=lambda: new_id(time.time()))

    def __post_init__(self) -> None:
        for name in ("concurrency", "limit"):
            if getattr(self, name) is not None:
                _require_count(name, getattr(self, name))

    @property
    def selection(self) -> str | None:
        """The options that select cases, as they are typed on the command line."""
        picked = [f"--only {name}" for name in self.only]
        if self.failed:
            picked.append("--failed")
        if self.limit:
            picked.append(f"--limit {self.limit}")
        return " ".join(picked) or None


def _require_count(name: str, value: object) -> None:
    if not isinstance(value, int) or value < 1:
        raise UsageError(f'"{name}" must be a whole number from 1, not {value!r}.')


class Runner:
    """Runs one suite. Creating it validates the suite and every case, and calls no model."""

    def __init__(
        self, suite: Suite, options: Options | None = None, case_runner: CaseRunner | None = None
    ) -> None:
        self.suite = suite
        self.options = options = options or Options()
        self.case_runner = case_runner or CaseRunner(suite, fresh=options.fresh)
        self.judges = self.case_runner.judges
        skip = passed_before(suite, resuming=options.resume) if options.failed else set()
        self.cases = Selection(self.case_runner, options.only, skip, options.limit)
        # A cached reply would pass any limit on cost or latency.
        self.case_runner.fresh |= self.cases.has_budget
        self.concurrency = options.concurrency or suite.settings.concurrency
        self.last: SuiteResult | None = None  # The latest run, even if interrupted. Never a rerun.
        self._run_case: Callable[[Case, int], Awaitable[CaseResult]] = self.case_runner.run
        self._validate()
        if options.budget and self.cases:
            turns = sum(len(case.turns) or 1 for case in self.cases)
            self._guess = (estimate(self).cost_usd or 0) / turns  # For a case, or a script's turn.
        if options.ray:
            from evalship.evals.cluster import Cluster

            self._cluster = Cluster(self.case_runner, options.ray)
            self._run_case = self._cluster.run

    def _validate(self) -> None:
        suite = self.suite
        reads_context = self.case_runner.pipeline and "context" in suite.prompt.names
        if reads_context and not self.cases.has_context and "context" not in suite.settings.vars:
            raise UsageError(
                'the prompt reads {{ context }}, but no case has a "context". Add the chunks to '
                'the cases, or test your retriever too with a "target".',
                suite.where("prompt"),
            )
        if self.options.budget and self.cases:
            for model in self.models():
                if model.cost(Usage()) is None:
                    raise UsageError(unpriced(model.id), suite.where("model"))

    def models(self) -> list[Model]:
        """Every model that the run calls itself, judges and a simulated user included."""
        pipeline, judges = self.case_runner.pipeline, self.judges.models if self.judges else ()
        user = [self.case_runner.user.model] if self.case_runner.user else []
        return [*(pipeline.models.values() if pipeline else ()), *judges, *user]

    def doubts(self, failed: set[str] | None = None) -> list[str]:
        """What is doubtful about the cases, or about those that failed."""
        from evalship.evals.doubts import doubts

        return doubts(self.case_runner, self.cases, failed)

    def prepare(self) -> None:
        """Check the API keys, load the embedder and join the cluster. A dry run skips this."""
        self.case_runner.prepare()
        if self.options.ray:
            self._cluster.connect()

    async def _run_within(self, budget: Budget, case: Case, repeat: int) -> CaseResult:
        """Raises BudgetSpent if there is no money left for the case."""
        turns = len(case.turns) or 1
        await budget.admit(self._guess, turns)
        result = None
        try:
            result = await self._run_case(case, repeat)
            return result
        finally:
            budget.settle(result, self._guess, turns)

    async def run(self, cases: Sequence[Case] | None = None, repeats: int = 1) -> SuiteResult:
        """Run the suite and store the run; or run just these cases, and store nothing."""
        _require_count("repeat", repeats)
        self.prepare()
        began = time.time()
        result = self._describe(len(self.cases if cases is None else cases), repeats, began)
        if cases is None:
            journal = self._open_journal(result)
            self.last = result
        else:
            journal = Journal(None)
        result.cases = journal
        totals = Totals(result, len(self.suite.settings.judges))
        for earlier in journal:
            totals.add(earlier)
        fresh = self.case_runner.fresh
        try:
            with Lease().hold() if fresh else nullcontext():
                jobs = _jobs(self.cases if cases is None else cases, repeats, journal)
                await self._work(jobs, result, journal, totals)
            if cases is None:
                self._check_target(result)
                if result.outcomes:
                    failed = {case.id for case in journal if not case.passed}
                    with suppress(UsageError):  # The cases have been edited since they were run.
                        result.notes += self.doubts(failed)
        except asyncio.CancelledError:
            result.stopped = "interrupted"
            raise
        finally:
            journal.close()
            totals.close()
            result.seconds = time.time() - began
            if cases is None:
                self._finish(result)
        return result

    async def _work(
        self,
        jobs: Iterator[tuple[int, Case, int]],
        result: SuiteResult,
        journal: Journal,
        totals: Totals,
    ) -> None:
        bar = None
        if self.options.progress and sys.stderr.isatty():
            from tqdm import tqdm

            done = result.finished
            bar = tqdm(desc=result.name, total=result.total, initial=done, unit="case", leave=False)
        budget = self.options.budget
        run_case = partial(self._run_within, budget) if budget else self._run_case

        def stop(cause: str, note: str) -> None:
            if not result.stopped:
                result.stopped = cause
                result.notes.append(note)

        finished: dict[int, CaseResult] = {}
        # Results that end in the same turn of the loop share a write. An app's results cannot
        # wait, since its next call may end the process.
        most_unwritten = 1 if self.case_runner.runs_app else _MOST_UNWRITTEN

        def record() -> None:
            if not finished:
                return
            journal.add(finished)
            for found in finished.values():
                totals.add(found)
            if bar is not None:
                bar.update(len(finished))
            finished.clear()

        async def worker() -> None:
            for index, case, repeat in jobs:
                try:
                    found = await run_case(case, repeat)
                except BudgetSpent as error:
                    stop("max_cost", str(error))
                    return
                finished[index] = found
                if len(finished) >= most_unwritten:
                    record()
                elif len(finished) == 1:
                    asyncio.get_running_loop().call_soon(record)
                if found.outcome == "model_not_found":
                    stop(found.outcome, f"Stopped: {found.reason}")
                if result.stopped == "model_not_found":
                    return
                # Cached cases never yield to the loop, which must run to handle Ctrl-C.
                if index % 256 == 0:
                    await asyncio.sleep(0)

        try:
            await run_workers(min(self.concurrency, result.total), worker)
        finally:
            record()
            if bar is not None:
                bar.close()

    def _check_target(self, result: SuiteResult) -> None:
        """Say so if --model, --max-cost or an edit did not reach an app, as its results show."""
        if not self.case_runner.runs_app or result.stopped:
            return
        cases, suite, settings = result.cases, self.suite, self.suite.settings
        if self.options.budget and any(it.answered and it.cost_usd is None for it in cases):
            result.notes.append("--max-cost cannot see what the target itself spends.")
        if result.finished <= result.unanswered or any(it.request_id for it in cases):
            return
        takes_model = "model" in self.case_runner.target.reads
        edited = suite.sources.set_over_target() & {"prompt", "params", "model", "routes"}
        edited -= {"model"} if takes_model else set()
        if edited and settings.prompt:
            result.stopped = "edit_unused"
            result.notes.append(
                f'The target that this suite inherits did not use its "{min(edited)}". Have it '
                "call evalship.Client.from_suite, or give this suite a target that does use it."
            )
        elif suite.chosen and not takes_model:
            result.stopped = "model_unused"
            result.notes.append(
                "--model reached nothing, so this run says nothing about that model. Call it "
                'through evalship.Client, or give the target a parameter "model".'
            )
        elif settings.prompt and settings.target and settings.target.python:
            result.notes.append(
                "The target asked no evalship.Client, so the suite's prompt may not have been "
                "tested. If it calls a gateway, start that from these files first."
            )

    def _describe(self, cases: int, repeats: int, now: float) -> SuiteResult:
        suite, options = self.suite, self.options
        notes = list(self.judges.notes) if self.judges else []
        target, shared = suite.settings.target, suite.settings.vars.keys() | {"context"}
        if not target and suite.prompt.places_input and suite.prompt.names <= shared:
            notes.append("The prompt does not read {{ input }}, so no input reaches the model.")
        return SuiteResult(
            name=suite.name,
            run_id=new_id(now),
            started=now,
            path=str(suite.path) if suite.path else None,
            model=suite.label,
            chosen=suite.chosen_ids,
            batch=options.batch,
            selection=options.selection,
            total=cases * repeats,
            repeats=repeats,
            labels=next((list(check.labels) for check in suite.checks if check.labels), []),
            max_tokens=suite.max_tokens,
            notes=notes,
        )

    def _open_journal(self, result: SuiteResult) -> Journal:
        """A new run's journal, or that of the run to resume, whose id the result then takes."""
        endpoints = [model.base_url for model in self.models()]
        parts = [fingerprint(self.suite), self.case_runner.target.version, endpoints]
        digest = sha256(canonical([parts, self.cases.digest, result.repeats])).hexdigest()
        if self.options.resume and (stopped := to_resume(self.suite, digest)):
            summary, journal = stopped
            result.run_id, result.started = summary.run_id, summary.started
            result.batch = summary.batch
            result.notes.append(f"Resumed, with {len(journal):,} results from before.")
            return journal
        return runs.begin(result, digest, hold=self.options.hold)

    def _finish(self, result: SuiteResult) -> None:
        if self.judges and result.complete:
            from evalship.evals.judges.agreement import trust

            result.trust = trust(self.judges, result)
        runs.save(result)


def _jobs(cases: Iterable[Case], repeats: int, journal: Journal) -> Iterator[tuple[int, Case, int]]:
    # A case's repeats are kept apart in time, or one blip of the provider would fail them all.
    for repeat in range(repeats):
        for at, case in enumerate(cases):
            if not journal.has(index := at * repeats + repeat):
                yield index, case, repeat
