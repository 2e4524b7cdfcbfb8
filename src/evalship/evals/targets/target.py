"""What an eval calls: the suite's prompt, a function, an app, a program or a record."""

from collections.abc import Awaitable, Callable
from typing import Any

from msgspec import Struct

from evalship.cases import Case
from evalship.core.errors import CallFailed, UsageError, unknown
from evalship.core.jsontext import Json, as_text
from evalship.core.outcomes import Outcome
from evalship.core.reply import Reply, Verdict
from evalship.core.request import Chunk, Request
from evalship.pipeline import Outage, Pipeline
from evalship.suite import Suite, TargetSettings
from evalship.wires.errors import ModelMissing


class Answer(Struct):
    text: str | None = None  # None when nothing came back.
    outcome: Outcome = "ok"
    reason: str = ""
    context: tuple[Chunk, ...] | None = None  # None leaves the case's own.
    tool_calls: list[Json] = []
    replies: list[Reply] = []  # Of the requests that it made through a pipeline.
    guarded: list[Verdict] = []  # Verdicts that the pipeline has reached already.
    latency: float = 0.0
    outage: Outage | None = None  # One that it met in another process.
    uncounted: bool = False  # It may have paid for more than `replies`.


class Target(Struct):
    answer: Callable[[Case, int, bool], Awaitable[Answer]]  # Of a case, a repeat and `fresh`.
    validate: Callable[[Case], object] = lambda case: None  # Raises UsageError for a bad case.
    require_keys: Callable[[], object] = lambda: None  # Raises CannotMeasure for a missing one.
    version: str = ""  # Changes with the app's code, as far as that can be seen.
    reads: frozenset[str] = frozenset()  # The fields of a case that it asks for by name.
    takes_input: bool = False  # It is handed `case.given` whole.


def failed(failure: CallFailed) -> Answer:
    outcome = "model_not_found" if isinstance(failure, ModelMissing) else failure.outcome
    return Answer(None, outcome, failure.reason)


def to_tool_calls(calls: Any) -> list[Json]:
    """Tool calls in OpenAI's shape, from names, mappings or an SDK's objects."""
    shaped = []
    for call in calls or ():
        if isinstance(call, str):
            call = {"name": call}
        call = _fields(call)
        call = _fields(call.get("function") or call)
        given = (call[key] for key in ("arguments", "args", "input") if key in call)
        function = {"name": call["name"], "arguments": as_text(next(given, None) or {})}
        shaped.append({"type": "function", "function": function})
    return shaped


def _fields(value: Any) -> Json:
    return value if isinstance(value, dict) else vars(value)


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


def recorded_target(column: str) -> Target:
    def output(case: Case) -> Any:
        found: Any = case.vars
        for name in [column] if column in found else column.split("."):
            known = found if isinstance(found, dict) else {}
            if name not in known:
                raise UsageError(unknown("column", name, known))
            found = found[name]
        return found

    async def answer(case: Case, repeat: int, fresh: bool) -> Answer:
        return Answer(as_text(output(case)))

    return Target(answer, output)


def app_target(suite: Suite, settings: TargetSettings) -> Target:
    """The target that a suite's `target` key names."""
    with suite.blaming("target"):
        if settings.recorded:
            return recorded_target(settings.recorded)
        if settings.http:
            from evalship.evals.targets.http import http_target

            return http_target(suite, settings.http)
        if settings.command:
            from evalship.evals.targets.command import command_target

            return command_target(suite, settings.command)
        from evalship.evals.targets.python import python_target

        return python_target(suite, settings.python)
