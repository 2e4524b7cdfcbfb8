"""Taking in the spans that apps post, and handing them to the trace store."""

import asyncio
from collections import defaultdict
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor

from aiohttp import web
from msgspec.structs import replace

from evalship import tracing
from evalship.core.errors import UsageError, WarnOnce
from evalship.core.runtime import flush_all
from evalship.core.scope import Scope
from evalship.gateway.callers import Caller, scope_for
from evalship.gateway.calls import receive
from evalship.gateway.catalog import Catalog
from evalship.spans import BodyRefused, Span, read_body
from evalship.wires.server import GatewayError

SPAN_PATHS = ("/v1/traces", "/api/public/otel/v1/traces")  # The second is Langfuse's.
_LARGE_BYTES = 2**21  # The sender of such a body waits until it is stored, which bounds memory.


class SpanIntake:
    """Reads one body at a time, on a thread, so that requests to models do not wait for it."""

    def __init__(self) -> None:
        # Not a lock: a sender that hung up would release it while its body was still being read.
        self._reader = ThreadPoolExecutor(1, "evalship")
        self._warn = WarnOnce()

    async def post(self, http: web.BaseRequest, caller: Caller, catalog: Catalog) -> web.Response:
        body, kind = await receive(http), http.content_type
        scope = scope_for(Scope(), caller, http.headers, {})
        # A span may belong to any suite, so it is masked by the rules of all.
        tracer = tracing.strictest(catalog.tracers)
        if tracer.store.is_shared:  # An exporter keeps the spans that get a 503, and tries again.
            await asyncio.to_thread(tracer.require_store)
        try:
            await asyncio.wrap_future(self._reader.submit(self._take, body, kind, scope, tracer))
        except BodyRefused as error:
            code = "request_too_large" if error.status == 413 else "bad_request"
            raise GatewayError(f"The spans are refused: {error}", error.status, code) from None
        except UsageError as error:
            self._warn(message := f"Spans in protobuf cannot be read: {error}")
            raise GatewayError(message, 501, "not_installed") from None
        if "json" in kind:
            return web.Response(body=b"{}", content_type="application/json")
        return web.Response(body=b"", content_type="application/x-protobuf")

    def _take(self, body: bytearray, kind: str, scope: Scope, tracer: tracing.Tracer) -> None:
        spans, is_large = read_body(body, kind), len(body) > _LARGE_BYTES
        body.clear()  # Storing its spans takes as much memory again.
        if any(span.store for span in spans):  # Our own export, which may have come back.
            own = tracer.store_id()
            spans = [span for span in spans if span.store != own]
        for run in _runs(spans):
            steps = [span.step for span in run]
            of_run = replace(
                scope,
                source=next((span.source for span in run if span.source), scope.source),
                trace=run[0].trace,
                step=None,
                user=next((span.user for span in run if span.user), None),
                session=next((span.session for span in run if span.session), None),
            )
            if not tracer.record_steps(steps, of_run, suite=run[-1].service, wait=True):
                raise GatewayError("The trace store is behind. Try again.", 503, "unavailable")
        if is_large:
            flush_all("traces")


def _runs(spans: list[Span]) -> Iterable[list[Span]]:
    """The spans of each trace, apart for each user.

    One that names none is its nearest ancestor's, or else goes with the trace's first user.
    """
    first_users = {span.trace: span.user for span in reversed(spans) if span.user}
    children = defaultdict[object, list[Span]](list)
    for span in spans if first_users else ():
        children[span.trace, span.step.parent].append(span)
    named = [span for span in spans if span.user]
    for span in named:  # The list grows as it is read.
        for child in children.pop((span.trace, span.step.id), ()):
            if not child.user:
                child.user = span.user
                named.append(child)
    runs = defaultdict[object, list[Span]](list)
    for span in spans:
        runs[span.trace, span.user or first_users.get(span.trace), span.source].append(span)
    return runs.values()
