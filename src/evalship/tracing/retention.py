"""How long traces stay, how much room they may take, and their erasure."""

import time
from collections.abc import Iterator

from evalship.core.store import Store, bytes_used
from evalship.tracing.store import shelve, shelves, writing

OK_TEXT_DAYS = 3
_MOST_BYTES = 2 * 2**30
_MOST_TRACES = 2_000_000  # In a full store. The rest of the room is for text.
_SHELVES = 72  # For each lifetime, so that three days of text expire an hour at a time.
_ROWS_A_STEP = 1000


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
