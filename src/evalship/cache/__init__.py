"""The exact cache: whole replies under a hash of the whole request, in SQLite or in Redis."""

from pathlib import Path
from typing import Protocol

from evalship.cache.entries import request_key
from evalship.cache.sqlite import SqliteCache
from evalship.core.reply import Completion
from evalship.core.settings import CacheSettings
from evalship.core.store import home

__all__ = ["Cache", "open_cache", "request_key"]


class Cache(Protocol):
    """No method raises or stalls: a cache that cannot be used is one warning and a miss."""

    async def get(self, key: bytes, ttl: float | None = None) -> Completion | None:
        """A copy of the reply, unless it has expired or is older than the reader's `ttl`."""

    def put(self, key: bytes, completion: Completion, ttl: float) -> None:
        """Keep a reply. It is written later, but this process can read it at once."""

    async def drop(self, key: bytes) -> None:
        """Forget a reply, even one that is still waiting to be written."""


_caches: dict[Path, SqliteCache] = {}


def open_cache(settings: CacheSettings) -> SqliteCache:
    place = home()
    return _caches.get(place) or _caches.setdefault(place, SqliteCache(place))
