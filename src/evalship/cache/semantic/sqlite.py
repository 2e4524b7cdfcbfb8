"""The questions of one machine: a SQLite file that its processes share."""

import sqlite3
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from evalship.cache.entries import REMEDY
from evalship.cache.semantic.questions import MOST_QUESTIONS, PAGE, Entry
from evalship.cache.sweeper import Sweeper
from evalship.core.store import Store, StoreDamaged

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
