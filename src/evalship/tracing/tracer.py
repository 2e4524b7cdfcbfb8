"""Recording traces. A request only copies its text; a thread masks and writes it in batches."""

import os
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from evalship.core.reply import Reply, Verdict
from evalship.core.request import Request
from evalship.core.runtime import Batches, is_child, reset_in_child
from evalship.core.scope import Scope
from evalship.core.settings import TraceSettings
from evalship.core.steps import Step
from evalship.tracing import registry, reply_ids, spool
from evalship.tracing.batch import Batch, Judged, outcome_of, write
from evalship.tracing.chunks import chunk_marks
from evalship.tracing.flags import Flags
from evalship.tracing.identity import store_id
from evalship.tracing.open_trace import open_traces
from evalship.tracing.policy import ROW_BYTES, TracePolicy, Unmasked
from evalship.tracing.rows import RowMaker
from evalship.tracing.store import Stored, open_store, url_in_environment
from evalship.tracing.text import Snapshot, snapshot, step_snapshot

_LARGE_BYTES = 500_000  # A few traces of this size would fill the queue, so they do not wait in it.
_WAITING_BYTES = 8 * 2**20  # Masking and splitting a batch takes several times its size.
_QUEUED_SECONDS = 0.4  # How long another queue usually takes to write a trace.
_NOTE_BYTES = 200
_DRAIN_SECONDS = 1.0  # How long a request waits for a spool that no other process has drained.
_EXPORT = "EVALSHIP_EVAL_EXPORT"
_OTLP_VARIABLES = (
    "OTEL_EXPORTER_OTLP_ENDPOINT",
    "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT",
    "OTEL_TRACES_EXPORTER",
)


class _Verdicts(Struct):
    """What becomes a `Judged` once it is masked."""

    id: str
    verdicts: list[Verdict]
    text: Snapshot | None
    sample: tuple[float, ...]  # The weight, judge_cost and judge_unpriced of those verdicts.


class _Cancelled(Struct):
    id: str


class _ReplyId(Struct, gc=False):
    request_id: str
    reply_id: str


class _Rejected(Struct):
    receipt: bytes


class _State(Struct):
    name: str
    value: str


class _Spooled(Struct):
    traces: set[str]


_Queued = Unmasked | _Verdicts | _Cancelled | _ReplyId | _Rejected | _State | _Spooled


class Tracer:
    """Records the traces of one suite, and adds flags and verdicts to them.

    tracer = Tracer("support", TraceSettings(), Path())
    tracer.record(request, reply)
    tracer.flags.add(reply.request_id, "It named the wrong team.")
    """

    # Each takes the suite's name too. The calls that no user sees are those of judges and shadows.
    on_unseen_call: Callable[[str, Reply], None] | None = None
    on_verdicts: Callable[[str, list[Verdict]], None] | None = None

    def __init__(
        self, suite: str, settings: TraceSettings, folder: Path, others: "Sequence[Tracer]" = ()
    ) -> None:
        """It also masks by the rules of `others`."""
        self.suite = suite
        self.store = store = open_store(settings.url)
        self.policy: TracePolicy = TracePolicy(settings, folder, [it.policy for it in others])
        self.flags = Flags(store, self.policy, partial(registry.release, store))
        self._rows = RowMaker(suite, settings)
        self._make_local: Callable[[], Tracer] | None = None
        self._local: Tracer | None = None
        if store.is_shared and not url_in_environment():  # `trace.url` is for production alone.
            local = replace(settings, url=None)
            self._make_local = partial(Tracer, suite, local, folder, others)
        self.spools = False  # Whether a child process saves each trace before its request returns.
        self._must_drain = False
        self._batches = Batches(
            "traces", self._write, lambda it: type(it) is Unmasked, lambda: self.policy.progress
        )
        self._outbox = registry.outbox_for(store)
        self._store_id = ""
        self._reset()
        reset_in_child(self)
        self._exporter = None
        if may_export():
            from evalship.tracing.otlp import exporter_for

            self._exporter = exporter_for(suite, self.policy.masker, self.store_id)
        registry.register(self)

    def _reset(self) -> None:
        self._drops_saved = self._batches.dropped  # A parent saves its own.

    def __del__(self) -> None:
        if hasattr(self, "_batches"):
            registry.retire(self)

    @property
    def dropped(self) -> int:
        """How many traces this process could not save."""
        return self._batches.dropped

    @property
    def is_failing(self) -> bool:
        """Whether its last write failed."""
        return self._batches.is_failing

    @property
    def is_behind(self) -> bool:
        """Whether the next request should first `catch_up`, or risk dropping traces."""
        return self._batches.is_behind or (self._local is not None and self._local.is_behind)

    async def catch_up(self) -> None:
        """Wait a moment for the writer. One that is stuck is waited for only once."""
        await self._batches.catch_up()
        if self._local:
            await self._local.catch_up()

    def _for_evals(self) -> "Tracer":
        assert self._make_local is not None
        self._local = self._local or self._make_local()
        return self._local

    def require_store(self) -> None:
        """Raise StoreUnavailable, within two seconds, if a shared store does not answer."""
        if self._outbox:
            self._outbox.require()

    def store_id(self) -> str:
        if not (self._outbox and self._store_id):  # A file may have been replaced.
            self.require_store()
            self._store_id = store_id(self.store)
        return self._store_id

    def record(self, request: Request, reply: Reply, receipt: bytes | None = None) -> None:
        """Queue the trace of a request that has ended.

        It keeps the cache's `receipt`, so that any process can flag the reply later.
        """
        try:
            if self._make_local and request.scope.source == "eval":
                return self._for_evals().record(request, reply, receipt)
            row = self._rows.of_request(request, reply, receipt)
            own = marks = chunk_marks(request.context) if request.context else None
            if row.trace and (trace := open_traces.get(row.trace)):
                trace.tracers.add(self)
                marks = trace.add_marks(own or {})
            text = self._snapshot(request, reply, marks)
            entry = Unmasked(row, text, own if row.trace else None)
            if not (self.spools and is_child() and self._spool([entry])):
                size = ROW_BYTES + len(text or b"")
                self._batches.add(entry, size)
                if size > _LARGE_BYTES:
                    self._batches.flush(timeout=0)
        except Exception:
            self._batches.dropped += 1
            return None
        try:
            if request.scope.source in ("judge", "shadow") and Tracer.on_unseen_call:
                Tracer.on_unseen_call(self.suite, reply)
            if self._exporter is not None:
                wanted = self.policy.keeps_text(reply.outcome)
                self._exporter.add(request, reply, text if wanted else None)
        except Exception:  # The trace itself is safe, and tracing must never fail a request.
            return None

    def _snapshot(
        self, request: Request, reply: Reply, marks: dict[str, str] | None
    ) -> Snapshot | None:
        # A run's chunks and private values are taken out of its own steps, which a shadow is not.
        if request.assignment and request.assignment.in_run:
            return None
        return self.policy.snapshot(snapshot, request, reply, marks)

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
            if self._make_local and scope.source == "eval":
                return self._for_evals().record_steps(steps, scope, suite=suite, wait=wait)
            entries = self._entries(steps, scope, suite)
        except Exception:
            self._batches.dropped += 1
            return False
        self.spools |= spools and is_child()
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
            text = self.policy.snapshot(step_snapshot, step, marks) if has_text else None
            entries.append(Unmasked(row, text, own.get(step.id)))
        return entries

    def export_step(self, step: Step, outer: Scope) -> None:
        """Export a step that began in the scope `outer`, if spans are being exported."""
        if self._exporter is not None:
            self._exporter.add_step(step, outer, self.policy.keeps_text(step.outcome))

    def _spool(self, entries: list[Unmasked]) -> bool:
        """Save requests or steps in the spool. If this returns False, they must be queued."""
        # The event loop, where this runs, must not wait for users' code.
        if self.policy.calls_functions:
            return False
        stored = self.policy.masked(entries)
        return self._append(stored) and self._batches.add(_Spooled(_traces(stored)), 0)

    def _append(self, stored: list[Stored]) -> bool:
        try:
            self._must_drain |= spool.append(self.store, stored)
        except OSError:
            return False
        if self.policy.text == "failures":  # Only the store can tell whose held text is needed.
            self._must_drain |= any(row.trace and row.outcome != "ok" for row, _ in stored)
        return True

    @property
    def has_unsaved(self) -> bool:
        """Whether a child process must call `save` before its request returns."""
        return self.policy.calls_functions or self._must_drain

    def save(self) -> None:
        """Wait until users' masking functions have run, or the spool has moved into the store."""
        if self.policy.calls_functions:
            self._batches.flush()
        must_drain, self._must_drain = self._must_drain, False
        if must_drain and (not self._outbox or spool.may_wait(self.store)):
            self._batches.flush(_DRAIN_SECONDS)
            if self._outbox:
                self._outbox.wait(_DRAIN_SECONDS, _DRAIN_SECONDS)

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
        if Tracer.on_verdicts and request.scope.source != "shadow":
            Tracer.on_verdicts(self.suite, verdicts)
        costs = [attempt.cost_usd for one in spent for attempt in one.attempts]
        sample = (weight, sum(filter(None, costs)), costs.count(None))
        text = None
        if outcome_of(verdicts) != "ok" and not request.scope.trace:
            text = self._snapshot(request, reply, chunk_marks(request.context))
        entry = _Verdicts(reply.request_id, list(verdicts), text, sample)
        self._batches.add(entry, ROW_BYTES + len(text or b""))

    def cancelled(self, request_id: str) -> None:
        """Note that a good reply, which has its trace already, never reached its caller."""
        self._batches.add(_Cancelled(request_id), ROW_BYTES)

    def replied_as(self, request_id: str, reply_id: str) -> None:
        """Note the provider's id that a reply kept as it passed through."""
        if reply_ids.is_storable(reply_id):
            self._batches.add(_ReplyId(request_id, reply_id), _NOTE_BYTES + len(reply_id))

    def rejected(self, receipt: bytes) -> None:
        """Tell the replicas that have caches of their own to stop serving a reply."""
        if self._outbox:
            self._batches.add(_Rejected(receipt), _NOTE_BYTES)

    def set_state(self, name: str, value: str) -> None:
        """Queue a value for this suite in the table `state`."""
        self._batches.add(_State(name, value), _NOTE_BYTES + len(value))

    def _write(self, entries: list[_Queued]) -> None:
        batch, dropped = self._masked(entries), self._batches.dropped
        batch.dropped = dropped - self._drops_saved or None
        if spans := [row for row, _ in batch.stored if row.trace and row.is_model_span]:
            # A span may be here before the request that it stands for has left another queue.
            ended = max(span.ended for span in spans)
            time.sleep(max(0, _QUEUED_SECONDS - max(0, time.time() - ended)))
        if self._outbox:
            # `save` does not wait for the outbox, which a child may not live to empty.
            if self.spools and is_child() and batch.stored and self._append(batch.stored):
                batch.spooled |= _traces(batch.stored)
                batch.stored = []
            self._outbox.put(batch)
        else:
            spool.drain_if_possible(self.store)  # First, since a verdict needs its trace.
            registry.tidy(self.store, write(self.store, [batch]))
        self._drops_saved = dropped

    def _masked(self, entries: list[_Queued]) -> Batch:
        policy = self.policy
        batch = Batch(self.suite, policy.masked([it for it in entries if type(it) is Unmasked]))
        for entry in entries if len(batch.stored) < len(entries) else ():
            match entry:
                case _ReplyId(request_id, reply_id):
                    batch.reply_ids.append((request_id, reply_id))
                case _Verdicts(id, verdicts, raw, sample):
                    text = policy.masker.snapshot(raw) if raw else None
                    batch.judged.append(Judged(id, [*map(policy.verdict, verdicts)], text, sample))
                case _Cancelled(id):
                    batch.cancelled.append(id)
                case _Rejected(receipt):
                    batch.rejected.append(receipt)
                case _State(name, value):
                    batch.state[name] = value
                case _Spooled(traces):
                    batch.spooled |= traces
        return batch


def _traces(stored: list[Stored]) -> set[str]:
    return {row.trace for row, _ in stored}


def may_export() -> bool:
    # An eval's command is given those variables for its own spans, and reports ours apart.
    return any(map(os.environ.get, _OTLP_VARIABLES)) and os.environ.get(_EXPORT) != "off"
