"""The file of traces, which all suites and processes of one home share.

The table `traces` has a row of facts for each step. Text is kept apart, in partitions: one for each
time at which text expires, and named by that time. Deleting rows would not erase text, even
securely, because SQLite leaves stale copies behind when it moves the rows that stay. A table that
is dropped whole leaves nothing.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from sqlite3 import Connection
from weakref import WeakValueDictionary

from msgspec import Struct
from msgspec.structs import astuple

from evalship.core.reply import Attempt, Verdict
from evalship.core.steps import StepKind
from evalship.core.store import Store, home, insert_rows
from evalship.tracing.pieces import join_pieces, store_pieces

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
        shelf INTEGER,  -- The partition that holds its text.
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
    "ALTER TABLE traces ADD kind TEXT DEFAULT 'model'",  # Each row is a step.
    "ALTER TABLE traces ADD parent TEXT",
)

TEXTS = "shelf_"  # A partition's table is named this, and then its time. Format 1 chose the word.
# All JSON, except that a long `text` is a blob that lists its pieces.
_TEXTS_TABLE = "CREATE TABLE IF NOT EXISTS {} (id TEXT PRIMARY KEY, text, note, judges)"
_LONGEST_UNSPLIT = 2_000  # Splitting a shorter text would cost more time than writing it.
_INSERT = """INSERT OR IGNORE INTO traces (id, started, source, outcome, latency, first_word, cost,
    cache, escalated, suite, model, route, expires, shelf, detail, kind, parent)"""


class TraceRow(Struct, array_like=True, gc=False):
    """The facts of a new step. The spool stores this too, so a new field goes last.

    NaN may stand for None, and a bytearray for bytes: SQLite stores the same, and sqlite3 is
    spared a slow search for an adapter.
    """

    id: str
    started: float
    source: str
    outcome: str
    latency: int
    first_word: float | None
    cost: float | None
    cache: str
    escalated: int
    suite: str
    model: str
    route: str
    expires: int
    partition: int
    detail: bytearray
    kind: StepKind = "model"
    parent: str | float | None = None


class Detail(Struct, array_like=True):
    """The facts that are read only when a single trace is shown."""

    attempts: list[Attempt]
    verdicts: list[Verdict]
    chunk_ids: list[str]
    receipt: bytes | None  # What the cache needs to reject the reply, if it is flagged.
    max_tokens: int | None  # Of a failure.


_stores: WeakValueDictionary[object, Store] = WeakValueDictionary()


def open_store() -> Store:
    path = home() / "traces.db"
    remedy = "Move it away to start anew."
    # With small pages, writing a long prompt would be mostly system calls.
    store = Store(path, [_FORMAT_1, _FORMAT_2], remedy=remedy, page_size=16384)
    return _stores.setdefault(path, store)


@contextmanager
def writing(store: Store) -> Iterator[Connection]:
    with store as db:
        db.execute("PRAGMA secure_delete = ON")
        db.execute("BEGIN IMMEDIATE")
        yield db
        db.execute("COMMIT")


def insert_traces(db: Connection, traces: Sequence[tuple[TraceRow, str | None]]) -> None:
    """Store rows, each with its masked text. One that is there already is left as it is."""
    insert_rows(db, _INSERT, [astuple(row) for row, _ in traces])
    texts: defaultdict[int, list[tuple[str, str]]] = defaultdict(list)
    for row, text in traces:
        if text:
            texts[row.partition].append((row.id, text))
    for partition in {row.expires for row, _ in traces}.union(texts):
        create_partition(db, partition)
        _insert_texts(db, partition, texts[partition])


def annotate(
    db: Connection,
    request_id: str,
    *,
    failed: bool,
    text: str | None = None,
    note: str | None = None,
    judges: str | None = None,
) -> None:
    """Add a note, verdicts or missing text to a trace.

    A failure's text is copied to the partition that lasts as long as the trace.
    """
    trace = db.execute("SELECT shelf, expires FROM traces WHERE id = ?", (request_id,)).fetchone()
    if trace is None:  # It was dropped.
        return
    old, new = trace[0], trace[1 if failed else 0]
    create_partition(db, old)
    create_partition(db, new)
    query = f"SELECT text, note, judges FROM {TEXTS}{old} WHERE id = ?"
    kept, old_note, old_judges = db.execute(query, (request_id,)).fetchone() or (None, None, None)
    if isinstance(kept, bytes) and new != old:
        kept = join_pieces(db, old, kept)
    kept = kept or text
    if isinstance(kept, str) and len(kept) > _LONGEST_UNSPLIT:
        [kept] = store_pieces(db, new, [kept])
    db.execute(
        f"INSERT OR REPLACE INTO {TEXTS}{new} VALUES (?, ?, ?, ?)",
        (request_id, kept, note or old_note, judges or old_judges),
    )
    db.execute("UPDATE traces SET shelf = ? WHERE id = ?", (new, request_id))


def create_partition(db: Connection, partition: int) -> None:
    """Even one that stays empty has a use: its time tells a sweep when there is work to do."""
    db.execute(_TEXTS_TABLE.format(f"{TEXTS}{partition}"))


def partitions(db: Connection, prefix: str = TEXTS) -> list[int]:
    """The partitions that have a table with this prefix. The first to expire comes first."""
    query = f"SELECT group_concat(name) FROM sqlite_schema WHERE name GLOB '{prefix}*'"
    names = db.execute(query).fetchone()[0]
    return sorted(map(int, names.replace(prefix, "").split(","))) if names else []


def _insert_texts(db: Connection, partition: int, texts: list[tuple[str, str]]) -> None:
    rows: Sequence[tuple[str, str | bytes]] = texts
    if long := [text for _, text in texts if len(text) > _LONGEST_UNSPLIT]:
        packed = iter(store_pieces(db, partition, long))
        rows = [(id, next(packed) if len(text) > _LONGEST_UNSPLIT else text) for id, text in texts]
    insert_rows(db, f"INSERT OR IGNORE INTO {TEXTS}{partition} (id, text)", rows)
