"""The questions of one machine: a SQLite file that its processes share."""

import sqlite3
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from evalship.cache.entries import REMEDY
from evalship.cache.semantic.questions import MOST_QUESTIONS, PAGE, Entry
from evalship.core.store import Store, StoreDamaged, StoreError

_SWEEP_SECONDS = (1.0, 60.0)  # The least and the most between two sweeps.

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


class SqliteQuestions:
    def __init__(self, home: Path) -> None:
        self._store = Store(home / "questions.db", _MIGRATIONS, remedy=REMEDY, wait=1)
        self._sweeper: threading.Timer | None = None
        self._sweeps_at = 0.0

    def add(self, scope: bytes, entry: Entry, text: str) -> None:
        with self._erasing() as db:
            insert = "INSERT OR REPLACE INTO questions VALUES (NULL, ?, ?, ?, ?, ?)"
            newest = db.execute(insert, (scope, *entry, text)).lastrowid or 0
            db.execute("DELETE FROM questions WHERE id <= ?", (newest - MOST_QUESTIONS,))
        self._sweep_by(entry.expires)

    def since(self, scope: bytes, cursor: str) -> tuple[list[Entry], str]:
        if not self._sweeps_at:  # What expired while no process ran.
            self._sweeps_at = time.time()
            self._sweep()
        with self._store as db:
            rows = db.execute(
                "SELECT id, key, expires, vector FROM questions WHERE scope = ? AND id > ? "
                "ORDER BY id LIMIT ?",
                (scope, int(cursor), PAGE),
            ).fetchall()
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

    def _sweep_by(self, expiry: float) -> None:
        """See that a sweep comes by then, even if no more requests do."""
        least, most = _SWEEP_SECONDS
        wait = min(max(expiry - time.time(), least), most)
        with self._store:  # For its lock.
            # A timer does not survive a fork.
            if self._sweeper and self._sweeper.is_alive():
                if self._sweeps_at <= time.time() + wait:
                    return
                self._sweeper.cancel()
            self._sweeps_at, self._sweeper = time.time() + wait, threading.Timer(wait, self._sweep)
            self._sweeper.daemon = True
            with suppress(RuntimeError):  # The interpreter is shutting down.
                self._sweeper.start()

    def _sweep(self) -> None:
        if not self._store.path.exists():
            return
        with suppress(StoreError), self._erasing() as db:
            self._sweeper = None
            db.execute("DELETE FROM questions WHERE expires <= ?", (time.time(),))
            db.executescript("PRAGMA incremental_vacuum; PRAGMA wal_checkpoint(TRUNCATE);")
            if soonest := db.execute("SELECT min(expires) FROM questions").fetchone()[0]:
                self._sweep_by(soonest)
