"""Noticing that a Python target calls out other than through Client, at an unknown cost."""

import gc
import socket
import sys
from functools import cache
from typing import Any

from evalship.core.scope import current_scope
from evalship.pipeline import production_requests

_EVENTS = frozenset(
    ("socket.connect", "http.client.send", "subprocess.Popen", "os.system", "os.fork")
)


_POOLED = ("HTTP11Connection", "AsyncHTTP11Connection", "HTTP2Connection", "AsyncHTTP2Connection")


_seen = 0  # How many of those events were not evalship's own.


class Traffic:
    """Watches the whole process for outgoing calls.

    It cannot watch one case, because an app's own threads have no scope, and a connection that one
    case opens may be used by all that follow.
    """

    def __init__(self) -> None:
        _watch()
        self._pooled = _pooled_connections()
        self._start = self._activity()

    def has_uncounted(self) -> bool:
        # gRPC connects where no hook can see it.
        return "grpc" in sys.modules or self._activity() != self._start

    def _activity(self) -> object:
        request_counts = [each.info().rpartition(",")[2] for each in self._pooled]
        return _seen, production_requests(), request_counts


@cache
def _watch() -> None:
    sys.addaudithook(_notice)


def _notice(event: str, arguments: tuple[Any, ...]) -> None:
    global _seen
    if event not in _EVENTS:
        return
    scope = current_scope()
    # Only the app's own code counts: in its step, or on a thread that has no scope.
    if not (scope.step.kind == "app" if scope.step else scope.source == "production"):
        return
    if event == "socket.connect" and arguments[0].type != socket.SOCK_STREAM:
        return  # Logs and metrics.
    frame: Any = sys._getframe(1)
    while frame:  # Traces are exported from a thread of their own.
        if frame.f_globals.get("__package__") == "evalship.tracing":
            return
        frame = frame.f_back
    _seen += 1


def _pooled_connections() -> list[Any]:
    """Those on which httpx, which the SDKs use, could make a request without connecting."""
    if not any(name.startswith("httpcore") for name in list(sys.modules)):
        return []
    return [each for each in gc.get_objects() if type(each).__name__ in _POOLED]
