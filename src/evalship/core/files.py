"""Reading the files that users write, within bounds, and replacing the ones that we write."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from pathlib import Path
from typing import BinaryIO

import msgspec

from evalship.core.errors import UsageError

MAX_LINE = 16 * 2**20

_read: ContextVar[list[Path] | None] = ContextVar("files_read", default=None)


@contextmanager
def files_read() -> Iterator[list[Path]]:
    """Collect the path of each user's file that the block reads."""
    paths: list[Path] = []
    token = _read.set(paths)
    try:
        yield paths
    finally:
        _read.reset(token)


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turn a failure to open or decode a file into one clear message."""
    if (paths := _read.get()) is not None:
        paths.append(path)
    try:
        yield
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}. Check the path.") from error
    except UnicodeDecodeError as error:
        raise UsageError(
            'this file is not UTF-8 text. Save it as UTF-8 (in Excel, as "CSV UTF-8").', str(path)
        ) from error


def read_text(path: Path) -> str:
    with reading(path):
        return path.read_text(encoding="utf-8-sig")


def read_lines(path: Path) -> Iterator[str]:
    """A file's lines, with their line ends. Only CR and LF end a line: U+2028 is text."""
    with reading(path), path.open(encoding="utf-8-sig", newline="") as file:
        for number, line in enumerate(iter(partial(file.readline, MAX_LINE), ""), 1):
            if len(line) == MAX_LINE:
                raise UsageError(
                    f"a line is over {MAX_LINE // 2**20} million characters long. Put each case "
                    "on its own line, and attach documents with `files`.",
                    f"{display_path(path)}:{number}",
                )
            yield line


def check_size(path: Path, limit: int, remedy: str) -> None:
    with reading(path):
        if path.stat().st_size > limit:
            raise UsageError(f"this file is over {limit // 2**20} MB. {remedy}", display_path(path))


def display_path(path: Path) -> str:
    """A path for a message: from the working directory, if it is below that."""
    return str(path).removeprefix(f"{Path.cwd()}{os.sep}")


def suite_name(path: Path) -> str:
    return path.name.partition(".")[0]


class _Versioned(msgspec.Struct):
    format: int = 0


def refuse_newer(text: str, newest: int, what: str, where: str) -> None:
    """Refuse a file in a newer format, which would otherwise seem damaged. Raises DecodeError."""
    if msgspec.json.decode(text, type=_Versioned).format > newest:
        raise UsageError(f"a newer evalship wrote {what}. Upgrade evalship.", where)


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Write a file whole or not at all: a crash midway leaves the old one."""
    path = path.resolve()  # Replace a symlink's target, and keep the link.
    draft = path.with_name(f".{path.name}.{os.urandom(4).hex()}.tmp")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with draft.open("wb") as file:
            if path.exists():
                draft.chmod(path.stat().st_mode)
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}.") from error
    finally:
        if os.path.lexists(draft):
            draft.unlink()


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """One writer at a time. The lock is on the folder, since the file is about to be replaced."""
    if sys.platform == "win32":
        yield
        return
    import fcntl

    folder = os.open(path.resolve().parent, os.O_RDONLY)
    try:
        fcntl.flock(folder, fcntl.LOCK_EX)
        yield
    finally:
        os.close(folder)
