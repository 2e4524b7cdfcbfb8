"""What every target offers, the one for a suite's prompt, and the choice of any other."""

from collections.abc import Awaitable, Callable

from msgspec import Struct

from evalship.cases import Case
from evalship.checks import Check
from evalship.core.errors import CallFailed, UsageError
from evalship.core.outcomes import Outcome
from evalship.core.request import Request
from evalship.core.transcript import Transcript
from evalship.pipeline import Pipeline
from evalship.suite import Suite, TargetSettings
from evalship.wires import ModelMissing

ChecksFor = Callable[[Case], list[Check]]


class Target(Struct):
    answer: Callable[[Case], Awaitable[Transcript]]  # It runs in the scope of that case.
    validate: Callable[[Case], object] = lambda case: None  # Raises UsageError for a bad case.
    require_keys: Callable[[], object] = lambda: None  # Raises CannotMeasure for a missing one.
    version: str = ""  # Changes when the app's code does, where evalship can detect that.
    reads: frozenset[str] = frozenset()  # The fields of a case that it asks for by name.
    takes_input: bool = False  # It is handed `case.given` whole.


def no_answer(outcome: Outcome, reason: str) -> Transcript:
    return Transcript(outcome=outcome, reason=reason)


def failed(failure: CallFailed) -> Transcript:
    outcome = "model_not_found" if isinstance(failure, ModelMissing) else failure.outcome
    return no_answer(outcome, failure.reason)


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


def app_target(suite: Suite, settings: TargetSettings, checks_for: ChecksFor) -> Target:
    """The target that a suite's `target` key names."""
    with suite.errors_at("target"):
        if column := settings.column:
            from evalship.evals.targets.recorded import recorded_target, transcript_target

            if suite.chosen:
                raise UsageError("this suite's runs are recorded already. Leave out --model.")
            return transcript_target(column) if settings.transcript else recorded_target(column)
        if settings.http:
            from evalship.evals.targets.http import http_target

            return http_target(suite, settings.http, checks_for)
        if settings.command:
            from evalship.evals.targets.command import command_target

            return command_target(suite, settings.command, checks_for)
        from evalship.evals.targets.python import python_target

        return python_target(suite, settings.python, checks_for)
