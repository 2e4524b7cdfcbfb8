"""The cache of many machines: entries in Redis, which expires them."""

import asyncio
import struct
import time
from concurrent.futures import Future
from math import ceil
from typing import TYPE_CHECKING, Any

from evalship.cache.entries import DIGEST_BYTES, REJECTED_SECONDS, Lookup, Stats, pack, unpack
from evalship.cache.link import PREFIX, Link
from evalship.core.reply import Completion

if TYPE_CHECKING:
    from redis.asyncio import Redis

_REPLY = PREFIX + b"reply:"
_REJECTED = PREFIX + b"rejected:"  # The digests of a request's wrong answers, end to end.
_TIMES = struct.Struct("!dd")  # When it was stored and when it expires, ahead of the reply.
_LONGEST_TTL = 10 * 365 * 86400


class RedisCache:
    def __init__(self, link: Link) -> None:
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
