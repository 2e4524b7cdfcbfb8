"""The way to Redis, for all that replicas share. No request fails or stalls for want of it."""

import asyncio
import os
from collections.abc import Awaitable, Callable, Coroutine
from concurrent.futures import Future, wait
from functools import cache
from typing import TYPE_CHECKING, Any, TypeVar
from urllib.parse import parse_qs, unquote, urlsplit

from evalship.core.batches import Batches
from evalship.core.environment import expand
from evalship.core.errors import CannotMeasure, UsageError, require
from evalship.core.forks import reset_in_child
from evalship.core.loop import LoopThread, new_loop
from evalship.core.secrets import remember
from evalship.core.settings import CacheSettings
from evalship.core.store import StoreError
from evalship.core.warnings import WarnOnce, log, warn

if TYPE_CHECKING:
    from redis.asyncio import Redis

T = TypeVar("T")
Work = Callable[["Redis"], Awaitable[T]]

PREFIX = b"evalship:1:"  # The number is the format: versions that differ share nothing.

_PATIENCE_SECONDS = 0.5
_PROBE_SECONDS = 0.5
_CONNECTIONS = 16
_MOST_UNSENT = 10_000

# Connections belong to one loop. With a loop of their own they outlive the callers' loops, so
# a write is still finished after `asyncio.run` has returned.
_thread = LoopThread(new_loop)
_clients: list["Redis"] = []  # A child keeps its parent's, since closing them would end both.


class Link:
    """One Redis server. `work` is a function of a `redis.asyncio.Redis`."""

    def __init__(self, url: str) -> None:
        require("redis.asyncio", "redis")
        self._url = url
        self._warn = WarnOnce()
        try:
            parts = urlsplit(url)
            self._passwords = [unquote(parts.password or "")]
            self._passwords += parse_qs(parts.query).get("password", [])
            self.location = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"
            self._reset()
            if "@" in parts.path + parts.query + parts.fragment:  # A password cut short.
                raise ValueError
        except (ValueError, TypeError):
            # Neither the URL nor the library's words about it are shown: both may hold a password.
            raise UsageError(
                "the cache URL is not a Redis URL. Write it as redis://HOST:6379/0 or "
                "rediss://USER:PASSWORD@HOST:6379/0, with any / ? # @ in the password "
                "percent-encoded."
            ) from None
        for password in (parts.password or "", *self._passwords):
            remember(password)
        self._exit = Batches[Future[Any]]("cached replies", self._finish)
        reset_in_child(self)

    def _reset(self) -> None:
        from redis.asyncio import Redis
        from redis.asyncio.retry import Retry
        from redis.backoff import NoBackoff
        from redis.exceptions import ConnectionError

        self.up = True
        self._unsent: set[Future[Any]] = set()
        self._turns = asyncio.Semaphore(_CONNECTIONS)
        self._client = Redis.from_url(
            self._url,
            socket_timeout=_PATIENCE_SECONDS,
            socket_connect_timeout=2 * _PATIENCE_SECONDS,
            retry=Retry(NoBackoff(), 1, (ConnectionError,)),  # Idle connections get closed.
        )
        _clients.append(self._client)

    async def ask(self, work: Work[T]) -> T | None:
        """What `work` returns, or None if Redis is down or fails."""
        if not self.up:
            return None
        # A command that is cancelled midway costs its connection, so it runs to its end.
        return await asyncio.shield(asyncio.wrap_future(self._start(self._try(work))))

    def tell(self, work: Work[T]) -> Future[T | None] | None:
        """Start a write that is finished before exit. None if Redis is down or far behind."""
        if not self.up or len(self._unsent) >= _MOST_UNSENT:
            return None
        writing = self._start(self._try(work))
        self._unsent.add(writing)
        writing.add_done_callback(self._unsent.discard)
        self._exit.add(writing, 0)
        return writing

    def demand(self, work: Work[T]) -> T:
        """Blocking, for commands, which report a failure where a request would go on."""

        async def run() -> T:
            return await work(self._client)

        try:
            return self._start(run()).result()
        except Exception as error:
            raise StoreError(self._trouble(error)) from None

    def _start(self, coroutine: Coroutine[Any, Any, T]) -> Future[T]:
        return asyncio.run_coroutine_threadsafe(coroutine, _thread.loop)

    def _finish(self, writes: list[Future[Any]]) -> None:
        wait(writes, timeout=10)

    async def _try(self, work: Work[T]) -> T | None:
        from redis.exceptions import ResponseError

        async with self._turns:
            try:
                return await work(self._client) if self.up else None
            except Exception as error:
                self._warn(f"going on without Redis: {self._trouble(error)}")
                # A server that is full or read-only refuses writes, and still serves reads.
                if self.up and not isinstance(error, ResponseError):
                    self.up = False
                    self._probing = asyncio.create_task(self._probe())
                return None

    async def _probe(self) -> None:
        while not self.up:
            await asyncio.sleep(_PROBE_SECONDS)
            try:
                await self._client.exists(PREFIX)
            except Exception:
                continue
            self.up, self._warn = True, WarnOnce()
            log.info("evalship: using %s again", self.location)

    def _trouble(self, error: Exception) -> str:
        cause = str(error).rstrip(".") or type(error).__name__
        for password in filter(None, self._passwords):  # Even one too short for `scrub`.
            cause = cause.replace(password, "[secret]")
        return f"cannot use {self.location}: {cause}."


def link_for(settings: CacheSettings) -> Link | None:
    """The Redis that the suite or the environment names, if any. It does no I/O."""
    url = os.environ.get("EVALSHIP_CACHE_URL", "").strip()
    try:
        url = expand(settings.url) if settings.url else url
    except CannotMeasure as error:
        # The file that production runs must also run on a laptop that has no Redis.
        if not url:
            _warn_unset(f"going on without Redis: {error}")
    return _link(url) if url else None


_link = cache(Link)
_warn_unset = cache(warn)
