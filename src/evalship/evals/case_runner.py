"""One case, from its input to its result: ask the target, run the checks, then the judges."""

import re
from typing import TYPE_CHECKING

from msgspec.structs import replace

from evalship.cases import Case
from evalship.checks import Check, grade
from evalship.core.errors import UsageError
from evalship.core.jsontext import canonical
from evalship.core.outcomes import OUTCOMES, UNANSWERED, Outcome
from evalship.core.reply import Reply, Verdict, total_cost
from evalship.core.scope import InScope, Scope, find_outage
from evalship.core.secrets import remember_environment, scrub, scrub_data
from evalship.core.steps import Step
from evalship.core.transcript import Transcript
from evalship.core.usercode import Crashed
from evalship.evals.missing_chunks import require_no_placeholder
from evalship.evals.result import CaseResult
from evalship.evals.targets.exceptions import classify
from evalship.evals.targets.target import app_target, prompt_target
from evalship.pipeline import Pipeline, assemble
from evalship.providers import embedder
from evalship.suite import Suite, build_unique_check

if TYPE_CHECKING:
    from evalship.evals.judges.judge import Judges


class CaseRunner:
    def __init__(self, suite: Suite, *, fresh: bool) -> None:
        self.suite = suite
        self.fresh = fresh
        self.pipeline: Pipeline | None = None
        self.judges: Judges | None = None
        self._embeds = False
        self._own_checks: dict[bytes, list[Check]] = {}
        settings = suite.settings
        if settings.target:
            self.target = app_target(suite, settings.target, self.checks_for)
            remember_environment()  # The app's keys, which its errors may quote.
        else:
            with suite.errors_at("trace"):
                self.pipeline = assemble(suite.plan())
            self.target = prompt_target(suite, self.pipeline)
        if settings.judges:
            from evalship.evals.judges import judge

            self.judges = judge.Judges(suite)

    def prepare(self) -> None:
        """Raise CannotMeasure for a missing key, and load the embedder before timeouts start."""
        self.target.require_keys()
        if self.judges:
            self.judges.require_keys()
        if self._embeds:
            embedder.load()

    def checks_for(self, case: Case) -> list[Check]:
        """The suite's checks, then the case's own."""
        suite = self.suite
        if not case.checks:
            return suite.checks
        # The default `equals` does not apply to a case with checks of its own and no `expect`.
        shared = suite.checks if suite.settings.checks or case.expect is not None else []
        key = canonical([case.checks, len(shared)])
        if key not in self._own_checks:
            if len(self._own_checks) > 1000:
                self._own_checks.clear()
            checks = list(shared)
            for spec in case.checks:
                checks.append(build_unique_check(spec, suite.sources.folder("cases"), checks))
            self._own_checks[key] = checks
        return self._own_checks[key]

    def validate(self, case: Case) -> None:
        """Raise now whatever would keep this case from being run or graded."""
        try:
            require_no_placeholder(case)
            self.target.validate(case)
            transcript = Transcript()
            self._add_case(transcript, case)
            for check in self.checks_for(case):
                if "embedder" in check.kind.needs and not self._embeds:
                    embedder.require_embedder()  # Only now, since production never runs it.
                    self._embeds = True
                if check.kind.is_number and case.semicolons and case.expect:
                    _require_one_reading(case.expect)
                check.validate(transcript)
            if self.judges:
                self.judges.validate(case)
        except UsageError as error:
            raise self.suite.explain(case, error) from None

    async def run(self, case: Case, repeat: int = 0) -> CaseResult:
        scope = Scope("eval", self.fresh, repeat)
        with InScope(scope):
            transcript = await self.target.answer(case)
            self._add_case(transcript, case)
            result = _result(case, transcript, repeat)
            # Checks' own model calls are collected apart: their outages count, but not their cost.
            by_checks: list[Step] = []
            if transcript.messages:
                with InScope(replace(scope, steps=by_checks)):
                    result.checks = await self._check(case, transcript)
                _conclude(result, result.checks)
                if self.judges and result.outcome == "ok":
                    _add_judging(result, *await self.judges.grade(transcript))
        if outage := find_outage(transcript.steps) or (by_checks and find_outage(by_checks)):
            _mark_unanswered(result, outage)
        result.passed = result.outcome == "ok"
        if not result.passed:
            result.reason = scrub(result.reason).encode(errors="replace").decode()
        return result

    def _add_case(self, transcript: Transcript, case: Case) -> None:
        """Add what the checks need from the case. Retrieved chunks replace the case's context."""
        transcript.input, transcript.expect = case.input, case.expect
        transcript.vars = self.suite.variables(case.input, case.vars)
        transcript.context = case.context
        for step in transcript.steps:
            if step.kind == "retrieval":
                transcript.context = step.output

    async def _check(self, case: Case, transcript: Transcript) -> list[Verdict]:
        checks, timeout = self.checks_for(case), self.suite.settings.timeout
        guarded = transcript.replies[0].verdicts if self.pipeline else ()
        if guarded:
            # A guard that crashed is run again, since the pipeline cannot tell if it met an outage.
            known = {v.name: v for v in guarded if v.outcome != "crashed"}
            left = [check for check in checks if check.name not in known]
            rest = iter(await grade(left, transcript, timeout, _outcome_of))
            verdicts = [known.get(check.name) or next(rest) for check in checks]
        else:
            verdicts = await grade(checks, transcript, timeout, _outcome_of)
        if transcript.tool_calls and not transcript.text.strip():
            _require_text(checks, verdicts)
        return verdicts


def _result(case: Case, transcript: Transcript, repeat: int) -> CaseResult:
    """The stored form of a transcript, before it is graded."""
    calls = transcript.tool_calls
    result = CaseResult(
        id=case.id,
        input=case.given,
        expect=case.expect,
        output=scrub(transcript.text) if transcript.messages else None,
        passed=False,
        outcome=transcript.outcome,
        reason=transcript.reason,
        tags=case.tags,
        critical=case.critical,
        context=transcript.context,
        tool_calls=scrub_data(calls) if calls else [],
        latency=transcript.latency,
        steps=[_scrubbed(step) for step in transcript.linked],
        repeat=repeat,
        where=case.where,
    )
    if replies := transcript.replies:
        last = replies[-1]
        result.model, result.request_id, result.route = last.name, last.id, last.route
        result.served_model = last.served_model
        if transcript.steps[0].kind == "app" and transcript.steps[0].cost_usd is None:
            result.partial_cost_usd = sum(reply.cost_usd or 0.0 for reply in replies)
        else:
            result.cost_usd = total_cost([reply.cost_usd for reply in replies])
            result.uncached_cost_usd = total_cost(map(_uncached_cost, replies))
        for reply in replies:
            for attempt in reply.attempts:
                result.calls += not attempt.cached
                result.cached += attempt.cached
    return result


def _scrubbed(step: Step) -> Step:
    given, output, reason = scrub_data((step.input, step.output, step.reason))
    return replace(step, input=given, output=output, reason=reason)


def _add_judging(result: CaseResult, verdicts: list[Verdict], replies: list[Reply]) -> None:
    result.judges = verdicts
    result.judge_calls = sum(not attempt.cached for reply in replies for attempt in reply.attempts)
    result.judge_cost_usd = total_cost(reply.cost_usd for reply in replies)
    result.uncached_cost_usd = total_cost((result.uncached_cost_usd, *map(_uncached_cost, replies)))
    _conclude(result, verdicts)
    for reply in replies:
        if reply.outcome == "model_not_found":
            result.outcome, result.reason = reply.outcome, f"the judge {reply.reason}"


async def _outcome_of(crash: Crashed) -> Outcome:
    outcome = (await classify(crash)).outcome
    return outcome if outcome in UNANSWERED else "crashed"


def _require_one_reading(expect: str) -> None:
    if found := re.search(r"(?<![\d.,])([1-9]\d{0,2})[.,](\d{3})(?![\d.,]*\d)", expect):
        whole, rest = found.groups()
        raise UsageError(
            f'in a file with semicolons, "{found[0]}" could be read two ways. '
            f"Write {whole}{rest} or {whole},{rest}0."
        )


def _require_text(checks: list[Check], verdicts: list[Verdict]) -> None:
    """Fail the guards that skipped a reply with no text, unless some check reads its tool calls.

    Skipping is right in production, but in an eval it would pass a case without testing it.
    """
    for check in checks:
        reads_calls = "tool_calls" in check.kind.needs or "tool_calls" in check.variables
        if reads_calls or (check.is_guard and not check.skips_tool_replies):
            return
    reason = "the reply only calls a tool, and no check expects a call"
    for at, check in enumerate(checks):
        if check.skips_tool_replies:
            verdicts[at] = Verdict(check.name, False, check.outcome, reason)


def _mark_unanswered(result: CaseResult, outage: Step) -> None:
    """Mark a case that met an outage, even if the app caught the error and answered."""
    hides_failure = outage.outcome in UNANSWERED and result.outcome != "ok"
    if hides_failure or outage.outcome == "model_not_found":
        result.outcome, result.reason = outage.outcome, outage.reason
    elif result.outcome not in UNANSWERED:
        result.fallback = True


def _uncached_cost(reply: Reply) -> float | None:
    return reply.completion.cost_usd if reply.cached and reply.completion else reply.cost_usd


def _conclude(result: CaseResult, verdicts: list[Verdict]) -> None:
    """Give the result its most serious failed verdict's outcome, and all their reasons."""
    failed = [verdict for verdict in verdicts if not verdict.passed]
    if not failed:
        return
    for verdict in failed:
        verdict.reason = scrub(verdict.reason)
    if result.outcome == "ok":  # A reply that was cut off fails its checks for that reason alone.
        failed.sort(key=lambda verdict: OUTCOMES.index(verdict.outcome))
        result.outcome = failed[0].outcome
        result.reason = "; ".join(f"{verdict.name}: {verdict.reason}" for verdict in failed)
