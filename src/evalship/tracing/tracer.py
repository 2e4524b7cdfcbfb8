"""Recording traces. A request only copies its text; a thread masks and writes it in batches."""

import os
import re
import time
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from sqlite3 import Connection
from weakref import WeakSet

from msgspec import Struct
from msgspec.structs import replace

from evalship.core.errors import UsageError
from evalship.core.jsontext import encode
from evalship.core.outcomes import Outcome, first
from evalship.core.reply import Reply, Verdict
from evalship.core.request import Request
from evalship.core.runtime import Batches, flush_all, is_child
from evalship.core.scope import Scope
from evalship.core.settings import TraceSettings
from evalship.core.steps import Step
from evalship.core.store import Store, StoreError, home
from evalship.tracing import spool, trees
from evalship.tracing.chunks import chunk_marks, fingerprints
from evalship.tracing.identity import hash_key, hashed, is_personal
from evalship.tracing.masker import Masker, without_values
from evalship.tracing.open_trace import OpenTrace, open_traces
from evalship.tracing.retention import sweep
from evalship.tracing.rows import RowMaker
from evalship.tracing.store import Stored, TraceRow, annotate, open_store, writing
from evalship.tracing.text import WITHHELD, blank, snapshot, step_snapshot

_ROW_BYTES = 1000  # What a queued trace takes in memory, besides its text.
_LARGE_BYTES = 500_000  # A few traces of this size would fill the queue, so they do not wait in it.
_SIBLING_SECONDS = 2.0  # How long another process may take to write a trace that it has queued.
_USUAL_SIBLING_SECONDS = 0.4
_SWEEP_SECONDS = 0.5
_KEY_SECONDS = 1.0
_DRAIN_SECONDS = 1.0  # How long a request waits for a spool that no other process has drained.
_MASKING_SECONDS = 15.0  # For a batch, so that a user's slow function cannot hold up the exit.
_HELD_BYTES = 8 * 2**20
_LONGEST_NOTE = 2_000
_MOST_WAITING = 200  # Steps that have ended, in a trace that has not.
_STRICTEST_FIRST = ("none", "failures", "all")
_ANY_ID = "(?:[0-9a-f]{8}){2,4}"  # Of a span, a request or a trace.
_EXPORT = "EVALSHIP_EVAL_EXPORT"
_OTLP_VARIABLES = (
    "OTEL_EXPORTER_OTLP_ENDPOINT",
    "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT",
    "OTEL_TRACES_EXPORTER",
)


class _Queued(Struct, gc=False):
    """A new request or step, or an update to an earlier one."""

    id: str
    text: bytes | None
    row: TraceRow | None = None
    marks: dict[str, str] | None = None  # Of a step's own chunks.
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

    def __init__(
        self, suite: str, settings: TraceSettings, folder: Path, others: "Sequence[Tracer]" = ()
    ) -> None:
        """It also masks by the rules of `others`."""
        self._suite = suite
        self._settings = settings
        # It is the same for tracers that treat text alike.
        self._policy = repr((settings, settings.redact and folder))
        self._text = settings.text
        self._rows = RowMaker(suite, settings)
        self._masker: Masker = Masker(settings.redact, folder, [it._masker for it in others])
        self._calls_functions: bool = any(other._calls_functions for other in others) or not all(
            isinstance(rule, str) for rule in settings.redact
        )
        self.spools = False  # Whether a child process saves each trace before its request returns.
        self._must_drain = False
        self._store = open_store()
        self._batches = Batches("traces", self._write)
        # Drains have their own queue, so that one that fails is not counted as a dropped trace.
        self._drains = Batches[set[str]]("spooled traces", self._drain)
        self._drops_saved = 0
        self._hash_key, self._key_read = b"", -_KEY_SECONDS
        # With `text: failures`, the latest successes wait in memory in case their trace fails or is
        # flagged. They are kept by their trace id, or a lone request by its own.
        self._held: OrderedDict[str, list[_Queued]] = OrderedDict()
        self._held_bytes = 0
        self._exporter = None
        # An eval's command is given those variables for its own spans, and reports ours apart.
        if any(map(os.environ.get, _OTLP_VARIABLES)) and os.environ.get(_EXPORT) != "off":
            from evalship.tracing.otlp import exporter_for

            self._exporter = exporter_for(suite, self._masker, partial(_store_id, self._store))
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
            row = self._rows.of_request(request, reply, receipt)
            marks = chunk_marks(request.context) if request.context else None
            if row.trace and (trace := open_traces.get(row.trace)):
                trace.tracers.add(self)
                text = self._snapshot(request, reply, trace.add_marks(marks or {}))
            else:
                text = self._snapshot(request, reply, marks)
            entry = _Queued(reply.id, text, row, marks if row.trace else None)
            if not (self.spools and is_child() and self._spool([entry])):
                size = _ROW_BYTES + len(text or b"")
                self._batches.add(entry, size)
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

    def record_steps(
        self,
        steps: Sequence[Step],
        scope: Scope,
        *,
        suite: str = "",
        requests: Mapping[str, str] = {},
        wait: bool = False,
        spools: bool = False,
    ) -> bool:
        """Queue steps of the trace `scope.trace` that have ended. False if any was dropped.

        `requests` gives our own request for each span that is known to stand for one. With `wait`,
        it makes room in a full queue first. `spools` is as the attribute.
        """
        try:
            entries = self._entries(steps, scope, suite, requests)
        except Exception:
            self._batches.dropped += 1
            return False
        if spools and is_child() and self._spool(entries):
            return True
        is_whole = True
        for entry in entries:
            size = _ROW_BYTES + len(entry.text or b"") + sum(map(len, entry.marks or ()))
            if wait and not self._batches.has_room(size):
                self._batches.flush()
            is_whole &= self._batches.add(entry, size)
        return is_whole

    def _entries(
        self, steps: Sequence[Step], scope: Scope, suite: str, requests: Mapping[str, str]
    ) -> list[_Queued]:
        own = {
            it.id: chunk_marks(it.output) for it in steps if it.kind == "retrieval" and it.output
        }
        trace = open_traces.get(scope.trace or "")
        marks = {text: mark for one in own.values() for text, mark in one.items()}
        marks = trace.add_marks(marks) if trace else marks
        entries = []
        for step in steps:
            row = self._rows.of_step(step, scope, suite)
            row.request = requests.get(step.id)
            try:
                text = None if self._text == "none" else step_snapshot(step, marks)
            except Exception:
                text = blank(WITHHELD)
            entries.append(_Queued(step.id, text, row, own.get(step.id)))
        return entries

    def _export_step(self, step: Step, outer: Scope) -> None:
        if self._exporter is not None:
            keeps_text = self._text == "all" or (self._text == "failures" and step.outcome != "ok")
            self._exporter.add_step(step, outer, keeps_text)

    def _spool(self, entries: list[_Queued]) -> bool:
        """Save requests or steps in the spool. If this returns False, they must be queued."""
        if self._calls_functions:  # The event loop, where this runs, must not wait for users' code.
            return False
        try:
            stored = self._masked(entries)
            self._must_drain |= spool.append(self._store, stored)
        except (OSError, StoreError):
            return False
        if self._text == "failures":  # Only the store can tell whose held text is needed.
            self._must_drain |= any(row.trace and row.outcome != "ok" for row, _ in stored)
        return self._drains.add({row.trace for row, _ in stored}, 0)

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
        text = None
        if _outcome_of(verdicts) != "ok" and not request.scope.trace:
            text = self._snapshot(request, reply, chunk_marks(request.context))
        entry = _Queued(reply.request_id, text, verdicts=list(verdicts), sample=sample)
        self._batches.add(entry, _ROW_BYTES + len(text or b""))

    def cancelled(self, request_id: str) -> None:
        """Note that a good reply, which has its trace already, never reached its caller."""
        self._batches.add(_Queued(request_id, None, cancelled=True), _ROW_BYTES)

    def flag(self, request_id: str, note: str | None = "") -> list[bytes]:
        """Mark a trace as a wrong answer, which keeps its text. Returns its cache receipts.

        It takes the id of the trace, or of any call to a model in it.
        """
        found = self._wait_for(request_id)
        note = self._masker.text(str(note or ""))[:_LONGEST_NOTE].encode(errors="replace").decode()
        held = None if found.trace_id else self._held.get(found.id)
        text = self._masker.snapshot(held[0].text) if held and held[0].text else None
        with writing(self._store) as db:
            id = (trees.find(db, request_id) or found).id  # It may have joined a trace meanwhile.
            annotate(db, id, failed=True, text=text, note=_json(note) if note else None)
            trees.add_flag(db, id)
            receipts = trees.receipts(db, id)
        self._release({found.trace_id or ""})
        return receipts

    def suite_of(self, request_id: str) -> str:
        """The name of the suite that served a request, whichever tracer recorded it."""
        return self._wait_for(request_id).suite

    def store_id(self) -> str:
        """A random name for the store, on which all that share it agree. It may block."""
        return _store_id(self._store)

    def _wait_for(self, request_id: str) -> trees.Found:
        flush_all("traces")
        deadline = time.monotonic() + _SIBLING_SECONDS
        while isinstance(request_id, str) and re.fullmatch(_ANY_ID, request_id):
            spool.drain(self._store)
            with self._store as db:
                if found := trees.find(db, request_id):
                    return found
            if time.monotonic() > deadline:
                break
            time.sleep(0.05)
        raise UsageError(
            f"no trace has the id {str(request_id)[:40]!r}. Pass a reply's `request_id`, "
            "on the machine that served it."
        )

    def _snapshot(
        self, request: Request, reply: Reply, marks: dict[str, str] | None
    ) -> bytes | None:
        if self._text == "none":
            return None
        try:
            return snapshot(request, reply, marks)
        except Exception:  # Such as a lone surrogate or a circular value. Only the text is lost.
            return blank(WITHHELD)

    def _write(self, entries: list[_Queued]) -> None:
        stored = self._masked(entries)
        judged, cancelled = [], []
        for entry in entries if len(stored) < len(entries) else ():
            if entry.verdicts:
                verdicts = [replace(one, reason=self._reason(one)) for one in entry.verdicts]
                text = self._masker.snapshot(entry.text) if entry.text else None
                judged.append((entry.id, verdicts, text, entry.sample))
            elif entry.cancelled:
                cancelled.append(entry.id)
        traces = {row.trace for row, _ in stored}
        if traces != {""}:
            _wait_for_requests(stored)
        dropped = self._batches.dropped
        with suppress(StoreError):  # First, since a verdict needs its trace.
            spool.drain(self._store)
        with writing(self._store) as db:
            trees.insert_traces(db, stored)
            traces.update(_save_verdicts(db, *one) for one in judged)
            for request_id in cancelled:
                trees.cancel(db, request_id)
            if dropped > self._drops_saved:
                drop = (time.time(), self._suite, dropped - self._drops_saved)
                db.execute("INSERT INTO drops VALUES (?, ?, ?)", drop)
        self._drops_saved = dropped
        with suppress(StoreError):  # The batch is safe, and the next one sweeps again.
            self._release(traces)
            sweep(self._store, _SWEEP_SECONDS)

    def _drain(self, traces: list[set[str]]) -> None:
        spool.drain(self._store)
        self._release(set().union(*traces))
        sweep(self._store, _SWEEP_SECONDS)

    def _masked(self, entries: list[_Queued], *, holds: bool = True) -> list[Stored]:
        """The new requests and steps, each with its masked text if the suite's settings keep it."""
        deadline = time.monotonic() + _MASKING_SECONDS
        holds = holds and self._text == "failures"
        private: defaultdict[str, dict[str, str]] = defaultdict(dict)  # Values, by trace.
        stored: list[Stored] = []
        for entry in entries:
            if (row := entry.row) is None:
                continue
            if row.trace or type(row.user) is str or type(row.session) is str:
                row = self._masked_facts(row, entry.marks)
            if not entry.text:
                text = None
            elif holds and row.outcome == "ok":
                text = self._hold(entry)
            elif time.monotonic() > deadline:
                text = blank(WITHHELD).decode()
            else:
                text = self._masker.snapshot(entry.text, private[row.trace] if row.trace else None)
            stored.append((row, text))
        for at, (row, text) in enumerate(stored if any(private.values()) else ()):
            if text and (values := private.get(row.trace)):
                stored[at] = row, without_values(text, values)
        return stored

    def _masked_facts(self, row: TraceRow, marks: dict[str, str] | None) -> TraceRow:
        masker = self._masker
        row = replace(row, user=self._stored_id(row.user), session=self._stored_id(row.session))
        if row.kind != "model":
            row.model, row.call_id = (
                masker.text(row.model),
                row.call_id and masker.call_id(row.call_id),
            )
        if marks and self._text != "none":
            row.fingerprints = tuple(fingerprints(marks, masker.text))
        return row

    def _stored_id(self, id: object) -> object:
        if not (isinstance(id, str) and is_personal(id, self._masker)):
            return id
        if time.monotonic() > self._key_read + _KEY_SECONDS:  # The store may have been replaced.
            with self._store as db:
                self._hash_key, self._key_read = hash_key(db), time.monotonic()
        return hashed(id, self._hash_key)

    def _reason(self, verdict: Verdict) -> str:
        # A reason may quote the reply, so it is kept only where the reply is.
        if self._text == "none" or (self._text == "failures" and verdict.passed):
            return ""
        return self._masker.text(verdict.reason)[:_LONGEST_NOTE]

    def _hold(self, entry: _Queued) -> None:
        assert entry.row is not None
        self._held.setdefault(entry.row.trace or entry.id, []).append(entry)
        self._held_bytes += _bytes_of([entry])
        while self._held_bytes > _HELD_BYTES and self._held:
            self._held_bytes -= _bytes_of(self._held.popitem(last=False)[1])

    def _release(self, traces: set[str]) -> None:
        """Store the text that any tracer holds for those of these traces that have failed."""
        for tracer in _living() if traces - {""} else ():
            if not (wanted := [trace for trace in traces if trace in tracer._held]):
                continue
            with self._store as db:
                failed = trees.failed_steps(db, wanted)
            held = ((trace, it) for trace in wanted for it in list(tracer._held.get(trace, ())))
            if entries := [entry for trace, entry in held if (trace, entry.id) in failed]:
                stored = tracer._masked(entries, holds=False)
                with writing(self._store) as db:
                    trees.insert_traces(db, stored)


def _store_id(store: Store) -> str:
    with store as db:
        return hashed("", hash_key(db))


def _bytes_of(entries: list[_Queued]) -> int:
    return sum(_ROW_BYTES + len(entry.text or b"") for entry in entries)


def _wait_for_requests(stored: list[Stored]) -> None:
    """A span may be here before the request that it stands for has left another queue."""
    if ends := [row.started + row.latency / 1e6 for row, _ in stored if row.request]:
        age = max(0, time.time() - max(ends))
        time.sleep(max(0, _USUAL_SIBLING_SECONDS - age))


def _living() -> list[Tracer]:
    """The tracers of this process that write to the present home."""
    folder = home()
    return [it for it in list(Tracer._living) if it._store.path.parent == folder]


_joined: dict[tuple[Path, frozenset[str]], Tracer] = {}


def strictest(tracers: Iterable[Tracer]) -> Tracer:
    """A tracer that keeps no more than any of these would, and masks all that each would."""
    distinct = {tracer._policy: tracer for tracer in tracers}
    others = list(distinct.values())
    if len(others) == 1:
        return others[0]
    key = (home(), frozenset(distinct))
    if key not in _joined:
        settings = [other._settings for other in others] or [TraceSettings()]
        text = min((one.text for one in settings), key=_STRICTEST_FIRST.index)
        joined = TraceSettings(text=text, keep=min(one.keep for one in settings))
        _joined[key] = Tracer("", joined, Path(), others)
    return _joined[key]


def end_step(trace: OpenTrace, step: Step, outer: Scope) -> None:
    """Record a step of `evalship.step` that began in the scope `outer`, or have it wait."""
    trace.running.discard(step.id)
    if step.kind == "retrieval" and step.output:
        trace.add_marks(chunk_marks(step.output))
    # In an eval the outermost step has a parent, which is no part of the trace.
    kept = step if outer.trace else replace(step, parent=None)
    trace.ended.append((replace(outer, step=None, trace=outer.trace or step.id), kept))
    if any(map(os.environ.get, _OTLP_VARIABLES)):
        strictest(_suites())._export_step(step, outer)
    is_over = step.parent not in trace.running
    if is_over or len(trace.ended) >= _MOST_WAITING:
        # A run that has called no suite, or may yet call another, falls under all of them.
        tracer = strictest(list(trace.tracers) if is_over and trace.tracers else _suites())
        for scope, group in groupby(trace.take_ended(), itemgetter(0)):
            tracer.record_steps([step for _, step in group], scope, spools=True)
        if is_child() and tracer.has_unsaved:
            tracer.save()


def _suites() -> list[Tracer]:
    return [tracer for tracer in _living() if tracer not in _joined.values()]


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
) -> str:
    """Returns the trace id, if the request is one step of a trace."""
    if not (found := trees.find(db, request_id)):
        return ""
    outcome = _outcome_of(verdicts)
    judged = 0 if outcome != "ok" else 1 if all(one.passed for one in verdicts) else -1
    text = None if found.trace_id else text
    annotate(db, found.id, failed=outcome != "ok", text=text, judges=_json(verdicts))
    trees.add_verdict(db, found.id, judged, outcome, *sample)
    return found.trace_id or ""


def _json(value: object) -> str:
    return encode(value).decode()
