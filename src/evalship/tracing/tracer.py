"""Recording traces. A request only copies its text; a thread masks and writes it in batches."""

import os
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from weakref import WeakSet

from msgspec import Struct

from evalship.core.jsontext import encode
from evalship.core.outcomes import Outcome, first
from evalship.core.reply import Reply, Verdict
from evalship.core.request import Request
from evalship.core.runtime import Batches, is_child
from evalship.core.scope import Scope
from evalship.core.settings import TraceSettings
from evalship.core.steps import Step
from evalship.core.store import StoreError, home
from evalship.tracing import spool, trees
from evalship.tracing.chunks import chunk_marks
from evalship.tracing.flags import Flags
from evalship.tracing.identity import store_id
from evalship.tracing.open_trace import open_traces
from evalship.tracing.policy import ROW_BYTES, TracePolicy, Unmasked
from evalship.tracing.retention import sweep
from evalship.tracing.rows import RowMaker
from evalship.tracing.store import Connection, TraceRow, annotate, open_store, writing
from evalship.tracing.text import snapshot, step_snapshot

_LARGE_BYTES = 500_000  # A few traces of this size would fill the queue, so they do not wait in it.
_WAITING_BYTES = 8 * 2**20  # Masking and splitting a batch takes several times its size.
_USUAL_SIBLING_SECONDS = 0.4
_SWEEP_SECONDS = 0.5
_DRAIN_SECONDS = 1.0  # How long a request waits for a spool that no other process has drained.
_STRICTEST_FIRST = ("none", "failures", "all")
_EXPORT = "EVALSHIP_EVAL_EXPORT"
_OTLP_VARIABLES = (
    "OTEL_EXPORTER_OTLP_ENDPOINT",
    "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT",
    "OTEL_TRACES_EXPORTER",
)


class _Judged(Struct):
    id: str
    verdicts: list[Verdict]
    text: bytes | None
    sample: tuple[float, ...]  # The weight, judge_cost and judge_unpriced of those verdicts.


class _Cancelled(Struct):
    id: str


_Queued = Unmasked | _Judged | _Cancelled


class Tracer:
    """Records the traces of one suite, and adds flags and verdicts to them.

    tracer = Tracer("support", TraceSettings(), Path())
    tracer.record(request, reply)
    tracer.flags.add(reply.request_id, "It named the wrong team.")
    """

    _living: "WeakSet[Tracer]" = WeakSet()
    _dropped_earlier = 0  # By tracers that have been garbage-collected.
    on_judge_call: Callable[[str, Reply], None] | None = None  # Takes the suite's name too.

    def __init__(
        self, suite: str, settings: TraceSettings, folder: Path, others: "Sequence[Tracer]" = ()
    ) -> None:
        """It also masks by the rules of `others`."""
        self._suite = suite
        self._store = open_store(settings.url)
        self._policy: TracePolicy = TracePolicy(
            settings, folder, self._store, [other._policy for other in others]
        )
        self.flags = Flags(self._store, self._policy, self._release)
        self._rows = RowMaker(suite, settings)
        self.spools = False  # Whether a child process saves each trace before its request returns.
        # Gives the id of our own request for each span whose reply id stands for one.
        self.requests_of: Callable[[Iterable[Step]], Mapping[str, str]] = lambda _: {}
        self._must_drain = False
        self._batches = Batches("traces", self._write)
        # Drains have their own queue, so that one that fails is not counted as a dropped trace.
        self._drains = Batches[set[str]]("spooled traces", self._drain)
        self._drops_saved = 0
        self.store_id = partial(store_id, self._store)
        self._exporter = None
        if may_export():
            from evalship.tracing.otlp import exporter_for

            self._exporter = exporter_for(suite, self._policy.masker, self.store_id)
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
            own = marks = chunk_marks(request.context) if request.context else None
            if row.trace and (trace := open_traces.get(row.trace)):
                trace.tracers.add(self)
                marks = trace.add_marks(own or {})
            text = self._policy.snapshot(snapshot, request, reply, marks)
            entry = Unmasked(row, text, own if row.trace else None)
            if not (self.spools and is_child() and self._spool([entry])):
                size = ROW_BYTES + len(text or b"")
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
                wanted = self._policy.keeps_text(reply.outcome)
                self._exporter.add(request, reply, text if wanted else None)
        except Exception:  # The trace itself is safe, and tracing must never fail a request.
            return

    def record_steps(
        self,
        steps: Sequence[Step],
        scope: Scope,
        *,
        suite: str = "",
        wait: bool = False,
        spools: bool = False,
    ) -> bool:
        """Queue steps of the trace `scope.trace` that have ended. False if any was dropped.

        With `wait`, it lets a long queue drain first. `spools` is as the attribute.
        """
        try:
            entries = self._entries(steps, scope, suite)
        except Exception:
            self._batches.dropped += 1
            return False
        if spools and is_child() and self._spool(entries):
            return True
        is_whole = True
        for entry in entries:
            if wait and self._batches.queued_bytes > _WAITING_BYTES:
                self._batches.flush()
            is_whole &= self._batches.add(entry, entry.size)
        return is_whole

    def _entries(self, steps: Sequence[Step], scope: Scope, suite: str) -> list[Unmasked]:
        found = (step for step in steps if step.kind == "retrieval" and step.output)
        own = {step.id: chunk_marks(step.output) for step in found}
        marks = {text: mark for one in own.values() for text, mark in one.items()}
        if trace := open_traces.get(scope.trace or ""):
            marks = trace.add_marks(marks)
        entries = []
        for step in steps:
            row = self._rows.of_step(step, scope, suite)
            has_text = row.has_content or step.reason
            text = self._policy.snapshot(step_snapshot, step, marks) if has_text else None
            entries.append(Unmasked(row, text, own.get(step.id)))
        return entries

    def export_step(self, step: Step, outer: Scope) -> None:
        """Export a step that began in the scope `outer`, if spans are being exported."""
        if self._exporter is not None:
            self._exporter.add_step(step, outer, self._policy.keeps_text(step.outcome))

    def _spool(self, entries: list[Unmasked]) -> bool:
        """Save requests or steps in the spool. If this returns False, they must be queued."""
        # The event loop, where this runs, must not wait for users' code.
        if self._policy.calls_functions:
            return False
        try:
            stored = self._policy.masked(entries)
            self._must_drain |= spool.append(self._store, stored)
        except (OSError, StoreError):
            return False
        if self._policy.text == "failures":  # Only the store can tell whose held text is needed.
            self._must_drain |= any(row.trace and row.outcome != "ok" for row, _ in stored)
        return self._drains.add({row.trace for row, _ in stored}, 0)

    @property
    def has_unsaved(self) -> bool:
        """Whether a child process must call `save` before its request returns."""
        return self._policy.calls_functions or self._must_drain

    def save(self) -> None:
        """Wait until users' masking functions have run, or the spool has moved into the store."""
        if self._policy.calls_functions:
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
            text = self._policy.snapshot(snapshot, request, reply, chunk_marks(request.context))
        entry = _Judged(reply.request_id, list(verdicts), text, sample)
        self._batches.add(entry, ROW_BYTES + len(text or b""))

    def cancelled(self, request_id: str) -> None:
        """Note that a good reply, which has its trace already, never reached its caller."""
        self._batches.add(_Cancelled(request_id), ROW_BYTES)

    def _write(self, entries: list[_Queued]) -> None:
        policy = self._policy
        stored = policy.masked([entry for entry in entries if type(entry) is Unmasked])
        judged, cancelled = [], []
        for entry in entries if len(stored) < len(entries) else ():
            if isinstance(entry, _Judged):
                text = policy.masker.snapshot(entry.text) if entry.text else None
                verdicts = list(map(policy.verdict, entry.verdicts))
                judged.append((entry.id, verdicts, text, entry.sample))
            elif isinstance(entry, _Cancelled):
                cancelled.append(entry.id)
        steps = [row for row, _ in stored if row.trace]
        traces = {row.trace for row in steps}
        if spans := [row for row in steps if row.is_model_span]:
            self._find_requests(spans)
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

    def _find_requests(self, spans: list[TraceRow]) -> None:
        # A span may be here before the request that it stands for has left another queue.
        ended = max(row.started + row.latency / 1e6 for row in spans)
        time.sleep(max(0, _USUAL_SIBLING_SECONDS - max(0, time.time() - ended)))
        with suppress(StoreError):  # The spans are worth keeping even if they cannot be matched.
            requests = self.requests_of(trees.as_step(row) for row in spans if row.call_id)
            for row in spans:
                row.request = requests.get(row.id)

    def _drain(self, traces: list[set[str]]) -> None:
        spool.drain(self._store)
        self._release(set().union(*traces))
        sweep(self._store, _SWEEP_SECONDS)

    def _release(self, traces: set[str]) -> None:
        """Store the text that any tracer holds for those of these traces that have failed."""
        for policy in (tracer._policy for tracer in (_living() if traces - {""} else ())):
            if not (wanted := [trace for trace in traces if trace in policy.held]):
                continue
            with self._store as db:
                failed = trees.failed_steps(db, wanted)
            held = (one for trace in wanted for one in list(policy.held.get(trace, ())))
            if entries := [one for one in held if (one.row.trace, one.row.id) in failed]:
                stored = policy.masked(entries, holds=False)
                with writing(self._store) as db:
                    trees.insert_traces(db, stored)


def may_export() -> bool:
    # An eval's command is given those variables for its own spans, and reports ours apart.
    return any(map(os.environ.get, _OTLP_VARIABLES)) and os.environ.get(_EXPORT) != "off"


def _living() -> list[Tracer]:
    """The tracers of this process that write to the present home."""
    folder = home()
    return [it for it in list(Tracer._living) if it._store.path.parent == folder]


_joined: dict[tuple[Path, frozenset[str]], Tracer] = {}


def strictest(tracers: Iterable[Tracer] | None = None) -> Tracer:
    """A tracer that keeps no more than any of these would, and masks all that each would.

    By default they are those of all the suites that this process serves.
    """
    if tracers is None:
        tracers = (tracer for tracer in _living() if tracer not in _joined.values())
    distinct = {tracer._policy.identity: tracer for tracer in tracers}
    others = list(distinct.values())
    if len(others) == 1:
        return others[0]
    key = (home(), frozenset(distinct))
    if key not in _joined:
        settings = [other._policy.settings for other in others] or [TraceSettings()]
        text = min((one.text for one in settings), key=_STRICTEST_FIRST.index)
        url = next((one.url for one in settings if one.url), None)
        joined = TraceSettings(text=text, keep=min(one.keep for one in settings), url=url)
        _joined[key] = Tracer("", joined, Path(), others)
    return _joined[key]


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
