"""Steps: the parts of a run, such as a model call, which form a tree through their parents."""

import os
import time
from operator import attrgetter
from typing import Any, Literal, Self

from msgspec import Struct

from evalship.core.outcomes import Outcome

StepKind = Literal["model", "tool", "retrieval", "app"]
TURN = "turn"  # The name of an app step that is one turn of a conversation.
MOST_STEPS = 20_000  # Of one run in an eval, from each source: `step`, spans or a history.
NO_RESULT = "no result"  # The reason of a tool step whose result may yet be found in a message.


class Usage(Struct, frozen=True, gc=False):
    input_tokens: int = 0  # Includes both kinds of cache token.
    output_tokens: int = 0  # Includes reasoning tokens.
    cached_tokens: int = 0
    cache_write_tokens: int = 0
    reasoning_tokens: int = 0


class Step(Struct):
    """One part of a run. A request to a model is a `Reply`, which is a step with more fields."""

    id: str
    started: float  # Unix time. 0 for a step of a recorded history.
    kind: StepKind = "model"
    name: str = ""  # Of the model, the tool or the function.
    parent: str | None = None  # The id of the step that this one is a part of.
    # A model takes Chat messages, or the input of a suite's prompt, and gives a Chat message. A
    # tool takes arguments and gives a result. A retrieval gives chunks. None means "not seen".
    input: Any = None
    output: Any = None
    outcome: Outcome = "cancelled"
    reason: str = ""
    latency: float = 0.0
    fallback: bool = False  # A provider failed, and another model answered in its place.
    cost_usd: float | None = 0.0  # Without its children. None if that is unknown.
    usage: Usage | None = None
    call_id: str | None = None  # The provider's id for a model's response, or for a tool call.

    @classmethod
    def begin(cls, **fields: Any) -> Self:
        """A step that starts now."""
        now = time.time()
        return cls(new_id(now), now, **fields)

    @property
    def ended(self) -> float:
        return self.started + self.latency

    @property
    def has_failed(self) -> bool:
        return self.outcome not in ("ok", "cancelled")

    @property
    def is_span(self) -> bool:
        """Whether it came from OpenTelemetry, whose ids are shorter than ours."""
        return len(self.id) == 16

    def copy(self) -> "Step":
        """A plain step with the same fields."""
        return Step(*_fields(self))


class SpanStep(Step):
    """A step that came as a span."""

    served_model: str | None = None


_fields = attrgetter(*Step.__struct_fields__)
_endings: list[str] = []  # The random parts of the next ids.
if hasattr(os, "register_at_fork"):  # Not `runtime.in_child`: that module imports this one.
    os.register_at_fork(after_in_child=_endings.clear)


def new_id(now: float) -> str:
    """24 hex digits that sort by time and cannot be guessed.

    Twelve are the millisecond, and two a part of it, since cached replies take less than one.
    """
    while True:
        try:
            return f"{int(now * 1000 * 256):014x}{_endings.pop()}"
        except IndexError:  # Many are drawn at once, since each system call gives up the GIL.
            _endings.extend(os.urandom(5 * 256).hex(" ", 5).split())


def id_prefix(moment: float) -> str:
    """How the ids of that millisecond begin, so that a period is a range of ids."""
    return new_id(max(0, moment))[:12]


def time_of(id: str) -> float:
    """When an id was made, to the millisecond."""
    return int(id[:12], 16) / 1000
