"""The file of traces, which all suites and processes of one home share."""

import sqlite3
import time
from collections.abc import Iterator
from contextlib import contextmanager
from weakref import WeakValueDictionary

from msgspec import Struct

from evalship.core.reply import Attempt, Verdict
from evalship.core.store import Store, home

# Ids sort by time, so the primary keys only grow at their end, and no other index is needed.
# Text has a table of its own: it leaves sooner, and summaries need not read past it.
_FORMAT_1 = (
    """CREATE TABLE traces (
        id TEXT PRIMARY KEY,
        started REAL,
        source TEXT,
        outcome TEXT,
        latency INTEGER,  -- Microseconds, as is first_word.
        first_word INTEGER,
        cost REAL,
        cache TEXT,
        escalated INTEGER,
        suite TEXT,
        model TEXT,
        route TEXT,
        expires REAL,
        text_expires REAL,
        detail BLOB,
        judged INTEGER,  -- 1 if sampled judges passed it, 0 if not, -1 if they could not say.
        judges TEXT,
        note TEXT  -- Set, if only to '', when it is flagged.
    ) WITHOUT ROWID""",
    "CREATE TABLE texts (id TEXT PRIMARY KEY, text TEXT)",
    "CREATE TABLE drops (time REAL, suite TEXT, count INTEGER)",
    "CREATE TABLE sweep (due REAL)",
    "INSERT INTO sweep VALUES (1e18)",
)

OK_TEXT_SECONDS = 3 * 86400
MOST_BYTES = 2 * 2**30
_ROWS_A_STEP = 1000
# Sweeping reads the whole table, so it waits until a trace has outstayed its time by this share.
_GRACE = 0.01


class Detail(Struct, array_like=True):
    """What is read only when a single trace is shown."""

    attempts: list[Attempt]
    verdicts: list[Verdict]
    chunk_ids: list[str]
    cache_key: bytes | None
    max_tokens: int | None  # Of a failure.


_stores: WeakValueDictionary[object, Store] = WeakValueDictionary()


def open_store() -> Store:
    path = home() / "traces.db"
    return _stores.setdefault(path, Store(path, [_FORMAT_1]))


@contextmanager
def writing(store: Store) -> Iterator[sqlite3.Connection]:
    with store as db:
        db.execute("PRAGMA secure_delete = ON")
        db.execute("BEGIN IMMEDIATE")
        yield db
        db.execute("COMMIT")


def sweep_after(db: sqlite3.Connection, started: float, seconds: float) -> None:
    """Note that something just written must go after so many seconds."""
    due = started + seconds * (1 + _GRACE)
    db.execute("UPDATE sweep SET due = ? WHERE due > ?", (due, due))


def sweep(store: Store, seconds: float = float("inf")) -> None:
    """Erase what has expired or does not fit, in short steps so that other writers get a turn.

    It stops after `seconds`, and the next call goes on.
    """
    deadline = time.monotonic() + seconds
    erased = False
    for _ in _erase(store):
        erased = True
        if time.monotonic() > deadline:
            break
    if erased:
        with store as db:
            db.executescript("PRAGMA incremental_vacuum")
            # The log still holds the pages as they were, and a long reader can keep it so.
            if db.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()[0]:
                db.execute("UPDATE sweep SET due = 0")


def _erase(store: Store) -> Iterator[None]:
    now = time.time()
    with store as db:
        due = db.execute("SELECT due FROM sweep").fetchone()[0]
    if due < now:
        yield from _steps(store, f"text_expires < {now}", whole=f"expires < {now}")
        with writing(store) as db:
            db.execute("DELETE FROM drops WHERE time < (SELECT min(started) FROM traces)")
            db.execute(
                f"""UPDATE sweep SET due = (SELECT coalesce(
                    min(text_expires + (text_expires - started) * {_GRACE}), 1e18) FROM traces)"""
            )
        yield
    if _bytes_used(store) > MOST_BYTES:
        with store as db:
            middle = db.execute("SELECT avg(started) FROM traces").fetchone()[0]
        # What is missed least goes first: evals, then the text of older successes, then the oldest.
        for chosen, whole in (
            (f"source != 'production' AND started < {middle}", "1"),
            (f"text_expires < expires AND started < {middle}", "0"),
            ("1", "1"),
        ):
            for _ in _steps(store, chosen, whole):
                yield
                if _bytes_used(store) < 0.9 * MOST_BYTES:
                    return


def _steps(store: Store, chosen: str, whole: str) -> Iterator[None]:
    """Erase the text of the `chosen` traces, oldest first, and all of those that are `whole`."""
    done = ""
    while True:
        step = f"SELECT id FROM traces WHERE id > ? AND {chosen} ORDER BY id LIMIT {_ROWS_A_STEP}"
        with store as db:
            first, last = db.execute(f"SELECT min(id), max(id) FROM ({step})", (done,)).fetchone()
        if last is None:
            return
        where, ends = f"WHERE id BETWEEN ? AND ? AND {chosen}", (first, last)
        with writing(store) as db:
            db.execute(f"DELETE FROM texts WHERE id IN (SELECT id FROM traces {where})", ends)
            db.execute(f"DELETE FROM traces {where} AND {whole}", ends)
            db.execute(f"UPDATE traces SET text_expires = expires {where}", ends)
        done = last
        yield


def _bytes_used(store: Store) -> int:
    with store as db:
        pages, free, size = (
            db.execute(f"PRAGMA {name}").fetchone()[0]
            for name in ("page_count", "freelist_count", "page_size")
        )
    return int((pages - free) * size)
