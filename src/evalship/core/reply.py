"""What comes back: one call's completion, and the reply that a whole request ends with."""

from collections.abc import Awaitable, Callable, Iterable
from operator import attrgetter
from typing import Any, Literal

from msgspec import Struct

from evalship.core.jsontext import Json, parse_json
from evalship.core.outcomes import Outcome
from evalship.core.reasoning import split_commentary, split_reasoning
from evalship.core.request import Wire
from evalship.core.steps import Step
from evalship.core.steps import Usage as Usage


class Delta(Struct):
    """One event of a stream. Events that bring no text are emitted too, for `raw`."""

    text: str = ""
    tool_calls: list[Json] | None = None  # As in a Chat Completions chunk.
    wire: Wire = "chat"
    raw: bytes = b""  # The provider's own event, blank line included; empty if we made this one.
    reasoning: str = ""
    more: bool = False  # The next event has arrived already, so the two can share a write.
    answer: str | None = None  # `text` without its reasoning, where the provider's format tells.
    forwarded: bool = False  # Set by a receiver that only sends `raw` on, and so can take many.


Emit = Callable[[Delta], Awaitable[None]]


class Completion(Struct):
    """A provider's whole answer to one call, streamed or not."""

    message: Json  # A Chat Completions assistant message, whose `content` is text or null.
    outcome: Outcome = "ok"  # What the finish reason means.
    finish_reason: str = "stop"  # In the provider's own word.
    usage: Usage | None = None
    cost_usd: float | None = None
    temperature: float | None = None  # As sent.
    provider_request_id: str | None = None
    wire: Wire = "chat"
    raw: bytes = b""  # The provider's own body; empty after a stream.
    model: str = ""
    served_model: str | None = None  # The model that the reply names, such as a dated snapshot.
    tier: str | None = None  # The service tier or speed that the reply states, such as "flex".
    alias: str | None = None  # The name of `model` in the suite that asked it.

    @property
    def content(self) -> str:
        """All that the model wrote as its message, which may open with reasoning."""
        return self.message.get("content") or ""

    @property
    def text(self) -> str:
        """The answer."""
        if self.wire == "responses":
            return self.split()[1]
        return split_reasoning(self.message.get("content") or "")[1]

    def split(self) -> tuple[str, str]:
        """The reasoning in `content`, and the answer.

        It is worked out on reading, since the cache and the gateway need the reply as it came.
        """
        commentary, content = "", self.content
        if self.wire == "responses" and b'"commentary"' in self.raw:
            commentary, content = split_commentary(self.raw)
        reasoning, answer = split_reasoning(content)
        return commentary + reasoning, answer


class Verdict(Struct, omit_defaults=True, gc=False):
    """What one check or judge made of one output."""

    name: str
    passed: bool
    outcome: Outcome = "ok"
    reason: str = ""
    step: str | None = None  # The id of the step that it blames.
    fields: tuple[str, ...] = ()  # Wrong paths: in that step's arguments, or else in the answer.
    missing: tuple[Json, ...] = ()  # The calls that were expected and not made.
    wrapping: str = ""  # What is around a reply that would pass without it.
    extract: str = ""  # A pattern that takes it off, if the check can be given one.


class Attempt(Struct, omit_defaults=True):
    """One call to one model, one hit in the cache, or one model that was skipped."""

    model: str
    outcome: Outcome
    reason: str = ""
    start: float = 0.0  # Seconds after the request began.
    latency: float = 0.0
    cached: bool = False
    status: int | None = None
    retry_after: float | None = None
    finish_reason: str | None = None
    temperature: float | None = None
    usage: Usage | None = None
    cost_usd: float | None = None
    provider_request_id: str | None = None
    served_model: str | None = None
    alias: str | None = None  # The model's name in the suite's `models`.
    skipped: bool = False  # It was not called, since it kept failing with this outcome.


class Reply(Step):
    """How a request to a model ended. Its text and model are those of the last attempt.

    Example:
        reply = client.ask("When is my refund due?")
        print(reply.text, reply.model, reply.cost_usd)
    """

    text: str = ""
    route: str = "default"
    cache: Literal["hit", "semantic", "miss", "off"] = "off"
    matched: str | None = None  # The earlier question that a semantic hit matched.
    attempts: list[Attempt] = []
    verdicts: list[Verdict] = []  # Of the guards.
    first_word: float | None = None  # Seconds until a stream's first text reached the caller.
    completion: Completion | None = None
    cache_key: bytes | None = None
    version: str = ""  # Of the suite that answered.

    @property
    def request_id(self) -> str:
        return self.id

    @property
    def model(self) -> str:
        return self.name

    @property
    def alias(self) -> str | None:
        """The name of `model` in the suite's `models`, if it was asked by one."""
        return self.attempts[-1].alias if self.attempts else None

    @property
    def json(self) -> Any:
        """The text as JSON data, or None if it is not JSON."""
        try:
            return parse_json(self.text)
        except ValueError:
            return None

    @property
    def message(self) -> Json:
        """The assistant's turn, with all that its provider wants sent back in a conversation."""
        if self.completion is None:
            return {}
        message, answer = self.completion.message, self.completion.text
        return message if answer == self.completion.content else message | {"content": answer}

    @property
    def reasoning(self) -> str:
        """The reasoning that was split from the text. No check or guard has read it."""
        return self.completion.split()[0] if self.completion else ""

    @property
    def tool_calls(self) -> list[Json]:
        return self.completion.message.get("tool_calls") or [] if self.completion else []

    @property  # type: ignore[misc]
    def usage(self) -> Usage | None:  # type: ignore[override]
        return self.completion.usage if self.completion else None

    @property
    def served_model(self) -> str | None:
        """The model that answered, as its provider names it. `model` is the one that was asked."""
        return self.completion.served_model if self.completion else None

    @property
    def cached(self) -> bool:
        return self.cache in ("hit", "semantic")

    @property  # type: ignore[misc]
    def cost_usd(self) -> float | None:  # type: ignore[override]
        """What all attempts cost together, or None if that is unknown."""
        return total_cost(map(cost_of, self.attempts))

    def copy(self) -> Step:
        step = Step.copy(self)
        step.output = self.message or self.output
        return step

    def __repr__(self) -> str:
        return f"Reply(text={self.text!r}, model={self.model!r}, outcome={self.outcome!r})"


cost_of = attrgetter("cost_usd")


def total_cost(costs: Iterable[float | None]) -> float | None:
    """A sum that is unknown if any part is."""
    total = 0.0
    for cost in costs:
        if cost is None:
            return None
        total += cost
    return total
