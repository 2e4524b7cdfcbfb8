"""Erasing expired rows from a SQLite file and its write-ahead log, on time."""

import atexit
import threading
import time
from contextlib import suppress
from math import inf

from evalship.core.forks import reset_in_child
from evalship.core.store import Store, StoreError

_LONGEST_WAIT = 60.0  # Other processes add rows too, and may exit before those expire.
_REST_SECONDS = 1.0  # After a sweep that had work, so that a busy cache erases in batches.
_WORK_SECONDS = 0.5  # A backlog must not hold up other writers, or the exit.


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
                self._rested = time.time() + _REST_SECONDS
            db.executescript("PRAGMA incremental_vacuum")
            # The log holds the pages as they were, and a reader can keep it from being emptied.
            if db.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()[0]:
                return time.time() + _REST_SECONDS
            return db.execute(f"SELECT min(expires) FROM {self._table}").fetchone()[0]

    def _finish(self) -> None:
        if self._due <= time.time():
            self.sweep()
        self._store.close()
