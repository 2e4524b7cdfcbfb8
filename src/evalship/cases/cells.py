"""Lists and objects that are written as text, as they must be in a table's cell."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

from evalship.core.documents import Document, as_setting, is_too_deep
from evalship.core.errors import UsageError
from evalship.core.jsontext import parse_json, parse_list

LIST_START = re.compile(r"""\s*\[\s*(?:["'{]|\]\s*$)""")
_DATA = re.compile(r"""\s*(\[\s*)?\{\s*["']""")


def cell_data(value: Any) -> Any:
    """Parse an object or a list of objects, as JSON or pandas writes it. Other values are kept."""
    if isinstance(value, str) and _DATA.match(value):
        found = parse_list(f"[{value}]")
        if found is None and "}\n {" in value:  # NumPy puts no commas between objects.
            found = parse_list("[" + value.replace("}\n {", "}, {") + "]")
        if found and len(found) == 1 and not is_too_deep(found):
            return found[0]
    return value


def cell_list(text: str) -> list[Any]:
    if (items := parse_list(text)) is None:
        raise UsageError(
            f'a cell starts like a list, {text[:30]!r}, but is not one. Write it as ["a", "b"].'
        )
    return items


def cell_checks(value: Any) -> tuple[Any, ...]:
    """The `checks` of a case or a turn: a list, one check, or the text of either."""
    checks = _checks_in_cell(value) if value and isinstance(value, str) else value or ()
    return tuple(checks) if isinstance(checks, list | tuple) else (checks,)


@lru_cache(maxsize=256)
def _checks_in_cell(text: str) -> Any:
    """Checks as a suite writes them, or names between commas."""
    if re.fullmatch(r"[\w\s,;|]*", text):
        return re.findall(r"\w+", text)
    try:
        return as_setting(Document(text, Path()).root, "checks") or ()
    except UsageError as error:
        raise UsageError(f"in `checks`, {error.message}") from None


def dig(value: Any, path: Sequence[str]) -> Any:
    """What a dotted path leads to, or None. In a list, -1 is the last item."""
    for key in path:
        if isinstance(value := cell_data(value), str):
            with suppress(ValueError):
                value = parse_json(value)
        if isinstance(value, list):
            value = {str(index): value[index] for index in range(-len(value), len(value))}
        value = value.get(key) if isinstance(value, Mapping) else None
    return value
