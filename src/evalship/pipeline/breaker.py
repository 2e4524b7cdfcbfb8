"""A circuit breaker, which tells when a model that keeps failing should be skipped."""

import threading
from time import monotonic

from evalship.core.outcomes import Outcome
from evalship.core.reply import Attempt
from evalship.core.runtime import reset_in_child

_OUTAGES: frozenset[Outcome] = frozenset(
    ("timeout", "provider_error", "rate_limited", "auth", "quota")
)
_OUTAGES_TO_OPEN = 5
_FIRST_PAUSE = 10.0
_LONGEST_PAUSE = 60.0


class CircuitBreaker:
    """Opens after five outages in a row, and closes at any answer. Safe on any loop or thread.

    While it is open, one request after each pause may call the model as a probe.
    """

    def __init__(self) -> None:
        self._reset()
        reset_in_child(self)

    def _reset(self) -> None:
        # A forked child starts afresh, since its parent's probe would never end there.
        self._lock = threading.Lock()
        self._outages = 0
        self._pause = self._next_probe = 0.0
        self._is_probing = False
        self.is_open = False
        self.outcome: Outcome = "provider_error"  # Of the last outage.

    def record(self, attempt: Attempt) -> None:
        """Count a call that has ended, before any guard has changed its outcome."""
        if attempt.outcome in _OUTAGES:
            with self._lock:
                self._outages += 1
                self.outcome = attempt.outcome
                if self._outages == _OUTAGES_TO_OPEN:
                    self.is_open, self._pause = True, _FIRST_PAUSE
                    self._next_probe = monotonic() + self._pause
        # A call that was cancelled, or was never sent, says nothing about the model.
        elif self._outages and (attempt.status or attempt.finish_reason is not None):
            with self._lock:
                self._outages, self.is_open = 0, False

    def begin_probe(self) -> bool:
        """Whether this request may call the model. If so, it must call `end_probe` afterwards."""
        with self._lock:
            if self._is_probing or monotonic() < self._next_probe:
                return False
            self._is_probing = True
            return True

    def end_probe(self, outcome: Outcome) -> None:
        with self._lock:
            self._is_probing = False
            # A probe whose caller gave up may have hung too, so the next one also waits.
            if outcome in _OUTAGES or outcome == "cancelled":
                self._pause = min(2 * self._pause, _LONGEST_PAUSE)
                self._next_probe = monotonic() + self._pause
