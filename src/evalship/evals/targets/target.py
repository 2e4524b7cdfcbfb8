"""What an eval calls: the suite's prompt, a function, an HTTP app, a program or saved outputs."""

from collections.abc import Awaitable, Callable
from typing import Any

from msgspec import Struct

from evalship.cases import Case, to_chunks
from evalship.core.errors import CallFailed, UsageError, unknown
from evalship.core.jsontext import Json, as_text
from evalship.core.messages import function_of
from evalship.core.outcomes import Outcome
from evalship.core.request import Request
from evalship.core.steps import Step
from evalship.core.transcript import Transcript
from evalship.pipeline import Pipeline
from evalship.suite import Suite, TargetSettings
from evalship.wires import ModelMissing


class Target(Struct):
    answer: Callable[[Case], Awaitable[Transcript]]  # It runs in the scope of that case.
    validate: Callable[[Case], object] = lambda case: None  # Raises UsageError for a bad case.
    require_keys: Callable[[], object] = lambda: None  # Raises CannotMeasure for a missing one.
    version: str = ""  # Changes when the app's code does, where evalship can detect that.
    reads: frozenset[str] = frozenset()  # The fields of a case that it asks for by name.
    takes_input: bool = False  # It is handed `case.given` whole.


def no_answer(outcome: Outcome, reason: str) -> Transcript:
    return Transcript(outcome=outcome, reason=reason)


def retrieval(chunks: Any) -> Step:
    """The step for the chunks that an app says it retrieved."""
    return Step.begin(kind="retrieval", output=to_chunks(chunks), outcome="ok")


def failed(failure: CallFailed) -> Transcript:
    outcome = "model_not_found" if isinstance(failure, ModelMissing) else failure.outcome
    return no_answer(outcome, failure.reason)


def to_tool_calls(calls: Any) -> list[Json]:
    """Tool calls in OpenAI's shape, from names, mappings or an SDK's objects."""
    shaped = []
    for call in calls or ():
        if isinstance(call, str):
            call = {"name": call}
        call = _fields(call)
        call = _fields(function_of(call))
        given = (call[key] for key in ("arguments", "args", "input") if key in call)
        function = {"name": call["name"], "arguments": as_text(next(given, None) or {})}
        shaped.append({"type": "function", "function": function})
    return shaped


def _fields(value: Any) -> Json:
    return value if isinstance(value, dict) else vars(value)


def case_request(suite: Suite, case: Case, *, attach: bool = True) -> Request:
    files = case.files if attach else ()
    input = "" if case.input is None and case.files else case.input
    return suite.request(input, case.vars, case.context, files, is_case=True)


def prompt_target(suite: Suite, pipeline: Pipeline) -> Target:
    async def answer(case: Case) -> Transcript:
        try:
            request = case_request(suite, case)
        except UsageError as error:  # An attachment has gone since it was validated.
            return no_answer("crashed", str(error))
        reply = await pipeline.send(request)
        reply.input = case.given
        transcript = Transcript.of_reply(request, reply)
        # A failed guard is left to the checks, which report it beside their own verdicts.
        transcript.outcome = reply.completion.outcome if reply.completion else reply.outcome
        transcript.reason = "" if transcript.outcome == "ok" else reply.reason
        for attempt in reply.attempts:  # The reply's own latency includes waiting for a turn.
            transcript.latency += attempt.latency
        return transcript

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

    async def answer(case: Case) -> Transcript:
        return Transcript.of_answer(as_text(output(case)))

    return Target(answer, output)


def app_target(suite: Suite, settings: TargetSettings) -> Target:
    """The target that a suite's `target` key names."""
    with suite.errors_at("target"):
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
