"""A file of masked traces that are not in the store yet, for processes that may end at any moment.

Appending takes no lock. Any process drains the file by renaming it, storing its traces and
deleting it. A trace may be stored twice, which changes nothing, but is never missed.
"""

import os
import time
from contextlib import suppress
from pathlib import Path

import msgspec

from evalship.core.steps import new_id
from evalship.core.store import StoreError, make_private
from evalship.tracing.store import Stored, TraceStore, writing
from evalship.tracing.trees import insert_traces

_NAME = "traces.spool"
_DRAIN_BYTES = 2**20
_DRAIN_SECONDS = 3600
_MOST_BYTES = 32 * 2**20  # It grows this large only while the store cannot be written.
_LINE = msgspec.json.Decoder(Stored)


def append(store: TraceStore, traces: list[Stored]) -> bool:
    """Add traces, and say if the spool is large or old enough to need draining. Raises OSError."""
    path = f"{store.path.parent}/{_NAME}"
    # It starts on a new line, since a writer that was killed may have left half of one.
    line = b"".join([b"\n" + msgspec.json.encode(one) for one in traces])
    while True:
        file = _open(path)
        try:
            before = os.fstat(file)
            if before.st_size > _MOST_BYTES or os.write(file, line) < len(line):
                raise OSError("the spool is full")
            os.lseek(file, 0, os.SEEK_SET)
            oldest_id = os.read(file, 16).lstrip(b'\n["')
            # If it was renamed meanwhile, the drain may have read it without this line.
            with suppress(FileNotFoundError):
                if os.path.samestat(before, os.stat(path)):  # noqa: PTH116
                    is_old = oldest_id < new_id(time.time() - _DRAIN_SECONDS).encode()
                    return is_old or before.st_size % _DRAIN_BYTES + len(line) >= _DRAIN_BYTES
        finally:
            os.close(file)


def _open(path: str) -> int:
    flags = os.O_RDWR | os.O_APPEND | getattr(os, "O_BINARY", 0)
    try:
        return os.open(path, flags)
    except FileNotFoundError:
        make_private(Path(path).parent)
        return os.open(path, flags | os.O_CREAT, 0o600)


def drain(store: TraceStore) -> None:
    """Move all spooled traces to the store, even those that another process has begun to move."""
    spool = store.path.with_name(_NAME)
    _store_renamed(store)  # First, so that files do not pile up while the store is broken.
    with suppress(OSError):  # There is none, or Windows has it open for a writer.
        spool.rename(f"{spool}.{new_id(time.time())}")
    _store_renamed(store)


def _store_renamed(store: TraceStore) -> None:
    try:
        for path in list(store.path.parent.glob(f"{_NAME}.*")):
            with suppress(FileNotFoundError):  # Another process has stored it.
                traces = []
                for line in path.read_bytes().split(b"\n"):
                    with suppress(ValueError):  # Half a line.
                        traces.append(_LINE.decode(line))
                with writing(store) as db:
                    insert_traces(db, traces)
                path.unlink()
    except OSError as error:
        raise StoreError(f"cannot use {error.filename}: {error.strerror}.") from error
