"""What the gateway needs of an API, and what the APIs' `server` modules share."""

from base64 import b64decode, b64encode
from collections.abc import Callable, Container, Iterable
from re import Pattern
from typing import Any, Protocol, TypeVar

import msgspec
from msgspec import Struct

from evalship.core.jsontext import Json, encode
from evalship.core.reply import Delta, Reply
from evalship.core.request import Wire
from evalship.wires.bodies import Refusal, decode

# `auth` is about the gateway's key for the provider. A 401 would blame the caller's own.
# A provider, or a proxy in front of it, may name servers that no suite does.


T = TypeVar("T")

_PREFIX = "evalship-1:"
_PLAIN = ("role", "content", "tool_calls", "id", "type", "function", "index")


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


# Claude refuses the next turn without its thinking, Gemini without its signature and DeepSeek
# without its reasoning. So they travel in the opaque reasoning item that callers already send back.
#
# The AI SDK sends back only the ids of a reply's items. For it, the items travel inside one more
# id, so that any replica can answer the next turn.
def pack_state(message: Json) -> str:
    """The provider's own fields of a message that calls tools, or "" if it has none."""
    calls = enumerate(message.get("tool_calls") or ())
    state = {call["id"]: ({} if at else _own(message), _own(call)) for at, call in calls}
    return _pack(state) if any(map(any, state.values())) else ""


def is_state(value: object) -> bool:
    return isinstance(value, str) and value.startswith("evalship-")


def restore_state(messages: list[Json], packed: Iterable[str]) -> None:
    """Put the fields back on the calls that they came with."""
    state: dict[str, tuple[Json, Json]] = {}
    for text in packed:
        state |= _unpack(text, dict[str, tuple[Json, Json]])
    for message in messages:
        for call in message.get("tool_calls", ()):
            for target, fields in zip((message, call), state.get(call["id"], ()), strict=False):
                target.update(_own(fields))


def pack_items(items: list[Json]) -> str:
    """An id that holds these items of a Response."""
    return _pack({item["id"]: item for item in items})


def restore_items(input: list[Any]) -> list[Any]:
    """A request's input, with the packed items in place of the references to them."""
    packed: dict[str, Json | None] = {}
    for item in input:
        match item:
            case {"type": "item_reference", "id": str(id)} if is_state(id):
                packed |= {**_unpack(id, dict[str, Json]), id: None}
    restored = []
    for item in input:
        match item:
            case {"type": "item_reference", "id": str(id)} if id in packed:
                if packed[id]:
                    restored.append(packed[id])
                packed[id] = None  # Or a small body could repeat a large item without end.
            case _:
                restored.append(item)
    return restored


def _pack(data: Json) -> str:
    return _PREFIX + b64encode(encode(data)).decode()


def _unpack(text: str, shape: type[T]) -> T:
    try:
        return msgspec.convert(decode(b64decode(text.removeprefix(_PREFIX), validate=True)), shape)
    except ValueError:
        raise Refusal("A reasoning item is damaged, or from a newer evalship.") from None


def _own(data: Json) -> Json:
    return {key: value for key, value in data.items() if value and key not in _PLAIN}
