"""One case, from its input to its result: ask the target, run the checks, then the judges."""

import re
from typing import TYPE_CHECKING

from evalship.cases import Case
from evalship.checks import Check, Subject, grade
from evalship.core.errors import UsageError
from evalship.core.jsontext import canonical
from evalship.core.outcomes import OUTCOMES, UNANSWERED, Outcome
from evalship.core.reasoning import split_reasoning
from evalship.core.reply import Reply, Verdict, total_cost
from evalship.core.secrets import remember_environment, scrub, scrub_data
from evalship.core.usercode import Crashed
from evalship.evals.missing_chunks import require_no_placeholder
from evalship.evals.result import CaseResult
from evalship.evals.targets.exceptions import classify
from evalship.evals.targets.target import Answer, app_target, prompt_target
from evalship.pipeline import Outage, Pipeline, Tally, counted, outage_in, tally
from evalship.providers import embedder
from evalship.suite import Suite, check_beside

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
            self.target = app_target(suite, settings.target)
            remember_environment()  # The app's keys, which its errors may quote.
        else:
            with suite.blaming("trace"):
                self.pipeline = Pipeline(suite.plan())
            self.target = prompt_target(suite, self.pipeline)
        if settings.judges:
            from evalship.evals.judges import judge

            self.judges = judge.Judges(suite)

    def prepare(self) -> None:
        """Raise CannotMeasure for a missing key, and do what must not count against a timeout."""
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
        # The default `equals` has nothing to say of a case that brings checks and no answer.
        shared = suite.checks if suite.settings.checks or case.expect is not None else []
        key = canonical([case.checks, len(shared)])
        if key not in self._own_checks:
            if len(self._own_checks) > 1000:
                self._own_checks.clear()
            checks = list(shared)
            for spec in case.checks:
                checks.append(check_beside(spec, suite.sources.folder("cases"), checks))
            self._own_checks[key] = checks
        return self._own_checks[key]

    def validate(self, case: Case) -> None:
        """Raise now whatever would keep this case from being run or graded."""
        try:
            require_no_placeholder(case)
            self.target.validate(case)
            subject = self._subject(case, Answer(""))
            for check in self.checks_for(case):
                if check.kind == "similar" and not self._embeds:
                    embedder.require_embedder()  # Only now, since production never runs it.
                    self._embeds = True
                if check.kind == "number" and case.semicolons and case.expect:
                    _require_one_reading(case.expect)
                check.validate(subject)
            if self.judges:
                self.judges.validate(case)
        except UsageError as error:
            raise self.suite.explain(case, error) from None

    async def examine(self, case: Case, repeat: int = 0) -> CaseResult:
        answer = await self.target.answer(case, repeat, self.fresh)
        written = answer.text or ""
        if written and not self.pipeline:  # A pipeline has split its own replies.
            answer.text = split_reasoning(written)[1]
        elif answer.replies and (completion := answer.replies[-1].completion):
            written = completion.content
        result = CaseResult(
            id=case.id,
            input=case.given,
            expect=case.expect,
            output=None if answer.text is None else scrub(answer.text),
            passed=False,
            outcome=answer.outcome,
            reason=answer.reason,
            tags=case.tags,
            critical=case.critical,
            context=case.context if answer.context is None else answer.context,
            tool_calls=scrub_data(answer.tool_calls) if answer.tool_calls else [],
            latency=answer.latency,
            repeat=repeat,
            where=case.where,
        )
        if answer.replies:
            _account(result, answer)
        by_checks = Tally(repeat)
        if answer.text is not None:
            subject = self._subject(case, answer)
            subject.cost_usd, subject.written = result.cost_usd, written
            # A check that asks a model may meet an outage too, but is no part of the target's cost.
            tokens = tally.set(by_checks), counted.set(True)
            result.checks = await self._check(case, answer, subject)
            tally.reset(tokens[0])
            counted.reset(tokens[1])
            if answer.tool_calls and not answer.text.strip():
                _require_text(self.checks_for(case), result.checks)
            _conclude(result, result.checks)
            if self.judges and result.outcome == "ok":
                result.judges, replies = await self.judges.grade(
                    subject, fresh=self.fresh, repeat=repeat
                )
                result.judge_calls = sum(not a.cached for r in replies for a in r.attempts)
                result.judge_cost_usd = total_cost(reply.cost_usd for reply in replies)
                costs = (result.uncached_cost_usd, *map(_uncached_cost, replies))
                result.uncached_cost_usd = total_cost(costs)
                _conclude(result, result.judges)
                for reply in replies:
                    if reply.outcome == "model_not_found":
                        result.outcome, result.reason = reply.outcome, f"the judge {reply.reason}"
        if outage := answer.outage or outage_in(answer.replies) or outage_in(by_checks.replies):
            _excuse(result, outage)
        result.passed = result.outcome == "ok"
        if not result.passed:
            result.reason = scrub(result.reason).encode(errors="replace").decode()
        return result

    def _subject(self, case: Case, answer: Answer) -> Subject:
        return Subject(
            answer.text or "",
            answer.tool_calls,
            case.context if answer.context is None else answer.context,
            case.input,
            case.expect,
            self.suite.variables(case.input, case.vars),
            answer.latency,
        )

    async def _check(self, case: Case, answer: Answer, subject: Subject) -> list[Verdict]:
        checks, timeout = self.checks_for(case), self.suite.settings.timeout
        if not answer.guarded:
            return await grade(checks, subject, timeout, _outcome_of)
        # A guard that crashed is run again, since the pipeline cannot tell if it met an outage.
        known = {v.name: v for v in answer.guarded if v.outcome != "crashed"}
        left = [check for check in checks if check.name not in known]
        rest = iter(await grade(left, subject, timeout, _outcome_of))
        return [known.get(check.name) or next(rest) for check in checks]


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
    """Guards let a bare tool call through. In an eval that holds only if the case expects one."""
    for check in checks:
        reads_calls = check.kind == "tool_calls" or "tool_calls" in check.variables
        if reads_calls or (check.is_guard and not check.skips_tool_replies):
            return
    reason = "the reply only calls a tool, and no check expects a call"
    for at, check in enumerate(checks):
        if check.skips_tool_replies:
            verdicts[at] = Verdict(check.name, False, check.outcome, reason)


def _excuse(result: CaseResult, outage: Outage) -> None:
    """Leave a case unanswered if it met an outage, whatever the app made of that."""
    hides_failure = outage.outcome in UNANSWERED and result.outcome != "ok"
    if hides_failure or outage.outcome == "model_not_found":
        result.outcome, result.reason = outage
    elif result.outcome not in UNANSWERED:
        result.fallback = True


def _account(result: CaseResult, answer: Answer) -> None:
    """Charge a case for its requests."""
    replies = answer.replies
    last = replies[-1]
    result.model, result.request_id, result.route = last.model, last.request_id, last.route
    if answer.uncounted:
        result.partial_cost_usd = sum(reply.cost_usd or 0.0 for reply in replies)
    else:
        result.cost_usd = total_cost(reply.cost_usd for reply in replies)
        result.uncached_cost_usd = total_cost(map(_uncached_cost, replies))
    for reply in replies:
        for attempt in reply.attempts:
            result.calls += not attempt.cached
            result.cached += attempt.cached


def _uncached_cost(reply: Reply) -> float | None:
    return reply.completion.cost_usd if reply.cached and reply.completion else reply.cost_usd


def _conclude(result: CaseResult, verdicts: list[Verdict]) -> None:
    """The first outcome that applies, and every reason, most serious first."""
    failed = [verdict for verdict in verdicts if not verdict.passed]
    if not failed:
        return
    for verdict in failed:
        verdict.reason = scrub(verdict.reason)
    if result.outcome == "ok":  # A reply that was cut off fails its checks for that reason alone.
        failed.sort(key=lambda verdict: OUTCOMES.index(verdict.outcome))
        result.outcome = failed[0].outcome
        result.reason = "; ".join(f"{verdict.name}: {verdict.reason}" for verdict in failed)
