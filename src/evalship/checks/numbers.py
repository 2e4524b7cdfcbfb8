"""The checks that compare a number: `number`, and the limits on length, latency and cost."""

from collections.abc import Callable
from decimal import Decimal
from typing import Any

from evalship.checks.amounts import ARITHMETIC, Amount, last_amount, only_amount
from evalship.checks.text import count_words
from evalship.checks.values import CheckFailed, Test, as_texts, join_first, preview
from evalship.core.errors import UsageError
from evalship.core.jsontext import as_text
from evalship.core.transcript import Transcript


def _expected_amount(text: str) -> Amount:
    """The one number that a user wrote, alone or on the last line of a worked solution."""
    amount = only_amount(text.strip().rpartition("\n")[2])
    if amount is None:
        raise UsageError(f"is {preview(text)}, which is not one number. Write it as in 1200.50.")
    return amount


def number(argument: Any, within: float | str = 0) -> Test:
    wanted = [_expected_amount(text) for text in as_texts(argument)]
    margin = _expected_amount(str(within)).figure if within else Decimal(0)
    is_share = str(within).rstrip().endswith("%")

    def matches(got: Amount, right: Amount) -> bool:
        allowed = abs(right.figure) * margin / 100 if is_share else margin

        def near(figure: Decimal) -> bool:
            return ARITHMETIC.abs(ARITHMETIC.subtract(figure, right.figure)) <= allowed

        if got.scale == right.scale:
            return near(got.figure)
        # The question often sets the unit, so "$4,120 million" is right for 4120.
        if 1 in (got.scale, right.scale) and near(got.figure):
            return True
        # A margin as large as the answer means percentage points: 40% is not within 0.5 of 0.
        if got.scale < 1 and allowed >= abs(right.figure):
            return False
        return near(ARITHMETIC.divide(got.value, right.scale))

    def test(value: Any, _: Transcript) -> str | None:
        try:
            got = last_amount("" if isinstance(value, dict | list) else as_text(value))
        except CheckFailed as error:
            found = str(error)
        else:
            if any(matches(got, right) for right in wanted):
                return None
            found = preview(str(got), 30).strip('"')
        expected = join_first([str(right) for right in wanted], between=" or ")
        return f"expected {expected}{f' ± {within}' if within else ''}, got {found}"

    return test


def limit_of(argument: Any, unit: str) -> float:
    """The argument of a check such as `max_words`."""
    text = as_text(argument).strip()
    written = only_amount(text) if text[-1:].isdecimal() else None
    if written is None or written.figure < 0 or text[0] not in "$.0123456789":
        raise UsageError(f"is {preview(argument)}. Give a plain number of {unit}.")
    return float(written.figure)


def _at_most(
    measure: Callable[[Any, Transcript], float | None], unit: str
) -> Callable[[Any], Test]:
    """A check that a measure stays within its argument."""

    def make(argument: Any) -> Test:
        limit = limit_of(argument, unit)

        def test(value: Any, transcript: Transcript) -> str | None:
            amount = measure(value, transcript)
            if amount is None:
                return "the cost is unknown: give the model a `price`"
            if amount <= limit:
                return None
            return f"{amount:,.9g} {unit.removesuffix('s' * (amount == 1))}, limit {limit:,.9g}"

        return test

    return make


max_words = _at_most(lambda value, _: count_words(as_text(value)), "words")
max_chars = _at_most(lambda value, _: len(as_text(value)), "characters")
max_latency = _at_most(lambda _, transcript: round(transcript.latency, 4), "seconds")
max_cost = _at_most(lambda _, transcript: transcript.cost_usd, "USD")
