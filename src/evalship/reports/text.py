"""Escaping, clipping, colours and columns.

Whatever users or models wrote must go through `line` or `harmless` before it is printed.
"""

import os
import re
import shutil
import sys
from collections.abc import Callable, Sequence
from typing import Literal
from unicodedata import east_asian_width

from evalship.core.jsontext import as_text
from evalship.core.messages import is_chat, last_user_text

Tone = Literal["plain", "good", "bad", "warn", "even", "muted"]
Paint = Callable[[str, Tone], str]

# Control characters, line separators, the marks that reverse text, and what XML cannot hold.
_UNSAFE = re.compile(
    "[\0-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]"
)
_PAINT = re.compile("\x1b\\[\\d+m")
_STYLES = {"bold": 1, "dim": 2, "red": 31, "green": 32, "yellow": 33}


def visible(text: str) -> str:
    """Text with its control characters as escapes. Line breaks and tabs stay."""
    return _UNSAFE.sub(lambda found: ascii(found[0])[1:-1], text.replace("\r\n", "\n"))


def harmless(text: str) -> str:
    """Text with no terminal escape codes, and nothing that a CI log would take as a command."""
    text = visible(text)
    if "::" in text:
        text = re.sub(r"(?m)^([^\S\n]*):(?=:)", "\\1: ", text)
    return text.replace("##[", "## [")


def line(value: object, width: int | None = None) -> str:
    """Any value on one harmless line, with its middle cut out if it is longer than `width`."""
    text, width = as_text(value), width or columns() - 14
    if len(text) <= width and text.isprintable() and "::" not in text and "##[" not in text:
        return text.strip()  # Most values need nothing more.
    if len(text) > 4 * width:
        text = text[: 2 * width] + text[-2 * width :]
    rows = filter(None, map(str.strip, text.split("\n")))
    text = harmless(" ⏎ ".join(rows).replace("\t", " "))
    if len(text) <= width:
        return text
    tail = width // 3  # The answer is often at the end.
    return f"{text[: width - tail - 3]} … {text[len(text) - tail :]}"


def opening(value: object, width: int) -> str:
    """Like `line`, but it cuts the end instead of the middle."""
    text = line(as_text(value)[: 4 * width], 40 * width)
    return text if len(text) <= width else f"{text[: width - 1].rstrip()}…"


def input_text(input: object) -> str:
    """A case's input as text. For a conversation, that is the user's last turn."""
    if isinstance(input, list) and is_chat(input):
        return last_user_text(input) or as_text(input[-1].get("content"))
    return as_text(input)


def columns() -> int:
    return max(60, min(shutil.get_terminal_size((120, 24)).columns, 160))


def paint(text: str, style: str) -> str:
    """Text in colour, unless stdout is not a terminal or the environment turns colour off."""
    wanted = os.environ.get("FORCE_COLOR") or (
        sys.stdout.isatty() and os.environ.get("TERM") != "dumb"
    )
    if not wanted or os.environ.get("NO_COLOR"):
        return text
    return f"\x1b[{_STYLES[style]}m{text}\x1b[0m"


def table(rows: Sequence[Sequence[str]], align: str = "", indent: str = "  ") -> list[str]:
    """Rows with their columns lined up. `align` has "<" (the default) or ">" for each column."""
    widths = [max(map(_width, column)) for column in zip(*rows, strict=True)]
    lines = []
    for row in rows:
        cells = []
        for cell, width, side in zip(row, widths, align.ljust(len(widths)), strict=False):
            gap = " " * (width - _width(cell))
            cells.append(gap + cell if side == ">" else cell + gap)
        lines.append((indent + "  ".join(cells)).rstrip())
    return lines


def headed_table(rows: Sequence[Sequence[str]], align: str) -> list[str]:
    """A table at the margin, with its first row in bold."""
    head, *body = table(rows, align, indent="")
    return [paint(head, "bold"), *body]


def more(hidden: int, hint: str = "") -> str:
    """The end of a list that was cut short, if it was."""
    return f"… and {hidden:,} more{hint}" if hidden > 0 else ""


def and_more(hidden: int, hint: str = "") -> list[str]:
    """`more` as a line for a terminal, or no line."""
    return [paint(f"  {more(hidden, hint)}", "dim")] if hidden > 0 else []


def _width(text: str) -> int:
    """The columns that a cell takes. Colour codes take none, and East Asian characters two."""
    return sum(2 if east_asian_width(char) in ("W", "F") else 1 for char in _PAINT.sub("", text))
