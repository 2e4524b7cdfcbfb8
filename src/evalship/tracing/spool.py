"""A file of masked traces that are not in the store yet, for processes that may end at any moment.

Appending takes no lock. Any process drains the file by renaming it, storing its traces and
deleting it. A trace may be stored twice, which changes nothing, but is never missed.

Batches that a process could not send before its end wait beside it, and are drained with it.
"""

import os
import time
from contextlib import suppress
from hashlib import sha256
from pathlib import Path

import msgspec

from evalship.core.steps import new_id
from evalship.core.store import StoreError, StoreUnavailable, make_private
from evalship.tracing.batch import Batch, write
from evalship.tracing.engine import TraceStore
from evalship.tracing.store import Stored

_DRAIN_BYTES = 2**20
_DRAIN_SECONDS = 3600
_SHARED_DRAIN_SECONDS = 10  # Readers on other machines cannot drain it.
_TURN_SECONDS = 60
_MOST_BYTES = 32 * 2**20  # It grows this large only while the store cannot be written.
_LINE = msgspec.json.Decoder(Stored)
_BATCHES = msgspec.msgpack.Decoder(list[Batch])


def _name(store: TraceStore) -> str:
    """Each store has its own, so that no trace ends up in another."""
    mark = f"-{sha256(store.name.encode()).hexdigest()[:8]}" if store.is_shared else ""
    return f"traces{mark}.spool"


def append(store: TraceStore, traces: list[Stored]) -> bool:
    """Add traces, and say if the spool is large or old enough to need draining. Raises OSError."""
    path = f"{store.path.parent}/{_name(store)}"
    most_seconds = _SHARED_DRAIN_SECONDS if store.is_shared else _DRAIN_SECONDS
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
                    is_old = oldest_id < new_id(time.time() - most_seconds).encode()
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


def set_aside(store: TraceStore, batches: list[bytes], most_bytes: int) -> None:
    """Save packed batches for the next drain, unless too many wait already. Raises OSError."""
    make_private(folder := store.path.parent)
    if sum(path.stat().st_size for path in folder.glob(f"{_name(store)}.*")) > most_bytes:
        raise OSError("the spool is full")
    path = folder / f"{_name(store)}.{new_id(time.time())}.batches"
    part = path.with_name(f".{path.name}")
    try:
        part.touch(mode=0o600)
        part.write_bytes(msgspec.msgpack.encode([*map(msgspec.Raw, batches)]))
        part.rename(path)
    finally:
        part.unlink(missing_ok=True)


def may_wait(store: TraceStore) -> bool:
    """Whether a request may wait for a drain: not if another has lately done so in vain.

    A child may live for one request only, so that is noted in a file, which a drain removes.
    """
    with suppress(OSError):
        if time.time() - _waited(store).stat().st_mtime < _TURN_SECONDS:
            return False
    with suppress(OSError):
        _waited(store).touch()
    return True


def _waited(store: TraceStore) -> Path:
    return store.path.with_name(f"{_name(store)}-waited")


def drain_if_possible(store: TraceStore) -> None:
    """Raises only if it is worth trying again, since a bad spool must not cost other traces."""
    try:
        drain(store)
    except StoreError as error:
        if isinstance(error, StoreUnavailable):
            raise


def drain(store: TraceStore) -> None:
    """Move all spooled traces to the store, even those that another process has begun to move."""
    if _is_absent(store):  # As before nearly every batch.
        return
    spool = store.path.with_name(_name(store))
    _store_renamed(store)  # First, so that files do not pile up while the store is broken.
    with suppress(OSError):  # There is none, or Windows has it open for a writer.
        spool.rename(f"{spool}.{new_id(time.time())}")
    _store_renamed(store)
    if store.is_shared:
        with suppress(OSError):
            _waited(store).unlink()


def _is_absent(store: TraceStore) -> bool:
    folder, name = store.path.parent, _name(store)
    try:
        # The spool itself comes first, since a listing may miss a file that is being renamed.
        is_there = os.access(f"{folder}/{name}", os.F_OK)
        return not (is_there or any(it.startswith(name) for it in os.listdir(folder)))  # noqa: PTH208
    except OSError:
        return False


def _store_renamed(store: TraceStore) -> None:
    try:
        # A verdict needs its trace, so batches come last, and in their order.
        paths = store.path.parent.glob(f"{_name(store)}.*")
        for path in sorted(paths, key=lambda path: (path.suffix == ".batches", path)):
            with suppress(FileNotFoundError):  # Another process has stored it.
                write(store, _read(path))
                path.unlink()
    except OSError as error:
        raise StoreError(f"cannot use {error.filename}: {error.strerror}.") from error


def _read(path: Path) -> list[Batch]:
    data, batch = path.read_bytes(), Batch()
    if path.suffix == ".batches":
        with suppress(ValueError):  # A power cut has left half of it.
            return _BATCHES.decode(data)
        return []
    for line in data.split(b"\n"):
        with suppress(ValueError):  # Half a line.
            batch.stored.append(_LINE.decode(line))
    return [batch]
