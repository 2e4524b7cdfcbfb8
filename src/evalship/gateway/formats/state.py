"""What a provider wants back with a tool's result, carried through an API that has no field for it.

Claude refuses the next turn without its thinking, Gemini without its signature and DeepSeek
without its reasoning. So they travel in the opaque reasoning item that callers already send back.
"""

from base64 import b64decode, b64encode
from collections.abc import Iterable

import msgspec

from evalship.core.jsontext import encode
from evalship.core.request import Json
from evalship.gateway.bodies import decode
from evalship.gateway.refusals import Refusal

_PREFIX = "evalship-1:"
_PLAIN = ("role", "content", "tool_calls", "id", "type", "function", "index")


def pack_state(message: Json) -> str:
    """The provider's own fields of a message that calls tools, or "" if it has none."""
    calls = enumerate(message.get("tool_calls") or ())
    state = {call["id"]: ({} if at else _own(message), _own(call)) for at, call in calls}
    return _PREFIX + b64encode(encode(state)).decode() if any(map(any, state.values())) else ""


def is_state(value: object) -> bool:
    return isinstance(value, str) and value.startswith("evalship-")


def restore_state(messages: list[Json], packed: Iterable[str]) -> None:
    """Put the fields back on the calls that they came with."""
    state: dict[str, tuple[Json, Json]] = {}
    for text in packed:
        try:
            data = decode(b64decode(text.removeprefix(_PREFIX), validate=True))
            state |= msgspec.convert(data, dict[str, tuple[Json, Json]])
        except ValueError:
            raise Refusal("A reasoning item is damaged, or from a newer evalship.") from None
    for message in messages:
        for call in message.get("tool_calls", ()):
            for target, fields in zip((message, call), state.get(call["id"], ()), strict=False):
                target.update(_own(fields))


def _own(data: Json) -> Json:
    return {key: value for key, value in data.items() if value and key not in _PLAIN}
