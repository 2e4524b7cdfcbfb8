"""The stored questions, in SQLite or in Redis. Their replies are only in the exact cache."""

import time
from collections.abc import Collection, Hashable
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, cast

from evalship.cache import REMEDY, RedisConnection, Sweeper, Work, expiry_ms, redis_for, redis_key
from evalship.core.settings import CacheSettings
from evalship.core.store import Store, StoreDamaged, delete_all, delete_keys, home

if TYPE_CHECKING:
    from redis.asyncio import Redis


MAX_QUESTIONS = 200_000
PAGE_SIZE = 2000  # Entries in one answer of `since`.

_MIGRATIONS = [
    [
        # `scope` is the partition. Ids are never reused, since other processes read by id and
        # would skip a row with an old one.
        """CREATE TABLE questions (
            id INTEGER PRIMARY KEY AUTOINCREMENT, scope BLOB NOT NULL, key BLOB NOT NULL UNIQUE,
            expires REAL NOT NULL, vector BLOB NOT NULL, text TEXT NOT NULL
        )""",
        "CREATE INDEX questions_by_scope ON questions (scope)",
        "CREATE INDEX questions_by_expiry ON questions (expires)",
    ]
]

# Each text has a key of its own, so that Redis removes it the moment it expires.
_TEXT = b"question:"
_LOG = b"vectors:"


class Entry(NamedTuple):
    """A question without its text."""

    key: bytes  # The key of its reply in the exact cache.
    expires: float
    vector: bytes


class Questions(Hashable, Protocol):
    """An append-only log for each partition, which processes share. Every method blocks."""

    def add(self, partition: bytes, entry: Entry, text: str) -> None: ...

    def since(self, partition: bytes, cursor: str) -> tuple[list[Entry], str]:
        """A page of the entries after `cursor`, which starts at "0", and the next cursor."""

    def texts(self, keys: list[bytes]) -> dict[bytes, str]:
        """The questions that have not expired or been cleared."""

    def stored(self) -> list[bytes]:
        """The key of every question. This and the rest are for commands, and raise StoreError."""

    def erase(self, keys: Collection[bytes]) -> None:
        """Remove these questions and their vectors. An index that has one no longer finds it."""

    def clear(self) -> int: ...


class SqliteQuestions:
    def __init__(self, home: Path) -> None:
        self._store = Store(
            home / "questions.db", _MIGRATIONS, remedy=REMEDY, wait=1, secure_delete=True
        )
        self._sweeper = Sweeper(self._store, "questions")

    def add(self, partition: bytes, entry: Entry, text: str) -> None:
        with self._store as db:
            insert = "INSERT OR REPLACE INTO questions VALUES (NULL, ?, ?, ?, ?, ?)"
            newest = db.execute(insert, (partition, *entry, text)).lastrowid or 0
            db.execute("DELETE FROM questions WHERE id <= ?", (newest - MAX_QUESTIONS,))
        self._sweeper.sweep_by(entry.expires)

    def since(self, partition: bytes, cursor: str) -> tuple[list[Entry], str]:
        with self._store as db:
            rows = db.execute(
                "SELECT id, key, expires, vector FROM questions WHERE scope = ? AND id > ? "
                "ORDER BY id LIMIT ?",
                (partition, int(cursor), PAGE_SIZE),
            ).fetchall()
        self._sweeper.start()
        return [Entry(*row[1:]) for row in rows], str(rows[-1][0]) if rows else cursor

    def texts(self, keys: list[bytes]) -> dict[bytes, str]:
        marks = ",".join("?" * len(keys))
        with self._store as db:
            select = f"SELECT key, text FROM questions WHERE key IN ({marks}) AND expires > ?"
            return dict(db.execute(select, (*keys, time.time())))

    def stored(self) -> list[bytes]:
        if not self._store.path.exists():
            return []
        with self._store as db:
            return [key for (key,) in db.execute("SELECT key FROM questions")]

    def erase(self, keys: Collection[bytes]) -> None:
        if self._store.path.exists():
            with self._store as db:
                delete_keys(db, "questions", keys)

    def clear(self) -> int:
        if not self._store.path.exists():
            return 0
        try:
            with self._store as db:
                return delete_all(db, "questions")
        except StoreDamaged:
            self._store.remove()
            return 0


class RedisQuestions:
    def __init__(self, redis: RedisConnection) -> None:
        self._redis = redis

    def add(self, partition: bytes, entry: Entry, text: str) -> None:
        now, log = time.time(), redis_key(_LOG, partition)
        lifetime = expiry_ms(entry.expires - now)

        async def write(redis: "Redis") -> None:
            batch = redis.pipeline(transaction=False)
            batch.set(redis_key(_TEXT, entry.key), text, px=lifetime)
            fields: Any = entry._asdict()
            batch.xadd(log, fields, maxlen=MAX_QUESTIONS)
            batch.xtrim(log, minid=max(0, int(now * 1000) - lifetime), approximate=False)
            batch.pexpire(log, lifetime)
            await batch.execute()

        self._call(write)

    def since(self, partition: bytes, cursor: str) -> tuple[list[Entry], str]:
        log = redis_key(_LOG, partition)
        rows = self._call(lambda redis: redis.xrange(log, f"({cursor}", count=PAGE_SIZE)) or []
        entries = [Entry(it[b"key"], float(it[b"expires"]), it[b"vector"]) for _, it in rows]
        return entries, rows[-1][0].decode() if rows else cursor

    def texts(self, keys: list[bytes]) -> dict[bytes, str]:
        texts = self._call(lambda redis: redis.mget([redis_key(_TEXT, key) for key in keys])) or []
        return {key: text.decode() for key, text in zip(keys, texts, strict=False) if text}

    def stored(self) -> list[bytes]:
        return self._redis.digests(_TEXT)

    def erase(self, keys: Collection[bytes]) -> None:
        logs = [redis_key(_LOG, partition) for partition in self._redis.digests(_LOG)]

        async def delete_vectors(redis: "Redis") -> None:
            for log in logs if keys else ():
                cursor = "0"
                while rows := cast(Any, await redis.xrange(log, f"({cursor}", count=PAGE_SIZE)):
                    if ids := [id for id, fields in rows if fields[b"key"] in keys]:
                        await redis.xdel(log, *ids)
                    cursor = rows[-1][0].decode()

        self._redis.run(delete_vectors)
        self._redis.delete(_TEXT, keys)

    def clear(self) -> int:
        self._redis.delete_all(_LOG)
        return self._redis.delete_all(_TEXT)

    def _call(self, work: Work[Any]) -> Any:
        """What `work` returns, or None if Redis is down."""
        started = self._redis.write_later(work)
        return started.result() if started else None


_stores: dict[Path | RedisConnection, Questions] = {}


def open_questions(settings: CacheSettings) -> Questions:
    """The one store of this process for a home folder or a Redis server. It does no I/O."""
    return questions_at(redis_for(settings) or home())


def questions_at(place: Path | RedisConnection) -> Questions:
    made = RedisQuestions(place) if isinstance(place, RedisConnection) else SqliteQuestions(place)
    return _stores.setdefault(place, made)


def clear(settings: CacheSettings) -> int:
    """Remove every question, and return how many there were. Blocks, and raises StoreError."""
    return open_questions(settings).clear()
