"""Reading the values that checks compare with, and showing them in a reason."""

import re
from typing import Any

from evalship.core.errors import UsageError
from evalship.core.jsontext import as_text, parse_json, parse_list
from evalship.core.secrets import scrub


class Fails(Exception):
    """The reply fails, for the reason given, before there is anything to compare."""


class NotJson(Fails):
    """A check needs JSON, and the reply is something else."""


class Excerpt(str):
    """A part of the reply that is still text, where what `at` selects is data."""


def reply_json(value: Any) -> Any:
    """A reply as data. A part that `at` selected is data already."""
    if not isinstance(value, str):
        return value
    try:
        return parse_json(value)
    except ValueError as error:
        cause = str(error).removeprefix("JSON is malformed: ")
        raise NotJson(f"not valid JSON: {cause}") from None


def cell_json(value: Any) -> Any:
    """A list or mapping, also where a table's cell holds it as JSON or as pandas writes it."""
    if isinstance(value, str):
        opening = value.lstrip()[:1]
        if opening == "[" and (items := parse_list(value)) is not None:
            value = items
        elif opening == "{" and (items := parse_list(f"[{value}]")) and len(items) == 1:
            value = items[0] if isinstance(items[0], dict) else value
    if value is None or isinstance(value, str | int | float):
        return value
    return parse_json(as_text(value))  # From Python it may be a tuple, a dataclass or a date.


def listed(value: Any, *, names: bool = False) -> list[Any]:
    """One value or several, as a list. Blank text would match anything, so it is refused.

    A cell may hold several `names` with commas or semicolons between them.
    """
    value = cell_json(value)
    if names and isinstance(value, str) and value.strip()[:1] not in ("", "[", "{"):
        value = [name for name in re.split(r"[,;\n]", value) if name.strip()] or ""
    items = value if isinstance(value, list) else [value]
    if any(item is None or (isinstance(item, str) and not item.strip()) for item in items):
        raise UsageError(f"{'has a blank item' if items is value else 'is blank'}. Fill it in.")
    return items


def texts(value: Any, *, names: bool = False, may_be_empty: bool = False) -> list[str]:
    items = listed(value, names=names)
    if not items and not may_be_empty:
        raise UsageError("is an empty list. Fill it in.")
    if any(isinstance(item, dict | list) for item in items):
        raise UsageError(f"is {shown(value)}. Give text, or a list of texts.")
    return [as_text(item) for item in items]


def shown(value: Any, width: int = 60) -> str:
    """A value on one short line. Keys are masked first, since half of one would go unnoticed."""
    if isinstance(value, str):
        value = scrub(value)[: width + 1].encode(errors="replace").decode()
    text = scrub(as_text([value])[1:-1])
    return text if len(text) <= width + 2 else text[:width] + "…"


def some(items: list[str], most: int = 3, between: str = ", ") -> str:
    more = f" and {len(items) - most:,} more" if len(items) > most else ""
    return between.join(items[:most]) + more
