"""How deep users' data may nest. Much that reads it is recursive."""

from typing import Any

MAX_DEPTH = 100
TOO_DEEP = f"this is nested over {MAX_DEPTH} levels deep. Flatten it."

_NESTS = (dict, list, tuple)


def is_too_deep(value: Any) -> bool:
    """Also true of data that holds itself."""
    level = [value] if isinstance(value, _NESTS) else []
    for _ in range(MAX_DEPTH):
        if not level:
            return False
        inner = (item.values() if isinstance(item, dict) else item for item in level)
        # By identity, or an object that is there twice would double each level.
        found = {id(item): item for items in inner for item in items if isinstance(item, _NESTS)}
        level = list(found.values())
    return bool(level)
