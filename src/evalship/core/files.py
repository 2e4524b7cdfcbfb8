"""Reading the files that users write, and replacing the ones that we write."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from evalship.core.errors import UsageError


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turn a failure to open or decode a file into one clear message."""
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


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Write a file whole or not at all: a crash midway leaves the old one."""
    path = path.resolve()  # Through a link, not over it.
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
