"""The cache of one machine: a SQLite file that its processes share."""

import asyncio
import atexit
import sqlite3
import threading
import time
from contextlib import suppress
from math import inf
from pathlib import Path

from evalship.cache.entries import REJECTED_SECONDS, REMEDY, Lookup, Stats, pack, unpack
from evalship.core.errors import WarnOnce
from evalship.core.reply import Completion
from evalship.core.runtime import Batches, reset_in_child
from evalship.core.store import Store, StoreDamaged, StoreError, bytes_used, has_code, insert_rows

_LONGEST_WAIT = 60.0  # Other processes add rows too, and may exit before those expire.
_PAUSE_SECONDS = 1.0  # After a sweep that had work, so that a busy cache erases in batches.
_WORK_SECONDS = 0.5  # A backlog must not hold up other writers, or the exit.


MOST_BYTES = 2**30

_REST_SECONDS = 5.0  # For which a file that failed is left alone.
_OPEN_TRIES = 25

# A dropped reply leaves a blank entry for this long, which turns away any older write of it
# that another process still has in its queue.
_BLANK_SECONDS = 60.0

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

# A rejected answer is a blank row under the request's key and the answer's digest, so one search
# of the index finds both the reply and the rejections.
_LOOKUP = "SELECT * FROM replies WHERE key BETWEEN ? AND ?"
_PAST_ANY_DIGEST = b"\xff" * 32

Row = tuple[bytes, float, float, bytes]


class Sweeper:
    """Erases the rows of `table` whose `expires` has passed, even if no more requests come."""

    def __init__(self, store: Store, table: str) -> None:
        self._store = store
        self._table = table
        self._rested = 0.0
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
        now = time.time()
        due = min(expiry, now + _LONGEST_WAIT)
        with self._lock:
            if self._due <= due:
                return
            if self._timer:
                self._timer.cancel()
            self._due = due
            self._timer = threading.Timer(max(due, self._rested) - now, self.sweep)
            self._timer.daemon = True
            with suppress(RuntimeError):  # The interpreter is shutting down.
                self._timer.start()

    def sweep(self) -> None:
        self._due, soonest = inf, None
        with suppress(StoreError):
            soonest = self._erase() if self._store.path.exists() else None
        if isinstance(soonest, float):
            self.sweep_by(soonest)

    def _erase(self) -> object:
        """Returns when the next row expires."""
        expired = f"SELECT rowid FROM {self._table} WHERE expires <= ? LIMIT 500"
        delete, now = f"DELETE FROM {self._table} WHERE rowid IN ({expired})", time.time()
        with self._store as db:
            db.execute("PRAGMA secure_delete = ON")  # Or deleted text stays in the file.
            while time.time() < now + _WORK_SECONDS and db.execute(delete, (now,)).rowcount:
                self._rested = time.time() + _PAUSE_SECONDS
            db.executescript("PRAGMA incremental_vacuum")
            # The log holds the pages as they were, and a reader can keep it from being emptied.
            if db.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()[0]:
                return time.time() + _PAUSE_SECONDS
            return db.execute(f"SELECT min(expires) FROM {self._table}").fetchone()[0]

    def _finish(self) -> None:
        if self._due <= time.time():
            self.sweep()
        self._store.close()


class SqliteCache:
    def __init__(self, home: Path) -> None:
        self._path = home / "cache.db"
        self._reader = Store(self._path, _MIGRATIONS, remedy=REMEDY, wait=0)
        self._writer = Store(self._path, _MIGRATIONS, remedy=REMEDY, wait=3)
        self._sweeper = Sweeper(self._writer, "replies")
        self._writes = Batches("cached replies", self._write)
        self._read_after = self._write_after = 0.0
        self._warn = WarnOnce()
        self._reset()
        reset_in_child(self)

    def _reset(self) -> None:
        # A parent writes its own queue. Copies left in a child would outlive a later drop.
        self._queued: dict[bytes, Row] = {}

    async def get(self, key: bytes, ttl: float | None = None) -> Lookup:
        now, tries = time.time(), 0
        queued = self._queued.get(key)  # First, since it may be written and leave meanwhile.
        rows: list[Row] = []
        while now >= self._read_after:
            try:
                with self._reader as db:
                    rows = db.execute(_LOOKUP, (key, key + _PAST_ANY_DIGEST)).fetchall()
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
                    self._read_after = self._write_after = self._give_up(error)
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

    def put(self, key: bytes, completion: Completion, ttl: float) -> None:
        now = time.time()
        if now >= self._write_after and (value := pack(completion)):
            row = self._queued[key] = (key, now, now + ttl, value)
            if not self._writes.add(row, len(value)):
                self._queued.pop(key, None)

    async def drop(self, key: bytes, rejected: bytes) -> None:
        now = time.time()
        # If the blank cannot be written it stays here, so that this process at least obeys it.
        blank = self._queued[key] = (key, now, now + _BLANK_SECONDS, b"")
        rejection = (key + rejected, now, now + REJECTED_SECONDS, b"")
        if await asyncio.to_thread(self._save, [blank, rejection]):
            self._unqueue([blank])

    def stats(self) -> Stats:
        self._writes.flush()
        if not self._path.exists():
            return Stats(str(self._path))
        self._sweeper.sweep()
        with self._writer as db:
            live = "SELECT count(*) FROM replies WHERE expires > ? AND length(value)"
            entries = db.execute(live, (time.time(),)).fetchone()[0]
            return Stats(str(self._path), entries, bytes_used(db))

    def clear(self) -> Stats:
        """Empty the cache, or remove a damaged file. Returns what it held."""
        try:
            held = self.stats()
            if held.bytes:
                # In place, because running processes would go on reading a removed file.
                with self._writer as db:
                    db.executescript(
                        "DELETE FROM replies; VACUUM; PRAGMA wal_checkpoint(TRUNCATE);"
                    )
        except StoreDamaged:
            held = Stats(str(self._path), bytes=self._path.stat().st_size)
            self._reader.remove()
        self._read_after = self._write_after = 0.0
        return held

    def _write(self, rows: list[Row]) -> None:
        if time.time() >= self._write_after:
            self._save(rows)
        self._unqueue(rows)

    def _unqueue(self, rows: list[Row]) -> None:
        for row in rows:
            if self._queued.get(row[0]) is row:
                self._queued.pop(row[0], None)

    def _save(self, rows: list[Row]) -> bool:
        try:
            with self._writer as db:
                db.execute("PRAGMA secure_delete = ON")  # For the rows that these replace.
                db.execute("BEGIN IMMEDIATE")
                insert_rows(db, "INSERT OR REPLACE INTO replies", rows)
                _evict(db)
                db.execute("COMMIT")
        except StoreError as error:
            self._write_after = self._give_up(error)
            return False
        if rows:
            self._sweeper.sweep_by(min(row[2] for row in rows))
        return True

    def _give_up(self, error: StoreError) -> float:
        """Warn once, and say when to try the file again."""
        self._warn(f"going on without the cache: {error}")
        return time.time() + _REST_SECONDS


def _evict(db: sqlite3.Connection) -> None:
    """Remove the oldest entries until the rest fit."""
    oldest = "SELECT rowid FROM replies ORDER BY rowid LIMIT 32"
    while bytes_used(db) > MOST_BYTES:
        if not db.execute(f"DELETE FROM replies WHERE rowid IN ({oldest})").rowcount:
            break
