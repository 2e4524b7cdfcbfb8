"""What a cache of replies does, and which one a suite gets."""

from pathlib import Path
from typing import Protocol

from evalship.cache.entries import Lookup, Stats
from evalship.cache.redis import RedisCache, RedisConnection, redis_for
from evalship.cache.sqlite import SqliteCache
from evalship.core.reply import Completion
from evalship.core.settings import CacheSettings
from evalship.core.store import home


class Cache(Protocol):
    """Nothing here fails or stalls a request: a cache that is unusable is a warning and a miss."""

    async def get(self, key: bytes, ttl: float | None = None) -> Lookup:
        """It has a copy of the reply, unless that has expired or is older than `ttl`."""

    def put(self, key: bytes, completion: Completion, ttl: float) -> None:
        """Keep a reply. It is written later, but this process can read it at once."""

    async def drop(self, key: bytes, rejected: bytes) -> None:
        """Forget a reply, even one that waits to be written, and note a wrong answer's digest."""

    def stats(self) -> Stats:
        """What it holds. This and `clear` are for commands: they block, and raise StoreError."""

    def clear(self) -> Stats:
        """Forget every reply. Returns what it held."""


_caches: dict[Path | RedisConnection, Cache] = {}


def open_cache(settings: CacheSettings) -> Cache:
    """The one cache of this process for a home folder or a Redis server. It does no I/O."""
    place = redis_for(settings) or home()
    made = RedisCache(place) if isinstance(place, RedisConnection) else SqliteCache(place)
    return _caches.setdefault(place, made)
