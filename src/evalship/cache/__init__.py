"""The exact cache: whole replies under a hash of the whole request, in SQLite or in Redis.

`open_cache` gives a suite its `Cache`, and `request_key` gives a request its key. The Redis
connection and the sweeper of expired rows are shared with rate limits and the semantic cache.
"""

from evalship.cache.cache import Cache, cache_at, flush_replies, open_cache
from evalship.cache.entries import DIGEST_BYTES, REMEDY, Digests, answer_digest, request_key
from evalship.cache.redis import RedisConnection, Work, expiry_ms, redis_for, redis_key
from evalship.cache.sqlite import Sweeper

__all__ = [
    "DIGEST_BYTES",
    "REMEDY",
    "Cache",
    "Digests",
    "RedisConnection",
    "Sweeper",
    "Work",
    "answer_digest",
    "cache_at",
    "expiry_ms",
    "flush_replies",
    "open_cache",
    "redis_for",
    "redis_key",
    "request_key",
]
