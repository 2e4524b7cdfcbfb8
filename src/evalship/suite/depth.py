"""How deep users' data may nest. Much that reads it is recursive."""

from evalship.core.errors import UsageError

MAX_DEPTH = 100
TOO_DEEP = f"this is nested over {MAX_DEPTH} levels deep. Flatten it."

_NESTS = (dict, list, tuple)


def require_shallow(value: object, where: str = "") -> None:
    """For data from Python, which no parser has bounded."""
    if is_too_deep(value):
        raise UsageError(TOO_DEEP, where)


def is_too_deep(value: object, room: int = MAX_DEPTH) -> bool:
    """Also true of data that holds itself."""
    if not isinstance(value, _NESTS):
        return False
    if not room:
        return True
    for item in value.values() if isinstance(value, dict) else value:
        if type(item) is not str and is_too_deep(item, room - 1):
            return True
    return False
