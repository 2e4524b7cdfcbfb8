"""Where two pieces of JSON differ, field by field."""

from collections.abc import Callable, Iterator
from itertools import zip_longest
from typing import Any, NamedTuple

from evalship.checks.values import shown, some

ABSENT: Any = object()


class Difference(NamedTuple):
    path: str  # As in `items[0].price`; blank for the whole value.
    expected: Any  # Either side may be ABSENT.
    got: Any

    def __str__(self) -> str:
        if self.got is ABSENT:
            what = f"missing, expected {shown(self.expected, 40)}"
        elif self.expected is ABSENT:
            what = f"not expected, got {shown(self.got, 40)}"
        else:
            what = f"expected {shown(self.expected, 40)}, got {shown(self.got, 40)}"
        return f"{self.path[:80]}: {what}" if self.path else what


def differences(
    expected: Any,
    got: Any,
    *,
    prepare: Callable[[str], str] = str,
    extra_keys: bool = False,
    path: str = "",
) -> Iterator[Difference]:
    """Texts are compared after `prepare`. With `extra_keys`, `got` may have more fields."""
    if isinstance(expected, dict) and isinstance(got, dict):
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
        yield from differences(left, right, prepare=prepare, extra_keys=extra_keys, path=place)


def summarise(found: Iterator[Difference]) -> str:
    """The first few differences on one line, or blank if there are none."""
    return some([str(difference) for difference in found], between="; ")
