"""The Redis connection, for all state that replicas share, and the cache of replies in Redis."""

import asyncio
import os
import struct
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Collection
from concurrent.futures import Future, wait
from functools import cache
from math import ceil
from typing import TYPE_CHECKING, Any, TypeVar
from urllib.parse import parse_qs, unquote, urlsplit

from evalship.cache.entries import (
    DIGEST_BYTES,
    OWNER_BYTES,
    REJECTED_SECONDS,
    WRITE_QUEUE,
    Digests,
    Lookup,
    Stats,
    owner_mark,
    owner_of,
    pack,
    unpack,
)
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

_PREFIX = b"evalship:1:"  # The number is the format's version, so different formats never mix.
_REPLY = b"reply:"
_REJECTED = b"rejected:"  # Holds the digests of a request's rejected answers, concatenated.
_TIMES = struct.Struct("!dd")  # An entry starts with when it was stored and when it expires.
_MAX_TTL = 10 * 365 * 86400

_TIMEOUT_SECONDS = 0.5
_PROBE_SECONDS = 0.5
_CONNECTIONS = 16
_MAX_UNSENT = 10_000

# A connection is bound to one event loop. Giving Redis its own loop lets a write finish even after
# the caller's `asyncio.run` has returned.
_thread = LoopThread(new_loop)
# A forked child keeps its parent's clients here, since freeing one would close shared sockets.
_clients: list["Redis"] = []


def redis_key(kind: bytes, digest: bytes = b"") -> bytes:
    """The name of one of our keys, such as b"evalship:1:reply:9f86d0"."""
    return _PREFIX + kind + digest.hex().encode()


def _digest(name: bytes) -> bytes:
    return bytes.fromhex(name.rpartition(b":")[2].decode())


def expiry_ms(seconds: float) -> int:
    """A lifetime in milliseconds, within the range that Redis accepts."""
    return max(1, ceil(min(seconds, _MAX_TTL) * 1000))


class RedisConnection:
    """One Redis server. Each `work` is an async function that is given a `redis.asyncio.Redis`.

    Requests use `read` and `write_later`, which never raise. After a failure they do nothing until
    a background probe finds the server up again. Commands use `run`, which raises.
    """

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
            if "@" in parts.path + parts.query + parts.fragment:  # An unescaped password.
                raise ValueError
        except (ValueError, TypeError):
            # Neither the URL nor the library's message is shown, since both may hold a password.
            raise UsageError(
                "the cache URL is not a Redis URL. Write it as redis://HOST:6379/0 or "
                "rediss://USER:PASSWORD@HOST:6379/0, with any / ? # @ in the password "
                "percent-encoded."
            ) from None
        for password in (parts.password or "", *self._passwords):
            remember(password)
        # Writes start at once. This queue only makes a flush, or the exit, wait for them.
        self._writes = Batches[Future[Any]](WRITE_QUEUE, self._wait_for)
        reset_in_child(self)

    def _reset(self) -> None:
        from redis.asyncio import Redis
        from redis.asyncio.retry import Retry
        from redis.backoff import NoBackoff
        from redis.exceptions import ConnectionError

        self.up = True
        self._unsent: set[Future[Any]] = set()
        self._slots = asyncio.Semaphore(_CONNECTIONS)
        self._client = Redis.from_url(
            self._url,
            socket_timeout=_TIMEOUT_SECONDS,
            socket_connect_timeout=2 * _TIMEOUT_SECONDS,
            retry=Retry(NoBackoff(), 1, (ConnectionError,)),  # Servers close idle connections.
        )
        _clients.append(self._client)

    async def read(self, work: Work[T]) -> T | None:
        """What `work` returns, or None if Redis is down or fails. The work may also write."""
        if not self.up:
            return None
        # Shielded, because cancelling a command midway closes its connection.
        return await asyncio.shield(asyncio.wrap_future(_thread.submit(self._try(work))))

    def write_later(self, work: Work[T]) -> Future[T | None] | None:
        """Start a write that is finished before exit. None if Redis is down or far behind."""
        if not self.up or len(self._unsent) >= _MAX_UNSENT:
            return None
        writing = _thread.submit(self._try(work))
        self._unsent.add(writing)
        writing.add_done_callback(self._unsent.discard)
        self._writes.add(writing, 0)
        return writing

    def run(self, work: Work[T]) -> T:
        """What `work` returns. Blocks, and raises StoreError if Redis fails."""

        async def call() -> T:
            return await work(self._client)

        try:
            return _thread.submit(call()).result()
        except Exception as error:
            raise StoreError(self._describe(error)) from None

    def digests(self, kind: bytes) -> list[bytes]:
        """What our keys of one kind were named after. Blocks, and raises StoreError."""

        async def read(redis: "Redis") -> list[bytes]:
            return [_digest(name) async for names in _scan(redis, kind) for name in names]

        return self.run(read)

    def delete(self, kind: bytes, digests: Collection[bytes]) -> None:
        """Blocks, and raises StoreError."""
        names = [redis_key(kind, digest) for digest in digests]

        async def delete(redis: "Redis") -> None:
            for start in range(0, len(names), 1000):
                await redis.unlink(*names[start : start + 1000])

        self.run(delete)

    def delete_all(self, kind: bytes) -> int:
        """Delete our keys of one kind, and count them. Blocks, and raises StoreError."""

        async def delete(redis: "Redis") -> int:
            return sum([await redis.unlink(*names) async for names in _scan(redis, kind)])

        return self.run(delete)

    def _wait_for(self, writes: list[Future[Any]]) -> None:
        wait(writes, timeout=10)

    async def _try(self, work: Work[T]) -> T | None:
        from redis.exceptions import ResponseError

        async with self._slots:
            try:
                return await work(self._client) if self.up else None
            except Exception as error:
                self._warn(f"going on without Redis: {self._describe(error)}")
                # A server that is full or read-only refuses writes, and still serves reads.
                if self.up and not isinstance(error, ResponseError):
                    self.up = False
                    self._probing = asyncio.create_task(self._probe())
                return None

    async def _probe(self) -> None:
        while not self.up:
            await asyncio.sleep(_PROBE_SECONDS)
            try:
                await self._client.exists(_PREFIX)
            except Exception:
                continue
            self.up, self._warn = True, WarnOnce()
            log.info("evalship: using %s again", self.location)

    def _describe(self, error: Exception) -> str:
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
        # An unset variable is no error, so that a production suite also runs on a laptop.
        if not url:
            _warn_unset(f"going on without Redis: {error}")
    return _connection(url) if url else None


_connection = cache(RedisConnection)
_warn_unset = cache(warn)


class RedisCache:
    """A `Cache` that replicas share."""

    def __init__(self, redis: RedisConnection) -> None:
        self._redis = redis
        # Whether each key's answer is rejected, until Redis confirms it. So an outage loses none.
        self._dropping: dict[tuple[bytes, bytes], bool] = {}
        self._reset()
        reset_in_child(self)

    def _reset(self) -> None:
        # A parent's writes never end in a forked child, which would serve them even after a drop.
        self._writing: dict[bytes, tuple[bytes, Future[Any]]] = {}

    async def get(self, key: bytes, ttl: float | None = None) -> Lookup:
        if self._dropping:
            await self._send_drops()
            drops = (drop for drop, is_rejected in self._dropping.copy().items() if is_rejected)
            if unsent := tuple(digest for name, digest in drops if name == key):
                return Lookup(None, unsent)
        names = (redis_key(_REPLY, key), redis_key(_REJECTED, key))
        values: Any
        if writing := self._writing.get(key):
            values = [writing[0], b""]
        else:
            values = await self._redis.read(lambda redis: redis.mget(names))
        if values is None:
            return Lookup()
        entry, digests = values
        found = Lookup(None, _split(digests))
        if entry and len(entry) >= _TIMES.size:
            stored, expires = _TIMES.unpack_from(entry)
            if time.time() < (expires if ttl is None else min(expires, stored + ttl)):
                found.completion = unpack(entry[_TIMES.size :])
        return found

    def put(
        self, key: bytes, completion: Completion, ttl: float, owner: bytes | None = None
    ) -> None:
        if not self._redis.up or (value := pack(completion)) is None:
            return
        now, lifetime = time.time(), expiry_ms(ttl)
        entry = _TIMES.pack(now, now + ttl) + owner_mark(key, owner) + value
        name = redis_key(_REPLY, key)
        if written := self._redis.write_later(lambda redis: redis.set(name, entry, px=lifetime)):
            self._writing[key] = (entry, written)
            written.add_done_callback(lambda _: self._writing.pop(key, None))

    async def drop(self, key: bytes, rejected: bytes) -> None:
        if writing := self._writing.pop(key, None):
            await asyncio.wait([asyncio.wrap_future(writing[1])], timeout=5)
        self._dropping[key, rejected] = True
        await self._send_drops()

    async def allow(self, key: bytes, rejected: bytes) -> None:
        self._dropping[key, rejected] = False
        await self._send_drops()

    async def _send_drops(self) -> None:
        drops = self._dropping.copy()

        async def send(redis: "Redis") -> bool:
            for (key, digest), is_rejected in drops.items():
                name = redis_key(_REJECTED, key)
                digests = _split(await redis.get(name))
                if is_rejected:
                    await redis.unlink(redis_key(_REPLY, key))
                    await redis.append(name, b"" if digest in digests else digest)
                elif digest in digests:
                    await redis.set(name, b"".join(set(digests) - {digest}))
                await redis.expire(name, REJECTED_SECONDS)
            return True

        if await self._redis.read(send):
            for drop, _ in drops.items() & self._dropping.copy().items():
                self._dropping.pop(drop, None)

    def stats(self) -> Stats:
        async def measure(redis: "Redis") -> Stats:
            stats = Stats(self._redis.location)
            async for names in _scan(redis, _REPLY):
                batch = redis.pipeline(transaction=False)
                for name in names:
                    batch.strlen(name)
                stats.entries += len(names)
                stats.bytes += sum(await batch.execute())
            return stats

        return self._redis.run(measure)

    def owners(self) -> dict[bytes, bytes | None]:
        async def read(redis: "Redis") -> dict[bytes, bytes | None]:
            owners = {}
            async for names in _scan(redis, _REPLY):
                batch = redis.pipeline(transaction=False)
                for name in names:
                    batch.getrange(name, _TIMES.size, _TIMES.size + OWNER_BYTES - 1)
                for name, start in zip(names, await batch.execute(), strict=True):
                    owners[_digest(name)] = owner_of(_digest(name), start)
            return owners

        return self._redis.run(read)

    def erase(self, keys: Collection[bytes]) -> None:
        self._redis.delete(_REPLY, keys)

    def clear(self) -> Stats:
        held = self.stats()
        self._redis.delete_all(_REJECTED)
        self._redis.delete_all(_REPLY)
        return held


def _split(digests: Any) -> Digests:
    starts = range(0, len(digests or b""), DIGEST_BYTES)
    return tuple(digests[at : at + DIGEST_BYTES] for at in starts)


async def _scan(redis: "Redis", kind: bytes) -> AsyncIterator[list[Any]]:
    """The names of our keys of one kind, in batches."""
    cursor = None
    while cursor != 0:
        cursor, names = await redis.scan(cursor or 0, match=redis_key(kind) + b"*", count=1000)
        if names:
            yield names
