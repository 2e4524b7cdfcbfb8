"""Recording traces. A request only copies its text; a thread masks and writes it in batches."""

import os
import re
import time
from collections import OrderedDict
from collections.abc import Callable
from contextlib import suppress
from math import nan
from pathlib import Path
from sqlite3 import Connection
from weakref import WeakSet

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from evalship.core.errors import UsageError
from evalship.core.jsontext import encode
from evalship.core.outcomes import Outcome, first
from evalship.core.reply import Reply, Verdict
from evalship.core.request import Request
from evalship.core.runtime import Batches, is_child
from evalship.core.secrets import scrub
from evalship.core.settings import TraceSettings
from evalship.core.store import StoreError
from evalship.tracing import spool
from evalship.tracing.masker import Masker
from evalship.tracing.retention import OK_TEXT_DAYS, Lifetime, sweep
from evalship.tracing.store import Detail, TraceRow, annotate, insert_traces, open_store, writing
from evalship.tracing.text import WITHHELD, blank, chunk_ids, max_tokens_of, snapshot

_CANCEL = "UPDATE traces SET outcome = 'cancelled' WHERE id = ? AND outcome = 'ok'"
_ROW_BYTES = 1000  # What a queued trace takes in memory, besides its text.
_LARGE_BYTES = 500_000  # A few traces of this size would fill the queue, so they do not wait in it.
_SIBLING_SECONDS = 2.0  # How long another process may take to write a trace that it has queued.
_SWEEP_SECONDS = 0.5
_DRAIN_SECONDS = 1.0  # How long a request waits for a spool that no other process has drained.
_MASKING_SECONDS = 15.0  # For a batch, so that a user's slow function cannot hold up the exit.
_HELD_BYTES = 8 * 2**20
_LONGEST_NOTE = 2_000
_EXPORT = "EVALSHIP_EVAL_EXPORT"
_OTLP_VARIABLES = (
    "OTEL_EXPORTER_OTLP_ENDPOINT",
    "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT",
    "OTEL_TRACES_EXPORTER",
)

_pack = msgspec.msgpack.Encoder().encode


class _Queued(Struct, gc=False):
    """A new trace, or an update to an earlier one."""

    id: str
    text: bytes | None
    row: TraceRow | None = None
    verdicts: list[Verdict] | None = None
    sample: tuple[float, ...] = ()  # The weight, judge_cost and judge_unpriced of those verdicts.
    cancelled: bool = False


class Tracer:
    """Records the traces of one suite, and adds flags and verdicts to them.

    tracer = Tracer("support", TraceSettings(), Path())
    tracer.record(request, reply)
    tracer.flag(reply.request_id, "It named the wrong team.")
    """

    _living: "WeakSet[Tracer]" = WeakSet()
    _dropped_earlier = 0  # By tracers that have been garbage-collected.
    on_judge_call: Callable[[str, Reply], None] | None = None  # Takes the suite's name too.

    def __init__(self, suite: str, settings: TraceSettings, folder: Path) -> None:
        self._suite = suite
        self._text = settings.text
        self._keep = Lifetime(settings.keep)
        self._keep_ok_text = Lifetime(min(settings.keep, OK_TEXT_DAYS))
        self._masker = Masker(settings.redact, folder)
        self._calls_functions = not all(isinstance(rule, str) for rule in settings.redact)
        self.spools = False  # Whether a child process saves each trace before its request returns.
        self._must_drain = False
        self._store = open_store()
        self._batches = Batches("traces", self._write)
        # Drains have their own queue, so that one that fails is not counted as a dropped trace.
        self._drains = Batches[None]("spooled traces", self._drain)
        self._drops_saved = 0
        # With `text: failures`, the latest successes wait in memory in case one is flagged.
        self._held: OrderedDict[str, bytes] = OrderedDict()
        self._held_bytes = 0
        self._exporter = None
        # An eval's command is given those variables for its own spans, and reports ours apart.
        if any(map(os.environ.get, _OTLP_VARIABLES)) and os.environ.get(_EXPORT) != "off":
            from evalship.tracing.otlp import exporter_for

            self._exporter = exporter_for(suite, self._masker)
        self._living.add(self)

    def __del__(self) -> None:
        if hasattr(self, "_batches"):
            type(self)._dropped_earlier += self.dropped

    @property
    def dropped(self) -> int:
        """How many traces this process could not save."""
        return self._batches.dropped

    def record(self, request: Request, reply: Reply, receipt: bytes | None = None) -> None:
        """Queue the trace of a request that has ended.

        It keeps the cache's `receipt`, so that any process can flag the reply later.
        """
        try:
            text, row = self._snapshot(request, reply), self._row(request, reply, receipt)
            if not (self.spools and is_child() and self._spool(row, text)):
                size = _ROW_BYTES + len(text or b"")
                self._batches.add(_Queued(reply.id, text, row), size)
                if size > _LARGE_BYTES:
                    self._batches.flush(timeout=0)
        except Exception:
            self._batches.dropped += 1
            return
        try:
            if request.scope.source == "judge" and Tracer.on_judge_call:
                Tracer.on_judge_call(self._suite, reply)
            if self._exporter is not None:
                wanted = self._text == "all" or reply.outcome != "ok"
                self._exporter.add(request, reply, text if wanted else None)
        except Exception:  # The trace itself is safe, and tracing must never fail a request.
            return

    def _spool(self, row: TraceRow, text: bytes | None) -> bool:
        """Save a trace in the spool. If this returns False, it must be queued."""
        if self._calls_functions:  # The event loop, where this runs, must not wait for users' code.
            return False
        masked = self._text_to_store(row, text, self._masker.snapshot)
        try:
            self._must_drain |= spool.append(self._store, row, masked)
        except OSError:
            return False
        return self._drains.add(None, 0)

    @property
    def has_unsaved(self) -> bool:
        """Whether a child process must call `save` before its request returns."""
        return self._calls_functions or self._must_drain

    def save(self) -> None:
        """Wait until users' masking functions have run, or the spool has moved into the store."""
        if self._calls_functions:
            self._batches.flush()
        elif self._must_drain:
            self._must_drain = False
            self._drains.flush(_DRAIN_SECONDS)

    def judged(
        self,
        request: Request,
        reply: Reply,
        verdicts: list[Verdict],
        spent: list[Reply],
        weight: float,
    ) -> None:
        """Add sampled judges' verdicts to a trace. If they fail it, it is a failure.

        `spent` is the judges' own replies, and `weight` is how many replies this one stands for.
        """
        costs = [attempt.cost_usd for one in spent for attempt in one.attempts]
        sample = (weight, sum(filter(None, costs)), costs.count(None))
        text = self._snapshot(request, reply) if _outcome_of(verdicts) != "ok" else None
        entry = _Queued(reply.request_id, text, verdicts=list(verdicts), sample=sample)
        self._batches.add(entry, _ROW_BYTES + len(text or b""))

    def cancelled(self, request_id: str) -> None:
        """Note that a good reply, which has its trace already, never reached its caller."""
        self._batches.add(_Queued(request_id, None, cancelled=True), _ROW_BYTES)

    def flag(self, request_id: str, note: str | None = "") -> bytes | None:
        """Mark a trace as a wrong answer, which keeps its text. Returns its cache receipt."""
        _, detail = self._wait_for(request_id)
        note = self._masker.text(str(note or ""))[:_LONGEST_NOTE].encode(errors="replace").decode()
        held = self._held.get(request_id)
        text = self._masker.snapshot(held) if held else None
        with writing(self._store) as db:
            annotate(db, request_id, failed=True, text=text, note=_json(note) if note else None)
            db.execute(
                """UPDATE traces SET flagged = 1,
                    outcome = iif(outcome = 'ok' OR outcome LIKE 'judge%', 'wrong_answer', outcome)
                WHERE id = ?""",
                (request_id,),
            )
        return detail.receipt

    def suite_of(self, request_id: str) -> str:
        """The name of the suite that served a request, whichever tracer recorded it."""
        return self._wait_for(request_id)[0]

    def _wait_for(self, request_id: str) -> tuple[str, Detail]:
        self._batches.flush()
        query = "SELECT suite, detail FROM traces WHERE id = ?"
        deadline = time.monotonic() + _SIBLING_SECONDS
        while isinstance(request_id, str) and re.fullmatch("[0-9a-f]{24}", request_id):
            spool.drain(self._store)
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
        except Exception:  # Such as a lone surrogate or a circular value. Only the text is lost.
            return blank(WITHHELD)

    def _row(self, request: Request, reply: Reply, receipt: bytes | None) -> TraceRow:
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
        return TraceRow(
            reply.id,
            started,
            request.scope.source,
            reply.outcome,
            int(reply.latency * 1e6),
            nan if reply.first_word is None else int(reply.first_word * 1e6),
            nan if cost is None else cost,
            reply.cache,
            1 if escalated else 0,
            self._suite,
            reply.name if ok else scrub(reply.model),
            reply.route,
            self._keep.end(started),
            (self._keep_ok_text if ok else self._keep).end(started),
            bytearray(_pack((attempts, verdicts, chunks, receipt, max_tokens))),
            reply.kind,
            reply.parent or nan,
        )

    def _write(self, entries: list[_Queued]) -> None:
        deadline = time.monotonic() + _MASKING_SECONDS

        def mask(text: bytes) -> str:
            in_time = time.monotonic() < deadline
            return self._masker.snapshot(text) if in_time else blank(WITHHELD).decode()

        traces, judged = [], []
        for entry in entries:
            if row := entry.row:
                traces.append((row, self._text_to_store(row, entry.text, mask)))
            elif entry.verdicts:
                verdicts = [replace(one, reason=self._reason(one)) for one in entry.verdicts]
                text = mask(entry.text) if entry.text else None
                judged.append((entry.id, verdicts, text, entry.sample))
        dropped = self._batches.dropped
        with suppress(StoreError):  # First, since a verdict needs its trace.
            spool.drain(self._store)
        with writing(self._store) as db:
            insert_traces(db, traces)
            for one in judged:
                _save_verdicts(db, *one)
            db.executemany(_CANCEL, [(entry.id,) for entry in entries if entry.cancelled])
            if dropped > self._drops_saved:
                drop = (time.time(), self._suite, dropped - self._drops_saved)
                db.execute("INSERT INTO drops VALUES (?, ?, ?)", drop)
        self._drops_saved = dropped
        with suppress(StoreError):  # The batch is safe, and the next one sweeps again.
            sweep(self._store, _SWEEP_SECONDS)

    def _drain(self, _: list[None]) -> None:
        spool.drain(self._store)
        sweep(self._store, _SWEEP_SECONDS)

    def _text_to_store(
        self, row: TraceRow, text: bytes | None, mask: Callable[[bytes], str]
    ) -> str | None:
        """A new trace's masked text, or None if the suite's settings keep none for it."""
        if text and self._text == "failures" and row.outcome == "ok":
            self._hold(row.id, text)
            return None
        return mask(text) if text else None

    def _reason(self, verdict: Verdict) -> str:
        # A reason may quote the reply, so it is kept only where the reply is.
        if self._text == "none" or (self._text == "failures" and verdict.passed):
            return ""
        return self._masker.text(verdict.reason)[:_LONGEST_NOTE]

    def _hold(self, request_id: str, text: bytes) -> None:
        self._held[request_id] = text
        self._held_bytes += _ROW_BYTES + len(text)
        while self._held_bytes > _HELD_BYTES:
            self._held_bytes -= _ROW_BYTES + len(self._held.popitem(last=False)[1])


def dropped() -> int:
    """How many traces this process could not save, over all its tracers."""
    return Tracer._dropped_earlier + sum(tracer.dropped for tracer in list(Tracer._living))


def _outcome_of(verdicts: list[Verdict]) -> Outcome:
    # A judge that could not be reached says nothing about the reply.
    return first(one.outcome for one in verdicts if not one.passed and one.outcome != "judge_error")


def _save_verdicts(
    db: Connection,
    request_id: str,
    verdicts: list[Verdict],
    text: str | None,
    sample: tuple[float, ...],
) -> None:
    outcome = _outcome_of(verdicts)
    judged = 0 if outcome != "ok" else 1 if all(one.passed for one in verdicts) else -1
    annotate(db, request_id, failed=outcome != "ok", text=text, judges=_json(verdicts))
    db.execute(
        """UPDATE traces SET judged = ?, outcome = iif(outcome = 'ok', ?, outcome),
            weight = ?, judge_cost = ?, judge_unpriced = ? WHERE id = ?""",
        (judged, outcome, *sample, request_id),
    )


def _json(value: object) -> str:
    return encode(value).decode()
