"""What a target made of one case."""

from collections.abc import Awaitable, Callable
from typing import Any

from msgspec import Struct

from evalship.core.errors import CallFailed
from evalship.core.jsontext import as_text
from evalship.core.outcomes import Outcome
from evalship.core.reply import Reply, Verdict
from evalship.core.request import Chunk, Json
from evalship.pipeline.attribution import Outage
from evalship.providers.failures import ModelMissing
from evalship.suite.case import Case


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
