"""Writes that are batched off the request path, bounded, and finished before exit."""

import threading
import weakref
from collections.abc import Callable
from typing import Generic, TypeVar

from evalship.core.forks import reset_in_child
from evalship.core.warnings import WarnOnce

T = TypeVar("T")

_GATHER_SECONDS = 0.1
_MOST_BYTES = 32 * 2**20


class Batches(Generic[T]):
    """A queue that a thread empties into `write`. What does not fit, or fails, is counted."""

    def __init__(self, what: str, write: Callable[[list[T]], None]) -> None:
        self.dropped = 0
        self._what = what
        self._write = write
        self._warn = WarnOnce()
        self._reset()
        _all.add(self)
        reset_in_child(self)

    def _reset(self) -> None:
        self._lock = threading.Lock()
        self._hurry = threading.Event()
        self._items: list[T] = []
        self._bytes = 0
        self._drained: threading.Event | None = None  # While a thread is at work.

    def add(self, item: T, size: int) -> bool:
        """Queue an item that holds about `size` bytes. False if it was dropped."""
        with self._lock:
            if self._items and self._bytes + size > _MOST_BYTES:
                self.dropped += 1
                return False
            self._items.append(item)
            self._bytes += size
            if self._drained is not None:
                return True
            # The thread ends when the queue is empty, so it need not be a daemon. That makes
            # every kind of exit wait for it, even in worker processes that skip `atexit`.
            thread = threading.Thread(target=self._drain, name="evalship", daemon=False)
            self._drained = threading.Event()
        try:
            thread.start()  # Outside the lock: under gevent, this lets other greenlets run.
        except RuntimeError:  # The interpreter is shutting down.
            self._drain()
        return True

    def flush(self, timeout: float = 10) -> None:
        """Wait until all that is queued has been written."""
        if drained := self._drained:
            self._hurry.set()
            drained.wait(timeout)
            self._hurry.clear()

    def _drain(self) -> None:
        while True:
            self._hurry.wait(_GATHER_SECONDS)
            with self._lock:
                items, self._items, self._bytes = self._items, [], 0
            try:
                self._write(items)
            except Exception as error:
                with self._lock:
                    self.dropped += len(items)
                self._warn(f"{self._what} are not being saved: {error}")
            with self._lock:
                if self._items:
                    continue
                drained, self._drained = self._drained, None
            if drained:
                drained.set()
            return


_all: weakref.WeakSet[Batches] = weakref.WeakSet()  # type: ignore[type-arg]


def flush_all(what: str | None = None, timeout: float = 10) -> None:
    """Flush every queue, or those of one kind."""
    for batches in list(_all):
        if what in (None, batches._what):
            batches.flush(timeout)
