"""The OpenTelemetry spans that an HTTP app or a program sends, to a receiver on loopback."""

import asyncio
import os
import socket
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from functools import cache
from math import inf
from typing import Any

from msgspec.structs import replace

from evalship.core.errors import CallFailed, CannotMeasure, UsageError
from evalship.core.messages import text_of
from evalship.core.runtime import in_child
from evalship.core.steps import Step

WAIT_SECONDS = 8.0  # The SDKs export every 5 s unless they are told otherwise.
_QUIET_SECONDS = 0.2  # One batch may come as several requests, in any order.
_RELAY_SECONDS = 5
_MOST_BYTES = 64 * 2**20  # Of the requests that hold one run's spans.
_SILENT_WAITS = 3  # After so many, an app is taken to send no spans.
_TAG = 8  # So many digits at the start of a trace id tell which target it was made for.


class RemoteSpans:
    """The spans of one run. They are told by their trace id, or by being sent to `own_url`."""

    def __init__(self, tag: str, url: str, root: Step, collector: str) -> None:
        self.trace = tag + os.urandom(16).hex()[_TAG:]
        self.own_url = f"{url}/{self.trace}"
        self.collector = collector  # The app's own, which still gets them.
        self._root, self._root_span = root, os.urandom(8).hex()
        self.traceparent = f"00-{self.trace}-{self._root_span}-01"
        self._steps: dict[str, Step] = {}
        self._bytes = 0
        self._arrived = 0.0
        self.refused = ""

    @property
    def steps(self) -> list[Step]:
        """None starts before the call did, though the app's clock may be behind or coarse."""
        steps = self._steps.values()
        behind = max(0, self._root.started - min((step.started for step in steps), default=inf))
        return [replace(step, started=step.started + behind) for step in steps]

    def add(self, steps: list[Step], size: int) -> None:
        self._bytes += size
        if self._bytes > _MOST_BYTES:
            self.refused = f"its spans are over {_MOST_BYTES >> 20} MiB"
            return
        self._arrived = time.monotonic()
        for step in steps:
            if step.parent in (None, self._root_span):
                step.parent = self._root.id
            self._steps[step.id] = step

    def gap(self) -> str:
        """Why some of the run may be missing, if it may."""
        known = {self._root.id, *self._steps}
        orphans = (step.name for step in self._steps.values() if step.parent not in known)
        why = 'the span around "{}" never came. Make the app end and export its spans'
        return self.refused or next(map(why.format, orphans), "")

    async def wait(self, *, for_calls: bool) -> None:
        """Wait until the run looks whole. `for_calls` means that it has a model or tool step."""
        answered = time.monotonic()
        while not self.refused and time.monotonic() < answered + WAIT_SECONDS:
            # An earlier batch may hold a whole tree, and yet only the start of the run.
            is_last = self._arrived > answered or any(map(self._is_the_end, self._steps.values()))
            has_calls = not for_calls or any(step.kind != "app" for step in self._steps.values())
            is_quiet = time.monotonic() > self._arrived + _QUIET_SECONDS
            if is_last and has_calls and is_quiet and not self.gap():
                return
            await asyncio.sleep(0.05)

    def _is_the_end(self, step: Step) -> bool:
        """Whether it holds the answer, or is an outermost span that lasted until the answer."""
        is_outermost = step.kind == "app" and step.parent == self._root.id
        if is_outermost and abs(step.ended - self._root.ended) < _QUIET_SECONDS:
            return True
        said = step.output.get("content") if isinstance(step.output, dict) else step.output
        return bool(self._root.output) and text_of(said).strip() == self._root.output.strip()


class SpanSource:
    """One target's spans, and what it has shown so far of whether it sends any."""

    def __init__(self, port: int | None = None) -> None:
        self._port = port or 0
        self._tag = os.urandom(_TAG // 2).hex()
        self._silent_waits = 0

    def listen(self) -> "_Receiver":
        """Raises CannotMeasure if the port is taken."""
        return _receiver(self._port)

    @asynccontextmanager
    async def collect(self, root: Step, collector: str = "") -> AsyncIterator[RemoteSpans]:
        receiver = self.listen()
        await receiver.start()
        run = RemoteSpans(self._tag, receiver.url, root, collector)
        receiver.sends.setdefault(self._tag, False)
        receiver.runs[run.trace] = run
        try:
            yield run
        finally:
            del receiver.runs[run.trace]

    @property
    def sends(self) -> bool:
        return self.listen().sends[self._tag]

    async def wait(self, run: RemoteSpans, *, needed: bool) -> None:
        if self.sends or ((needed or self._port) and self._silent_waits < _SILENT_WAITS):
            await run.wait(for_calls=needed)
            self._silent_waits += not run.steps


class _Receiver:
    def __init__(self, port: int) -> None:
        try:
            self._socket = socket.create_server(("127.0.0.1", port))
        except OSError as error:
            raise CannotMeasure(
                f"cannot take the app's spans on port {port}: {os.strerror(error.errno or 0)}. "
                'Stop what is listening there, or choose another "otlp_port".'
            ) from None
        self.url = f"http://127.0.0.1:{self._socket.getsockname()[1]}"
        self.runs: dict[str, RemoteSpans] = {}  # By trace id.
        self.sends: dict[str, bool] = {}  # By a target's tag.
        self._started = False
        self._server: Any = None

    async def start(self) -> None:
        if not self._started:
            self._started = True
            loop = asyncio.get_running_loop()
            self._listening = await loop.create_server(self._connection, sock=self._socket)

    def _connection(self) -> Any:
        if self._server is None:  # Most apps never connect, and this import is slow.
            from aiohttp import web

            self._server = web.Server(self._handle, access_log=None, auto_decompress=False)
        return self._server()

    async def _handle(self, request: Any) -> Any:
        from aiohttp import web

        from evalship.spans import MAX_BODY_BYTES, BodyRefused, read_body

        owner = self.runs.get(request.path.split("/")[1])
        # Metrics and logs follow the same variable. Refusing them would make the app retry.
        if request.path.endswith(("/metrics", "/logs")):
            return web.Response()
        try:
            body = await request.clone(client_max_size=MAX_BODY_BYTES).read()
            if owner and owner.collector:
                await _relay(owner.collector, body, request.headers)
            spans = read_body(body, request.content_type)
        except (BodyRefused, UsageError, web.HTTPRequestEntityTooLarge) as error:
            # A batch does not say whose spans it held, so any run under way may have lost some.
            for run in [owner] if owner else self.runs.values():
                run.refused = f"a batch of spans was refused: {error}"
            return web.Response(status=getattr(error, "status", 400), text=str(error))
        found: dict[str, list[Step]] = {}
        for span in spans:
            found.setdefault(owner.trace if owner else span.trace, []).append(span.step)
        for trace, steps in found.items():
            if trace[:_TAG] in self.sends and any(step.kind != "app" for step in steps):
                self.sends[trace[:_TAG]] = True
            if trace in self.runs:
                self.runs[trace].add(steps, len(body) * len(steps) // len(spans))
        is_json = "json" in request.content_type
        return web.Response(body=b"{}" if is_json else b"", content_type=request.content_type)


async def _relay(url: str, body: bytes, headers: Any) -> None:
    """Pass a request on. A collector that is down is no reason to fail a case."""
    from evalship.providers import http
    from evalship.providers.access import Address

    hop = ("host", "connection", "content-length", "transfer-encoding")
    kept = {name: value for name, value in headers.items() if name.lower() not in hop}
    with suppress(CallFailed, UsageError, TimeoutError):
        async with asyncio.timeout(_RELAY_SECONDS):
            await http.read(await http.Endpoint(Address(url, {})).post(body, kept))


_receiver = cache(_Receiver)
in_child(_receiver.cache_clear)
