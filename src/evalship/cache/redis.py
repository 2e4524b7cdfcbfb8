"""The cache of many machines: entries in Redis, which expires them."""

import asyncio
import struct
import time
from concurrent.futures import Future
from math import ceil
from typing import TYPE_CHECKING, Any

from evalship.cache.entries import Stats, pack, unpack
from evalship.cache.link import PREFIX, Link
from evalship.core.reply import Completion

if TYPE_CHECKING:
    from redis.asyncio import Redis

_REPLY = PREFIX + b"reply:"
_TIMES = struct.Struct("!dd")  # When it was stored and when it expires, ahead of the reply.
_LONGEST_TTL = 10 * 365 * 86400


class RedisCache:
    def __init__(self, link: Link) -> None:
        self._link = link
        self._writing: dict[bytes, tuple[bytes, Future[Any]]] = {}
        self._dropping: set[bytes] = set()  # Kept through an outage, until Redis has been told.

    async def get(self, key: bytes, ttl: float | None = None) -> Completion | None:
        if self._dropping:
            await self._send_drops()
            if key in self._dropping:
                return None
        writing = self._writing.get(key)
        entry: Any = writing[0] if writing else await self._link.ask(lambda r: r.get(_name(key)))
        if not entry or len(entry) < _TIMES.size:
            return None
        stored, expires = _TIMES.unpack_from(entry)
        if time.time() >= (expires if ttl is None else min(expires, stored + ttl)):
            return None
        return unpack(entry[_TIMES.size :])

    def put(self, key: bytes, completion: Completion, ttl: float) -> None:
        if not self._link.up or (value := pack(completion)) is None:
            return
        now, lifetime = time.time(), ceil(min(ttl, _LONGEST_TTL) * 1000)
        entry = _TIMES.pack(now, now + ttl) + value
        if written := self._link.tell(lambda redis: redis.set(_name(key), entry, px=lifetime)):
            self._writing[key] = (entry, written)
            written.add_done_callback(lambda _: self._writing.pop(key, None))

    async def drop(self, key: bytes) -> None:
        if writing := self._writing.pop(key, None):
            await asyncio.wait([asyncio.wrap_future(writing[1])], timeout=5)
        self._dropping.add(key)
        await self._send_drops()

    async def _send_drops(self) -> None:
        keys = self._dropping.copy()
        if await self._link.ask(lambda redis: redis.unlink(*map(_name, keys))) is not None:
            self._dropping -= keys

    def stats(self) -> Stats:
        return self._link.demand(lambda redis: self._sweep(redis, remove=False))

    def clear(self) -> Stats:
        """Remove our replies, and nothing else that the server holds. Returns what they were."""
        return self._link.demand(lambda redis: self._sweep(redis, remove=True))

    async def _sweep(self, redis: "Redis", *, remove: bool) -> Stats:
        stats, cursor = Stats(self._link.location), None
        while cursor != 0:
            cursor, names = await redis.scan(cursor or 0, match=_REPLY + b"*", count=1000)
            batch = redis.pipeline(transaction=False)
            for name in names:
                batch.strlen(name)
            stats.entries += len(names)
            stats.bytes += sum(await batch.execute())
            if remove and names:
                await redis.unlink(*names)
        return stats


def _name(key: bytes) -> bytes:
    return _REPLY + key.hex().encode()
