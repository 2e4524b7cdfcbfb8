"""State on disk: the home folder, and SQLite files that several processes can share."""

import os
import sqlite3
import threading
import time
import weakref
from collections.abc import Iterable, Sequence
from itertools import chain
from pathlib import Path

from evalship.core.errors import EvalshipError
from evalship.core.runtime import on_fork

_ROWS_PER_INSERT = 256
_STAT_SECONDS = 0.1
_LOG_SECONDS = 5.0


class StoreError(EvalshipError):
    """A store cannot be used. Commands report it; requests go on without the store."""


class StoreUnavailable(StoreError):
    """A server is down, slow or read-only, which waiting may cure."""


class StoreDamaged(StoreError):
    """The file is corrupt, or is not a database."""


def has_code(error: BaseException | None, *codes: int) -> bool:
    """Whether this is a SQLite error with one of these primary result codes."""
    return getattr(error, "sqlite_errorcode", 0) & 0xFF in codes


def home() -> Path:
    """The folder for all state that is not committed: caches, traces and stored runs."""
    return Path(os.environ.get("EVALSHIP_HOME") or ".evalship").absolute()


def make_private(folder: Path) -> None:
    """Create a state folder that only its owner can read, and that git ignores."""
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    ignore = folder / ".gitignore"
    if not ignore.exists() or not ignore.stat().st_size:  # A full disk leaves it empty.
        ignore.write_text("*\n", encoding="utf-8")


class Store:
    """One connection to one SQLite file, opened on first use: `with store as db: ...`.

    One thread uses it at a time, so a reader that must not wait for a writer needs its own Store.
    Migration N is a list of statements that take the file to format version N. `remedy` tells the
    user what to do if the file is damaged. `wait` is how many seconds to wait for another process's
    lock. `secure_delete` overwrites deleted rows, whose text would otherwise stay in the file.
    """

    connection_class = sqlite3.Connection

    def __init__(
        self,
        path: Path,
        migrations: Sequence[Sequence[str]],
        *,
        remedy: str,
        wait: float = 5.0,
        page_size: int = 4096,
        secure_delete: bool = False,
    ) -> None:
        self.path = path
        self._wait = wait
        self._next_stat = 0.0
        self._migrations = migrations
        self._remedy = remedy
        self._page_size = page_size  # Only a new file takes it.
        self._secure_delete = secure_delete
        self._lock = threading.RLock()
        self._db: sqlite3.Connection | None = None
        _stores.add(self)

    def __enter__(self) -> sqlite3.Connection:
        self._lock.acquire()
        if self._db is None or self._was_deleted():
            try:
                self.close()
                self._db = self._open()
            except BaseException as error:
                self.__exit__(None, error, None)
                raise
        return self._db

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is not None:
            self.close()  # Rolls back, and lets the next use find a repaired file.
        self._lock.release()
        if error is None:
            return
        if has_code(error, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_CORRUPT):
            raise StoreDamaged(f"cannot use {self.path}: {error}. {self._remedy}") from error
        if isinstance(error, sqlite3.Error | OSError):
            cause = getattr(error, "strerror", None) or error
            hint = " Is the disk full?" if has_code(error, sqlite3.SQLITE_IOERR) else ""
            raise StoreError(f"cannot use {self.path}: {cause}.{hint}") from error

    def close(self) -> None:
        with self._lock:
            if self._db is not None:
                self._db.close()
                self._db = None

    __del__ = close

    def remove(self) -> None:
        self.close()
        for suffix in ("-wal", "-shm", ""):
            Path(f"{self.path}{suffix}").unlink(missing_ok=True)

    def _was_deleted(self) -> bool:
        """Whether the file was deleted or replaced. SQLite would go on using the old one."""
        if not self._wait:  # Such a store is on the request path, so it checks less often.
            if (now := time.monotonic()) < self._next_stat:
                return False
            self._next_stat = now + _STAT_SECONDS
        try:
            return not os.path.samestat(self._opened, self.path.stat())
        except OSError:
            return True

    def _open(self) -> sqlite3.Connection:
        make_private(self.path.parent)
        if not self.path.exists():
            self.path.touch(mode=0o600)
        self._opened = self.path.stat()
        db = sqlite3.connect(
            self.path,
            timeout=self._wait,
            factory=self.connection_class,
            isolation_level=None,
            check_same_thread=False,
        )
        try:
            if self._version(db) < len(self._migrations):
                self._migrate(db)
            db.execute("PRAGMA synchronous = NORMAL")
            if self._secure_delete:
                db.execute("PRAGMA secure_delete = ON")
        except BaseException:
            db.close()
            raise
        return db

    def _version(self, db: sqlite3.Connection) -> int:
        version: int = db.execute("PRAGMA user_version").fetchone()[0]
        if version > len(self._migrations):
            raise StoreError(
                f"{self.path} was written by a newer evalship (format {version}). "
                "Upgrade evalship, or set EVALSHIP_HOME to another folder."
            )
        return version

    def _migrate(self, db: sqlite3.Connection) -> None:
        # Switching the journal mode ignores the busy timeout, so retry if another process races us.
        deadline = time.monotonic() + self._wait
        while True:
            try:
                db.execute(f"PRAGMA page_size = {self._page_size}")
                db.execute("PRAGMA auto_vacuum = INCREMENTAL")
                db.execute("PRAGMA journal_mode = WAL")
                break
            except sqlite3.OperationalError as error:
                if error.sqlite_errorcode != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                    raise
                time.sleep(0.01)
        db.execute("BEGIN IMMEDIATE")
        for statement in chain.from_iterable(self._migrations[self._version(db) :]):
            db.execute(statement)
        db.execute(f"PRAGMA user_version = {len(self._migrations)}")
        db.execute("COMMIT")


def insert_rows(
    db: sqlite3.Connection, insert: str, rows: Sequence[Sequence[object]], on_conflict: str = ""
) -> None:
    """Run `INSERT ... INTO table` for many rows.

    `executemany` gives up the GIL for each row, and then waits behind the thread that serves
    requests. One statement with many rows gives it up once.
    """
    start = 0
    while left := len(rows) - start:
        # sqlite3 caches a statement for each number of rows. Powers of two keep those few.
        part = rows[start : start + min(_ROWS_PER_INSERT, 2 ** (left.bit_length() - 1))]
        start += len(part)
        marks = ",".join([f"({','.join('?' * len(part[0]))})"] * len(part))
        db.execute(f"{insert} VALUES {marks} {on_conflict}", tuple(chain.from_iterable(part)))


def delete_all(db: sqlite3.Connection, table: str) -> int:
    """Empty a table, leaving none of its text in the file or the log. Returns the row count."""
    removed = db.execute(f"DELETE FROM {table}").rowcount
    db.executescript("VACUUM; PRAGMA wal_checkpoint(TRUNCATE);")
    return removed


def delete_keys(db: sqlite3.Connection, table: str, keys: Iterable[bytes]) -> None:
    """Delete rows by their `key`, leaving no stray copy of any deleted row."""
    db.execute("BEGIN IMMEDIATE")
    db.executemany(f"DELETE FROM {table} WHERE key = ?", [(key,) for key in keys])
    db.execute("COMMIT")
    db.execute("VACUUM")
    empty_log(db)


def empty_log(db: sqlite3.Connection) -> None:
    """Truncate the write-ahead log, which holds what was deleted. Raises if it stays in use."""
    deadline = time.monotonic() + _LOG_SECONDS
    while db.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()[0]:
        if time.monotonic() > deadline:
            raise sqlite3.OperationalError("another process keeps its write-ahead log in use")
        time.sleep(0.05)


def bytes_used(db: sqlite3.Connection) -> int:
    """The size of the file, not counting its free pages."""
    used: int = db.execute(
        "SELECT (page_count - freelist_count) * page_size "
        "FROM pragma_page_count, pragma_freelist_count, pragma_page_size"
    ).fetchone()[0]
    return used


_stores: weakref.WeakSet[Store] = weakref.WeakSet()
_locked_for_fork: list[Store] = []


def _close_for_fork() -> None:
    # SQLite connections must not cross a fork, since the child does not inherit their file locks.
    for store in list(_stores):
        store._lock.acquire()
        _locked_for_fork.append(store)
        store.close()


def _release_after_fork() -> None:
    while _locked_for_fork:
        _locked_for_fork.pop()._lock.release()


on_fork(
    before=_close_for_fork, after_in_parent=_release_after_fork, after_in_child=_release_after_fork
)
