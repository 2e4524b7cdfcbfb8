"""A run's block as a page draws it: the rows that matter, and the others folded between them."""

from collections.abc import Iterator
from itertools import groupby
from typing import Any

from msgspec import Struct

from evalship.core.jsontext import as_text, encode
from evalship.reports.marks import Pieces, clipped
from evalship.reports.timeline import Timeline, TimelineRow, left_out

MOST_ROWS = 150
ROW_CHARS = 2000  # Of each text, argument list and result.
_TONES = {"": "", "failed": "warn", "wrong": "bad"}
_SHORT = 100  # A longer result is folded, unless its row is marked.


class StepRow(Struct):
    row: TimelineRow
    tone: str  # A class in page.css.
    text: Pieces
    result: Pieces
    opening: str  # Of a result that is folded.


class Fold(Struct):
    label: str  # Blank for rows that are in view.
    rows: list[StepRow | str]  # A string counts the rows that the page does not keep.


def folds(block: Timeline, in_view: int) -> list[Fold]:
    """All the rows that a page keeps, with `in_view` of them unfolded."""
    visible = set(block.kept(in_view))
    groups = groupby(block.shown(MOST_ROWS), lambda item: item[0] in visible)
    parts = [(is_visible, list(items)) for is_visible, items in groups]
    ends = [items[0][0] for _, items in parts[1:]] + [len(block.rows)]
    found = []
    for (is_visible, items), end in zip(parts, ends, strict=True):
        rows = [row if isinstance(row, str) else _drawn(row) for _, row in items]
        # A fold would take as much room as one row, and a count alone has nothing to unfold.
        is_folded = not is_visible and len(rows) > 1
        found.append(Fold(left_out(block.rows[items[0][0] : end]) if is_folded else "", rows))
    return found


def _drawn(row: TimelineRow) -> StepRow:
    text, result = row.text, row.result
    pieces = clipped(text, ROW_CHARS)
    if row.fields and row.role == "tool" and len(text) <= ROW_CHARS:
        arguments = _marked(row.step.input, "", set(row.fields))
        pieces = [("same", f"{row.step.name}("), *arguments, ("same", ")")]
    opening = result[: 2 * _SHORT] if len(result) > _SHORT and not row.mark else ""
    return StepRow(
        row, _TONES[row.mark], pieces, clipped(result, ROW_CHARS) * bool(result), opening
    )


def _marked(value: Any, path: str, wrong: set[str]) -> Iterator[Any]:
    """JSON in pieces, with the values at the wrong paths marked."""
    holds_one = path not in wrong and any(one.startswith(path) for one in wrong)
    if holds_one and isinstance(value, dict):
        yield "same", "{"
        for at, (key, item) in enumerate(value.items()):
            yield "same", f"{', ' * bool(at)}{encode(key).decode()}: "
            yield from _marked(item, f"{path}.{key}" if path else key, wrong)
        yield "same", "}"
    elif holds_one and isinstance(value, list):
        yield "same", "["
        for at, item in enumerate(value):
            yield "same", ", " * bool(at)
            yield from _marked(item, f"{path}[{at}]", wrong)
        yield "same", "]"
    else:
        yield "differs" if path in wrong else "same", as_text([value])[1:-1]
