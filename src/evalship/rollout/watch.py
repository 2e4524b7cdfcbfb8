"""Stopping a candidate that is worse, on every replica, and never on a request's time."""

import logging
import os
import threading
import time
import weakref
from contextlib import suppress

from evalship.core.runtime import in_daemon_thread
from evalship.core.store import StoreError
from evalship.rollout import state
from evalship.rollout.evidence import Terms
from evalship.rollout.figures import contrast
from evalship.rollout.requests import Reader
from evalship.rollout.state import Standing, Stop, Watcher
from evalship.rollout.trial import Trial
from evalship.rollout.verdict import reason_to_stop
from evalship.tracing.engine import TraceStore

_TICK_SECONDS = 1.0
_FIRST_READ_SECONDS = 1.0
_TURN_SECONDS = 4.0  # If the process that judges is silent for this long, another takes over.
_LINGER_SECONDS = 60.0  # Judging goes on after the last request, for late verdicts and flags.
_BLIND_SECONDS = 30.0  # With no word from the store for this long, the candidate gets no traffic.
# Each look at the latest requests alone is a new test, so it may err only once in a billion.
_RECENT_CAUTION = 1e7

_log = logging.getLogger("evalship")


class Watch:
    """Every process reads the shared state once a second. One at a time also judges the trial.

    Making one waits up to a second for the first read and a first verdict, since scripts that each
    end before their turn would otherwise never stop a candidate. Its thread ends once it is
    dropped.
    """

    def __init__(self, trial: Trial, store: TraceStore, terms: Terms) -> None:
        self.stop: Stop | None = None
        self._trial, self._store, self._terms = trial, store, terms
        self._since = 0.0
        self._reader: Reader | None = None
        self._trusted_until = self._poked = float("-inf")
        self._pid, self._process, self._problem = 0, "", ""
        self._is_new = True
        self._start().wait(_FIRST_READ_SECONDS)

    @property
    def stopped(self) -> bool:
        """Whether the candidate must get nothing: it was stopped, or nobody could stop it now."""
        return self.stop is not None or time.monotonic() > self._trusted_until

    def poke(self) -> None:
        """Say that there is traffic."""
        before, self._poked = self._poked, time.monotonic()
        if self._pid != os.getpid():  # A thread does not survive a fork.
            # So a stop may have come unseen, unless the parent's last read was just now.
            self._trusted_until -= _BLIND_SECONDS - 3 * _TICK_SECONDS
            self._start()
        elif self._poked > before + _LINGER_SECONDS:  # A script may not live until the next tick.
            self._wake.set()

    def _start(self) -> threading.Event:
        self._pid, self._process, self._reader = os.getpid(), os.urandom(8).hex(), None
        self._has_read, self._wake = threading.Event(), threading.Event()
        own, wake = weakref.ref(self), self._wake
        with suppress(RuntimeError):  # The interpreter is shutting down.
            in_daemon_thread(lambda: _run(own, wake))
        return self._has_read

    def tick(self) -> None:
        try:
            standing, watcher = state.read(self._store, self._trial)
            self._learn(standing)
            if self._is_new:
                self._is_new = False
                self._judge(standing)
            elif time.monotonic() < self._poked + _LINGER_SECONDS and self._has_turn(watcher):
                self._judge(standing)
            else:
                self._reader = None
        except Exception as error:
            if not self._problem and (self.stopped or not isinstance(error, StoreError)):
                self._problem = str(error)
                message = 'evalship: cannot watch the candidate of "%s", which gets no traffic: %s'
                _log.warning(message, self._trial.suite, error)
            if not isinstance(error, StoreError):
                self._trusted_until = float("-inf")
        else:
            self._problem = ""
        finally:
            self._has_read.set()

    def _learn(self, standing: Standing) -> None:
        if standing.since != self._since:
            self._reader = None
        self.stop, self._since = standing.stop, standing.since
        self._trusted_until = time.monotonic() + _BLIND_SECONDS

    def _has_turn(self, watcher: Watcher | None) -> bool:
        now = time.time()
        if watcher:
            is_own = watcher.process == self._process
            if abs(now - watcher.seen) < _TURN_SECONDS * (0.4 if is_own else 1):
                return is_own
        own = Watcher(self._trial, self._terms, self._process, now)
        return state.take_turn(self._store, watcher, own)

    def _judge(self, standing: Standing) -> None:
        """Read one more page, and start again after the last, since verdicts and flags come late.

        So a tick costs the same however long the trial is. A long one also gets a look at its
        latest page, which catches a sudden failure without waiting for the pass to get there.
        """
        if standing.stop:
            return
        source = self._store, self._trial, self._terms, standing.since
        reader = self._reader or Reader(*source)
        self._reader = reader if reader.read_page() else None
        measure = reason_to_stop(reader.evidence)
        if not measure and (self._reader or reader.pages > 1):
            reader = Reader(*source)
            reader.read_latest()
            measure = reason_to_stop(reader.evidence, _RECENT_CAUTION)
        if measure:
            stop = Stop(time.time(), measure, contrast(reader.evidence, measure))
            if state.record_stop(self._store, self._trial, standing, stop):
                self.stop, self._reader = stop, None


def _run(own: "weakref.ref[Watch]", wake: threading.Event) -> None:
    while watch := own():
        watch.tick()
        del watch
        wake.wait(_TICK_SECONDS)
        wake.clear()
