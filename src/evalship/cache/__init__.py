"""The exact cache: whole replies under a hash of the whole request, in SQLite or in Redis."""

from evalship.cache.cache import Cache, open_cache
from evalship.cache.entries import DIGEST_BYTES, REMEDY, Digests, answer_digest, request_key
from evalship.cache.redis import PREFIX, RedisConnection, Work, redis_for
from evalship.cache.sqlite import Sweeper

__all__ = [
    "DIGEST_BYTES",
    "PREFIX",
    "REMEDY",
    "Cache",
    "Digests",
    "RedisConnection",
    "Sweeper",
    "Work",
    "answer_digest",
    "open_cache",
    "redis_for",
    "request_key",
]
