"""Work that a request starts and does not wait for."""

import threading
from collections.abc import Coroutine
from concurrent.futures import Future, wait
from importlib import import_module
from typing import Any

from evalship.core import runtime


class Background:
    """Up to `most` coroutines on the background loop. An exit waits `exit_seconds` for them."""

    def __init__(self, most: int, exit_seconds: float) -> None:
        self._most, self._exit_seconds = most, exit_seconds
        self._pending: set[Future[None]] = set()
        runtime.in_child(self._pending.clear)
        # `atexit` would be too late: threads and connections are gone by then. These hooks run in
        # reverse order, and ours needs the thread pools, so their hook is registered first.
        import_module("concurrent.futures.thread")
        threading._register_atexit(self._finish)  # type: ignore[attr-defined]

    @property
    def is_full(self) -> bool:
        return len(self._pending) >= self._most

    def start(self, coroutine: Coroutine[Any, Any, None]) -> None:
        future = runtime.submit(coroutine)
        self._pending.add(future)
        future.add_done_callback(self._pending.discard)

    def wait(self, seconds: float) -> None:
        wait(list(self._pending), seconds)

    def _finish(self) -> None:
        self.wait(self._exit_seconds)
        runtime.flush_all()
