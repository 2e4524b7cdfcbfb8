"""What the gateway needs of an API, and the parts that their translations share."""

from collections.abc import Callable, Container
from re import Pattern
from typing import Any, Protocol

from msgspec import Struct

from evalship.core.jsontext import encode
from evalship.core.reply import Delta, Reply
from evalship.core.request import Json, Wire
from evalship.gateway.refusals import Refusal


class Events(Protocol):
    """One reply's event stream. Each method returns the bytes to send."""

    closing: Pattern[bytes]  # Finds the provider's events that tell a caller that all went well.
    ending: bytes  # Follows the provider's own last event.

    def forward(self, raw: bytes) -> bytes:
        """One of the provider's own events."""

    def delta(self, delta: Delta) -> bytes:
        """A piece of a reply that came in another format."""

    def finish(self, whole: Json) -> bytes:
        """All of the whole reply that `delta` has not sent. Alone, it replays a stored reply."""

    def fail(self, refusal: Refusal) -> bytes:
        """The last event of a stream that failed."""


class Format(Struct, frozen=True):
    wire: Wire
    to_chat: Callable[[Json, "Lost"], Json]
    render: Callable[[Reply], Json]
    events: Callable[[Reply, Json], Events]  # The second argument is `stream_options`.
    error: Callable[[Refusal], Json]


class Lost(list[str]):
    """The features of a request that Chat JSON cannot carry. Malformed parts count as such."""

    def kind(self, what: str, item: object) -> None:
        kind = item.get("type") if isinstance(item, dict) else None
        self.append(f'{what} of type "{kind}"' if isinstance(kind, str) else f"a malformed {what}")

    def fields(self, data: Json, known: Container[str], prefix: str = "") -> None:
        self.extend(f"`{prefix}{key}`" for key in data if key not in known and data[key])


def picked(data: Json, *keys: str) -> Json:
    return {key: data[key] for key in keys if data.get(key) is not None}


def simplest(parts: list[Json]) -> str | list[Json]:
    """Content as plain text where it can be, since many servers take nothing else."""
    if all(part["type"] == "text" for part in parts):
        return "\n\n".join(part["text"] for part in parts)
    return parts


def named_event(kind: str, **fields: Any) -> bytes:
    return b"event: %b\ndata: %b\n\n" % (kind.encode(), encode({"type": kind, **fields}))
