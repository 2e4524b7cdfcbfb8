"""What must have been seen of a run before a check may grade it.

Each function raises NoEvidence if it was not, so that no check passes because nothing was seen.
"""

from collections.abc import Callable

from evalship.core.steps import TURN
from evalship.core.transcript import Transcript

Evidence = Callable[[Transcript], None]

_NO_STEP = (
    "no step of the run was seen. Return evalship.Output(answer, messages=history), call models "
    "through evalship.Client, mark tools with evalship.step, or send OpenTelemetry spans"
)
_NO_MODEL = (
    "no model step was seen, so what the assistant said is unknown. Return "
    "evalship.Output(answer, messages=history), or send OpenTelemetry spans"
)
_NO_TEXT = (
    "a model step has no text, so what it said and called is unknown. Make the app's tracing "
    "record messages, or return evalship.Output(answer, messages=history)"
)
_NOT_ALL = (
    "the app made a model call that has no step, so what it called is unknown. Trace that call "
    "too, or return evalship.Output(answer, messages=history)"
)


class NoEvidence(Exception):
    """The check cannot tell, so its case is unanswered. The message says what to do."""


def steps(transcript: Transcript) -> None:
    """An app step alone does not count: every target has one, whatever went on inside it."""
    if not any(step.kind in ("model", "tool") for step in transcript.steps):
        raise NoEvidence(_NO_STEP)


def calls(transcript: Transcript) -> None:
    """A call, or else proof that there was none: the app says so, or every reply was read."""
    if not (is_known := _knows_calls(transcript)):
        _replies(transcript)
    # After a call with no result, an unseen reply means that the run went on unseen.
    is_open = (call.outcome == "cancelled" for call in transcript.calls)
    if transcript.unseen_replies and (not is_known or any(is_open)):
        raise NoEvidence(_NOT_ALL)


def calls_if_traced(transcript: Transcript) -> None:
    """Like `calls`, but an app with no steps is taken to return each call that it makes."""
    if not _knows_calls(transcript):
        _no_silent_model(transcript)


def speech(transcript: Transcript) -> None:
    if not any(step.kind == "app" and step.name == TURN for step in transcript.steps):
        _replies(transcript)


def chunks(transcript: Transcript) -> None:
    if not (transcript.context or any(step.kind != "app" for step in transcript.steps)):
        raise NoEvidence(
            "no retrieval was seen. Return evalship.Output(answer, context=chunks), mark the "
            'retriever with evalship.step(kind="retrieval"), or send OpenTelemetry spans'
        )


def state(transcript: Transcript) -> None:
    if transcript.state is None:
        raise NoEvidence("the target gave no state. Return evalship.Output(answer, state={…})")


def _knows_calls(transcript: Transcript) -> bool:
    return bool(transcript.calls) or any("tool_calls" in it for it in transcript.messages[-1:])


def _replies(transcript: Transcript) -> None:
    if not any(step.kind == "model" for step in transcript.steps):
        raise NoEvidence(_NO_MODEL if transcript.calls else _NO_STEP)
    _no_silent_model(transcript)


def _no_silent_model(transcript: Transcript) -> None:
    for step in transcript.linked:
        if step.kind == "model" and step.outcome == "ok" and step.output is None:
            raise NoEvidence(_NO_TEXT)
