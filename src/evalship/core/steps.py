"""Steps: the parts of a run, such as a model call, which form a tree through their parents."""

import os
import time
from typing import Any, Literal, Self

from msgspec import Struct

from evalship.core.outcomes import Outcome

StepKind = Literal["model", "tool", "retrieval", "app"]


class Step(Struct):
    """One part of a run. A request to a model is a `Reply`, which is a step with more fields."""

    id: str
    started: float  # Unix time.
    kind: StepKind = "model"
    name: str = ""  # Of the model, the tool or the function.
    parent: str | None = None  # The id of the step that this one is a part of.
    output: Any = None  # Of a retrieval, its chunks.
    outcome: Outcome = "cancelled"
    reason: str = ""
    latency: float = 0.0
    fallback: bool = False  # A provider failed, and another model answered in its place.
    unpriced: bool = False  # It may have paid for calls that are not among the steps.

    @classmethod
    def begin(cls, **fields: Any) -> Self:
        """A step that starts now."""
        now = time.time()
        return cls(new_id(now), now, **fields)

    @property
    def cost_usd(self) -> float | None:
        """What it cost by itself, without its children. None if that is unknown."""
        return None if self.unpriced else 0.0


def new_id(now: float) -> str:
    """24 hex digits that sort by time and cannot be guessed."""
    return f"{int(now * 1000):012x}{os.urandom(6).hex()}"
