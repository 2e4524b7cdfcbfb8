"""What a check looks at."""

from collections.abc import Callable
from typing import Any

from msgspec import Struct

from evalship.core.jsontext import Json
from evalship.core.request import Chunk


class Subject(Struct):
    """One reply, with all that is known about its request."""

    text: str
    tool_calls: list[Json] = []  # In OpenAI's shape.
    context: tuple[Chunk, ...] = ()
    input: Any = None
    expect: Any = None
    vars: Json = {}
    latency: float = 0.0
    cost_usd: float | None = None
    written: str = ""  # The text with its reasoning, for a check that asks for a reasoning tag.

    def variables(self) -> Json:
        """What a template or a user's function can ask for by name."""
        from_input = self.input if isinstance(self.input, dict) else {}
        return {
            "input": self.input,
            **self.vars,
            **from_input,
            "expect": self.expect,
            "context": self.context,
            "tool_calls": self.tool_calls,
        }


# Takes the reply, or the part that `at` and `extract` select. Says what is wrong, if anything.
Test = Callable[[Any, Subject], str | None]
