"""One serving process: its start-up, reloads and graceful shutdown."""

import asyncio
import gc
import logging
import os
import signal
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress

from aiohttp import web

from evalship.core.listener import BACKLOG, Listener
from evalship.core.runtime import flush_all, new_loop
from evalship.core.usercode import Crashed, call
from evalship.gateway.app import Gateway
from evalship.gateway.catalog import Catalog
from evalship.gateway.logs import notify
from evalship.gateway.metrics import WorkerMetrics
from evalship.tracing import store_is_down
from evalship.tracing.load_errors import record_reload

_GRACE_SECONDS = 600
STALL_SECONDS = 30.0
_STALL_CHECKS = 10


def serve(
    gateway: Gateway, listener: Listener, ready: Callable[[], None], commands: int | None = None
) -> int:
    """Serve until told to stop, and return the exit code.

    Under a supervisor, `commands` is a pipe. A byte on it means reload, and its end means stop,
    so a worker also stops if its supervisor is killed.
    """
    try:
        with asyncio.Runner(loop_factory=new_loop) as runner:
            return runner.run(_Worker(gateway).run(listener, ready, commands))
    finally:
        flush_all()


@asynccontextmanager
async def accepting(gateway: Gateway, listener: Listener) -> AsyncIterator[None]:
    """Accept requests inside the block. On exit, let those in progress finish."""
    busy, closing = 0, False

    async def handle(http: web.BaseRequest) -> web.StreamResponse:
        nonlocal busy
        busy += 1
        try:
            response = await gateway.handle(http)
        finally:
            busy -= 1
        if closing:
            response.force_close()
        return response

    # aiohttp logs a malformed request with its bytes, which may hold a key.
    silent = logging.Logger("silent", logging.CRITICAL)
    server = web.Server(handle, handler_cancellation=True, access_log=None, logger=silent)
    loop = asyncio.get_running_loop()
    acceptor = await loop.create_server(server, sock=listener.socket, backlog=BACKLOG)
    watch = asyncio.create_task(_drop_stalled(server))
    yield
    closing, deadline = True, loop.time() + _GRACE_SECONDS
    acceptor.close()
    # aiohttp's own shutdown stops reading at once, which would cut off an upload.
    while busy and loop.time() < deadline:
        await asyncio.sleep(0.02)
    watch.cancel()
    server.pre_shutdown()
    await server.shutdown(1)


async def _drop_stalled(server: web.Server) -> None:
    """Hang up on callers that have stopped reading. Polling is cheaper than a timer per write."""
    waiting: dict[tuple[asyncio.Transport, int], int] = {}  # How often each backlog has been seen.
    while True:
        await asyncio.sleep(STALL_SECONDS / _STALL_CHECKS)
        before, waiting = waiting, {}
        for connection in server.connections:
            transport = connection.transport
            if transport and (unsent := transport.get_write_buffer_size()):
                waiting[transport, unsent] = checks = before.get((transport, unsent), 0) + 1
                if checks >= _STALL_CHECKS:
                    transport.abort()


def notify_reloaded(catalog: Catalog) -> None:
    notify("\n".join([f"Reloaded. Suites: {catalog.listing()}", *catalog.ungated]))


@contextmanager
def reloading(metrics: WorkerMetrics) -> Iterator[None]:
    """Report any error in a reload and carry on, since a bad edit must not stop the gateway."""
    try:
        yield
    except Exception as error:
        metrics.reloaded(str(error))
        notify(f"Not reloaded, so the earlier suites go on serving: {error}")
    else:
        metrics.reloaded(None)


async def _record_reloads(name: str, processes: list[WorkerMetrics]) -> None:
    """Tell the trace store, for `failures`, whenever a reload fails or is put right.

    One worker does it for all, so that no reload waits for a database.
    """
    recorded = None
    while True:
        latest = max(process.failed_reload() for process in processes)
        if latest != recorded and not store_is_down():
            with suppress(Crashed):
                await call(record_reload, name, latest[1])
            recorded = latest
        await asyncio.sleep(0.25)


class _Worker:
    """Serves, and acts on signals and on the supervisor's commands."""

    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway
        self._commands: asyncio.Queue[int] = asyncio.Queue()  # Each is the number of a signal.

    async def run(self, listener: Listener, ready: Callable[[], None], pipe: int | None) -> int:
        loop = asyncio.get_running_loop()
        await self._gateway.catalog.prepare()
        self._listen_for_commands(loop, pipe)
        async with accepting(self._gateway, listener):
            gc.freeze()  # Or each full collection walks every imported module again.
            gc.set_threshold(5000, 2, 2)  # A failed call leaves cycles that hold its buffers.
            ready()
            processes = self._gateway.all_metrics
            if self._gateway.metrics is processes[0]:
                self._recording = asyncio.create_task(_record_reloads(listener.name, processes))
            while (command := await self._next_command()) not in (signal.SIGINT, signal.SIGTERM):
                await self._reload(quietly=pipe is not None)
            if pipe is None:  # From here on, Ctrl-C does not wait.
                signal.signal(signal.SIGINT, signal.default_int_handler)
        return 130 if command == signal.SIGINT else 0

    def _listen_for_commands(self, loop: asyncio.AbstractEventLoop, pipe: int | None) -> None:
        def on_signal(number: int, frame: object) -> None:
            if not loop.is_closed():
                loop.call_soon_threadsafe(self._commands.put_nowait, number)

        def on_pipe(pipe: int) -> None:
            if os.read(pipe, 64):
                self._commands.put_nowait(signal.SIGHUP)
            else:
                loop.remove_reader(pipe)
                self._commands.put_nowait(signal.SIGTERM)

        for name in ("SIGTERM", "SIGINT", "SIGHUP") if pipe is None else ("SIGTERM",):
            if hasattr(signal, name):
                signal.signal(getattr(signal, name), on_signal)
        if pipe is not None:
            loop.add_reader(pipe, on_pipe, pipe)

    async def _next_command(self) -> int:
        while True:
            self._gateway.metrics.read_store()
            self._gateway.watch_candidates()
            with suppress(TimeoutError):
                async with asyncio.timeout(0.25):
                    return await self._commands.get()

    async def _reload(self, *, quietly: bool) -> None:
        with reloading(self._gateway.metrics):
            catalog = await asyncio.to_thread(self._gateway.catalog.reloaded)
            await catalog.prepare()
            self._gateway.catalog = catalog
            if not quietly:
                notify_reloaded(catalog)
