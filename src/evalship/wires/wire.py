"""What a provider's API must offer, and what its translations share."""

from collections.abc import Callable, Mapping
from functools import cache
from importlib import import_module
from typing import Protocol, cast

from evalship.core.errors import CallFailed
from evalship.core.jsontext import Json
from evalship.core.messages import indexed_calls
from evalship.core.outcomes import Outcome
from evalship.core.reply import Completion, Delta
from evalship.core.request import Wire
from evalship.wires.errors import broken
from evalship.wires.sse import Event

# What reading JSON of the wrong shape raises. The caller knows whose fault it is.
MISSHAPEN = (ValueError, LookupError, TypeError, AttributeError, RecursionError, OverflowError)


_MODULES = {
    "chat": "chat.client",
    "responses": "responses.client",
    "messages": "messages.client",
    "gemini": "gemini",
    "embeddings": "embeddings",
}


class Reader(Protocol):
    """Gathers one stream."""

    finished: bool  # The model said why it stopped, so the reply is whole.
    closed: bool  # No more events will come.

    def feed(self, event: Event) -> Delta: ...

    def result(self) -> Completion: ...


class Format(Protocol):
    Stream: Callable[[], Reader]

    def path(self, model: str, streams: bool) -> str: ...

    def translate(self, body: Json, model: str, streams: bool) -> Json: ...

    def parse(self, raw: bytes) -> Completion: ...


@cache
def load(wire: Wire) -> Format:
    return cast(Format, import_module(f"evalship.wires.{_MODULES[wire]}"))


def meaning(reason: str | None, known: Mapping[str, Outcome]) -> Outcome:
    """The outcome of a finish reason. Providers keep adding them, and a new one is no success."""
    if reason is None or reason not in known:
        said = f'the finish reason "{reason}"' if reason else "no finish reason"
        raise broken(f"the reply has {said}, so it may not be whole.")
    return known[reason]


def cannot(feature: str, target: str) -> CallFailed:
    """The refusal of what a format has no place for. Dropping it would test another request."""
    return CallFailed("bad_request", f"{feature} cannot be sent to {target}.")


def as_delta(completion: Completion) -> Delta:
    """A whole reply as the only event of a stream."""
    calls = indexed_calls(completion.message.get("tool_calls") or ())
    return Delta(completion.content, calls or None, answer=completion.text)
