"""The questions of many machines: in plain Redis, which needs no search module for this."""

import time
from math import ceil
from typing import TYPE_CHECKING, Any

from evalship.cache.link import PREFIX, Link, Work
from evalship.cache.semantic.questions import MOST_QUESTIONS, PAGE, Entry

if TYPE_CHECKING:
    from redis.asyncio import Redis

# Each text has a key of its own, so that Redis removes it the moment it expires.
_TEXT = PREFIX + b"question:"
_LOG = PREFIX + b"vectors:"
_LONGEST_MS = 10 * 365 * 86400 * 1000


class RedisQuestions:
    def __init__(self, link: Link) -> None:
        self._link = link

    def add(self, scope: bytes, entry: Entry, text: str) -> None:
        now, log = time.time(), _name(_LOG, scope)
        lifetime = max(1, ceil(min((entry.expires - now) * 1000, _LONGEST_MS)))

        async def write(redis: "Redis") -> None:
            batch = redis.pipeline(transaction=False)
            batch.set(_name(_TEXT, entry.key), text, px=lifetime)
            fields: Any = entry._asdict()
            batch.xadd(log, fields, maxlen=MOST_QUESTIONS)
            batch.xtrim(log, minid=max(0, int(now * 1000) - lifetime), approximate=False)
            batch.pexpire(log, lifetime)
            await batch.execute()

        self._wait(write)

    def since(self, scope: bytes, cursor: str) -> tuple[list[Entry], str]:
        log = _name(_LOG, scope)
        rows = self._wait(lambda redis: redis.xrange(log, f"({cursor}", count=PAGE)) or []
        entries = [Entry(it[b"key"], float(it[b"expires"]), it[b"vector"]) for _, it in rows]
        return entries, rows[-1][0].decode() if rows else cursor

    def texts(self, keys: list[bytes]) -> dict[bytes, str]:
        texts = self._wait(lambda redis: redis.mget([_name(_TEXT, key) for key in keys])) or []
        return {key: text.decode() for key, text in zip(keys, texts, strict=False) if text}

    def clear(self) -> int:
        async def remove(redis: "Redis", prefix: bytes) -> int:
            removed, cursor = 0, None
            while cursor != 0:
                cursor, names = await redis.scan(cursor or 0, match=prefix + b"*", count=1000)
                removed += await redis.unlink(*names) if names else 0
            return removed

        self._link.demand(lambda redis: remove(redis, _LOG))
        return self._link.demand(lambda redis: remove(redis, _TEXT))

    def _wait(self, work: Work[Any]) -> Any:
        """What `work` returns, or None if Redis is down."""
        started = self._link.tell(work)
        return started.result() if started else None


def _name(prefix: bytes, digest: bytes) -> bytes:
    return prefix + digest.hex().encode()
