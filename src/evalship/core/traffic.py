"""Noticing that an app under test pays for calls which are not among its steps.

A request to a model's API is known by its path, so those can be counted against the steps. Any
other connection or program might be anything, and matters only in an app that traces no calls.
"""

import re
import socket
import sys
from collections.abc import Container
from contextvars import Context
from functools import cache, wraps
from types import ModuleType
from typing import Any

from msgspec import Struct

from evalship.core.imports import after_import
from evalship.core.scope import current_scope

_EVENTS = frozenset(
    ("socket.connect", "http.client.send", "subprocess.Popen", "os.system", "os.fork")
)
_MODEL_API = re.compile(
    r"(/completions|/responses|/v1/messages|/embed(dings)?|/rerank|/api/(chat|generate)|/v2/chat"
    r"|/(converse|invoke)(-[a-z-]*stream)?|:\w*([gG]enerateContent|[eE]mbedContents?|[pP]redict))$"
)
_NO_REPLY = re.compile(r"(?i)(embed\w*|rerank|invoke|predict)$")  # These may be a search's.
_POST = re.compile(rb"POST ([^ ?]+)")
_TELEMETRY = ("evalship.tracing.", "opentelemetry.exporter.")
# The source of code that has no scope of its own. In a command target, that is the eval.
_UNSCOPED = Context().run(current_scope).source


class Outbound(Struct):
    """What a run sent other than through `Client`."""

    model_calls: int = 0
    other: int = 0
    replies: int = 0  # Those of the model calls that are surely this run's, and ask for a reply.

    def exceeds(self, traced_calls: int) -> bool:
        """Whether it may have paid for more than the calls that its spans show."""
        return self.model_calls > traced_calls or (self.other > 0 and not traced_calls)


# The whole process is watched, because an app's own threads have no scope, and a connection that
# one case opens may be used by all that follow. Only a call to a model counts for its own case.
shared = Outbound()
_by_run: dict[int, Outbound] = {}


class OutboundCounter:
    """Counts a run's traffic from now until `stop`. `steps` is the list in its scope."""

    def __init__(self, steps: object, other_since: int) -> None:
        install()
        self._key, self._before = id(steps), Outbound(shared.model_calls, other_since)
        _by_run[self._key] = Outbound()

    def stop(self) -> Outbound:
        own = _by_run.pop(self._key)
        # gRPC connects where no hook can see it.
        other = shared.other - self._before.other + ("grpc" in sys.modules)
        unscoped = shared.model_calls - self._before.model_calls
        return Outbound(own.model_calls + unscoped, other, own.replies)


def is_watching() -> bool:
    """Whether an eval is running an app in this process."""
    return bool(_by_run)


@cache
def install() -> None:
    sys.addaudithook(_notice)
    # The SDKs use these, and a request on a pooled connection raises no audit event.
    for name in ("httpx", "httpx2"):
        after_import(name, _watch_httpx)


def _notice(event: str, arguments: tuple[Any, ...], wanted: Container[str] = _EVENTS) -> None:
    # Python calls this even as it exits, when the module's own names are gone.
    if event not in wanted:
        return
    if event == "socket.connect" and arguments[0].type != socket.SOCK_STREAM:
        return  # Logs and metrics.
    is_request = event == "http.client.send" and isinstance(arguments[1], bytes)
    post = _POST.match(arguments[1]) if is_request else None
    _count(post[1].decode(errors="replace") if post else "")


def _watch_httpx(httpx: ModuleType) -> None:
    send, send_async = httpx.Client.send, httpx.AsyncClient.send

    def counted(response: Any) -> Any:
        request = response.request
        _count(request.url.path if request.method == "POST" and response.is_success else "")
        return response

    @wraps(send)
    def watched(*args: Any, **kwargs: Any) -> Any:
        return counted(send(*args, **kwargs))

    @wraps(send_async)
    async def watched_async(*args: Any, **kwargs: Any) -> Any:
        return counted(await send_async(*args, **kwargs))

    httpx.Client.send, httpx.AsyncClient.send = watched, watched_async


def _count(posted_to: str) -> None:
    scope = current_scope()
    unscoped = scope.source == _UNSCOPED
    if _MODEL_API.search(posted_to):
        if counts := _by_run.get(id(scope.steps), shared if unscoped else None):
            counts.model_calls += 1
            counts.replies += not _NO_REPLY.search(posted_to)
    # A connection inside a tool, a retrieval or a model step is already explained by that step.
    elif (scope.step.kind == "app" if scope.step else unscoped) and not _is_telemetry():
        shared.other += 1


def _is_telemetry() -> bool:
    frame: Any = sys._getframe(1)
    while frame:
        if str(frame.f_globals.get("__name__")).startswith(_TELEMETRY):
            return True
        frame = frame.f_back
    return False
