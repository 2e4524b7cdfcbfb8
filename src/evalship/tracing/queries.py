"""Finding and reading traces."""

from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from evalship.core.errors import UsageError
from evalship.core.jsontext import Json, encode
from evalship.core.outcomes import Outcome
from evalship.core.reply import Attempt, Usage, Verdict
from evalship.core.steps import new_id
from evalship.core.store import StoreError
from evalship.tracing import spool
from evalship.tracing.store import Detail, open_store, shelved, sweep
from evalship.tracing.text import Text

FORMAT = 1  # Of `traces --json` and `failures --json`.
_PAGE = 200
_SELECT = """SELECT id, started, source, suite, outcome, model, route, cache, latency / 1e6,
    first_word / 1e6, cost, flagged, detail, {text} FROM traces"""
_SHELVED = msgspec.json.Decoder(tuple[Text | None, str | None, list[Verdict]])


class Trace(Struct, kw_only=True):
    """One request. Its text is masked, and is there only if `has_text`."""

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
            terms.append("instr(lower({text}), lower(?))")
            values.append(encode(self.search)[1:-1].decode())
        return " AND ".join(terms), values


def select(query: str, values: list[object]) -> list[Any]:
    """A query's rows. `{text}` in it stands for what is on the shelf for a trace.

    It first drains the spool and erases what has expired, since no app may be running to do so.
    """
    store = open_store()
    with suppress(StoreError):  # A store that is busy can still be read.
        spool.drain(store)
    if not store.path.exists():
        return []
    with suppress(StoreError):
        sweep(store)
    with store as db:
        db.execute("BEGIN")
        rows = db.execute(query.replace("{text}", shelved(db)), values).fetchall()
        db.execute("COMMIT")
    return rows


def find_traces(chosen: Filter, *, before: str = "g") -> Iterator[Trace]:
    """Newest first, read a page at a time. `before` is the last id of an earlier page."""
    where, values = chosen.sql()
    query = f"{_SELECT} WHERE {where} AND id < ? ORDER BY id DESC LIMIT {_PAGE}"
    while True:
        rows = select(query, [*values, before])
        yield from map(_trace, rows)
        if len(rows) < _PAGE:
            return
        before = rows[-1][0]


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


def _trace(row: tuple[Any, ...]) -> Trace:
    id, started, source, suite, outcome, model, route, cache, latency, first_word = row[:10]
    cost, flagged, packed, shelf = row[10:]
    try:
        detail = msgspec.msgpack.decode(packed, type=Detail)
        kept, note, judges = _SHELVED.decode(shelf) if shelf else (None, None, [])
    except (TypeError, ValueError, RecursionError):  # One damaged trace must not hide the rest.
        detail, kept, note, judges = Detail([], [], [], None, None), None, None, []
    text = kept or Text()
    reasons = iter(text.reasons)
    reason = next(reasons, "")
    attempts = [replace(one, reason=next(reasons, "")) for one in detail.attempts]
    guards = [replace(one, reason=next(reasons, "")) for one in detail.verdicts]
    last = attempts[-1] if attempts else Attempt(model, outcome)
    objections = (judge.reason for judge in judges if judge.outcome == outcome)
    return Trace(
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
