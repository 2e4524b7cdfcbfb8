"""The one thread that embeds, searches and verifies. When it is behind, it refuses more."""

import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache
from typing import Any, Literal, TypeVar

from evalship.core.forks import in_child

T = TypeVar("T")
Job = Literal["lookup", "write"]

# A full line of either kind is about a quarter of a second's work.
_LONGEST_LINE: dict[Job, int] = {"lookup": 4, "write": 32}


class Busy(Exception):
    """Too much is waiting already."""


class Worker:
    """Jobs run in order, so a lookup sees every write that this process began before it."""

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="evalship")
        self._places = {job: threading.Semaphore(most) for job, most in _LONGEST_LINE.items()}

    def start(self, job: Job, function: Callable[..., T], *args: Any) -> Future[T]:
        places = self._places[job]
        if not places.acquire(blocking=False):
            raise Busy
        future = self._thread.submit(function, *args)
        future.add_done_callback(lambda _: places.release())
        return future


worker = cache(Worker)
in_child(worker.cache_clear)
