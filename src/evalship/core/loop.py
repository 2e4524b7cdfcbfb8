"""Event loops on background threads. The sync API is a thin front on one of them."""

import asyncio
import atexit
import os
import sys
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from typing import Any, TypeVar

T = TypeVar("T")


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
