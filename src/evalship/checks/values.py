"""The values that checks compare: reading them, showing them, and where two of them differ."""

import re
from collections.abc import Callable, Iterable, Iterator
from itertools import zip_longest
from typing import Any, NamedTuple, Self

from evalship.core.errors import UsageError
from evalship.core.jsontext import Json, as_text, is_blank, parse_json, parse_list
from evalship.core.secrets import scrub
from evalship.core.transcript import Transcript

ABSENT: Any = object()
MOST_MARKED = 50  # Of the fields or the missing calls that one verdict keeps.

# Takes the reply, or the part that `at` and `extract` select. Returns why it fails, or None.
Test = Callable[[Any, Transcript], str | None]


class Reason(str):
    """Why a test fails, with what a report should mark. The attributes are those of `Verdict`."""

    step: str | None
    fields: tuple[str, ...]
    missing: tuple[Json, ...]

    def __new__(
        cls,
        text: str,
        step: str | None = None,
        fields: tuple[str, ...] = (),
        missing: tuple[Json, ...] = (),
    ) -> Self:
        reason = super().__new__(cls, text)
        reason.step, reason.fields, reason.missing = step, fields, missing
        return reason


class CheckFailed(Exception):
    """The reply fails because the value to compare cannot be found in it. The message says why."""


class NotJson(CheckFailed):
    """A check needs JSON, and the reply is something else."""


class Excerpt(str):
    """Text that `extract` selected. Unlike a string from `at`, it has not been parsed as JSON."""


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
    """A value as JSON data. A list or mapping written in a table's cell is parsed."""
    if isinstance(value, str):
        opening = value.lstrip()[:1]
        if opening == "[" and (items := parse_list(value)) is not None:
            value = items
        elif opening == "{" and (items := parse_list(f"[{value}]")) and len(items) == 1:
            value = items[0] if isinstance(items[0], dict) else value
    if value is None or isinstance(value, str | int | float):
        return value
    return parse_json(as_text(value))  # From Python it may be a tuple, a dataclass or a date.


def as_list(value: Any, *, names: bool = False) -> list[Any]:
    """One value or several, as a list. Blank text would match anything, so it is refused.

    With `names`, text is split at commas, semicolons and line ends.
    """
    value = cell_json(value)
    if names and isinstance(value, str) and value.strip()[:1] not in ("", "[", "{"):
        value = [name for name in re.split(r"[,;\n]", value) if name.strip()] or ""
    items = value if isinstance(value, list) else [value]
    if any(map(is_blank, items)):
        raise UsageError(f"{'has a blank item' if items is value else 'is blank'}. Fill it in.")
    return items


def as_texts(value: Any, *, names: bool = False, may_be_empty: bool = False) -> list[str]:
    items = as_list(value, names=names)
    if not items and not may_be_empty:
        raise UsageError("is an empty list. Fill it in.")
    if any(isinstance(item, dict | list) for item in items):
        raise UsageError(f"is {preview(value)}. Give text, or a list of texts.")
    return [as_text(item) for item in items]


def preview(value: Any, width: int = 60) -> str:
    """A value on one short line. API keys are masked first, since a cut one would be missed."""
    if isinstance(value, str):
        value = scrub(value)[: width + 1].encode(errors="replace").decode()
    text = scrub(as_text([value])[1:-1])
    return text if len(text) <= width + 2 else text[:width] + "…"


def join_first(items: list[str], most: int = 3, between: str = ", ") -> str:
    more = f" and {len(items) - most:,} more" if len(items) > most else ""
    return between.join(items[:most]) + more


class Difference(NamedTuple):
    path: str  # As in `items[0].price`; blank for the whole value.
    expected: Any  # Either side may be ABSENT.
    got: Any

    def __str__(self) -> str:
        if self.got is ABSENT:
            what = f"missing, expected {preview(self.expected, 40)}"
        elif self.expected is ABSENT:
            what = f"not expected, got {preview(self.got, 40)}"
        else:
            what = f"expected {preview(self.expected, 40)}, got {preview(self.got, 40)}"
        return f"{self.path[:80]}: {what}" if self.path else what


def differences(
    expected: Any,
    got: Any,
    *,
    prepare: Callable[[str], str] = str,
    extra_keys: bool = False,
    keeps_empty: bool = False,
    path: str = "",
) -> Iterator[Difference]:
    """Texts are compared after `prepare`. With `extra_keys`, `got` may have more fields.

    With `keeps_empty` too, it may have none where an empty mapping is expected.
    """
    if isinstance(expected, dict) and isinstance(got, dict) and (expected or not keeps_empty):
        parts = [
            (f"{path}.{key}" if path else str(key), expected.get(key, ABSENT), got.get(key, ABSENT))
            for key in (expected if extra_keys else expected | got)
        ]
    elif isinstance(expected, list) and isinstance(got, list):
        pairs = zip_longest(expected, got, fillvalue=ABSENT)
        parts = [(f"{path}[{index}]", left, right) for index, (left, right) in enumerate(pairs)]
    else:
        if isinstance(expected, str) and isinstance(got, str):
            same = prepare(expected) == prepare(got)
        else:  # To Python, True is 1.
            same = expected == got and isinstance(expected, bool) == isinstance(got, bool)
        if not same:
            yield Difference(path, expected, got)
        return
    for place, left, right in parts:
        yield from differences(
            left, right, prepare=prepare, extra_keys=extra_keys, keeps_empty=keeps_empty, path=place
        )


def summarise(found: Iterable[Difference]) -> Reason:
    """The first few differences on one line, or blank if there are none."""
    found = list(found)
    text = join_first([str(difference) for difference in found], between="; ")
    paths = (scrub(difference.path) for difference in found[:MOST_MARKED])
    return Reason(text, fields=tuple(filter(None, paths)))
