"""The file of traces, which all suites and processes of one home share, and how long they stay."""

import sqlite3
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any
from weakref import WeakValueDictionary

from msgspec import Struct

from evalship.core.reply import Attempt, Verdict
from evalship.core.store import Store, bytes_used, home, insert_rows

# Ids sort by time, so the primary keys only grow at their end, and no other index is needed.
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
        expires INTEGER,  -- Unix time in milliseconds.
        shelf INTEGER,  -- When its text expires, and so where it is.
        detail BLOB,
        judged INTEGER,  -- 1 if sampled judges passed it, 0 if not, -1 if they could not say.
        flagged INTEGER
    ) WITHOUT ROWID""",
    "CREATE TABLE drops (time REAL, suite TEXT, count INTEGER)",
)
_FORMAT_2 = (
    "ALTER TABLE traces ADD weight REAL",  # How many replies this judged one stands for.
    "ALTER TABLE traces ADD judge_cost REAL",  # Of the sampled judges' calls that have a price.
    "ALTER TABLE traces ADD judge_unpriced INTEGER",  # How many of their calls have none.
)
_SHELF = (
    "CREATE TABLE IF NOT EXISTS shelf_{} (id TEXT PRIMARY KEY, text, note, judges)"  # All JSON.
)
_INSERT = """INSERT OR IGNORE INTO traces (id, started, source, outcome, latency, first_word, cost,
    cache, escalated, suite, model, route, expires, shelf, detail)"""
Row = tuple[
    str, float, str, str, int, int | None, float | None, str, int, str, str, str, int, int, bytes
]
_ID, _EXPIRES, _SHELVED_AT = 0, 12, 13  # Places in such a row.


OK_TEXT_DAYS = 3
_MOST_BYTES = 2 * 2**30
_MOST_TRACES = 2_000_000  # In a full store. The rest of the room is for text.
_SHELVES = 72  # For each lifetime, so that three days of text expire an hour at a time.
_ROWS_A_STEP = 1000


# Text is kept apart from the facts, on shelves: one table for each time at which text expires.
# Deleting rows would not do, even securely, because SQLite leaves stale copies behind when it moves
# the rows that stay. A table that is dropped whole leaves nothing.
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
    # Traces are only appended, and a long prompt on small pages is mostly system calls.
    remedy = "Move it away to start anew."
    store = Store(path, [_FORMAT_1, _FORMAT_2], remedy=remedy, page_size=16384)
    return _stores.setdefault(path, store)


@contextmanager
def writing(store: Store) -> Iterator[sqlite3.Connection]:
    with store as db:
        db.execute("PRAGMA secure_delete = ON")
        db.execute("BEGIN IMMEDIATE")
        yield db
        db.execute("COMMIT")


def insert_traces(
    db: sqlite3.Connection, traces: Sequence[tuple[tuple[Any, ...], str | None]]
) -> None:
    """Store rows, each with its masked text. One that is there already is left as it is."""
    insert_rows(db, _INSERT, [row for row, _ in traces])
    texts: defaultdict[int, list[tuple[str, str]]] = defaultdict(list)
    for row, text in traces:
        if text:
            texts[row[_SHELVED_AT]].append((row[_ID], text))
    for shelf in {row[_EXPIRES] for row, _ in traces}.union(texts):
        shelve(db, shelf, texts[shelf])


def shelves(db: sqlite3.Connection) -> list[int]:
    """The times at which something expires, soonest first."""
    names = db.execute("SELECT group_concat(name) FROM sqlite_schema WHERE name GLOB 'shelf_*'")
    listed = names.fetchone()[0]
    return sorted(map(int, listed.replace("shelf_", "").split(","))) if listed else []


def shelve(db: sqlite3.Connection, shelf: int, texts: Sequence[tuple[str, str]] = ()) -> None:
    """Store texts by request id. Even an empty shelf has a use: it sets the time of a sweep."""
    db.execute(_SHELF.format(shelf))
    insert_rows(db, f"INSERT OR IGNORE INTO shelf_{shelf} (id, text)", texts)


def shelved(db: sqlite3.Connection) -> str:
    """SQL for a trace's text, note and verdicts, as a JSON list. It holds for one transaction."""
    row = (
        "'[' || ifnull(text, 'null') || ',' || ifnull(note, 'null') || ',' || ifnull(judges, '[]')"
    )
    cases = (
        f"WHEN {shelf} THEN (SELECT {row} || ']' FROM shelf_{shelf} WHERE id = traces.id)"
        for shelf in shelves(db)
    )
    return f"CASE shelf WHEN -1 THEN NULL {' '.join(cases)} END"


def annotate(
    db: sqlite3.Connection,
    request_id: str,
    *,
    failed: bool,
    text: str | None = None,
    note: str | None = None,
    judges: str | None = None,
) -> None:
    """Add to a trace's text. That of a failure moves to where it lasts as long as the trace."""
    trace = db.execute("SELECT shelf, expires FROM traces WHERE id = ?", (request_id,)).fetchone()
    if trace is None:  # It was dropped.
        return
    old, new = trace[0], trace[1 if failed else 0]
    shelve(db, old)
    shelve(db, new)
    db.execute(
        f"""INSERT OR REPLACE INTO shelf_{new}
        SELECT :id, ifnull(text, :text), ifnull(:note, note), ifnull(:judges, judges)
        FROM (SELECT 1) LEFT JOIN shelf_{old} ON id = :id""",
        {"id": request_id, "text": text, "note": note, "judges": judges},
    )
    db.execute("UPDATE traces SET shelf = ? WHERE id = ?", (new, request_id))


class Lifetime:
    """Expiry times, rounded up so that traces share them."""

    def __init__(self, days: float) -> None:
        self._step = max(1, int(min(days, 36_500) * 86_400_000 / _SHELVES))

    def end(self, started: float) -> int:
        return (int(started * 1000) // self._step + _SHELVES + 1) * self._step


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
                shelve(db, 0)


def _erase(store: Store) -> Iterator[None]:
    now = int(time.time() * 1000)
    with store as db:
        times = shelves(db)
    due = [shelf for shelf in times if shelf <= now]
    if due:
        for shelf in due:
            yield from _empty(store, shelf)
        yield from _delete_traces(store, f"expires <= {now}")
        with writing(store) as db:
            for shelf in due:
                db.execute(f"DROP TABLE IF EXISTS shelf_{shelf}")
            oldest = "SELECT started FROM traces ORDER BY id LIMIT 1"
            db.execute(f"DELETE FROM drops WHERE time < ifnull(({oldest}), ?)", (now / 1000,))
        yield
    if _bytes_used(store) > _MOST_BYTES:
        for _ in _make_room(store, times):
            yield
            if _bytes_used(store) < 0.9 * _MOST_BYTES:
                return


def _make_room(store: Store, times: list[int]) -> Iterator[None]:
    """What is missed least goes first: the text of old successes has the least time left."""
    with store as db:
        query = "SELECT id FROM traces ORDER BY id DESC LIMIT 1 OFFSET ?"
        surplus = db.execute(query, (_MOST_TRACES,)).fetchone()
    if surplus:
        yield from _delete_traces(store, f"id <= '{surplus[0]}'")
    for shelf in times:
        yield from _empty(store, shelf)
    yield from _delete_traces(store, "true")


def _empty(store: Store, shelf: int) -> Iterator[None]:
    oldest = f"SELECT rowid FROM shelf_{shelf} ORDER BY rowid LIMIT {_ROWS_A_STEP}"
    while True:
        with writing(store) as db:
            if shelf not in shelves(db):  # Another process is sweeping too.
                return
            if not db.execute(f"DELETE FROM shelf_{shelf} WHERE rowid IN ({oldest})").rowcount:
                return
        yield


def _delete_traces(store: Store, chosen: str) -> Iterator[None]:
    step = f"SELECT id FROM traces WHERE id > ? AND {chosen} ORDER BY id LIMIT {_ROWS_A_STEP}"
    last = ""
    while True:
        with store as db:  # Finding them may read the whole table, so it takes no lock.
            first, last = db.execute(f"SELECT min(id), max(id) FROM ({step})", (last,)).fetchone()
        if last is None:
            return
        with writing(store) as db:
            db.execute(f"DELETE FROM traces WHERE id BETWEEN ? AND ? AND {chosen}", (first, last))
        yield


def _bytes_used(store: Store) -> int:
    with store as db:
        return bytes_used(db)
