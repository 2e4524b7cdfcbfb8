"""The tracers of this process: what they share for each store, and how they are all faring."""

from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING
from weakref import WeakSet

from evalship.core.store import StoreError, home
from evalship.tracing.batch import Batch, write
from evalship.tracing.engine import TraceStore
from evalship.tracing.marks import failed_steps
from evalship.tracing.outbox import Outbox
from evalship.tracing.retention import sweep

if TYPE_CHECKING:
    from evalship.tracing.tracer import Tracer

_SWEEP_SECONDS = 0.5

_tracers: "WeakSet[Tracer]" = WeakSet()
_outboxes: dict[TraceStore, Outbox] = {}
_dropped_earlier = 0  # By tracers that have been garbage-collected.


def register(tracer: "Tracer") -> None:
    _tracers.add(tracer)


def retire(tracer: "Tracer") -> None:
    """Go on counting the drops of a tracer that is being garbage-collected."""
    global _dropped_earlier
    _dropped_earlier += tracer.dropped


def outbox_for(store: TraceStore) -> Outbox | None:
    """A shared store has one, which all its tracers use."""
    if store.is_shared and store not in _outboxes:
        _outboxes.setdefault(store, Outbox(store, partial(tidy, store)))
    return _outboxes.get(store)


def tidy(store: TraceStore, traces: set[str]) -> None:
    """Follow up a write that touched these traces."""
    with suppress(StoreError):  # The batch is safe, and the next one sweeps again.
        release(store, traces)
        sweep(store, _SWEEP_SECONDS)


def release(store: TraceStore, traces: set[str]) -> None:
    """Store the text that any tracer holds for those of these traces that have failed."""
    tracers = list(_tracers) if traces - {""} else ()
    for policy in (tracer.policy for tracer in tracers if tracer.store is store):
        if not (wanted := [trace for trace in traces if trace in policy.held]):
            continue
        with store as db:
            failed = failed_steps(db, wanted)
        held = (one for trace in wanted for one in list(policy.held.get(trace, ())))
        if entries := [one for one in held if (one.row.trace, one.row.id) in failed]:
            write(store, [Batch(stored=policy.masked(entries, holds=False))])


def living() -> "list[Tracer]":
    """The tracers that write to the present home."""
    folder = home()
    return [tracer for tracer in list(_tracers) if tracer.store.path.parent == folder]


def dropped() -> int:
    """How many traces this process could not save, over all its tracers."""
    queues: list[Tracer | Outbox] = [*_tracers, *_outboxes.values()]
    return _dropped_earlier + sum(queue.dropped for queue in queues)


def waiting() -> int:
    """How many traces this process has yet to send to a shared store."""
    return sum(outbox.waiting for outbox in _living_outboxes())


def store_is_down() -> bool:
    """Whether this process's last write failed, or has had no answer for a while."""
    is_failing = any(tracer.is_failing for tracer in living())
    return is_failing or any(outbox.is_down for outbox in _living_outboxes())


def _living_outboxes() -> list[Outbox]:
    folder = home()
    return [outbox for store, outbox in list(_outboxes.items()) if store.path.parent == folder]
