"""The causes of failures, found without a model, for evals and production alike."""

from msgspec import Struct

from evalship.core.outcomes import Outcome


class Cause(Struct):
    """A fact that is true of several failures, and what to do about it."""

    cause: str
    count: int
    cases: list[str]  # Ids of cases, or of traces. The first is the example's.
    outcome: Outcome  # Of the example.
    example: str
    advice: str


class Causes(Struct):
    """Failures by their cause. Each is in one at most, and `rest` tells of the others."""

    title: str = ""
    found: list[Cause] = []  # The largest first.
    total: int = 0
    rest: str = ""
