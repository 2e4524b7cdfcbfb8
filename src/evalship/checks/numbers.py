"""Numbers as people and models write them, and the checks that compare one."""

import re
from collections import deque
from collections.abc import Callable, Iterator
from decimal import Context, Decimal
from typing import Any

from evalship.checks.subject import Subject, Test
from evalship.checks.text import words
from evalship.checks.values import shown, some, texts
from evalship.core.errors import UsageError
from evalship.core.jsontext import as_text

_NUMBER = re.compile(
    r"""
    (?P<minus> (?<![\w)%-]) [-−–] [$€£¥₹]? )?   # Not the hyphen in 3-5 or COVID-19.
    (?P<digits>
        (?: \d{1,3} (?: [ \u00a0\u202f'’] \d{3} (?!\d) )+ | \d+ | (?<![\w.]) \.\d+ )
        (?: [.,] \d+ )*
    )
    (?: (?P<exponent> [eE] [-+]? \d{1,3} ) (?!\w) | / (?P<divisor> \d+ ) (?! [\d/] | [.,]\d ) )?
    """,
    re.VERBOSE,
)
_LATEX_FRACTION = re.compile(r"\\[dt]?frac\{(-?\d+)\}\{(\d+)\}")
_GROUP_MARKS = str.maketrans("", "", " \u00a0\u202f'’")
_COMMA_GROUPS = re.compile(r"(?!0)\d{1,3}(?:,\d\d)*(?:,\d{3})+(?:\.\d+)?")
_POINT_GROUPS = re.compile(r"(?!0)\d{1,3}(?:\.\d{3})+(?:,\d+|\.\d{3})")
_ARITHMETIC = Context(traps=[])


def _numbers(text: str) -> Iterator[re.Match[str]]:
    return _NUMBER.finditer(_LATEX_FRACTION.sub(r"\1/\2", text) if "frac" in text else text)


def last_number(text: str) -> Decimal | None:
    found = deque(_numbers(text), maxlen=1)
    return _value(found[0]) if found else None


def _value(match: re.Match[str], in_list: bool = True) -> Decimal | None:
    digits, sign = match["digits"].translate(_GROUP_MARKS), "-" if match["minus"] else ""
    if _COMMA_GROUPS.fullmatch(digits):
        digits = digits.replace(",", "")
    elif _POINT_GROUPS.fullmatch(digits):
        digits = digits.replace(".", "").replace(",", ".")
    elif digits.count(",") == 1 and "." not in digits:
        digits = digits.replace(",", ".")
    elif in_list and "," in digits:  # A list, such as 1,2,3.
        digits, sign = digits.rpartition(",")[2], ""
    if "," in digits or digits.count(".") > 1:  # A version or a date.
        return None
    value = Decimal(sign + digits + (match["exponent"] or ""))
    if match["divisor"]:
        value = _ARITHMETIC.divide(value, Decimal(match["divisor"]))
    return value if value.is_finite() else None


def written_number(text: str) -> Decimal:
    """The one number that a user wrote, alone or on the last line of a worked solution."""
    found = list(_numbers(text.strip().rpartition("\n")[2]))
    value = _value(found[0], in_list=False) if len(found) == 1 else None
    if value is None:
        raise UsageError(f"is {shown(text)}, which is not one number. Write it as in 1200.50.")
    return value


def number(argument: Any, within: float | str = 0) -> Test:
    wanted = [written_number(text) for text in texts(argument)]
    margin = written_number(str(within)) if within else Decimal(0)
    is_share = str(within).rstrip().endswith("%")

    def near(got: Decimal, right: Decimal) -> bool:
        allowed = abs(right) * margin / 100 if is_share else margin
        return got == right or _ARITHMETIC.abs(_ARITHMETIC.subtract(got, right)) <= allowed

    def test(value: Any, _: Subject) -> str | None:
        got = None if isinstance(value, dict | list) else last_number(as_text(value))
        if got is not None and any(near(got, right) for right in wanted):
            return None
        expected = some([str(right) for right in wanted], between=" or ")
        found = "no number" if got is None else shown(str(got), 30).strip('"')
        return f"expected {expected}{f' ± {within}' if within else ''}, got {found}"

    return test


def at_most(measure: Callable[[Any, Subject], float | None], unit: str) -> Callable[[Any], Test]:
    """A check that a measure stays within its argument."""

    def make(argument: Any) -> Test:
        text = as_text(argument).strip()
        if not _NUMBER.fullmatch(text.removeprefix("$")) or written_number(text) < 0:
            raise UsageError(f"is {shown(argument)}. Give a plain number of {unit}.")
        limit = float(written_number(text))

        def test(value: Any, subject: Subject) -> str | None:
            amount = measure(value, subject)
            if amount is None:
                return "the cost is unknown: give the model a `price`"
            if amount <= limit:
                return None
            return f"{amount:,.9g} {unit.removesuffix('s' * (amount == 1))}, limit {limit:,.9g}"

        return test

    return make


max_words = at_most(lambda value, _: sum(map(len, words(as_text(value)))), "words")
max_chars = at_most(lambda value, _: len(as_text(value)), "characters")
max_latency = at_most(lambda _, subject: round(subject.latency, 4), "seconds")
max_cost = at_most(lambda _, subject: subject.cost_usd, "USD")
