"""The file of traces, which all suites and processes of one home share.

The table `traces` has a row of facts for each trace. One that is more than a lone request also has
rows in `steps`, which `trees` writes.

Text is kept apart, in partitions: one for each time at which text expires, and named by that time.
Deleting rows would not erase text, even securely, because SQLite leaves stale copies behind when it
moves the rows that stay. A table that is dropped whole leaves nothing.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from operator import attrgetter
from sqlite3 import Connection
from typing import Any
from weakref import WeakValueDictionary

import msgspec
from msgspec import Struct

from evalship.core.outcomes import Outcome
from evalship.core.reply import Attempt, Verdict
from evalship.core.steps import StepKind, Usage
from evalship.core.store import Store, home, insert_rows
from evalship.tracing.chunks import Fingerprint
from evalship.tracing.pieces import join_pieces, rewrite_pieces, store_pieces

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
    "ALTER TABLE traces ADD kind TEXT DEFAULT 'model'",
    "ALTER TABLE traces ADD parent TEXT",  # Format 3 leaves it empty.
)
_FORMAT_3 = (
    *(f'ALTER TABLE traces ADD "{name}" TEXT' for name in ("user", "session", "key", "version")),
    "ALTER TABLE traces ADD served_model TEXT",
    "ALTER TABLE traces ADD trace_id TEXT",  # What its steps name as their trace, if it has any.
    "ALTER TABLE traces ADD tools TEXT",  # JSON: a list of [name, whether it failed, calls].
    "CREATE INDEX traces_by_trace_id ON traces (trace_id) WHERE trace_id IS NOT NULL",
    """CREATE TABLE steps (
        trace TEXT,  -- The id of its row in traces. Its text is under the id "trace/id".
        id TEXT,
        kind TEXT,
        shelf INTEGER,
        expires INTEGER,
        facts TEXT,  -- A TraceRow, as JSON.
        PRIMARY KEY (trace, id)
    ) WITHOUT ROWID""",
    "CREATE INDEX calls_by_id ON steps (id) WHERE kind = 'model'",
    "CREATE TABLE hash_key (secret BLOB)",
    "INSERT INTO hash_key VALUES (randomblob(32))",
)

TEXTS = "shelf_"  # A partition's table is named this, and then its time. Format 1 chose the word.
# All JSON, except that a long `text` is a blob that lists its pieces.
_TEXTS_TABLE = "CREATE TABLE IF NOT EXISTS {} (id TEXT PRIMARY KEY, text, note, judges)"
_LONGEST_UNSPLIT = 2_000  # Splitting a shorter text would cost more time than writing it.
COLUMNS = """id, started, source, outcome, latency, first_word, cost, cache, escalated, suite,
    model, route, expires, shelf, detail, "user", session, "key", served_model"""


class ToolResult(Struct, array_like=True, frozen=True, gc=False):
    tool: str
    failed: bool
    place: int  # A checksum of its position and its call's id, which a retry has too.


class TraceRow(Struct, array_like=True, gc=False):
    """The facts of a request or a step. They are stored as a list, so a new field goes last.

    NaN may stand for None, and a bytearray for bytes: SQLite stores the same, and sqlite3 is
    spared a slow search for an adapter.
    """

    id: str
    started: float
    source: str
    outcome: Outcome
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
    parent: str | None = None
    user: Any = None
    session: Any = None
    key: Any = None
    served_model: Any = None
    # The rest are only for a step.
    trace: str = ""  # From its scope.
    stored_in: str = ""  # The id of its row in `traces`.
    is_request: bool = False  # It went through our pipeline, and has attempts.
    has_content: bool = False  # It had an input or an output, whether or not they are kept.
    size: int = 0  # Of its text.
    request: str | None = None  # The id of our own request, if it is a span that stands for one.
    call_id: str | None = None
    usage: Usage | None = None
    fingerprints: tuple[Fingerprint, ...] = ()
    results: tuple[ToolResult, ...] = ()  # That this call was the first to give to a model.

    @property
    def is_model_span(self) -> bool:
        return self.kind == "model" and len(self.id) == 16

    @property
    def is_ours(self) -> bool:
        """Whether `evalship.step` began its trace. OpenTelemetry's trace ids are longer."""
        return len(self.trace) == 24


Stored = tuple[TraceRow, str | None]  # With its masked text.
_FIELDS = [name.strip('",').replace("shelf", "partition") for name in COLUMNS.split()]
column_values = attrgetter(*_FIELDS)


def row_of(values: Sequence[Any]) -> TraceRow:
    """From a query that begins with COLUMNS."""
    return TraceRow(**dict(zip(_FIELDS, values, strict=False)))


class Detail(Struct, array_like=True):
    """The facts that are read only when a single trace is shown."""

    attempts: list[Attempt]
    verdicts: list[Verdict]
    chunk_ids: list[str]
    receipt: bytes | None  # What the cache needs to reject the reply, if it is flagged.
    max_tokens: int | None  # Of a failure.


NO_DETAIL = bytearray(msgspec.msgpack.encode(Detail([], [], [], None, None)))
_stores: WeakValueDictionary[object, Store] = WeakValueDictionary()


def open_store() -> Store:
    path = home() / "traces.db"
    remedy = "Move it away to start anew."
    # With small pages, writing a long prompt would be mostly system calls.
    store = Store(path, [_FORMAT_1, _FORMAT_2, _FORMAT_3], remedy=remedy, page_size=16384)
    return _stores.setdefault(path, store)


@contextmanager
def writing(store: Store) -> Iterator[Connection]:
    with store as db:
        db.execute("PRAGMA secure_delete = ON")
        db.execute("BEGIN IMMEDIATE")
        yield db
        db.execute("COMMIT")


def insert_lone(db: Connection, requests: Sequence[Stored]) -> None:
    """Store requests as traces of one step. One that is there already is left as it is."""
    rows = [column_values(row) for row, _ in requests]
    insert_rows(db, f"INSERT INTO traces ({COLUMNS})", rows, "ON CONFLICT DO NOTHING")
    insert_texts(db, [(row.id, text, row.partition, row.expires) for row, text in requests])


def insert_texts(db: Connection, texts: Sequence[tuple[str, str | None, int, int]]) -> None:
    """Store texts, each given with its id, its partition and when its trace expires."""
    by_partition: defaultdict[int, list[tuple[str, str]]] = defaultdict(list)
    for id, text, partition, _ in texts:
        if text:
            by_partition[partition].append((id, text))
    for partition in {one[3] for one in texts}.union(by_partition):
        create_partition(db, partition)
        _insert_texts(db, partition, by_partition[partition])


def annotate(
    db: Connection,
    id: str,
    *,
    failed: bool,
    text: str | None = None,
    note: str | None = None,
    judges: str | None = None,
) -> None:
    """Add a note, verdicts or missing text to a trace.

    A failure's text is copied to the partition that lasts as long as the trace.
    """
    trace = db.execute("SELECT shelf, expires FROM traces WHERE id = ?", (id,)).fetchone()
    if trace is not None:  # It may have been dropped.
        old, new = trace[0], trace[1 if failed else 0]
        move_text(db, id, old, new, text, note, judges)
        db.execute("UPDATE traces SET shelf = ? WHERE id = ?", (new, id))


def move_text(
    db: Connection,
    id: str,
    old: int,
    new: int,
    text: str | None = None,
    note: str | None = None,
    judges: str | None = None,
) -> None:
    """Copy a text from one partition to another or the same, with any additions."""
    kept, old_note, old_judges = read_text(db, old, id)
    create_partition(db, new)
    kept = kept or text
    packed = store_pieces(db, new, [kept])[0] if kept and len(kept) > _LONGEST_UNSPLIT else kept
    if judges and old_judges:  # Each call of a trace may be judged.
        judges = f"{old_judges[:-1]},{judges[1:]}"
    values = (id, packed, note or old_note, judges or old_judges)
    db.execute(f"INSERT OR REPLACE INTO {TEXTS}{new} VALUES (?, ?, ?, ?)", values)


def read_text(db: Connection, partition: int, id: str) -> tuple[Any, str | None, str | None]:
    """A text, with its note and verdicts. Each is JSON, or None."""
    create_partition(db, partition)
    query = f"SELECT text, note, judges FROM {TEXTS}{partition} WHERE id = ?"
    text, note, judges = db.execute(query, (id,)).fetchone() or (None, None, None)
    return join_pieces(db, partition, text) if isinstance(text, bytes) else text, note, judges


def rewrite_text(db: Connection, partition: int, id: str, change: Callable[[bytes], bytes]) -> None:
    """Change a stored text, if the partition has it. A long one is changed piece by piece."""
    create_partition(db, partition)
    table = f"{TEXTS}{partition}"
    for (text,) in db.execute(f"SELECT text FROM {table} WHERE id = ?", (id,)).fetchall():
        if isinstance(text, bytes):
            rewrite_pieces(db, partition, text, change)
        elif text and (new := change(text.encode()).decode()) != text:
            db.execute(f"UPDATE {table} SET text = ? WHERE id = ?", (new, id))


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
    # A step's text may follow its row, if it was held back until the trace failed.
    table = f"{TEXTS}{partition}"
    fill = f"ON CONFLICT (id) DO UPDATE SET text = coalesce({table}.text, excluded.text)"
    insert_rows(db, f"INSERT INTO {table} (id, text)", rows, fill)
