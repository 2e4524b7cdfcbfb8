"""The questions of one machine: a SQLite file that its processes share."""

import sqlite3
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from evalship.cache.semantic.questions import MOST_QUESTIONS, PAGE, Entry
from evalship.core.store import Store, StoreError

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
        self._store = Store(home / "questions.db", _MIGRATIONS, wait=1)
        self._sweeper: threading.Timer | None = None

    def add(self, scope: bytes, entry: Entry, text: str) -> None:
        with self._erasing() as db:
            insert = "INSERT OR REPLACE INTO questions VALUES (NULL, ?, ?, ?, ?, ?)"
            newest = db.execute(insert, (scope, *entry, text)).lastrowid or 0
            db.execute("DELETE FROM questions WHERE id <= ?", (newest - MOST_QUESTIONS,))
        self._keep_sweeping()

    def since(self, scope: bytes, cursor: str) -> tuple[list[Entry], str]:
        with self._store as db:
            rows = db.execute(
                "SELECT id, key, expires, vector FROM questions WHERE scope = ? AND id > ? "
                "ORDER BY id LIMIT ?",
                (scope, int(cursor), PAGE),
            ).fetchall()
        self._keep_sweeping()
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
        except StoreError as error:
            code = getattr(error.__cause__, "sqlite_errorcode", 0) & 0xFF
            if code not in (sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_CORRUPT):
                raise
            for suffix in ("-wal", "-shm", ""):
                Path(f"{self._store.path}{suffix}").unlink(missing_ok=True)
            return 0

    @contextmanager
    def _erasing(self) -> Iterator[sqlite3.Connection]:
        with self._store as db:
            db.execute("PRAGMA secure_delete = ON")  # Or deleted text stays in the file.
            yield db

    def _keep_sweeping(self) -> None:
        if self._sweeper is None or not self._sweeper.is_alive():  # As after a fork.
            self._sweep()

    def _sweep(self) -> None:
        """Erase what has expired, and go on doing so even if no more requests come."""
        soonest = None
        if self._store.path.exists():
            with suppress(StoreError), self._erasing() as db:
                expired = "DELETE FROM questions WHERE expires <= ?"
                if db.execute(expired, (time.time(),)).rowcount:
                    db.executescript("PRAGMA incremental_vacuum; PRAGMA wal_checkpoint(TRUNCATE);")
                soonest = db.execute("SELECT min(expires) FROM questions").fetchone()[0]
        self._sweeper = None
        if soonest is not None:
            least, most = _SWEEP_SECONDS
            sweeper = threading.Timer(min(max(soonest - time.time(), least), most), self._sweep)
            sweeper.daemon = True
            sweeper.start()
            self._sweeper = sweeper
