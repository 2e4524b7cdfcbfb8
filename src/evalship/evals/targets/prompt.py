"""The suite's own prompt and models, through the pipeline that production uses."""

from evalship.core.errors import UsageError
from evalship.core.request import Request
from evalship.evals.targets.answer import Answer, Target
from evalship.pipeline.pipeline import Pipeline
from evalship.suite.case import Case
from evalship.suite.suite import Suite


def case_request(suite: Suite, case: Case, *, attach: bool = True) -> Request:
    files = case.files if attach else ()
    input = "" if case.input is None and case.files else case.input
    request = suite.request(input, case.vars, case.context, files, is_case=True)
    request.source = "eval"
    return request


def prompt_target(suite: Suite, pipeline: Pipeline) -> Target:
    async def answer(case: Case, repeat: int, fresh: bool) -> Answer:
        try:
            request = case_request(suite, case)
        except UsageError as error:  # An attachment has gone since it was validated.
            return Answer(None, "crashed", str(error))
        request.repeat, request.fresh = repeat, fresh
        reply = await pipeline.send(request)
        latency = 0.0  # Not the reply's, which counts waiting in line behind other cases.
        for attempt in reply.attempts:
            latency += attempt.latency
        if reply.completion is None:
            return Answer(None, reply.outcome, reply.reason, replies=[reply], latency=latency)
        finished = reply.completion.outcome
        reason = "" if finished == "ok" else reply.reason
        return Answer(
            reply.text, finished, reason, None, reply.tool_calls, [reply], reply.verdicts, latency
        )

    return Target(
        answer,
        lambda case: case_request(suite, case, attach=False),
        pipeline.require_keys,
        reads=suite.prompt.names.union(*(route.when.vars for route in suite.settings.routes)),
    )
