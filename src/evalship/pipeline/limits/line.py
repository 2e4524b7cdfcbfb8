"""A first-come, first-served line that callers on any event loop or thread can wait in."""

import asyncio
import threading
from collections import OrderedDict
from collections.abc import Awaitable, Callable
from contextlib import suppress

from evalship.core.loop import blocked

_GLANCE_SECONDS = 1.0


class Line:
    """Only the caller at the head looks at the clock, so a long line costs nothing to keep."""

    def __init__(self) -> None:
        self.waiting: OrderedDict[asyncio.Event, asyncio.AbstractEventLoop] = OrderedDict()
        self._lock = threading.RLock()

    async def wait(self, enter: Callable[[], Awaitable[float]]) -> None:
        """Wait for the head of the line, and there until `enter` has no more seconds to wait."""
        loop, bell = asyncio.get_running_loop(), asyncio.Event()
        with self._lock:
            self.waiting[bell] = loop
        try:
            while True:
                bell.clear()
                seconds = await enter() if self._head() is bell else None
                if seconds is not None and seconds <= 0:
                    return
                # No bell rings for a head whose loop is closed under it, so glance now and then.
                timer = loop.call_later(min(seconds or _GLANCE_SECONDS, _GLANCE_SECONDS), bell.set)
                try:
                    await bell.wait()
                finally:
                    timer.cancel()
        finally:
            with self._lock:
                self.waiting.pop(bell, None)
            self.ring()

    def ring(self) -> None:
        """Have the head of the line look again."""
        with self._lock, suppress(RuntimeError):  # Its loop has just closed.
            if bell := self._head():
                self.waiting[bell].call_soon_threadsafe(bell.set)

    def _head(self) -> asyncio.Event | None:
        with self._lock:
            while self.waiting and next(iter(self.waiting.values())).is_closed():
                self.waiting.popitem(last=False)
            # A sync call made inside a loop goes ahead of that loop's calls, which wait for it.
            return next((bell for bell, loop in self.waiting.items() if loop not in blocked), None)
