"""Event loops, background threads and forks."""

import asyncio
import atexit
import os
import sys
import threading
import weakref
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, Generic, Protocol, TypeVar
from weakref import WeakSet

from evalship.core.errors import WarnOnce

_FORKED_WITHOUT_EXEC = 0x40  # Among a process's flags on Linux.
_IMPORTED_IN = os.getpid()


T = TypeVar("T")


_GATHER_SECONDS = 0.1
_MOST_BYTES = 32 * 2**20


class Resettable(Protocol):
    def _reset(self) -> None: ...


def in_child(forget: Callable[[], None]) -> Callable[[], None]:
    """Call this in each child, as it starts."""
    if hasattr(os, "register_at_fork"):  # Windows has no fork.
        os.register_at_fork(after_in_child=forget)
    return forget


def reset_in_child(owner: Resettable) -> None:
    """Call its `_reset` in each child, for as long as it lives."""
    _owners.add(owner)


_owners: WeakSet[Resettable] = WeakSet()


@in_child
def _reset_owners() -> None:
    for owner in list(_owners):
        owner._reset()


@cache
def is_child() -> bool:
    """Whether this process may end by `os._exit` or be terminated, with no time to save."""
    if os.getpid() != _IMPORTED_IN or runs_jobs():
        return True
    with suppress(OSError):  # The fork may have come before the import.
        flags = Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[6]
        return bool(int(flags) & _FORKED_WITHOUT_EXEC)
    return False


def runs_jobs() -> bool:
    """Whether this is a worker of RQ or of a `multiprocessing.Pool`, and so not a web server's."""
    multiprocessing = sys.modules.get("multiprocessing")
    in_pool = multiprocessing and "PoolWorker" in multiprocessing.current_process().name
    return bool(in_pool) or "RQ_JOB_ID" in os.environ


in_child(is_child.cache_clear)


def new_loop() -> asyncio.AbstractEventLoop:
    if sys.platform == "win32":
        return asyncio.new_event_loop()
    import uvloop

    return uvloop.new_event_loop()


class LoopThread:
    """An event loop on a daemon thread, started on first use and again after a fork."""

    def __init__(self, make: Callable[[], asyncio.AbstractEventLoop]) -> None:
        self._make = make
        self._loops: dict[object, asyncio.AbstractEventLoop] = {}

    @property
    def loop(self) -> asyncio.AbstractEventLoop:
        pid = os.getpid()
        if (monkey := sys.modules.get("gevent.monkey")) and monkey.is_module_patched("threading"):
            return self._on_greenlet(pid)
        if pid not in self._loops:
            loop = self._make()
            if self._loops.setdefault(pid, loop) is loop:
                thread = threading.Thread(target=loop.run_forever, name="evalship", daemon=True)
                thread.start()
                _started.append((pid, self, loop, thread))
            else:
                loop.close()
        return self._loops[pid]

    def _on_greenlet(self, pid: int) -> asyncio.AbstractEventLoop:
        from evalship.core.greenlets import GreenletLoop

        place = (pid, "gevent")  # A loop from before the patch could not start threads any more.
        if place not in self._loops:
            self._loops[place] = loop = GreenletLoop()
            loop.start()
        return self._loops[place]


# A parent's loop stays referenced too: freeing it in a child would close shared sockets.
_started: list[tuple[int, LoopThread, asyncio.AbstractEventLoop, threading.Thread]] = []


@atexit.register  # On import, so that it runs after the hooks that still need a loop.
def _stop_loops() -> None:
    # A uvloop that wakes after the interpreter has gone crashes the process.
    for pid, owner, loop, thread in list(_started):
        if pid == os.getpid() and not isinstance(loop, asyncio.BaseEventLoop):
            del owner._loops[pid]  # A later hook then gets a new loop, and does not wait for ever.
            loop.call_soon_threadsafe(loop.stop)
            thread.join(2)


_background = LoopThread(new_loop)


blocked: set[asyncio.AbstractEventLoop | None] = set()


class Blocking:
    """Around a sync call's wait. It stops the caller's own loop, so must not wait for that loop."""

    def __enter__(self) -> None:
        blocked.add(asyncio._get_running_loop())

    def __exit__(self, *error: object) -> None:
        blocked.discard(asyncio._get_running_loop())


def submit(coroutine: Coroutine[Any, Any, T]) -> Future[T]:
    """Start a coroutine on the background loop, in the caller's context."""
    return asyncio.run_coroutine_threadsafe(coroutine, _background.loop)


def run(coroutine: Coroutine[Any, Any, T]) -> T:
    """Run a coroutine on the background loop, in the caller's context, and wait for it.

    Ctrl-C cancels it, lets it tidy up, and is then raised as usual.
    """
    loop = _background.loop
    tasks: list[asyncio.Task[T]] = []
    done = threading.Lock()
    done.acquire()

    def start() -> None:
        tasks.append(loop.create_task(coroutine))
        tasks[0].add_done_callback(lambda _: done.release())

    try:
        with Blocking():
            loop.call_soon_threadsafe(start)
            while not done.acquire(timeout=0.5):  # Windows delivers Ctrl-C only between waits.
                pass
    except BaseException:
        loop.call_soon_threadsafe(lambda: tasks[0].cancel())
        done.acquire(timeout=5)
        raise
    return tasks[0].result()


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


async def side_by_side(count: int, work: Callable[[], Coroutine[Any, Any, None]]) -> None:
    """The first error ends them all, and is raised as it is: a TaskGroup would wrap it."""
    workers = [asyncio.create_task(work()) for _ in range(count)]
    try:
        await asyncio.gather(*workers)
    finally:
        for worker in workers:
            worker.cancel()
        await asyncio.gather(*workers, return_exceptions=True)
