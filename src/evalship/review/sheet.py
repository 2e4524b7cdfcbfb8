"""`review --sheet`: the waiting items as a workbook, for an expert who has no terminal.

Only the id, verdict, expect and note are read back. The queue keeps the exact input and answer, so
a cell may show a shortened or tidied text.
"""

import re
from io import BytesIO
from math import ceil
from pathlib import Path
from typing import Any

from evalship.core.files import replacing
from evalship.core.jsontext import as_text
from evalship.review.queue import VERDICTS, Item, Queue
from evalship.review.verdicts import why_not_ok

WIDTHS = {"id": 15, "input": 55, "output": 55, "verdict": 10, "expect": 32, "note": 24}
_MAX_CELL = 16_000  # Excel takes 32,767 characters, and counts an emoji as two.

_LINE_HEIGHT, _MAX_LINES = 15, 27  # Excel's rows are at most 409 points high.
_WIDE = re.compile(r"[^\x00-\u2e7f]")
_CONTROL = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f]")


def shown(text: str) -> str:
    """A text as a cell holds it: control characters as their symbols, and both ends if long."""
    text = re.sub(r"\r\n?", "\n", text)
    if len(text) > _MAX_CELL:
        half = _MAX_CELL // 2
        text = f"{text[:half]}\n[{len(text) - _MAX_CELL:,} characters left out]\n{text[-half:]}"
    return _CONTROL.sub(lambda found: chr(0x2400 + ord(found[0])), text)


def shown_output(item: Item) -> str:
    calls = [f"tool call: {as_text(call.get('function', call))}" for call in item.tool_calls]
    return shown("\n".join(filter(None, [item.output, *calls])))


def write_sheet(queue: Queue, items: list[Item], path: Path) -> None:
    from xlsxwriter import Workbook

    made = BytesIO()
    with Workbook(made, {"in_memory": True}) as book:
        _write_items(book, queue, items)
        _write_instructions(book, queue)
    with replacing(path) as file:
        file.write(made.getbuffer())


def _write_items(book: Any, queue: Queue, items: list[Item]) -> None:
    # With the format "@", what the expert types stays text too: 007, 1/2 or =A1.
    text = {"num_format": "@", "text_wrap": True, "valign": "top"}
    ruled = text | {"border": 1, "border_color": "#D0D0D0"}
    plain, given = book.add_format(text), book.add_format(ruled)
    asked = book.add_format(ruled | {"bg_color": "#FFFBE6"})
    flagged = book.add_format(ruled | {"bg_color": "#FFD9B3"})
    header = book.add_format(ruled | {"bold": True, "bg_color": "#E4E8EE"})
    widths = WIDTHS | ({"context": 60} if any(item.context for item in items) else {})
    widths["output"] = min(widths["output"], 12 + max(len(shown_output(it)) for it in items))

    sheet = book.add_worksheet("Review")
    for column, (name, width) in enumerate(widths.items()):
        sheet.set_column(column, column, width, plain)
        sheet.write_string(0, column, name, header)
    for row, item in enumerate(items, 1):
        problem = why_not_ok(queue, item)
        cells = {0: item.id, 1: shown(item.asked), 2: shown_output(item)}
        if item.context:
            cells[6] = shown("\n\n".join(chunk.text for chunk in item.context))
        for column, cell in cells.items():
            sheet.write_string(row, column, cell, flagged if problem and column == 2 else given)
        for column in (3, 4, 5):
            sheet.write_blank(row, column, None, asked)
        if item.note:
            sheet.write_string(row, 5, shown(item.note), asked)
        if problem:
            comment = shown(f"This cannot be marked ok: {problem}")
            sheet.write_comment(row, 2, comment, {"x_scale": 2})
        _fit_row(sheet, row, [(cell, [*widths.values()][at]) for at, cell in cells.items()])

    last = len(items)
    choose = {"validate": "list", "error_message": "Choose from the list, or leave this blank."}
    sheet.data_validation(1, 3, last, 3, choose | {"source": list(VERDICTS)})
    if labels := queue.allowed_answers:
        # A list that is written out may have no commas, and only 255 characters.
        source = f"=Instructions!$D$2:$D${len(labels) + 1}"
        sheet.data_validation(1, 4, last, 4, choose | {"source": source, "error_type": "warning"})
    sheet.freeze_panes(1, 0)
    sheet.autofilter(0, 0, last, len(widths) - 1)
    sheet.set_selection(1, 3, 1, 3)
    _fit_page(sheet)
    sheet.repeat_rows(0)


def _fit_row(sheet: Any, row: int, cells: list[tuple[str, int]]) -> None:
    """Make a row as tall as its texts in their widths, which LibreOffice does not do itself."""
    lines = max(
        # Wrapping at words wastes part of each line, and CJK characters are twice as wide.
        sum(ceil(len(_WIDE.sub("xx", line)) / (0.9 * width)) or 1 for line in text.split("\n"))
        for text, width in cells
    )
    if lines > 1:
        sheet.set_row(row, _LINE_HEIGHT * min(lines, _MAX_LINES))


def _write_instructions(book: Any, queue: Queue) -> None:
    if labels := queue.allowed_answers:
        correct = 'Choose the right one under "expect".'
    elif any(
        "expect" in it.variables and "tool_calls" in it.kind.needs for it in queue.suite.checks
    ):
        calls = '[{"name": "refund", "arguments": {"order": "A-2"}}]'
        correct = f'Write the right tool calls under "expect", as in {calls}, or [] for none.'
    elif queue.needs_expect:
        correct = 'Write the whole right answer under "expect".'
    else:
        correct = 'Say why under "note".'
    steps = {
        "What to do": (
            'Each row of the Review sheet has a request ("input") and the answer that it got '
            '("output"). Choose a "verdict" for it, and write only in the yellow columns.'
        ),
        "ok": "The answer is right as it is.",
        "wrong": f"The answer is wrong. {correct}",
        "drop": "The request is not worth testing: it is unclear, spam or off topic.",
        "Not sure?": 'Leave the verdict blank. You can write a "note" on any row.',
        "Orange cells": "This answer cannot be marked ok. Point at the cell to see why.",
        "[email]": "Private details are hidden like this. Leave them out of what you write.",
        "Long texts": "Double-click a cell to read on. A very long text lacks its middle.",
        "When you stop": (
            "Save the file and send it back, finished or not. You may sort and filter the rows, "
            'and add columns. Keep the "id" column.'
        ),
    }
    wrapped = {"text_wrap": True, "valign": "top", "num_format": "@"}
    plain, bold = book.add_format(wrapped), book.add_format(wrapped | {"bold": True})
    sheet = book.add_worksheet("Instructions")
    for column, width in enumerate((16, 80, 3, 36)):
        sheet.set_column(column, column, width)
    for row, (title, step) in enumerate(steps.items()):
        sheet.write_string(row, 0, title, bold)
        sheet.write_string(row, 1, step, plain)
        _fit_row(sheet, row, [(step, 80)])
    for row, label in enumerate(labels and ["Allowed answers", *labels]):
        sheet.write_string(row, 3, label, None if row else bold)
    sheet.hide_gridlines(2)
    _fit_page(sheet)


def _fit_page(sheet: Any) -> None:
    sheet.set_landscape()
    sheet.fit_to_pages(1, 0)
