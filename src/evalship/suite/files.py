"""Users' files: how a message names one, and reading one within bounds."""

import os
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import msgspec

from evalship.core.errors import UsageError
from evalship.core.files import reading

MAX_LINE = 16 * 2**20


def check_size(path: Path, limit: int, remedy: str) -> None:
    with reading(path):
        if path.stat().st_size > limit:
            raise UsageError(f"this file is over {limit // 2**20} MB. {remedy}", shown(path))


class _Versioned(msgspec.Struct):
    format: int = 0


def refuse_newer(text: str, newest: int, what: str, where: str) -> None:
    """Look at the format first: a newer file would otherwise seem damaged. Raises DecodeError."""
    if msgspec.json.decode(text, type=_Versioned).format > newest:
        raise UsageError(f"a newer evalship wrote {what}. Upgrade evalship.", where)


def shown(path: Path) -> str:
    """A path for a message: from the working directory, if it is below that."""
    return str(path).removeprefix(f"{Path.cwd()}{os.sep}")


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
