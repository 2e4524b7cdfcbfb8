"""The cache of many machines, and the Redis connection for all that replicas share."""

import asyncio
import os
import struct
import time
from collections.abc import Awaitable, Callable, Coroutine
from concurrent.futures import Future, wait
from functools import cache
from math import ceil
from typing import TYPE_CHECKING, Any, TypeVar
from urllib.parse import parse_qs, unquote, urlsplit

from evalship.cache.entries import DIGEST_BYTES, REJECTED_SECONDS, Lookup, Stats, pack, unpack
from evalship.core.environment import expand
from evalship.core.errors import CannotMeasure, UsageError, WarnOnce, log, require, warn
from evalship.core.reply import Completion
from evalship.core.runtime import Batches, LoopThread, new_loop, reset_in_child
from evalship.core.secrets import remember
from evalship.core.settings import CacheSettings
from evalship.core.store import StoreError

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


_REPLY = PREFIX + b"reply:"
_REJECTED = PREFIX + b"rejected:"  # The digests of a request's wrong answers, end to end.
_TIMES = struct.Struct("!dd")  # When it was stored and when it expires, ahead of the reply.
_LONGEST_TTL = 10 * 365 * 86400


class RedisConnection:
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


def redis_for(settings: CacheSettings) -> RedisConnection | None:
    """The Redis that the suite or the environment names, if any. It does no I/O."""
    url = os.environ.get("EVALSHIP_CACHE_URL", "").strip()
    try:
        url = expand(settings.url) if settings.url else url
    except CannotMeasure as error:
        # The file that production runs must also run on a laptop that has no Redis.
        if not url:
            _warn_unset(f"going on without Redis: {error}")
    return _link(url) if url else None


_link = cache(RedisConnection)
_warn_unset = cache(warn)


class RedisCache:
    def __init__(self, link: RedisConnection) -> None:
        self._link = link
        self._writing: dict[bytes, tuple[bytes, Future[Any]]] = {}
        # Keys and their rejected answers, kept through an outage until Redis has been told.
        self._dropping: set[tuple[bytes, bytes]] = set()

    async def get(self, key: bytes, ttl: float | None = None) -> Lookup:
        if self._dropping:
            await self._send_drops()
            if unsent := tuple(digest for name, digest in self._dropping.copy() if name == key):
                return Lookup(None, unsent)
        names = (_name(key), _name(key, _REJECTED))
        writing = self._writing.get(key)
        read: Any = [writing[0], b""] if writing else await self._link.ask(lambda r: r.mget(names))
        if read is None:
            return Lookup()
        entry, digests = read
        starts = range(0, len(digests or b""), DIGEST_BYTES)
        found = Lookup(None, tuple(digests[at : at + DIGEST_BYTES] for at in starts))
        if entry and len(entry) >= _TIMES.size:
            stored, expires = _TIMES.unpack_from(entry)
            if time.time() < (expires if ttl is None else min(expires, stored + ttl)):
                found.completion = unpack(entry[_TIMES.size :])
        return found

    def put(self, key: bytes, completion: Completion, ttl: float) -> None:
        if not self._link.up or (value := pack(completion)) is None:
            return
        now, lifetime = time.time(), ceil(min(ttl, _LONGEST_TTL) * 1000)
        entry = _TIMES.pack(now, now + ttl) + value
        if written := self._link.tell(lambda redis: redis.set(_name(key), entry, px=lifetime)):
            self._writing[key] = (entry, written)
            written.add_done_callback(lambda _: self._writing.pop(key, None))

    async def drop(self, key: bytes, rejected: bytes) -> None:
        if writing := self._writing.pop(key, None):
            await asyncio.wait([asyncio.wrap_future(writing[1])], timeout=5)
        self._dropping.add((key, rejected))
        await self._send_drops()

    async def _send_drops(self) -> None:
        drops = self._dropping.copy()

        async def send(redis: "Redis") -> bool:
            for key, rejected in drops:
                name = _name(key, _REJECTED)
                await redis.unlink(_name(key))
                if rejected not in (await redis.get(name) or b""):
                    await redis.append(name, rejected)
                await redis.expire(name, REJECTED_SECONDS)
            return True

        if await self._link.ask(send):
            self._dropping -= drops

    def stats(self) -> Stats:
        return self._link.demand(lambda redis: self._sweep(redis, _REPLY, remove=False))

    def clear(self) -> Stats:
        """Remove our replies, and nothing else that the server holds. Returns what they were."""
        self._link.demand(lambda redis: self._sweep(redis, _REJECTED, remove=True))
        return self._link.demand(lambda redis: self._sweep(redis, _REPLY, remove=True))

    async def _sweep(self, redis: "Redis", prefix: bytes, *, remove: bool) -> Stats:
        stats, cursor = Stats(self._link.location), None
        while cursor != 0:
            cursor, names = await redis.scan(cursor or 0, match=prefix + b"*", count=1000)
            batch = redis.pipeline(transaction=False)
            for name in names:
                batch.strlen(name)
            stats.entries += len(names)
            stats.bytes += sum(await batch.execute())
            if remove and names:
                await redis.unlink(*names)
        return stats


def _name(key: bytes, prefix: bytes = _REPLY) -> bytes:
    return prefix + key.hex().encode()
