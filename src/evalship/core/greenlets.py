"""An event loop in a process that gevent has patched, where a thread is a greenlet.

uvloop waits in C and would freeze every other greenlet, so this loop waits through gevent.
It is apart from `runtime` because it imports gevent.
"""

import asyncio
from typing import Any

import gevent
import greenlet
from gevent.selectors import GeventSelector


class GreenletLoop(asyncio.SelectorEventLoop):
    def __init__(self) -> None:
        super().__init__(GeventSelector())

    def start(self) -> None:
        self._greenlet = gevent.Greenlet(self.run_forever)
        self._running: asyncio.AbstractEventLoop | None = None  # The running loop of our greenlet.
        self._outer: asyncio.AbstractEventLoop | None = None  # That of all other greenlets.
        self._earlier_tracer = greenlet.settrace(self._on_switch)
        self._greenlet.start()

    def kill(self) -> None:
        """For a forked child. A greenlet survives a fork, and would read its parent's sockets."""
        self._greenlet.kill(block=False)

    def _on_switch(self, event: str, pair: tuple[Any, Any]) -> None:
        # asyncio has one running loop for all greenlets of a thread. If the others saw this one,
        # Django would refuse their queries and no second loop could run, so swap it on each switch.
        origin, target = pair
        if origin is self._greenlet:
            self._running = asyncio._get_running_loop()
            asyncio._set_running_loop(self._outer)
        if self._earlier_tracer:
            self._earlier_tracer(event, pair)
        if target is self._greenlet:
            self._outer = asyncio._get_running_loop()
            asyncio._set_running_loop(self._running)
