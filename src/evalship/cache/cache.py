"""The interface of a cache of replies, and the choice between SQLite and Redis."""

from collections.abc import Collection
from pathlib import Path
from typing import Protocol

from evalship.cache.entries import WRITE_QUEUE, Lookup, Stats
from evalship.cache.redis import RedisCache, RedisConnection, redis_for
from evalship.cache.sqlite import SqliteCache
from evalship.core.reply import Completion
from evalship.core.runtime import flush_all
from evalship.core.settings import CacheSettings
from evalship.core.store import home


class Cache(Protocol):
    """A cache never fails or stalls a request. If it is unusable, it warns and reports a miss."""

    async def get(self, key: bytes, ttl: float | None = None) -> Lookup:
        """Look up a reply. One that has expired or is older than `ttl` seconds is a miss."""

    def put(
        self, key: bytes, completion: Completion, ttl: float, owner: bytes | None = None
    ) -> None:
        """Store a reply. It is written in the background, but this process can read it at once."""

    async def drop(self, key: bytes, rejected: bytes) -> None:
        """Remove a reply, even one that is still queued, and record its digest as `rejected`."""

    async def allow(self, key: bytes, rejected: bytes) -> None:
        """Forget that an answer was rejected, so that it is cached when it is next given."""

    def stats(self) -> Stats:
        """Count replies. This and the rest are for commands: they block, and raise StoreError."""

    def owners(self) -> dict[bytes, bytes | None]:
        """The key of every reply, with the `owner` that it was put with."""

    def erase(self, keys: Collection[bytes]) -> None:
        """Remove these replies, and leave no copy of them in a file of ours."""

    def clear(self) -> Stats:
        """Remove every reply. Returns what the cache held."""


_caches: dict[Path | RedisConnection, Cache] = {}


def open_cache(settings: CacheSettings) -> Cache:
    """The one cache of this process for a home folder or a Redis server. It does no I/O."""
    return cache_at(redis_for(settings) or home())


def cache_at(place: Path | RedisConnection) -> Cache:
    made = RedisCache(place) if isinstance(place, RedisConnection) else SqliteCache(place)
    return _caches.setdefault(place, made)


def flush_replies(timeout: float) -> None:
    """Wait until the replies that were put in any cache are written, for up to `timeout` each."""
    flush_all(WRITE_QUEUE, timeout)
