"""Recording: a request pays for one copy of its text, and a thread does the rest in batches."""

import os
import re
import time
from collections import OrderedDict
from contextlib import suppress
from math import nan
from pathlib import Path
from sqlite3 import Connection
from typing import Any
from weakref import WeakSet

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from evalship.core.batches import Batches
from evalship.core.errors import UsageError
from evalship.core.jsontext import encode
from evalship.core.outcomes import first
from evalship.core.reply import Reply, Verdict
from evalship.core.request import Request
from evalship.core.secrets import scrub
from evalship.core.settings import TraceSettings
from evalship.core.store import StoreError, insert_rows
from evalship.tracing.store import (
    OK_TEXT_SECONDS,
    Detail,
    open_store,
    sweep,
    sweep_after,
    writing,
)
from evalship.tracing.text import WITHHELD, Masker, blank, chunk_ids, max_tokens_of, snapshot

_INSERT = """INSERT OR IGNORE INTO traces (id, started, source, outcome, latency, first_word, cost,
    cache, escalated, suite, model, route, expires, text_expires, detail)"""
_ROW_BYTES = 1000  # What a queued trace takes in memory, besides its text.
_SIBLING_SECONDS = 2.0  # How long another process may take to write a trace that it has queued.
_SWEEP_SECONDS = 0.5
_HELD_BYTES = 8 * 2**20
_LONGEST_NOTE = 2_000
_OTLP_VARIABLES = (
    "OTEL_EXPORTER_OTLP_ENDPOINT",
    "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT",
    "OTEL_TRACES_EXPORTER",
)

_pack = msgspec.msgpack.Encoder().encode


class _Entry(Struct, gc=False):
    """A new trace, or sampled judges' verdicts on an earlier one."""

    id: str
    text: bytes | None
    row: tuple[Any, ...] | None = None
    verdicts: list[Verdict] | None = None


class Tracer:
    """Keeps the traces of one suite."""

    _living: "WeakSet[Tracer]" = WeakSet()
    _dropped_by_others = 0  # By those that are gone.

    def __init__(self, suite: str, settings: TraceSettings, folder: Path) -> None:
        self._suite = suite
        self._text = settings.text
        self._keep = settings.keep * 86400
        self._keep_ok_text = min(self._keep, OK_TEXT_SECONDS)
        self._masker = Masker(settings.redact, folder)
        self._store = open_store()
        self._batches = Batches("traces", self._write)
        self._drops_saved = 0
        # With `text: failures`, the latest successes wait in memory in case one is flagged.
        self._held: OrderedDict[str, bytes] = OrderedDict()
        self._held_bytes = 0
        self._exporter = None
        if any(map(os.environ.get, _OTLP_VARIABLES)):
            from evalship.tracing.otlp import exporter_for

            self._exporter = exporter_for(suite, self._masker)
        self._living.add(self)

    def __del__(self) -> None:
        if hasattr(self, "_batches"):
            type(self)._dropped_by_others += self.dropped

    @property
    def dropped(self) -> int:
        """How many traces this process could not save."""
        return self._batches.dropped

    def record(self, request: Request, reply: Reply) -> None:
        """Queue the trace of a request that has ended."""
        try:
            text = self._snapshot(request, reply)
            size = _ROW_BYTES + len(text or b"")
            self._batches.add(_Entry(reply.request_id, text, self._row(request, reply)), size)
            if self._exporter is not None:
                wanted = self._text == "all" or reply.outcome != "ok"
                self._exporter.add(request, reply, text if wanted else None)
        except Exception:
            self._batches.dropped += 1

    def judged(self, request: Request, reply: Reply, verdicts: list[Verdict]) -> None:
        """Add sampled judges' verdicts to a trace. If they fail it, it is a failure."""
        failed = not all(verdict.passed or verdict.outcome == "judge_error" for verdict in verdicts)
        text = self._snapshot(request, reply) if failed else None
        entry = _Entry(reply.request_id, text, verdicts=list(verdicts))
        self._batches.add(entry, _ROW_BYTES + len(text or b""))

    def flag(self, request_id: str, note: str | None = "") -> bytes | None:
        """Mark a trace as a wrong answer, which keeps its text. Returns its key in the cache."""
        _, detail = self._wait_for(request_id)
        note = self._masker.text(str(note or ""))[:_LONGEST_NOTE].encode(errors="replace").decode()
        held = self._held.get(request_id)
        texts = [(request_id, self._masker.snapshot(held))] if held else []
        with writing(self._store) as db:
            insert_rows(db, "INSERT OR IGNORE INTO texts", texts)
            db.execute(
                """UPDATE traces SET note = coalesce(nullif(?, ''), note, ''),
                    outcome = iif(outcome = 'ok' OR outcome LIKE 'judge%', 'wrong_answer', outcome),
                    text_expires = expires WHERE id = ?""",
                (note, request_id),
            )
        return detail.cache_key

    def suite_of(self, request_id: str) -> str:
        """The name of the suite that served a request, whichever tracer recorded it."""
        return self._wait_for(request_id)[0]

    def _wait_for(self, request_id: str) -> tuple[str, Detail]:
        self._batches.flush()
        query = "SELECT suite, detail FROM traces WHERE id = ?"
        deadline = time.monotonic() + _SIBLING_SECONDS
        while isinstance(request_id, str) and re.fullmatch("[0-9a-f]{24}", request_id):
            with self._store as db:
                row = db.execute(query, (request_id,)).fetchone()
            if row:
                return row[0], msgspec.msgpack.decode(row[1], type=Detail)
            if time.monotonic() > deadline:
                break
            time.sleep(0.05)
        raise UsageError(
            f"no trace has the id {str(request_id)[:40]!r}. Pass a reply's `request_id`, "
            "on the machine that served it."
        )

    def _snapshot(self, request: Request, reply: Reply) -> bytes | None:
        if self._text == "none":
            return None
        try:
            return snapshot(request, reply)
        except Exception:  # Half a character, or a value that holds itself. The rest still counts.
            return blank(WITHHELD)

    def _row(self, request: Request, reply: Reply) -> tuple[Any, ...]:
        attempts, verdicts, started = reply.attempts, reply.verdicts, reply.started
        ok, max_tokens = reply.outcome == "ok", None
        if ok and len(attempts) == 1:
            escalated, cost = False, attempts[0].cost_usd
        else:
            escalated = any(attempt.model != reply.model for attempt in attempts)
            cost, max_tokens = reply.cost_usd, max_tokens_of(request)
            attempts = [replace(one, model=scrub(one.model), reason="") for one in attempts]
        if verdicts:
            verdicts = [replace(one, reason="") if one.reason else one for one in verdicts]
        chunks = chunk_ids(request.context) if request.context else ()
        # sqlite3 looks for an adapter for each None, bool and bytes, but NaN too is stored as NULL.
        return (
            reply.request_id,
            started,
            request.source,
            reply.outcome,
            int(reply.latency * 1e6),
            nan if reply.first_word is None else int(reply.first_word * 1e6),
            nan if cost is None else cost,
            reply.cache,
            1 if escalated else 0,
            self._suite,
            reply.model if ok else scrub(reply.model),
            reply.route,
            started + self._keep,
            started + (self._keep_ok_text if ok else self._keep),
            bytearray(_pack((attempts, verdicts, chunks, reply.cache_key, max_tokens))),
        )

    def _write(self, entries: list[_Entry]) -> None:
        rows = [entry.row for entry in entries if entry.row]
        if self._text == "failures":
            self._hold([entry for entry in entries if entry.row and entry.row[3] == "ok"])
        mask = self._masker.snapshot
        texts = [(entry.id, mask(entry.text)) for entry in entries if entry.text]
        judged = [
            (entry.id, [replace(one, reason=self._reason(one)) for one in entry.verdicts])
            for entry in entries
            if entry.verdicts
        ]
        dropped = self._batches.dropped
        with writing(self._store) as db:
            insert_rows(db, _INSERT, rows)
            insert_rows(db, "INSERT OR IGNORE INTO texts", texts)
            for request_id, verdicts in judged:
                _save_verdicts(db, request_id, verdicts)
            if rows:
                sweep_after(db, rows[0][1], self._keep_ok_text)
            if dropped > self._drops_saved:
                drop = (time.time(), self._suite, dropped - self._drops_saved)
                db.execute("INSERT INTO drops VALUES (?, ?, ?)", drop)
        self._drops_saved = dropped
        with suppress(StoreError):  # The batch is safe, and the next one sweeps again.
            sweep(self._store, _SWEEP_SECONDS)

    def _reason(self, verdict: Verdict) -> str:
        # It quotes the reply, and outlives the text of a success, so only a failure keeps one.
        if verdict.passed or self._text == "none":
            return ""
        return self._masker.text(verdict.reason)[:_LONGEST_NOTE]

    def _hold(self, entries: list[_Entry]) -> None:
        for entry in entries:
            self._held[entry.id] = text = entry.text or b""
            self._held_bytes += _ROW_BYTES + len(text)
            entry.text = None
        while self._held_bytes > _HELD_BYTES:
            self._held_bytes -= _ROW_BYTES + len(self._held.popitem(last=False)[1])


def dropped() -> int:
    """How many traces this process could not save, over all its tracers."""
    return Tracer._dropped_by_others + sum(tracer.dropped for tracer in list(Tracer._living))


def _save_verdicts(db: Connection, request_id: str, verdicts: list[Verdict]) -> None:
    # A judge that could not be reached says nothing about the reply.
    heard = [verdict for verdict in verdicts if verdict.outcome != "judge_error"]
    outcome = first(verdict.outcome for verdict in heard if not verdict.passed)
    judged = 0 if outcome != "ok" else 1 if len(heard) == len(verdicts) else -1
    changed = db.execute(
        """UPDATE traces SET judged = :judged, judges = :judges,
            outcome = iif(outcome = 'ok', :outcome, outcome),
            text_expires = iif(:judged = 0, expires, text_expires) WHERE id = :id""",
        {
            "judged": judged,
            "judges": encode(verdicts).decode(),
            "outcome": outcome,
            "id": request_id,
        },
    )
    if not changed.rowcount:  # The trace was dropped, and no sweep would find text without one.
        db.execute("DELETE FROM texts WHERE id = ?", (request_id,))
