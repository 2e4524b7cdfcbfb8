"""Carrying a provider's own fields through a caller, so that the gateway stores no conversation.

After a tool call, Claude wants its thinking back, Gemini its signature and DeepSeek its reasoning.
A caller in another API has no field for these, so they are packed into the opaque reasoning item
that it sends back anyway.

The AI SDK sends back only the ids of a reply's items. For it, the items are packed into one more
id, so that any replica can answer the next turn.
"""

from base64 import b64decode, b64encode
from collections.abc import Iterable
from typing import Any, TypeVar

import msgspec

from evalship.core.jsontext import Json, encode
from evalship.wires.bodies import decode
from evalship.wires.server import GatewayError

T = TypeVar("T")

_PREFIX = "evalship-1:"
_STANDARD_FIELDS = ("role", "content", "tool_calls", "id", "type", "function", "index")


def pack_state(message: Json) -> str:
    """The provider's own fields of a message that calls tools, or "" if it has none."""
    calls = enumerate(message.get("tool_calls") or ())
    state = {
        call["id"]: ({} if at else _provider_fields(message), _provider_fields(call))
        for at, call in calls
    }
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
                target.update(_provider_fields(fields))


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
                packed[id] = None  # Only once, or a small body could expand into a huge one.
            case _:
                restored.append(item)
    return restored


def _pack(data: Json) -> str:
    return _PREFIX + b64encode(encode(data)).decode()


def _unpack(text: str, shape: type[T]) -> T:
    try:
        return msgspec.convert(decode(b64decode(text.removeprefix(_PREFIX), validate=True)), shape)
    except ValueError:
        raise GatewayError("A reasoning item is damaged, or from a newer evalship.") from None


def _provider_fields(data: Json) -> Json:
    return {key: value for key, value in data.items() if value and key not in _STANDARD_FIELDS}
