"""Timeouts for calls to models. `asyncio.timeout` would set and cancel a timer for each call."""

import asyncio
import threading
from contextvars import Context
from typing import Any, Self

from msgspec import Struct

_MOST_TIMERS = 16  # An app may work out a new timeout for each client.


class Deadline(Struct, eq=False):
    """`with Deadline.after(seconds):` works like `async with asyncio.timeout(seconds):`."""

    _timer: "_Timer"
    _task: asyncio.Task[Any]
    _cancels: int  # How often the task had been cancelled before this began.
    _has_expired: bool = False

    @classmethod
    def after(cls, seconds: float) -> Self:
        task = asyncio.current_task()
        assert task is not None
        timers, loop = _local.timers, task.get_loop()
        if (timer := timers.get(seconds)) is None or timer.loop is not loop:
            if len(timers) >= _MOST_TIMERS:
                timers.clear()  # Those that are set still fire.
            timer = timers[seconds] = _Timer(loop, seconds)
        deadline = cls(timer, task, task.cancelling())
        timer.start(deadline)
        return deadline

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._timer.due.pop(self, None)
        is_only_ours = self._has_expired and self._task.uncancel() <= self._cancels
        if is_only_ours and kind is asyncio.CancelledError:
            raise TimeoutError from error

    def extend(self) -> None:
        """Count its seconds from now, unless it has ended."""
        if self._timer.due.pop(self, None) is not None:
            self._timer.start(self)

    def expire(self) -> None:
        self._has_expired = True
        self._task.cancel()


class _Timer:
    """One loop's deadlines of one length, which therefore fall due in the order that they began."""

    def __init__(self, loop: asyncio.AbstractEventLoop, seconds: float) -> None:
        self.loop = loop
        self.due: dict[Deadline, float] = {}
        self._seconds = seconds
        self._is_set = False

    def start(self, deadline: Deadline) -> None:
        self.due[deadline] = when = self.loop.time() + self._seconds
        if not self._is_set:
            self._set(when)

    def _set(self, when: float) -> None:
        self._is_set = True
        # The timer outlives this request, so it must not keep the request's context alive.
        self.loop.call_at(when, self._expire, when, context=Context())

    def _expire(self, until: float) -> None:
        self._is_set, expired = False, []
        until = max(until, self.loop.time())  # A loop may be a little early.
        for deadline, when in self.due.items():
            if when > until:
                self._set(when)
                break
            expired.append(deadline)
        for deadline in expired:
            del self.due[deadline]
            deadline.expire()


class _Local(threading.local):
    def __init__(self) -> None:
        self.timers: dict[float, _Timer] = {}  # By their length. A thread runs one loop at a time.


_local = _Local()
