"""How deep users' data may nest. Much that reads it is recursive."""

from typing import Any

from evalship.core.errors import UsageError

MAX_DEPTH = 100
TOO_DEEP = f"this is nested over {MAX_DEPTH} levels deep. Flatten it."

_NESTS = (dict, list, tuple)


def require_shallow(value: object, where: str = "") -> None:
    """For data from Python, which no parser has bounded."""
    if is_too_deep(value):
        raise UsageError(TOO_DEEP, where)


def is_too_deep(value: object) -> bool:
    """Also true of data that holds itself."""
    level: list[Any] = [value] if isinstance(value, _NESTS) else []
    for _ in range(MAX_DEPTH):
        if not level:
            return False
        inner = (item.values() if isinstance(item, dict) else item for item in level)
        # By identity, or an object that is there twice would double each level.
        found = {id(item): item for items in inner for item in items if isinstance(item, _NESTS)}
        level = list(found.values())
    return bool(level)
