"""Event loops, background threads and forks.

evalship is async inside. Sync callers reach it through `run` and `submit`, which use a loop on a
background thread. `Batches` keeps writes off the request path. Threads and locks do not survive a
fork, so whatever holds one registers with `in_child` or `reset_in_child`.
"""

import asyncio
import atexit
import os
import queue
import sys
import threading
import time
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, Generic, Protocol, TypeVar
from weakref import WeakSet

from evalship.core.errors import WarnOnce

T = TypeVar("T")

_FORKED_WITHOUT_EXEC = 0x40  # Linux's PF_FORKNOEXEC process flag.
_IMPORTED_IN = os.getpid()
_BATCH_SECONDS = 0.1
_BATCH_BYTES = 3 * 2**20  # This much is written without delay, since writing copies it often.
_MAX_QUEUED_BYTES = 32 * 2**20
_BEHIND_BYTES = 4 * 2**20
_CATCH_UP_SECONDS = 0.5


# Forks


def on_fork(**hooks: Callable[[], object]) -> None:
    """`os.register_at_fork`, which Windows lacks."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(**hooks)


def in_child(reset: Callable[[], None]) -> Callable[[], None]:
    """Call a function at the start of each forked child. It can be used as a decorator."""
    on_fork(after_in_child=reset)
    return reset


class _Resettable(Protocol):
    def _reset(self) -> None: ...


_resettables: WeakSet[_Resettable] = WeakSet()


def reset_in_child(owner: _Resettable) -> None:
    """Call an object's `_reset` in each forked child, without keeping the object alive."""
    _resettables.add(owner)


@in_child
def _reset_all() -> None:
    for owner in list(_resettables):
        owner._reset()


@cache
def is_child() -> bool:
    """Whether this is a forked child or a job worker. Those may end without running `atexit`."""
    if os.getpid() != _IMPORTED_IN or runs_jobs():
        return True
    with suppress(OSError):  # The fork may have come before the import.
        flags = Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[6]
        return bool(int(flags) & _FORKED_WITHOUT_EXEC)
    return False


in_child(is_child.cache_clear)


def runs_jobs() -> bool:
    """Whether this is a worker of RQ or `multiprocessing.Pool`, which may exit after any job."""
    multiprocessing = sys.modules.get("multiprocessing")
    in_pool = multiprocessing and "PoolWorker" in multiprocessing.current_process().name
    return bool(in_pool) or "RQ_JOB_ID" in os.environ


# Event loops


def new_loop() -> asyncio.AbstractEventLoop:
    """The fastest event loop that the platform has."""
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

    def submit(self, coroutine: Coroutine[Any, Any, T]) -> Future[T]:
        """Start a coroutine on this loop, in the caller's context."""
        return asyncio.run_coroutine_threadsafe(coroutine, self.loop)

    def _on_greenlet(self, pid: int) -> asyncio.AbstractEventLoop:
        from evalship.core.greenlets import GreenletLoop

        # A loop made before gevent's patch can no longer start threads, so it is not reused.
        key = (pid, "gevent")
        if key not in self._loops:
            self._loops[key] = loop = GreenletLoop()
            loop.start()
            in_child(loop.kill)
        return self._loops[key]


# A child keeps its parent's loops in this list, because freeing one would close shared sockets.
_started: list[tuple[int, LoopThread, asyncio.AbstractEventLoop, threading.Thread]] = []


@atexit.register  # Registered on import, so it runs after the exit hooks that still need a loop.
def _stop_loops() -> None:
    # A uvloop that wakes after the interpreter has gone crashes the process.
    for pid, owner, loop, thread in list(_started):
        if pid == os.getpid() and not isinstance(loop, asyncio.BaseEventLoop):
            del owner._loops[pid]  # So that a later exit hook gets a new loop instead of hanging.
            loop.call_soon_threadsafe(loop.stop)
            thread.join(2)


_background = LoopThread(new_loop)

# The loops that are stalled because code on them is waiting in a sync call.
blocked_loops: set[asyncio.AbstractEventLoop | None] = set()


class Blocking:
    """Marks the caller's loop, if it has one, as blocked for the length of a sync wait.

    Rate limits then do not make the sync call wait for calls on that loop, which would deadlock.
    """

    def __enter__(self) -> None:
        blocked_loops.add(asyncio._get_running_loop())

    def __exit__(self, *error: object) -> None:
        blocked_loops.discard(asyncio._get_running_loop())


def submit(coroutine: Coroutine[Any, Any, T]) -> Future[T]:
    """Start a coroutine on the background loop, in the caller's context."""
    return _background.submit(coroutine)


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


async def run_workers(count: int, work: Callable[[], Coroutine[Any, Any, None]]) -> None:
    """Run `count` copies of `work` concurrently. The first error cancels the rest.

    The error is raised as it is. A TaskGroup would wrap it in an ExceptionGroup.
    """
    workers = [asyncio.create_task(work()) for _ in range(count)]
    try:
        await asyncio.gather(*workers)
    finally:
        for worker in workers:
            worker.cancel()
        await asyncio.gather(*workers, return_exceptions=True)


# Threads

_idle_threads: "list[queue.SimpleQueue[Callable[[], None]]]" = []  # The inbox of each.
in_child(_idle_threads.clear)


def in_daemon_thread(job: Callable[[], None]) -> None:
    """Start a job, which must not raise, on an idle thread or a new one.

    An executor joins its threads at exit, so one job that hung would keep the process alive.
    """
    try:
        inbox = _idle_threads.pop()
    except IndexError:
        inbox = queue.SimpleQueue()  # Looked up on each use, since gevent may have replaced it.
        threading.Thread(target=_run_jobs, args=(inbox,), name="evalship", daemon=True).start()
    inbox.put(job)


def _run_jobs(inbox: "queue.SimpleQueue[Callable[[], None]]") -> None:
    while True:
        inbox.get()()
        _idle_threads.append(inbox)


class Batches(Generic[T]):
    """A queue whose items a background thread passes to `write`, a batch at a time.

    `name` says what the items are, such as "traces", for warnings and for `flush_all`. Items that
    do not fit in the queue, or whose write fails, are added to `dropped` if `counts(item)` is true.
    `progress` returns a number that changes while a long write is busy rather than stuck.
    """

    def __init__(
        self,
        name: str,
        write: Callable[[list[T]], None],
        counts: Callable[[T], bool] = lambda _: True,
        progress: Callable[[], int] = lambda: 0,
    ) -> None:
        self.dropped = 0
        self.is_failing = False  # Whether the last write failed.
        self._counts = counts
        self._progress = progress
        self.name = name
        self._write = write
        self._warn = WarnOnce()
        self._reset()
        _queues.add(self)
        reset_in_child(self)

    def _reset(self) -> None:
        self._lock = threading.Lock()
        self._flushing = threading.Event()
        self._items: list[T] = []
        self._bytes = 0
        self._is_stuck = False  # `catch_up` has given up, and no write has succeeded since.
        self._drained: threading.Event | None = None  # None unless a thread is writing.

    def add(self, item: T, size: int) -> bool:
        """Queue an item that holds about `size` bytes. False if it was dropped."""
        with self._lock:
            if self._items and self._bytes + size > _MAX_QUEUED_BYTES:
                self.dropped += self._counts(item)
                return False
            self._items.append(item)
            self._bytes += size
            if self._bytes > _BATCH_BYTES >= self._bytes - size:
                self._flushing.set()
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

    @property
    def queued_bytes(self) -> int:
        return self._bytes

    @property
    def is_behind(self) -> bool:
        """Whether the queue is long, and `catch_up` may help."""
        return self._bytes > _BEHIND_BYTES and not self._is_stuck

    async def catch_up(self) -> None:
        """Leave the processor to the writer for a moment. One that is stuck is waited for once."""
        deadline, progress = time.monotonic() + _CATCH_UP_SECONDS, self._progress()
        while self.is_behind:
            self.flush(timeout=0)
            await asyncio.sleep(0.005)
            if self.is_behind and time.monotonic() > deadline:
                self._is_stuck |= self._progress() == progress
                return

    def flush(self, timeout: float = 10) -> None:
        """Wait until all that is queued has been written."""
        if drained := self._drained:
            self._flushing.set()
            drained.wait(timeout)
            self._flushing.clear()

    def _drain(self) -> None:
        while True:
            self._flushing.wait(_BATCH_SECONDS)
            with self._lock:
                if self._bytes > _BATCH_BYTES:
                    self._flushing.clear()
                items, self._items, self._bytes = self._items, [], 0
            try:
                self._write(items)
                self.is_failing = False
            except Exception as error:
                with self._lock:
                    self.dropped += sum(map(self._counts, items))
                self.is_failing = True
                self._warn(f"{self.name} are not being saved: {error}")
            with self._lock:
                self._is_stuck &= self.is_failing
                if self._items:
                    continue
                drained, self._drained = self._drained, None
            if drained:
                drained.set()
            return


class _Queue(Protocol):
    name: str

    def flush(self, timeout: float) -> None: ...


_queues: WeakSet[_Queue] = WeakSet()
_last_queues: WeakSet[_Queue] = WeakSet()


def flush_last(queue: _Queue) -> None:
    """Have `flush_all` wait for a queue that `Batches` write into."""
    _last_queues.add(queue)


def flush_all(name: str | None = None, timeout: float = 10) -> None:
    """Wait until every queue, or every queue with this name, has been written."""
    for queues in (_queues, _last_queues):
        for one in list(queues):
            if name in (None, one.name):
                one.flush(timeout)
