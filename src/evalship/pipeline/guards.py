"""Running a suite's guards on a reply."""

from evalship.checks import Subject, grade, relabel
from evalship.core.outcomes import OUTCOMES
from evalship.core.reply import Reply
from evalship.core.request import Request
from evalship.pipeline.plan import Plan


async def guard(plan: Plan, request: Request, reply: Reply) -> None:
    """Give the reply its verdicts, and the outcome of the first enforced guard that it fails."""
    subject = Subject(
        reply.text, reply.tool_calls, request.context, input=request.input, vars=request.vars
    )
    subject.written = reply.completion.content if reply.completion else ""
    finished = reply.outcome
    reply.outcome = "cancelled"  # In case the request ends while a slow guard runs.
    reply.verdicts = await grade(plan.guards, subject, plan.timeout)
    reply.outcome = finished
    for check, verdict in zip(plan.guards, reply.verdicts, strict=True):
        blocks = check.enforce and not verdict.passed
        if blocks and OUTCOMES.index(verdict.outcome) < OUTCOMES.index(reply.outcome):
            reply.outcome = reply.attempts[-1].outcome = verdict.outcome
            reply.reason = reply.attempts[-1].reason = f"{verdict.name}: {verdict.reason}"
    if reply.outcome == "ok":
        reply.text = relabel(plan.guards, reply.text)
