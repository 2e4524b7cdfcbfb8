"""Making a case's result from its transcript, its verdicts and what they cost."""

from collections.abc import Iterable, Sequence
from contextlib import suppress

from msgspec.structs import replace

from evalship.cases import Case, other_variables, snake_case
from evalship.checks import Check
from evalship.core.jsontext import as_text
from evalship.core.outcomes import OUTCOMES, UNANSWERED
from evalship.core.reply import Reply, Verdict, total_cost
from evalship.core.secrets import scrub, scrub_data
from evalship.core.steps import Step
from evalship.core.transcript import Transcript
from evalship.evals.result import CaseResult


def begin(case: Case, transcript: Transcript, recorded: str | None) -> CaseResult:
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
        steps=list(map(_scrubbed, transcript.linked)),
        where=case.where,
    )
    if not recorded:
        _add_spend(result, transcript)
    return result


def _scrubbed(step: Step) -> Step:
    given, output = scrub_data(step.input), scrub_data(step.output)
    return replace(step, input=given, output=output, reason=step.reason and scrub_data(step.reason))


def _add_spend(result: CaseResult, transcript: Transcript) -> None:
    steps, replies = transcript.linked, transcript.replies
    # A call that was only seen as a span or in a history has no attempts to count.
    result.calls = -len(replies)
    for step in steps:
        result.calls += step.kind == "model"
    saved: float | None = 0.0
    for reply in replies:
        result.model, result.request_id, result.route = reply.name, reply.id, reply.route
        result.served_model = reply.served_model
        for attempt in reply.attempts:
            result.calls += not attempt.cached
            result.cached += attempt.cached
        if reply.cached:
            saved = total_cost((saved, _uncached_cost(reply)))
    result.cost_usd = transcript.cost_usd
    result.uncached_cost_usd = total_cost((result.cost_usd, saved))
    if result.cost_usd is None and any(it.kind == "app" and it.cost_usd is None for it in steps):
        known = sum(step.cost_usd or 0.0 for step in steps)
        result.partial_cost_usd = known if known or replies else None


def _uncached_cost(reply: Reply) -> float | None:
    return reply.completion.cost_usd if reply.cached and reply.completion else reply.cost_usd


def _charge(result: CaseResult, replies: Sequence[Reply]) -> tuple[int, float | None]:
    """The calls and cost of a judge's or a simulated user's replies."""
    result.uncached_cost_usd = total_cost((result.uncached_cost_usd, *map(_uncached_cost, replies)))
    calls = sum(not attempt.cached for reply in replies for attempt in reply.attempts)
    return calls, total_cost(reply.cost_usd for reply in replies)


def mark_errors(result: CaseResult, checks: Iterable[Check]) -> None:
    """Show a call whose result a check takes for an error as one that reported an error."""
    for is_error in filter(None, (check.is_error for check in checks)):
        with suppress(TimeoutError):  # The check's own verdict says so.
            for step in filter(is_error, result.steps):
                step.outcome, step.reason = "crashed", as_text(step.output)


def add_judging(result: CaseResult, verdicts: list[Verdict], replies: list[Reply]) -> None:
    result.judges = verdicts
    result.judge_calls, result.judge_cost_usd = _charge(result, replies)
    conclude(result, verdicts)
    for reply in replies:
        if reply.outcome == "model_not_found":
            result.outcome, result.reason = reply.outcome, f"the judge {reply.reason}"


def add_user(result: CaseResult, replies: list[Reply], failure: Step | None) -> None:
    result.user_calls, result.user_cost_usd = _charge(result, replies)
    if failure:
        result.outcome, result.reason = failure.outcome, failure.reason


def _find_outage(steps: Iterable[Step]) -> Step | None:
    """A step that met an outage, unless the same model answered a later one."""
    last = {}
    for step in steps:
        if step.kind == "model":
            last[step.name] = step
    for step in last.values():
        if step.fallback or step.outcome in UNANSWERED:
            return step
    return None


def add_outage(result: CaseResult, steps: Iterable[Step]) -> None:
    """Mark a case that met an outage, even if the app caught the error and answered."""
    if (outage := _find_outage(steps)) is None:
        return
    hides_failure = outage.outcome in UNANSWERED and result.outcome != "ok"
    if hides_failure or outage.outcome == "model_not_found":
        if not (result.outcome == outage.outcome and result.reason.endswith(outage.reason)):
            result.outcome, result.reason = outage.outcome, outage.reason
    elif result.outcome not in UNANSWERED:
        result.fallback = True


def of_turns(
    result: CaseResult, graded: list[tuple[Transcript, list[Verdict]]], *, apart: bool = False
) -> list[Verdict]:
    """The verdicts on a conversation's turns, each naming its turn: in its name, if `apart`.

    The result takes the answer and the `expect` of the first turn that failed.
    """
    named = []
    for number, (run, verdicts) in enumerate(graded, 1):
        for verdict in map(replace, verdicts):
            if apart:
                verdict.name = f"turn {number}: {verdict.name}"
            elif not verdict.passed:
                verdict.reason = f"turn {number}: {verdict.reason}"
            if not (verdict.passed or verdict.step or verdict.fields):
                verdict.step = run.steps[0].id
            named.append(verdict)
    failed = (run for run, verdicts in graded if not all(one.passed for one in verdicts))
    if result.outcome == "ok" and (first := next(failed, None)):
        result.output, result.context = scrub(first.text), first.context
        result.expect = first.expect if apart or first.expect is not None else result.expect
    return named if apart else merged(named)


def merged(verdicts: Iterable[Verdict]) -> list[Verdict]:
    """One verdict for each name: its first failure, if it has any."""
    by_name: dict[str, Verdict] = {}
    for verdict in verdicts:
        if by_name.setdefault(verdict.name, verdict).passed:
            by_name[verdict.name] = verdict
    return list(by_name.values())


def conclude(result: CaseResult, verdicts: list[Verdict]) -> None:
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


def finish(result: CaseResult, case: Case, repeat: int, recorded: str | None) -> CaseResult:
    result.repeat = repeat
    result.passed = result.outcome == "ok"
    if not result.passed:
        result.reason = scrub(result.reason).encode(errors="replace").decode()
        if case.input is not None:  # Otherwise the variables are shown as the input.
            result.vars = scrub_data(shown_variables(case, recorded or ""))
    return result


def shown_variables(case: Case, recorded: str) -> dict[str, object]:
    """Each column once, since a table's are variables under two spellings, but no output."""
    hidden = set(map(snake_case, (recorded, recorded.partition(".")[0])))
    shown = {}
    for name, value in other_variables(case).items():
        if as_text(value) and (simple := snake_case(name)) not in hidden:
            hidden.add(simple)
            shown[name] = value
    return shown
