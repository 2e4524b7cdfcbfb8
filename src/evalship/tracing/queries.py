"""Finding and reading traces."""

import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from functools import partial
from typing import Any

from msgspec import Struct

from evalship.core.errors import UsageError
from evalship.core.jsontext import encode
from evalship.core.steps import new_id
from evalship.core.store import StoreError
from evalship.tracing import spool
from evalship.tracing.identity import hash_key, hashed
from evalship.tracing.pieces import PieceSearch, join_pieces
from evalship.tracing.retention import sweep
from evalship.tracing.store import COLUMNS, TEXTS, open_store, partitions, row_of
from evalship.tracing.trace import Trace as Trace
from evalship.tracing.trace import read_step, read_trace
from evalship.tracing.trees import NAMED, only

FORMAT = 1  # Of `traces --json` and `failures --json`.
_PAGE = 200
_PAGE_CHARACTERS = 20_000_000  # Long chats make a page end sooner.
_SELECT = f"SELECT {COLUMNS}, flagged, version, trace_id, {{text}} FROM traces"
_STEPS = "SELECT facts, {step_text} FROM steps WHERE trace = ?"
_SEARCH = """(SELECT {found} OR (trace_id IS NOT NULL
        AND EXISTS (SELECT 1 FROM steps WHERE trace = traces.id AND {step_found}))
    FROM (SELECT lower(?) AS phrase))"""
_TEXT = """'[' || ifnull(iif(typeof(text) = 'blob', join_pieces(shelf, text), text), 'null')
    || ',' || ifnull(note, 'null') || ',' || ifnull(judges, '[]') || ']'"""
_FOUND = """iif(typeof(text) = 'blob', pieces_contain(shelf, text, phrase),
    instr(lower(text), phrase)) OR instr(lower(note), phrase) OR instr(lower(judges), phrase)"""


class Filter(Struct, frozen=True, kw_only=True):
    """Which traces to look at."""

    evals: bool = False  # Those of evals and judges, in place of production's.
    since: float | None = None  # Unix time, as is `until`.
    until: float | None = None
    suite: str | None = None
    model: str | None = None
    route: str | None = None
    user: str | None = None  # An id or its hash, as is `session`.
    session: str | None = None
    outcomes: tuple[str, ...] = ()
    failed: bool = False
    flagged: bool = False
    search: str | None = None  # In the kept text or the note, in any letter case.

    def sql(self) -> tuple[str, list[object]]:
        """A condition on the table of traces, and its parameters."""
        # A trace has no kind while its spans have nothing to do with a model.
        terms = [f"source {'!=' if self.evals else '='} 'production'", "kind IS NOT NULL"]
        values: list[object] = []
        # An id begins with its time, so a period is a range of the primary key.
        for test, moment in (("id >= ?", self.since), ("id < ?", self.until)):
            if moment is not None:
                terms.append(test)
                values.append(new_id(max(0, moment))[:12])
        for column in ("suite", "model", "route"):
            if (value := getattr(self, column)) is not None:
                terms.append(f"{column} = ?")
                values.append(value)
        for column in ("user", "session"):
            if (value := getattr(self, column)) is not None:
                terms.append(f'"{column}" IN (?, ?)')
                values += [value.encode(errors="replace").decode(), _hash_of(value)]
        if self.outcomes:
            terms.append(f"outcome IN ({','.join('?' * len(self.outcomes))})")
            values += self.outcomes
        terms += ["outcome != 'ok'"] * self.failed + ["flagged"] * self.flagged
        if self.search:
            terms.append(_SEARCH)
            values.append(encode(self.search)[1:-1].decode())
        return " AND ".join(terms), values


def _hash_of(id: str) -> str:
    store = open_store()
    return hashed(id, hash_key(store)) if store.path.exists() else ""


def select(query: str, values: list[object]) -> list[Any]:
    """The rows of a query on the table `traces`, which may use a condition from `Filter.sql`."""
    with _reading(query, values) as rows:
        return list(rows)


def find_traces(chosen: Filter, *, before: str = "g") -> Iterator[Trace]:
    """Newest first, read a page at a time. `before` is the last id of an earlier page."""
    where, values = chosen.sql()
    query = f"{_SELECT} WHERE {where} AND id < ? ORDER BY id DESC"
    while True:
        page, size, is_full = [], 0, False
        with _reading(query, [*values, before]) as rows:
            for row in rows:
                page.append(row)
                size += len(row[-1] or "")
                if is_full := len(page) == _PAGE or size > _PAGE_CHARACTERS:
                    break
        yield from map(_trace, page)
        if not is_full:
            return
        before = page[-1][0]


def traced_suites() -> list[str]:
    return sorted(name for (name,) in select("SELECT DISTINCT suite FROM traces", []) if name)


def get_trace(id: str, suite: str | None = None) -> Trace:
    """The trace with this id, or with an id that begins so, or that holds a call with this id.

    If it has calls through `suite`, its messages are those of one of them.
    """
    start = id.strip().lower()
    rows = []
    if start.isascii() and start:
        rows = select(f"{_SELECT} WHERE {NAMED} LIMIT 2", [start] * 3) or select(
            f"{_SELECT} WHERE id >= ? AND id < ? LIMIT 2", [start, start + "g"]
        )
    if not (row := only(rows, start)):
        raise UsageError(
            f'no trace in {open_store().path.parent} has the id "{id[:40]}". '
            "It may have expired, or be in another EVALSHIP_HOME."
        )
    return _trace(row, suite)


@contextmanager
def _reading(query: str, values: list[object]) -> Iterator[Iterable[Any]]:
    """Run a query, in which `{text}` is a trace's text and `{found}` is a search of it.

    `{step_text}` and `{step_found}` are the same for a step. It first drains the spool and
    erases what has expired, since no app may be running to do so.
    """
    store = open_store()
    with suppress(StoreError):  # A store that is busy can still be read.
        spool.drain(store)
    if not store.path.exists():
        yield ()
        return
    with suppress(StoreError):
        sweep(store)
    with store as db:
        db.create_function("join_pieces", 2, _unless_damaged(partial(join_pieces, db)))
        db.create_function("pieces_contain", 3, _unless_damaged(PieceSearch(db).contains))
        db.execute("BEGIN")  # So that no partition is dropped before the query has run.
        present = partitions(db)
        for name, column in (("text", _TEXT), ("found", _FOUND)):
            query = query.replace(f"{{{name}}}", _in_partition(present, column, "traces.id"))
            of_step = _in_partition(present, column, "trace || '/' || steps.id")
            query = query.replace(f"{{step_{name}}}", of_step)
        with closing(db.execute(query, values)) as rows:
            yield rows
        db.execute("COMMIT")


def _in_partition(present: list[int], column: str, id: str) -> str:
    """SQL that reads a column from whichever partition holds the text with this id."""
    cases = (
        f"WHEN {partition} THEN (SELECT {column} FROM {TEXTS}{partition} WHERE id = {id})"
        for partition in present
    )
    return f"CASE shelf WHEN -1 THEN NULL {' '.join(cases)} END"


def _unless_damaged(read: Callable[..., Any]) -> Callable[..., Any]:
    """Makes a damaged text read as NULL, so that it does not hide the other traces."""

    def guarded(*arguments: Any) -> Any:
        with suppress(KeyError, ValueError, zlib.error):
            return read(*arguments)
        return None

    return guarded


def _trace(values: tuple[Any, ...], suite: str | None = None) -> Trace:
    flagged, version, trace_id, text = values[-4:]
    row = row_of(values)
    row.trace = trace_id or ""
    steps = [read_step(*one) for one in select(_STEPS, [row.id])] if trace_id else []
    trace = read_trace(row, text, list(filter(None, steps)), suite)
    trace.flagged, trace.version = bool(flagged), version
    return trace
