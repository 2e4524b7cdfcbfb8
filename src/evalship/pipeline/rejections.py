"""Keeping a wrong reply out of the local caches of all replicas that share a trace store."""

import asyncio
import os
import time
import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

from evalship.cache import Cache
from evalship.core.reply import Emit, Reply
from evalship.core.request import Request
from evalship.core.runtime import in_daemon_thread
from evalship.core.steps import id_prefix
from evalship.pipeline.caching import reject
from evalship.tracing.engine import TraceStore

T = TypeVar("T")

_POLL_SECONDS = 1.0
_LATE_SECONDS = 60.0  # How far a rejection's id may lag, from a slow commit or clock skew.


class Rejections:
    """While it lives, it applies to one cache what any replica rejects."""

    def __init__(self, store: TraceStore, cache: Cache, ttl: float) -> None:
        self._store, self._cache = store, cache
        self._since = time.time() - ttl  # The cache may be older than this process.
        self._seen: set[str] = set()
        self._pid = 0

    def wrap(self, send: Callable[..., T]) -> Callable[..., T]:
        """Polling begins with a process's first request, since a thread does not survive a fork."""

        def following(request: Request, emit: Emit | None = None, reply: Reply | None = None) -> T:
            if self._pid != os.getpid() and request.scope.source == "production":
                self._pid, own = os.getpid(), weakref.ref(self)
                with suppress(RuntimeError):  # The interpreter is shutting down.
                    in_daemon_thread(lambda: _poll(own))
            return send(request, emit, reply)

        return following

    def _apply(self) -> None:
        now, first = time.time(), id_prefix(self._since - _LATE_SECONDS)
        with self._store as db:
            rows = dict(db.execute("SELECT id, receipt FROM rejections WHERE id > ?", (first,)))
        for id in sorted(rows.keys() - self._seen):  # A row may undo an earlier one.
            asyncio.run(reject(self._cache, rows[id], again=False))
        self._since, self._seen = now, set(rows)


def _poll(own: "weakref.ref[Rejections]") -> None:
    while rejections := own():
        with suppress(Exception):  # The tracer reports a store that is down.
            rejections._apply()
        del rejections
        time.sleep(_POLL_SECONDS)


_living = weakref.WeakValueDictionary[tuple[TraceStore, Cache, float], Rejections]()


def rejections_for(store: TraceStore, cache: Cache, ttl: float) -> Rejections:
    """Suites share one only if they have the same `ttl`, which says how far back it reads."""
    return _living.setdefault((store, cache, ttl), Rejections(store, cache, ttl))
