"""The batches that wait for a shared store, and the thread that sends them until they are in.

Only this thread writes traces over the network, and it is a daemon. So a database that is down or
silent holds up no request, and holds up an exit for a few seconds at most.
"""

import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress

import msgspec

from evalship.core.errors import WarnOnce, warn
from evalship.core.runtime import flush_all, flush_last, in_daemon_thread, reset_in_child
from evalship.core.store import StoreError, StoreUnavailable
from evalship.tracing import spool
from evalship.tracing.batch import Batch, write
from evalship.tracing.engine import TraceStore

_MOST_BYTES = 128 * 2**20
_GROUP_BYTES = 2**20  # For one transaction, so that other replicas get their turns.
_RETRY_SECONDS = 0.25
_SILENT_SECONDS = 5.0  # A store that takes longer over one transaction counts as down.
_PROMPT_SECONDS = 2.0  # The same, for a caller who waits for an answer.
_decode = msgspec.msgpack.Decoder(Batch).decode


class _Packed(msgspec.Struct, gc=False):
    id: str
    data: bytes
    traces: int


class Outbox:
    """`tidy` is called after each transaction, with the trace ids that it touched."""

    name = "traces"

    def __init__(self, store: TraceStore, tidy: Callable[[set[str]], None]) -> None:
        self.dropped = 0
        self._store = store
        self._tidy = tidy
        self._warn = WarnOnce()
        self._reset()
        reset_in_child(self)
        flush_last(self)
        with suppress(RuntimeError):  # The exit has begun.
            # Unlike `atexit`, this also runs in the children of `multiprocessing`.
            threading._register_atexit(self._at_exit)  # type: ignore[attr-defined]

    def _reset(self) -> None:
        self.waiting = 0  # In traces.
        self._changed = threading.Condition()
        self._packed: dict[str, _Packed] = {}
        self._bytes = 0
        self._lost = Counter[str]()  # The drops of each suite that no batch carries yet.
        self._settled: list[str] = []
        self._is_sending = False
        self._trying_since: float | None = None
        self._error: StoreError | None = None
        self._failed_in = 0.0  # How long the last try took.
        self._hurry = threading.Event()
        self._must_drain = False
        self._said_down = False

    @property
    def is_down(self) -> bool:
        return self._patience(_SILENT_SECONDS) <= 0

    def put(self, batch: Batch) -> None:
        """Queue a batch. If there is no room, its traces are counted as dropped."""
        packed = _pack(batch)
        with self._changed:
            if self._packed and self._bytes + len(packed.data) > _MOST_BYTES:
                self._lose(batch)
                return
            self._add(packed)
            is_idle, self._is_sending = not self._is_sending, True
        try:
            if is_idle:
                in_daemon_thread(self._send)
        except RuntimeError:  # The interpreter is shutting down.
            self._send(retries=False)
        if not threading.main_thread().is_alive():  # No exit hook is left to wait for it.
            self.flush()

    def require(self) -> None:
        """Raise StoreUnavailable unless the store answers promptly."""
        self._retry_now()
        if self._patience(_PROMPT_SECONDS) > 0:
            self.put(Batch())
            self.wait(_PROMPT_SECONDS)
        if self._patience(_PROMPT_SECONDS) <= 0:
            raise StoreUnavailable(self._cause())

    def wait(self, silence: float, timeout: float = 60) -> bool:
        """Whether all that was queued got written, before the store failed or fell silent."""
        deadline = time.monotonic() + timeout
        with self._changed:
            last = next(reversed(self._packed), None)
            while last in self._packed:
                if (left := min(self._patience(silence), deadline - time.monotonic())) <= 0:
                    return False
                self._changed.wait(min(left, 0.05))
        return True

    def flush(self, timeout: float = 10) -> None:
        """Wait until all that is queued is in the store, or else move it to the spool."""
        self._retry_now()
        if self.wait(_SILENT_SECONDS, timeout):
            return
        if self.is_down:
            self._say_down()
        with self._changed:
            self._add_losses()
            groups = list(_groups(self._packed.values()))
        with suppress(OSError):  # Then the rest stay in memory.
            for group in groups:
                spool.set_aside(self._store, [one.data for one in group], _MOST_BYTES)
                self._must_drain = True
                self._remove(group)

    def _at_exit(self) -> None:
        flush_all("traces")
        if lost := self.waiting + self._lost.total():
            warn(f"{lost:,} traces are lost: neither {self._store.name} nor the disk took them.")

    def _retry_now(self) -> None:
        """The store may be back since the last try. If that failed fast, another costs little."""
        if (error := self._error) and self._failed_in < _RETRY_SECONDS:
            self._hurry.set()
            with self._changed:
                self._changed.wait_for(lambda: self._error is not error, 1)

    def _patience(self, silence: float) -> float:
        """For how many more seconds it is worth waiting."""
        since = self._trying_since
        return 0 if self._error else silence - (time.monotonic() - since if since else 0)

    def _cause(self) -> str:
        return str(self._error or f"cannot use {self._store.name}: it does not answer.")

    def _say_down(self) -> None:
        with self._changed:
            is_new, self._said_down = not self._said_down, True
        if is_new:
            warn(f"the trace store is down, so traces wait for it: {self._cause()}")

    def _send(self, *, retries: bool = True) -> None:
        while True:
            with self._changed:
                group = next(_groups(self._packed.values()), [])
                has_work = group or self._error or self._must_drain
                if not has_work or (self._error and not retries):
                    self._is_sending = False
                    return
            began = self._trying_since = time.monotonic()
            self._must_drain = False
            try:
                self._write(group)
            except StoreUnavailable as error:
                with self._changed:
                    self._error, self._failed_in = error, time.monotonic() - began
                    self._changed.notify_all()
                self._say_down()
                self._hurry.wait(_RETRY_SECONDS)
                self._hurry.clear()
            self._trying_since = None

    def _write(self, group: list[_Packed]) -> None:
        try:
            with self._store:  # Before the work of unpacking, which an outage would repeat.
                pass
            spool.drain_if_possible(self._store)  # First, since a verdict needs its trace.
            batches = [_decode(one.data) for one in group]
            traces = write(self._store, batches, self._settled)
        except StoreUnavailable:
            raise
        except Exception as error:
            self._error = None
            for one in group if len(group) > 1 else ():  # Only the batch at fault is lost.
                self._write([one])
            self._warn(f"traces are not being saved: {error}")
            for one in self._remove(group):
                with self._changed, suppress(ValueError):
                    self._lose(_decode(one.data))
            return
        self._error = None
        if self._said_down:
            self._said_down = False
            warn(f"the trace store is back: {self._store.name}")
            with self._changed:
                self._lost.update({batch.suite: 0 for batch in batches if batch})
        with suppress(Exception):  # The batches are safe, and the next ones tidy again.
            self._tidy(traces)
        with self._changed:
            self._add_losses()
            # One that was moved to the spool meanwhile will be sent again.
            settled = [one.id for one in self._remove(group)]
        self._settled = settled if any(batches) else self._settled

    def _add(self, packed: _Packed) -> None:
        self._packed[packed.id] = packed
        self._bytes += len(packed.data)
        self.waiting += packed.traces

    def _remove(self, group: list[_Packed]) -> list[_Packed]:
        """Returns those that were still queued."""
        with self._changed:
            removed = [one for one in group if self._packed.pop(one.id, None)]
            self._bytes -= sum(len(one.data) for one in removed)
            self.waiting -= sum(one.traces for one in removed)
            self._changed.notify_all()
        return removed

    def _lose(self, batch: Batch) -> None:
        self.dropped += len(batch.stored)
        if count := len(batch.stored) + (batch.dropped or 0):
            self._lost[batch.suite] += count

    def _add_losses(self) -> None:
        for suite, count in self._lost.items():
            self._add(_pack(Batch(suite, dropped=count)))
        self._lost.clear()


def _pack(batch: Batch) -> _Packed:
    return _Packed(batch.id, msgspec.msgpack.encode(batch), len(batch.stored))


def _groups(batches: Iterable[_Packed]) -> Iterator[list[_Packed]]:
    group, size = [], 0
    for packed in batches:
        group.append(packed)
        size += len(packed.data) + 1000  # So that there are not too many small ones.
        if size >= _GROUP_BYTES:
            yield group
            group, size = [], 0
    if group:
        yield group
