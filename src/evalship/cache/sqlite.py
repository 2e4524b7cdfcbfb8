"""The cache of one machine: a SQLite file that its processes share."""

import asyncio
import atexit
import sqlite3
import threading
import time
from collections.abc import Collection
from contextlib import suppress
from math import inf
from pathlib import Path

from evalship.cache.entries import (
    OWNER_BYTES,
    REJECTED_SECONDS,
    REMEDY,
    WRITE_QUEUE,
    Lookup,
    Stats,
    owner_mark,
    owner_of,
    pack,
    unpack,
)
from evalship.core.errors import WarnOnce
from evalship.core.reply import Completion
from evalship.core.runtime import Batches, reset_in_child
from evalship.core.store import (
    Store,
    StoreDamaged,
    StoreError,
    bytes_used,
    delete_all,
    delete_keys,
    has_code,
    insert_rows,
)

MAX_BYTES = 2**30

_RETRY_SECONDS = 5.0  # How long to go without the file after it fails.
_OPEN_TRIES = 25

# A dropped reply leaves an empty row (a tombstone) for this long. It blocks any older write of
# that reply which another process still has in its queue.
_TOMBSTONE_SECONDS = 60.0

_MAX_SWEEP_INTERVAL = 60.0  # Other processes add rows too, and may exit before those expire.
_MIN_SWEEP_INTERVAL = 1.0  # So that a busy cache erases in batches.
_MAX_SWEEP_SECONDS = 0.5  # A backlog must not hold up other writers, or the exit.

_MIGRATIONS = [
    [
        """CREATE TABLE replies (
            key BLOB NOT NULL UNIQUE, stored REAL NOT NULL, expires REAL NOT NULL,
            value BLOB NOT NULL
        )""",
        "CREATE INDEX replies_by_expiry ON replies (expires)",
        """CREATE TRIGGER dropped_stays_dropped BEFORE INSERT ON replies WHEN EXISTS (
            SELECT 1 FROM replies WHERE key = new.key AND value = x'' AND stored >= new.stored
        ) BEGIN SELECT RAISE(IGNORE); END""",
    ]
]

# A rejected answer is stored as an empty row whose key is the request's key plus the answer's
# digest. One range search then finds both the reply and the rejections.
_LOOKUP = "SELECT * FROM replies WHERE key BETWEEN ? AND ?"
_PAST_ANY_DIGEST = b"\xff" * 32

_Row = tuple[bytes, float, float, bytes]  # key, stored, expires, value


class SqliteCache:
    """A `Cache` that reads on the event loop and writes on a background thread."""

    def __init__(self, home: Path) -> None:
        self._path = home / "cache.db"
        self._reader = Store(self._path, _MIGRATIONS, remedy=REMEDY, wait=0)
        self._writer = Store(self._path, _MIGRATIONS, remedy=REMEDY, wait=3, secure_delete=True)
        self._sweeper = Sweeper(self._writer, "replies")
        self._writes = Batches(WRITE_QUEUE, self._write)
        self._read_after = self._write_after = 0.0
        self._warn = WarnOnce()
        self._reset()
        reset_in_child(self)

    def _reset(self) -> None:
        # A forked child forgets its parent's queue, or it would serve those rows even after a drop.
        self._queued: dict[bytes, _Row] = {}

    async def get(self, key: bytes, ttl: float | None = None) -> Lookup:
        now, tries = time.time(), 0
        queued = self._queued.get(key)  # Before the file, or a row written in between is missed.
        rows: list[_Row] = []
        bounds = bytearray(key), bytearray(key + _PAST_ANY_DIGEST)  # Bytes are slower to bind.
        while now >= self._read_after:
            try:
                with self._reader as db:
                    rows = db.execute(_LOOKUP, bounds).fetchall()
                self._sweeper.start()
                break
            except StoreError as error:
                # Another process locks the file for a moment as it creates or closes it.
                # SQLite would wait for that on the event loop, so the waiting is done here.
                tries += 1
                is_busy = has_code(error.__cause__, sqlite3.SQLITE_BUSY)
                if is_busy and tries < _OPEN_TRIES and not self._warn.warned:
                    await asyncio.sleep(0.02)
                else:
                    self._read_after = self._write_after = self._back_off(error)
        if queued:
            rows.append(queued)
        value, rejected = b"", []
        for name, stored, expires, held in rows:
            try:
                if name == key:
                    is_live = now < expires and (ttl is None or now < stored + ttl)
                    value = held if is_live else b""
                elif now < expires:
                    rejected.append(name[len(key) :])
            except TypeError:  # Its times are damaged.
                continue
        return Lookup(unpack(value) if value else None, tuple(rejected))

    def put(
        self, key: bytes, completion: Completion, ttl: float, owner: bytes | None = None
    ) -> None:
        now = time.time()
        if now >= self._write_after and (value := pack(completion)):
            row = self._queued[key] = (key, now, now + ttl, owner_mark(key, owner) + value)
            if not self._writes.add(row, len(value)):
                self._queued.pop(key, None)

    async def drop(self, key: bytes, rejected: bytes) -> None:
        now = time.time()
        # If the tombstone cannot be written it stays queued, so at least this process sees it.
        tombstone = self._queued[key] = (key, now, now + _TOMBSTONE_SECONDS, b"")
        rejection = (key + rejected, now, now + REJECTED_SECONDS, b"")
        if await asyncio.to_thread(self._save, [tombstone, rejection]):
            self._unqueue([tombstone])

    async def allow(self, key: bytes, rejected: bytes) -> None:
        expired = (key + rejected, time.time(), 0.0, b"")
        await asyncio.to_thread(self._save, [expired])

    def stats(self) -> Stats:
        self._writes.flush()
        if not self._path.exists():
            return Stats(str(self._path))
        self._sweeper.sweep()
        with self._writer as db:
            live = "SELECT count(*) FROM replies WHERE expires > ? AND length(value)"
            entries = db.execute(live, (time.time(),)).fetchone()[0]
            return Stats(str(self._path), entries, bytes_used(db))

    def owners(self) -> dict[bytes, bytes | None]:
        if not self._path.exists():
            return {}
        with self._writer as db:
            query = f"SELECT key, substr(value, 1, {OWNER_BYTES}) FROM replies WHERE length(value)"
            return {key: owner_of(key, start) for key, start in db.execute(query)}

    def erase(self, keys: Collection[bytes]) -> None:
        if self._path.exists():
            with self._writer as db:
                delete_keys(db, "replies", keys)

    def clear(self) -> Stats:
        """Empty the cache, or remove a damaged file. Returns what it held."""
        try:
            held = self.stats()
            if held.bytes:
                # In place, because running processes would go on reading a removed file.
                with self._writer as db:
                    delete_all(db, "replies")
        except StoreDamaged:
            held = Stats(str(self._path), bytes=self._path.stat().st_size)
            self._reader.remove()
        self._read_after = self._write_after = 0.0
        return held

    def _write(self, rows: list[_Row]) -> None:
        if time.time() >= self._write_after:
            self._save(rows)
        self._unqueue(rows)

    def _unqueue(self, rows: list[_Row]) -> None:
        for row in rows:
            if self._queued.get(row[0]) is row:
                self._queued.pop(row[0], None)

    def _save(self, rows: list[_Row]) -> bool:
        try:
            with self._writer as db:
                db.execute("BEGIN IMMEDIATE")
                insert_rows(db, "INSERT OR REPLACE INTO replies", rows)
                _evict(db)
                db.execute("COMMIT")
        except StoreError as error:
            self._write_after = self._back_off(error)
            return False
        if rows:
            self._sweeper.sweep_by(min(row[2] for row in rows))
        return True

    def _back_off(self, error: StoreError) -> float:
        """Warn once. Returns the time at which to try the file again."""
        self._warn(f"going on without the cache: {error}")
        return time.time() + _RETRY_SECONDS


def _evict(db: sqlite3.Connection) -> None:
    """Remove the oldest entries until the rest fit."""
    oldest = "SELECT rowid FROM replies ORDER BY rowid LIMIT 32"
    while bytes_used(db) > MAX_BYTES:
        if not db.execute(f"DELETE FROM replies WHERE rowid IN ({oldest})").rowcount:
            break


class Sweeper:
    """Erases the rows of `table` whose `expires` has passed, even if no more requests come."""

    def __init__(self, store: Store, table: str) -> None:
        self._store = store
        self._table = table
        self._not_before = 0.0
        self._reset()
        reset_in_child(self)

    def _reset(self) -> None:
        self._lock = threading.Lock()
        self._timer: threading.Timer | None = None
        self._due = inf
        self._started = False

    def start(self) -> None:
        """Erase what expired while no process ran. Only the first call does anything."""
        if not self._started:
            self._started = True
            atexit.register(self._finish)
            self.sweep_by(0)

    def sweep_by(self, expiry: float) -> None:
        """Schedule a sweep for this time, unless an earlier one is scheduled."""
        now = time.time()
        due = min(expiry, now + _MAX_SWEEP_INTERVAL)
        with self._lock:
            if self._due <= due:
                return
            if self._timer:
                self._timer.cancel()
            self._due = due
            self._timer = threading.Timer(max(due, self._not_before) - now, self.sweep)
            self._timer.daemon = True
            with suppress(RuntimeError):  # The interpreter is shutting down.
                self._timer.start()

    def sweep(self) -> None:
        """Erase the expired rows now, and schedule the next sweep."""
        self._due, soonest = inf, None
        with suppress(StoreError):
            soonest = self._erase() if self._store.path.exists() else None
        if isinstance(soonest, float):
            self.sweep_by(soonest)

    def _erase(self) -> object:
        """Returns the time of the next sweep: a float, unless the table is empty or damaged."""
        expired = f"SELECT rowid FROM {self._table} WHERE expires <= ? LIMIT 500"
        delete, now = f"DELETE FROM {self._table} WHERE rowid IN ({expired})", time.time()
        with self._store as db:
            while time.time() < now + _MAX_SWEEP_SECONDS and db.execute(delete, (now,)).rowcount:
                self._not_before = time.time() + _MIN_SWEEP_INTERVAL
            db.executescript("PRAGMA incremental_vacuum")
            # The write-ahead log still holds the text. If a reader blocks emptying it, retry soon.
            if db.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()[0]:
                return time.time() + _MIN_SWEEP_INTERVAL
            return db.execute(f"SELECT min(expires) FROM {self._table}").fetchone()[0]

    def _finish(self) -> None:
        if self._due <= time.time():
            self.sweep()
        self._store.close()
