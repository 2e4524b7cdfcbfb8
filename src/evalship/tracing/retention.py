"""How long traces stay, and erasing those that have expired or do not fit."""

import time
from collections.abc import Collection, Iterator

from evalship.core.store import bytes_used
from evalship.tracing.engine import (
    AMONG,
    IS_SPLIT,
    PIECES,
    TEXTS,
    Connection,
    TraceStore,
    json_list,
)
from evalship.tracing.pieces import delete_unused
from evalship.tracing.sqlite import SqliteStore
from evalship.tracing.store import writing

_MOST_BYTES = 2 * 2**30
_MOST_TRACES = 2_000_000  # In a full store. The rest of the room is for text.
_PARTITIONS = 72  # For each lifetime, so that three days of text expire an hour at a time.
_ROWS_A_STEP = 1000


class Lifetime:
    """Expiry times, rounded up so that traces share partitions."""

    def __init__(self, days: float) -> None:
        self._step = max(1, int(min(days, 36_500) * 86_400_000 / _PARTITIONS))

    def end(self, started: float) -> int:
        return (int(started * 1000) // self._step + _PARTITIONS + 1) * self._step


def sweep(store: TraceStore, seconds: float = float("inf")) -> None:
    """Erase what has expired or does not fit, in short steps so that other writers get a turn.

    It stops after `seconds`, and the next call goes on.
    """
    deadline = time.monotonic() + seconds
    erased = False
    for _ in _erase(store) if isinstance(store, SqliteStore) else _erase_shared(store):
        erased = True
        if time.monotonic() > deadline:
            break
    if erased:
        _shrink(store)


def erase_traces(store: TraceStore, ids: Collection[str]) -> None:
    """Erase traces with their steps and every copy of their texts.

    The rows go last, so that an erasure that is cut short can be run again.
    """
    with store as db:
        query = f"SELECT trace, id FROM steps WHERE trace {AMONG}"
        steps = db.execute(query, [json_list(ids)]).fetchall()
        present = db.partitions()
    # A request that joined a trace late has a text under its own id too.
    texts = [*ids, *(id for _, id in steps if len(id) > 16), *map("/".join, steps)]
    for partition in present:
        with writing(store) as db:
            erase_texts(db, partition, texts)
    with writing(store) as db:
        _delete_rows(db, f"id {AMONG}", json_list(ids))
    _shrink(store)


def erase_texts(db: Connection, partition: int, ids: Collection[str]) -> None:
    """Erase texts from a partition, with the pieces that only they use."""
    texts = json_list(ids)
    part = db.partition(TEXTS, partition)
    own = f"FROM {part.table} WHERE {part.rows} AND id {AMONG}"
    had_pieces = db.execute(f"SELECT 1 {own} AND {IS_SPLIT} LIMIT 1", [texts]).fetchall()
    if db.execute(f"DELETE {own}", [texts]).rowcount:
        db.purge(TEXTS, partition)
    if had_pieces:
        delete_unused(db, partition)
        db.purge(PIECES, partition)


def _shrink(store: TraceStore) -> None:
    if isinstance(store, SqliteStore):
        with store as db:
            db.executescript("PRAGMA incremental_vacuum")
            # The log still holds the erased text. If a reader keeps it from being truncated, a
            # partition that has already expired makes the next sweep try again.
            if db.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()[0]:
                db.partition(TEXTS, 0)


def _erase_shared(store: TraceStore) -> Iterator[None]:
    """PostgreSQL has no size cap, and its autovacuum frees the room. Yields after each step."""
    now = int(time.time() * 1000)
    due = f"FROM {{0}} WHERE {{1}} <= {now} ORDER BY {{1}} LIMIT {_ROWS_A_STEP}".format
    firsts = """SELECT least((SELECT min(shelf) FROM texts), (SELECT min(shelf) FROM pieces),
        (SELECT min(expires) FROM traces))"""
    while True:
        with store as db:
            [(first,)] = db.execute(firsts)
        if first is None or first > now:
            return
        with writing(store) as db:
            for table in ("texts", "pieces"):
                rows = f"ARRAY(SELECT ctid {due(table, 'shelf')})"
                if db.execute(f"DELETE FROM {table} WHERE ctid = ANY({rows})").rowcount:
                    break  # Pieces go only while no text is left.
            ids = json_list(id for (id,) in db.execute(f"SELECT id {due('traces', 'expires')}"))
            _delete_rows(db, f"id {AMONG}", ids)
            _delete_old_drops(db, now)
        yield


def _delete_rows(db: Connection, chosen: str, *values: object) -> None:
    db.execute(f"DELETE FROM steps WHERE trace IN (SELECT id FROM traces WHERE {chosen})", values)
    db.execute(f"DELETE FROM traces WHERE {chosen}", values)


def _delete_old_drops(db: Connection, now: int) -> None:
    oldest = "SELECT started FROM traces ORDER BY id LIMIT 1"
    db.execute(f"DELETE FROM drops WHERE time < coalesce(({oldest}), ?)", (now / 1000,))


def _erase(store: SqliteStore) -> Iterator[None]:
    """Yields after each step."""
    now = int(time.time() * 1000)
    with store as db:
        # A process of the last release that is still running drops texts, but leaves their pieces.
        present = {*db.partitions(), *db.partitions(PIECES)}
    if expired := sorted(partition for partition in present if partition <= now):
        for partition in expired:
            yield from _empty(store, partition)
        yield from _delete_traces(store, f"expires <= {now}")
        with writing(store) as db:
            for partition in expired:
                db.execute(f"DROP TABLE IF EXISTS {TEXTS}{partition}")
                db.execute(f"DROP TABLE IF EXISTS {PIECES}{partition}")
            _delete_old_drops(db, now)
        yield
    if _bytes_used(store) > _MOST_BYTES:
        for _ in _make_room(store):
            yield
            if _bytes_used(store) < 0.9 * _MOST_BYTES:
                return


def _make_room(store: SqliteStore) -> Iterator[None]:
    """Delete surplus traces, then the text with the least time left, and only then any trace."""
    with store as db:
        query = "SELECT id FROM traces ORDER BY id DESC LIMIT 1 OFFSET ?"
        surplus = db.execute(query, (_MOST_TRACES,)).fetchone()
        soonest_first = db.partitions()
    if surplus:
        yield from _delete_traces(store, f"id <= '{surplus[0]}'")
    for partition in soonest_first:
        yield from _empty(store, partition, may_stop=True)
    yield from _delete_traces(store, "true")


def _empty(store: SqliteStore, partition: int, *, may_stop: bool = False) -> Iterator[None]:
    """Delete a partition's texts, oldest first, and then its pieces.

    If the caller may stop once it has room, each step also frees the pieces that it leaves unused.
    """
    texts, pieces = f"{TEXTS}{partition}", f"{PIECES}{partition}"
    split = f"SELECT 1 FROM {texts} WHERE {IS_SPLIT} AND {_oldest(texts)} LIMIT 1"
    while True:
        with writing(store) as db:
            if partition not in db.partitions():  # Another process is sweeping too.
                return
            has_pieces = partition in db.partitions(PIECES)
            frees_pieces = may_stop and db.execute(split).fetchall()
            # Pieces go only while no text is left, since another process may just have added one.
            if not (_delete_oldest(db, texts) or (has_pieces and _delete_oldest(db, pieces))):
                return
            if frees_pieces:
                delete_unused(db, partition)
        yield


def _oldest(table: str) -> str:
    return f"rowid IN (SELECT rowid FROM {table} ORDER BY rowid LIMIT {_ROWS_A_STEP})"


def _delete_oldest(db: Connection, table: str) -> int:
    return db.execute(f"DELETE FROM {table} WHERE {_oldest(table)}").rowcount


def _delete_traces(store: SqliteStore, chosen: str) -> Iterator[None]:
    step = f"SELECT id FROM traces WHERE id > ? AND {chosen} ORDER BY id LIMIT {_ROWS_A_STEP}"
    last = ""
    while True:
        with store as db:  # Finding them may read the whole table, so it takes no lock.
            first, last = db.execute(f"SELECT min(id), max(id) FROM ({step})", (last,)).fetchone()
        if last is None:
            return
        with writing(store) as db:
            _delete_rows(db, f"id BETWEEN ? AND ? AND {chosen}", first, last)
        yield


def _bytes_used(store: SqliteStore) -> int:
    with store as db:
        return bytes_used(db)
