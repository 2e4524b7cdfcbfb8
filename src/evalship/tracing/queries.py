"""Finding and reading traces."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import chain
from typing import Any

from msgspec import Struct

from evalship.core.errors import UsageError
from evalship.core.steps import id_prefix
from evalship.core.store import StoreError
from evalship.tracing import reply_ids, spool
from evalship.tracing.engine import AMONG, Connection, TraceStore, json_list
from evalship.tracing.identity import hash_keys, hashed
from evalship.tracing.marks import NAMED, only
from evalship.tracing.pieces import DAMAGE, PieceSearch, join_pieces
from evalship.tracing.retention import sweep
from evalship.tracing.search import is_id_start, narrowed
from evalship.tracing.store import COLUMNS, StoredText, open_store, row_of, stored_texts
from evalship.tracing.trace import Trace as Trace
from evalship.tracing.trace import read_step, read_trace
from evalship.tracing.words import words_of

FORMAT = 1  # Of `traces --json` and `failures --json`.
_PAGE = 200
_MOST_SEARCHED = 10_000  # Traces in one query. A search for a rare word works up to this many.
_BATCH = 50
_PAGE_CHARACTERS = 20_000_000  # Long chats make a page end sooner.
_SWEEP_SECONDS = 0.5  # In a shared store, whose replicas sweep it too.
_SELECT = f"SELECT {COLUMNS}, judge_cost, judge_unpriced, flagged, trace_id FROM traces"
_SELECT_AMONG = f"{_SELECT} WHERE id {AMONG} ORDER BY id DESC"
_SHELF = COLUMNS.split().index("shelf,")


class Filter(Struct, frozen=True, kw_only=True):
    """Which traces to look at."""

    evals: bool = False  # Those of evals, judges and shadows, in place of production's.
    shadows: bool = False  # Just those of shadows.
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
    search: str | None = None  # Words that are each in the kept text or the note, or begin an id.

    def sql(self) -> tuple[str, list[object]]:
        """A condition on the table of traces, and its parameters. It leaves out the search."""
        # A trace has no kind while its spans have nothing to do with a model.
        source = "= 'shadow'" if self.shadows else f"{'!=' if self.evals else '='} 'production'"
        terms = [f"source {source}", "kind IS NOT NULL"]
        values: list[object] = []
        # An id begins with its time, so a period is a range of the primary key.
        for test, moment in (("id >= ?", self.since), ("id < ?", self.until)):
            if moment is not None:
                terms.append(test)
                values.append(id_prefix(moment))
        for column in ("suite", "model", "route"):
            if (value := getattr(self, column)) is not None:
                terms.append(f"{column} = ?")
                values.append(value)
        for column in ("user", "session"):
            if (value := getattr(self, column)) is not None:
                forms = _stored_forms(value)
                terms.append(f'"{column}" IN ({",".join("?" * len(forms))})')
                values += forms
        if self.outcomes:
            terms.append(f"outcome IN ({','.join('?' * len(self.outcomes))})")
            values += self.outcomes
        terms += ["outcome != 'ok'"] * self.failed + ["flagged = 1"] * self.flagged
        return " AND ".join(terms), values


def _stored_forms(id: str) -> list[str]:
    """What a trace may have in place of a user's or a session's id: itself, and its hashes."""
    forms = [id.encode(errors="replace").decode()]
    if (store := open_store()).exists():
        forms += [hashed(id, key) for key in hash_keys(store)]
    return forms


@contextmanager
def one_connection() -> Iterator[TraceStore]:
    """Keep the store open for a block. It closes when nothing refers to it, as between queries."""
    store = open_store()
    yield store


def select(query: str, values: list[object]) -> list[Any]:
    """The rows of a query on the table `traces`, which may use a condition from `Filter.sql`."""
    with _reading(open_store()) as db:
        return _run(db, query, values) if db else []


def find_traces(chosen: Filter, *, before: str = "g") -> Iterator[Trace]:
    """Newest first, read a page at a time. `before` is the last id of an earlier page."""
    return chain.from_iterable(traces for traces, _ in trace_pages(chosen, before))


def trace_pages(chosen: Filter, before: str) -> Iterator[tuple[Iterator[Trace], str | None]]:
    """Each page, with the `before` of the next if there may be one. A search's may be empty."""
    where, values = chosen.sql()
    query = f"SELECT id, shelf, trace_id FROM traces WHERE {where} AND id < ? ORDER BY id DESC"
    searches = {word: PieceSearch(word) for word in words_of(chosen.search or "")}
    store, size, is_last = open_store(), _PAGE, False
    while not is_last:
        with _reading(store) as db:
            if not (db and (looked_at := _run(db, f"{query} LIMIT {size}", [*values, before]))):
                return
            ids = [id for id, *_ in narrowed(db, looked_at, [*searches])]
            rows = _run(db, _SELECT_AMONG, [json_list(ids[:_PAGE])])
            before = ids[_PAGE - 1] if ids[_PAGE:] else looked_at[-1][0]
            page, found = _StoredTraces(db, rows), []
            for row in rows:
                if all(page.matches(row, *search) for search in searches.items()):
                    found.append(page.read(row))
                if page.size > _PAGE_CHARACTERS:
                    before = row[0]
                    break
        is_last = len(looked_at) < size and before == looked_at[-1][0]
        size = max(_PAGE, min(size * _PAGE // max(1, len(ids)), 4 * size, _MOST_SEARCHED))
        yield (_trace(*one) for one in found), None if is_last else before


def get_traces(ids: list[str]) -> Iterator[Trace]:
    """Those of these traces that are still stored. Newest first, if the ids are."""
    store = open_store()
    for at in range(0, len(ids), _BATCH):
        with _reading(store) as db:
            if not db:
                return
            rows = _run(db, _SELECT_AMONG, [json_list(ids[at : at + _BATCH])])
            found = list(map(_StoredTraces(db, rows).read, rows))
        yield from (_trace(*one) for one in found)


def count_traces(chosen: Filter, most: int, *, before: str = "g") -> int:
    """How many `find_traces` would find, up to `most`. It must not be a search."""
    where, values = chosen.sql()
    query = (
        f"SELECT count(*) FROM (SELECT 1 FROM traces WHERE {where} AND id < ? LIMIT {most}) AS it"
    )
    return sum(number for (number,) in select(query, [*values, before]))


def traced_suites() -> list[str]:
    """It steps from one name to the next in an index, since DISTINCT would read every row."""
    query = """WITH RECURSIVE names (name) AS (
            SELECT min(suite) FROM traces WHERE suite > '' UNION ALL
            SELECT (SELECT min(suite) FROM traces WHERE suite > name AND suite > '')
            FROM names WHERE name IS NOT NULL)
        SELECT name FROM names WHERE name IS NOT NULL"""
    return sorted(name for (name,) in select(query, []))


def requests_in(ids: list[str], suite: str) -> list[list[Trace]]:
    """For each of these traces, the requests that went through a suite, each as a lone trace."""
    found: dict[str, list[Trace]] = {id: [] for id in ids}
    with _reading(open_store()) as db:
        if not (db and (rows := _run(db, _SELECT_AMONG, [json_list(ids)]))):
            return []
        for values, parts in map(_StoredTraces(db, rows).read, rows):
            if not parts[1:] and (lone := _trace(values, parts)).suite == suite:
                found[values[0]].append(lone)
            for facts, text in parts[1:]:
                step = read_step(facts, None)
                if step and step.row.is_request and step.row.suite == suite:
                    found[values[0]].append(read_trace(step.row, text, []))
    return list(found.values())


def get_trace(id: str, suite: str | None = None) -> Trace:
    """The trace with this id, or with an id that begins so, or that holds a call with this id.

    If it has calls through `suite`, its messages are those of one of them.
    """
    start = reply_ids.without_prefix(id.strip().lower())
    store, local = open_store(), open_store(None)
    # Under `trace.url`, the traces of evals are in the local file.
    if local is not store and (trace := _get(local, start, suite)) and trace.source != "production":
        return trace
    if trace := _get(store, start, suite):
        return trace
    raise UsageError(
        f'no trace in {store.name} has the id "{id[:40]}". It may have expired'
        + ("." if store.is_shared else ", or be in another EVALSHIP_HOME.")
    )


def _get(store: TraceStore, start: str, suite: str | None) -> Trace | None:
    with _reading(store) as db:
        if not (db and start.isascii() and start):
            return None
        rows = _run(db, f"{_SELECT} WHERE {NAMED} LIMIT 2", [start] * 3) or _run(
            db, f"{_SELECT} WHERE id >= ? AND id < ? LIMIT 2", [start, start + "g"]
        )
        row = only(rows, start)
        return _trace(*_StoredTraces(db, rows).read(row), suite) if row else None


@contextmanager
def _reading(store: TraceStore) -> Iterator[Connection | None]:
    """None if there is no store yet.

    It first drains the spool and erases what has expired, since no app may be running to do so.
    """
    with suppress(StoreError):  # A store that is busy can still be read.
        spool.drain(store)
    if not store.exists():
        yield None
        return
    with store:  # So that a server that is down is waited for only once.
        pass
    with suppress(StoreError):
        sweep(store, _SWEEP_SECONDS if store.is_shared else float("inf"))
    with store as db:
        db.execute("BEGIN")  # So that no partition is dropped before the queries have run.
        yield db
        db.execute("COMMIT")


def _run(db: Connection, query: str, values: Sequence[object]) -> list[Any]:
    return db.execute(query, values).fetchall()


class _StoredTraces:
    """The steps and texts of some rows of `_SELECT`. A long text is joined only if it is read."""

    def __init__(self, db: Connection, rows: list[Any]) -> None:
        self._db = db
        self.size = 0  # Of the texts that have been read.
        # For each trace, its own text and then each step's: the facts, partition and text's id.
        self._parts = {row[0]: [("", row[_SHELF], row[0])] for row in rows}
        if trees := [row[0] for row in rows if row[-1]]:
            query = f"SELECT trace, id, shelf, facts FROM steps WHERE trace {AMONG} ORDER BY 1, 2"
            for trace, id, shelf, facts in db.execute(query, [json_list(trees)]):
                self._parts[trace].append((facts, shelf, f"{trace}/{id}"))
        wanted = defaultdict(list)
        for _, shelf, id in chain.from_iterable(self._parts.values()):
            wanted[shelf].append(id)
        self._texts: dict[str, StoredText] = {}
        for shelf, ids in wanted.items():
            self._texts |= stored_texts(db, shelf, ids)

    def matches(self, row: Any, word: str, search: PieceSearch) -> bool:
        if is_id_start(word):
            ids = (id.rpartition("/")[2] for _, _, id in self._parts[row[0]])
            if any(id.startswith(word) for id in (*ids, row[-1] or "")):
                return True
        for _, shelf, id in self._parts[row[0]]:
            for text in self._texts.get(id, ()):
                with suppress(*DAMAGE):
                    if search.contains(self._db, shelf, text):
                        return True
        return False

    def read(self, row: Any) -> tuple[Any, list[tuple[str, str | None]]]:
        return row, [(facts, self._json(shelf, id)) for facts, shelf, id in self._parts[row[0]]]

    def _json(self, shelf: int, id: str) -> str | None:
        if id not in self._texts:
            return None
        stored, note, judges = self._texts[id]
        text = None
        with suppress(*DAMAGE):
            text = join_pieces(self._db, shelf, stored) if isinstance(stored, bytes) else stored
        self.size += len(text or "")
        return f"[{text or 'null'},{note or 'null'},{judges or '[]'}]"


def _trace(values: Any, parts: list[tuple[str, str | None]], suite: str | None = None) -> Trace:
    judge_cost, judge_unpriced, flagged, trace_id = values[-4:]
    row = row_of(values)
    row.trace = trace_id or ""
    steps = [read_step(*one) for one in parts[1:]]
    trace = read_trace(row, parts[0][1], list(filter(None, steps)), suite)
    trace.flagged, trace.good = flagged == 1, flagged == 0
    trace.judge_cost_usd = None if judge_unpriced else judge_cost or 0.0
    return trace
