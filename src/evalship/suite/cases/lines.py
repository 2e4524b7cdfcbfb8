"""A text file's lines, of a bounded length."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

from evalship.core.errors import UsageError
from evalship.core.files import reading
from evalship.suite.document import shown

MAX_LINE = 16 * 2**20


def read_lines(path: Path) -> Iterator[str]:
    """Each with its own end. Only CR and LF end one: U+2028 is text."""
    with reading(path), path.open(encoding="utf-8-sig", newline="") as file:
        for number, line in enumerate(iter(partial(file.readline, MAX_LINE), ""), 1):
            if len(line) == MAX_LINE:
                raise UsageError(
                    f"a line is over {MAX_LINE // 2**20} million characters long. Put each case "
                    "on its own line, and attach documents with `files`.",
                    f"{shown(path)}:{number}",
                )
            yield line
