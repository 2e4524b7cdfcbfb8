"""The stored questions, in SQLite or in Redis. Their replies are only in the exact cache."""

import sqlite3
import time
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from math import ceil
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from evalship.cache import PREFIX, REMEDY, RedisConnection, Sweeper, Work, redis_for
from evalship.core.settings import CacheSettings
from evalship.core.store import Store, StoreDamaged, home

if TYPE_CHECKING:
    from redis.asyncio import Redis


MOST_QUESTIONS = 200_000
PAGE = 2000  # Entries in one answer of `since`.


_MIGRATIONS = [
    [
        # AUTOINCREMENT, because a reused id would lie behind another process's cursor.
        """CREATE TABLE questions (
            id INTEGER PRIMARY KEY AUTOINCREMENT, scope BLOB NOT NULL, key BLOB NOT NULL UNIQUE,
            expires REAL NOT NULL, vector BLOB NOT NULL, text TEXT NOT NULL
        )""",
        "CREATE INDEX questions_by_scope ON questions (scope)",
        "CREATE INDEX questions_by_expiry ON questions (expires)",
    ]
]


# Each text has a key of its own, so that Redis removes it the moment it expires.
_TEXT = PREFIX + b"question:"
_LOG = PREFIX + b"vectors:"
_LONGEST_MS = 10 * 365 * 86400 * 1000


class Entry(NamedTuple):
    """A question without its text."""

    key: bytes  # Of its reply in the exact cache.
    expires: float
    vector: bytes


class Questions(Hashable, Protocol):
    """For each scope, a log that every process appends to and catches up on. All of it blocks."""

    def add(self, scope: bytes, entry: Entry, text: str) -> None: ...

    def since(self, scope: bytes, cursor: str) -> tuple[list[Entry], str]:
        """A page of the entries after `cursor`, which starts at "0", and the next cursor."""

    def texts(self, keys: list[bytes]) -> dict[bytes, str]:
        """The questions that have not expired or been cleared."""

    def clear(self) -> int: ...


class SqliteQuestions:
    def __init__(self, home: Path) -> None:
        self._store = Store(home / "questions.db", _MIGRATIONS, remedy=REMEDY, wait=1)
        self._sweeper = Sweeper(self._store, "questions")

    def add(self, scope: bytes, entry: Entry, text: str) -> None:
        with self._erasing() as db:
            insert = "INSERT OR REPLACE INTO questions VALUES (NULL, ?, ?, ?, ?, ?)"
            newest = db.execute(insert, (scope, *entry, text)).lastrowid or 0
            db.execute("DELETE FROM questions WHERE id <= ?", (newest - MOST_QUESTIONS,))
        self._sweeper.sweep_by(entry.expires)

    def since(self, scope: bytes, cursor: str) -> tuple[list[Entry], str]:
        with self._store as db:
            rows = db.execute(
                "SELECT id, key, expires, vector FROM questions WHERE scope = ? AND id > ? "
                "ORDER BY id LIMIT ?",
                (scope, int(cursor), PAGE),
            ).fetchall()
        self._sweeper.start()
        return [Entry(*row[1:]) for row in rows], str(rows[-1][0]) if rows else cursor

    def texts(self, keys: list[bytes]) -> dict[bytes, str]:
        marks = ",".join("?" * len(keys))
        with self._store as db:
            select = f"SELECT key, text FROM questions WHERE key IN ({marks}) AND expires > ?"
            return dict(db.execute(select, (*keys, time.time())))

    def clear(self) -> int:
        if not self._store.path.exists():
            return 0
        try:
            with self._erasing() as db:
                removed = db.execute("DELETE FROM questions").rowcount
                db.executescript("VACUUM; PRAGMA wal_checkpoint(TRUNCATE);")
                return removed
        except StoreDamaged:
            self._store.remove()
            return 0

    @contextmanager
    def _erasing(self) -> Iterator[sqlite3.Connection]:
        with self._store as db:
            db.execute("PRAGMA secure_delete = ON")  # Or deleted text stays in the file.
            yield db


class RedisQuestions:
    def __init__(self, link: RedisConnection) -> None:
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


_stores: dict[Path | RedisConnection, Questions] = {}


def open_questions(settings: CacheSettings) -> Questions:
    """The one store of this process for a home folder or a Redis server. It does no I/O."""
    place = redis_for(settings) or home()
    made = RedisQuestions(place) if isinstance(place, RedisConnection) else SqliteQuestions(place)
    return _stores.setdefault(place, made)


def clear(settings: CacheSettings) -> int:
    """Forget every question, and say how many there were. Blocks, and raises StoreError."""
    return open_questions(settings).clear()
