"""The file of traces, which all suites and processes of one home share.

Text is kept apart from the facts, on shelves: one table for each time at which text expires.
Deleting rows would not do, even securely, because SQLite leaves stale copies behind when it moves
the rows that stay. A table that is dropped whole leaves nothing.
"""

import sqlite3
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any
from weakref import WeakValueDictionary

from msgspec import Struct

from evalship.core.reply import Attempt, Verdict
from evalship.core.store import Store, home, insert_rows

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
