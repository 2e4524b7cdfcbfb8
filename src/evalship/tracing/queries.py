"""Finding and reading traces."""

import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from datetime import UTC, datetime
from functools import cached_property, partial
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from evalship.core.errors import UsageError
from evalship.core.jsontext import Json, encode
from evalship.core.outcomes import Outcome
from evalship.core.reply import Attempt, Usage, Verdict
from evalship.core.steps import Step, new_id
from evalship.core.store import StoreError
from evalship.core.transcript import Transcript
from evalship.tracing import spool
from evalship.tracing.pieces import PieceSearch, join_pieces
from evalship.tracing.retention import sweep
from evalship.tracing.store import TEXTS, Detail, open_store, partitions
from evalship.tracing.text import Text

FORMAT = 1  # Of `traces --json` and `failures --json`.
_PAGE = 200
_PAGE_CHARACTERS = 20_000_000  # Long chats make a page end sooner.
_SELECT = """SELECT id, started, source, suite, outcome, model, route, cache, latency / 1e6,
    first_word / 1e6, cost, flagged, kind, parent, detail, {text} FROM traces"""
_TEXT = """'[' || ifnull(iif(typeof(text) = 'blob', join_pieces(shelf, text), text), 'null')
    || ',' || ifnull(note, 'null') || ',' || ifnull(judges, '[]') || ']'"""
_FOUND = """iif(typeof(text) = 'blob', pieces_contain(shelf, text, phrase),
    instr(lower(text), phrase)) OR instr(lower(note), phrase) OR instr(lower(judges), phrase)"""
_STORED_TEXT = msgspec.json.Decoder(tuple[Text | None, str | None, list[Verdict]])


class Trace(Struct, kw_only=True, dict=True):
    """One request. Its text is masked, and is there only if `has_text`.

    Its fields are what `evalship traces --json` writes.
    """

    request_id: str
    time: str = ""  # ISO 8601, in UTC.
    started: float = 0.0  # Unix time.
    source: str = "production"
    suite: str = ""
    outcome: Outcome
    reason: str = ""
    model: str = ""
    served_model: str | None = None  # As the provider's reply names it.
    route: str = "default"
    cache: str = "off"
    temperature: float | None = None
    max_tokens: int | None = None
    finish_reason: str | None = None
    usage: Usage | None = None
    cost_usd: float | None = None
    latency: float = 0.0
    first_word: float | None = None
    chunk_ids: list[str] = []
    attempts: list[Attempt] = []
    guards: list[Verdict] = []
    judges: list[Verdict] = []
    flagged: bool = False
    note: str = ""
    has_text: bool = False
    masked: bool = False  # Whether `input` or `vars` differ from what was sent.
    input: Any = None
    vars: Json = {}
    messages: list[Any] = []
    output: str | None = None
    tool_calls: list[Json] = []
    matched: str | None = None

    @cached_property
    def step(self) -> Step:
        """The request as a step. A trace that was read from JSON has no parent."""
        return Step(
            self.request_id,
            self.started,
            name=self.model,
            outcome=self.outcome,
            reason=self.reason,
            latency=self.latency,
            cost_usd=self.cost_usd,
        )

    @property
    def transcript(self) -> Transcript:
        """The request as checks and `promote` read it. It has no chunks, as traces keep none."""
        answer: Json = {"role": "assistant", "content": self.output}
        if self.tool_calls:
            answer["tool_calls"] = self.tool_calls
        return Transcript(
            self.output or "",
            [answer] if self.output or self.tool_calls else [],
            [self.step],
            self.outcome,
            self.reason,
            self.latency,
            self.input,
            self.vars,
        )


class Filter(Struct, frozen=True, kw_only=True):
    """Which traces to look at."""

    evals: bool = False  # Those of evals and judges, in place of production's.
    since: float | None = None  # Unix time, as is `until`.
    until: float | None = None
    suite: str | None = None
    model: str | None = None
    route: str | None = None
    outcomes: tuple[str, ...] = ()
    failed: bool = False
    flagged: bool = False
    search: str | None = None  # In the kept text or the note, in any letter case.

    def sql(self) -> tuple[str, list[object]]:
        """A condition on the table of traces, and its parameters."""
        terms = [f"source {'!=' if self.evals else '='} 'production'"]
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
        if self.outcomes:
            terms.append(f"outcome IN ({','.join('?' * len(self.outcomes))})")
            values += self.outcomes
        terms += ["outcome != 'ok'"] * self.failed + ["flagged"] * self.flagged
        if self.search:
            terms.append("(SELECT {found} FROM (SELECT lower(?) AS phrase))")
            values.append(encode(self.search)[1:-1].decode())
        return " AND ".join(terms), values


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


def get_trace(request_id: str) -> Trace:
    """The trace with this id, or with an id that begins so."""
    start = request_id.strip().lower()
    rows = []
    if start.isascii() and start:
        rows = select(f"{_SELECT} WHERE id >= ? AND id < ? LIMIT 2", [start, start + "g"])
    if len(rows) > 1:
        raise UsageError(f'several traces have an id that begins "{start}". Give all of it.')
    if not rows:
        raise UsageError(
            f'no trace in {open_store().path.parent} has the id "{request_id[:40]}". '
            "It may have expired, or be in another EVALSHIP_HOME."
        )
    return _trace(rows[0])


@contextmanager
def _reading(query: str, values: list[object]) -> Iterator[Iterable[Any]]:
    """Run a query, in which `{text}` is a trace's text and `{found}` is a search of it.

    It first drains the spool and erases what has expired, since no app may be running to do so.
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
        query = query.replace("{text}", _in_partition(present, _TEXT))
        query = query.replace("{found}", _in_partition(present, _FOUND))
        with closing(db.execute(query, values)) as rows:
            yield rows
        db.execute("COMMIT")


def _in_partition(present: list[int], column: str) -> str:
    """SQL that reads a column from whichever partition holds the trace's text."""
    cases = (
        f"WHEN {partition} THEN (SELECT {column} FROM {TEXTS}{partition} WHERE id = traces.id)"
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


def _trace(row: tuple[Any, ...]) -> Trace:
    id, started, source, suite, outcome, model, route, cache, latency, first_word = row[:10]
    cost, flagged, kind, parent, packed, stored = row[10:]
    try:
        detail = msgspec.msgpack.decode(packed, type=Detail)
        kept, note, judges = _STORED_TEXT.decode(stored) if stored else (None, None, [])
    except (TypeError, ValueError, RecursionError):  # One damaged trace must not hide the rest.
        detail, kept, note, judges = Detail([], [], [], None, None), None, None, []
    text = kept or Text()
    reasons = iter(text.reasons)
    reason = next(reasons, "")
    attempts = [replace(one, reason=next(reasons, "")) for one in detail.attempts]
    guards = [replace(one, reason=next(reasons, "")) for one in detail.verdicts]
    last = attempts[-1] if attempts else Attempt(model, outcome)
    objections = (judge.reason for judge in judges if judge.outcome == outcome)
    trace = Trace(
        request_id=id,
        time=datetime.fromtimestamp(started, UTC).isoformat(timespec="milliseconds"),
        started=started,
        source=source,
        suite=suite,
        outcome=outcome,
        reason=reason or note or next(objections, ""),
        model=model,
        served_model=last.served_model,
        route=route,
        cache=cache,
        temperature=last.temperature,
        max_tokens=detail.max_tokens,
        finish_reason=last.finish_reason,
        usage=last.usage,
        cost_usd=cost,
        latency=latency,
        first_word=first_word,
        chunk_ids=detail.chunk_ids,
        attempts=attempts,
        guards=guards,
        judges=judges,
        flagged=bool(flagged),
        note=note or "",
        has_text=bool(kept),
        masked=text.masked,
        input=text.input,
        vars=text.vars,
        messages=text.messages,
        output=text.output if kept else None,
        tool_calls=text.tool_calls,
        matched=text.matched,
    )
    trace.step.kind, trace.step.parent = kind, parent
    return trace
