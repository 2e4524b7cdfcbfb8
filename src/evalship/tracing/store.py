"""The store of traces: a SQLite file, or a PostgreSQL database that a fleet shares.

The table `traces` has a row of facts for each trace. One that is more than a lone request also has
rows in `steps`, which `trees` writes.

Text is kept apart, in partitions: one for each time at which text expires, and named by that time.
A text, its note and its verdicts are all JSON, except that a long text is a list of its pieces.
"""

import os
import re
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from operator import attrgetter
from pathlib import Path
from types import EllipsisType
from typing import Any
from urllib.parse import unquote
from weakref import WeakValueDictionary

import msgspec
from msgspec import Struct

from evalship.core.environment import UnsetVariable, expand
from evalship.core.errors import UsageError, require, warn
from evalship.core.outcomes import Outcome
from evalship.core.reply import Attempt, Verdict
from evalship.core.runtime import flush_all
from evalship.core.secrets import remember
from evalship.core.steps import StepKind, Usage
from evalship.core.store import home
from evalship.tracing.chunks import ChunkFingerprint
from evalship.tracing.engine import AMONG, TEXTS, Connection, TraceStore, json_list
from evalship.tracing.pieces import join_pieces, rewrite_pieces, store_pieces
from evalship.tracing.sqlite import SqliteStore

URL_VARIABLE = "EVALSHIP_TRACES_URL"
_LONGEST_UNSPLIT = 2_000  # Splitting a shorter text would cost more time than writing it.
_SIBLING_SECONDS = 2.0  # How long another process may take to write a trace that it has queued.
COLUMNS = """id, started, source, outcome, latency, first_word, cost, cache, escalated, suite,
    model, route, expires, shelf, detail, "user", session, "key", served_model, failovers,
    version, trial, side, pair, digest"""


class ToolResult(Struct, array_like=True, frozen=True, gc=False):
    tool: str
    failed: bool
    place: int  # A checksum of its position and its call's id, which a retry has too.


class TraceRow(Struct, array_like=True, gc=False):
    """The facts of a request or a step. They are stored as a list, so a new field goes last.

    `detail` is a bytearray, since for bytes sqlite3 makes a slow search for an adapter.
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
    failovers: Any = None
    # The rest are only for a step.
    trace: str = ""  # From its scope.
    stored_in: str = ""  # The id of its row in `traces`.
    is_request: bool = False  # It went through our pipeline, and has attempts.
    has_content: bool = False  # It had an input or an output, whether or not they are kept.
    size: int = 0  # Of its text.
    request: str | None = None  # The id of our own request, if it is a span that stands for one.
    call_id: str | None = None
    usage: Usage | None = None
    fingerprints: tuple[ChunkFingerprint, ...] = ()
    results: tuple[ToolResult, ...] = ()  # That this call was the first to give to a model.
    version: Any = None  # Of the suite. A lone request has it too,
    trial: Any = None  # as it has the fields of its `Assignment`.
    side: Any = None
    pair: Any = None
    digest: Any = None

    @property
    def ended(self) -> float:
        return self.started + self.latency / 1e6

    @property
    def is_model_span(self) -> bool:
        return self.kind == "model" and len(self.id) == 16

    @property
    def is_ours(self) -> bool:
        """Whether `evalship.step` began its trace. OpenTelemetry's trace ids are longer."""
        return len(self.trace) == 24


Stored = tuple[TraceRow, str | None]  # With its masked text.
StoredText = tuple[str | bytes | None, str | None, str | None]  # With its note and verdicts.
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
    caller_params: bool = False


read_detail = msgspec.msgpack.Decoder(Detail).decode
NO_DETAIL = bytearray(msgspec.msgpack.encode(Detail([], [], [], None, None)))
_stores: WeakValueDictionary[object, TraceStore] = WeakValueDictionary()
_read_from: dict[Path, str | None] = {}  # By home.
_warn_unset = cache(warn)
# Its login has no character that would make a part of the password read as a host or a database.
_URL = r"postgres(?:ql)?://(?:(?P<user>[^@/:]*)(?::(?P<password>[^@/]*))?@)?[^@\0]*"


def url_in_environment() -> str:
    return os.environ.get(URL_VARIABLE, "").strip()


def read_from(url: str | None) -> None:
    """Have `open_store()` use this `trace.url`."""
    _read_from[home()] = url


def open_store(url: str | EllipsisType | None = ...) -> TraceStore:
    """The store that the variable names, or else a `trace.url`, or else this home's file."""
    path = home() / "traces.db"
    url = _read_from.get(path.parent) if url is ... else url
    setting = URL_VARIABLE if url_in_environment() else "trace.url"
    try:
        url = url_in_environment() or (url and expand(url.strip())) or None
    except UnsetVariable as error:  # So that a production suite also runs on a laptop.
        _warn_unset(f"using the traces of this machine, and not PostgreSQL: {error}")
        url = None
    if store := _stores.get((path, url)):
        return store
    if not url:
        return _stores.setdefault((path, url), SqliteStore(path))
    _check_url(url, setting)
    require("psycopg", "postgres")
    from evalship.tracing.postgres import PostgresStore

    return _stores.setdefault((path, url), PostgresStore(url, path, setting))


def _check_url(url: str, setting: str) -> None:
    """Refuse what is not a PostgreSQL URL, and have its password masked from now on."""
    if not (parts := re.fullmatch(_URL, url)):
        raise UsageError(
            f"{setting} must look like postgresql://user:password@host:5432/database. "
            "In a password, write @ as %40, / as %2F and % as %25."
        )
    for password in filter(None, [parts["password"], *re.findall("[?&]password=([^&]*)", url)]):
        # Masking a placeholder, as in postgres:postgres, would garble ordinary text.
        for secret in [url] if password == parts["user"] else [password, unquote(password)]:
            remember(secret)


@contextmanager
def writing(store: TraceStore, *, lone: bool = False) -> Iterator[Connection]:
    """A transaction. Writers take turns, except that those of new `lone` requests need not."""
    with store as db:
        db.begin_writing(lone)
        yield db
        db.execute("COMMIT")


def polling() -> Iterator[None]:
    """Yields each time that it is worth looking for what another process may still have queued."""
    flush_all("traces")
    deadline = time.monotonic() + _SIBLING_SECONDS
    yield
    while time.monotonic() < deadline:
        time.sleep(0.05)
        yield


def save_state(db: Connection, suite: str, values: dict[str, str]) -> None:
    """Set values in the table `state`, by name. `suite` is empty for those that belong to none."""
    rows = [(suite, name, value) for name, value in values.items()]
    renew = "ON CONFLICT (suite, name) DO UPDATE SET value = excluded.value"
    db.insert("state", "suite, name, value", rows, renew)


def read_state(db: Connection, name: str) -> str | None:
    """A value in the table `state` that belongs to no suite."""
    query = "SELECT max(value) FROM state WHERE suite = '' AND name = ?"
    value: str | None = db.execute(query, [name]).fetchone()[0]
    return value


def insert_lone(db: Connection, requests: Sequence[Stored]) -> None:
    """Store requests as traces of one step. One that is there already is left as it is."""
    if not requests:
        return
    # Half the columns are usually empty, and sqlite3 is slow to bind None.
    columns = zip(*[column_values(row) for row, _ in requests], strict=True)
    used = {
        name: values
        for name, values in zip(COLUMNS.split(","), columns, strict=True)
        if values[0] is not None or values.count(None) < len(values)
    }
    rows = list(zip(*used.values(), strict=True))
    db.insert("traces", ",".join(used), rows, "ON CONFLICT DO NOTHING")
    insert_texts(db, [(row.id, text, row.partition, row.expires) for row, text in requests])


def insert_texts(db: Connection, texts: Sequence[tuple[str, str | None, int, int]]) -> None:
    """Store texts, each given with its id, its partition and when its trace expires."""
    by_partition: defaultdict[int, dict[str, str]] = defaultdict(dict)
    for id, text, partition, _ in texts:
        if text:
            by_partition[partition].setdefault(id, text)
    for partition in {one[3] for one in texts}.union(by_partition):
        _insert_texts(db, partition, list(by_partition[partition].items()))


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
    kept = kept or text
    packed = store_pieces(db, new, [kept])[0] if kept and len(kept) > _LONGEST_UNSPLIT else kept
    if judges and old_judges:  # Each call of a trace may be judged.
        judges = f"{old_judges[:-1]},{judges[1:]}"
    values = (id, packed, note or old_note, judges or old_judges)
    renew = """ON CONFLICT (id) DO UPDATE
        SET text = excluded.text, note = excluded.note, judges = excluded.judges"""
    db.insert(db.partition(TEXTS, new), "id, text, note, judges", [values], renew)


def read_text(db: Connection, partition: int, id: str) -> tuple[Any, str | None, str | None]:
    """A text, with its note and verdicts. Each is JSON, or None."""
    text, note, judges = stored_texts(db, partition, [id]).get(id, (None, None, None))
    return join_pieces(db, partition, text) if isinstance(text, bytes) else text, note, judges


def stored_texts(db: Connection, partition: int, ids: Iterable[str]) -> dict[str, StoredText]:
    """By id, those of these texts that a partition has."""
    if not db.has_partition(partition):
        return {}
    part = db.partition(TEXTS, partition)
    query = f"SELECT id, text, note, judges FROM {part.table} WHERE {part.rows} AND id {AMONG}"
    rows = db.execute(query, [json_list(ids)])
    return {id: (db.stored_text(text), note, judges) for id, text, note, judges in rows}


def rewrite_text(db: Connection, partition: int, id: str, change: Callable[[bytes], bytes]) -> None:
    """Change a stored text, if the partition has it. A long one is changed piece by piece."""
    for text, _, _ in stored_texts(db, partition, [id]).values():
        new = text
        if isinstance(text, bytes):
            new = rewrite_pieces(db, partition, text, change)
        elif text:
            new = change(text.encode()).decode()
        if new != text:
            renew = "ON CONFLICT (id) DO UPDATE SET text = excluded.text"
            db.insert(db.partition(TEXTS, partition), "id, text", [(id, new)], renew)


def _insert_texts(db: Connection, partition: int, texts: list[tuple[str, str]]) -> None:
    rows: Sequence[tuple[str, str | bytes]] = texts
    if long := [text for _, text in texts if len(text) > _LONGEST_UNSPLIT]:
        packed = iter(store_pieces(db, partition, long))
        rows = [(id, next(packed) if len(text) > _LONGEST_UNSPLIT else text) for id, text in texts]
    # A step's text may follow its row, if it was held back until the trace failed.
    part = db.partition(TEXTS, partition)
    fill = f"ON CONFLICT (id) DO UPDATE SET text = coalesce({part.table}.text, excluded.text)"
    db.insert(part, "id, text", rows, fill)
