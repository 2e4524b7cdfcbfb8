"""What a server's 429s say about our own load, and how far to hold back. No I/O and no clock.

A 429 has three kinds of cause. Too many calls at once: then calls are held to the number that the
server has taken. Too many in a while: then calls go ever further apart until one is served. Or
nothing to do with load, and then holding back is useless and retries must stay within their
budget. Load is blamed only once several requests were refused and one of them was later served.
"""

from math import inf

from msgspec import Struct

_CROWD = 4  # Refused requests.
_MOST_REFUSALS = 50  # Of one request, whatever their cause.
_MINUTE = 65.0  # Servers count by the minute, so a full count has reset after this.
_MOMENT = 5.0
_LONGEST_PAUSE = 5.0


class Ticket(Struct, gc=False):
    """One request's dealings with one model, through all its retries."""

    patient: bool  # An eval would rather be late than unanswered. A user is waiting.
    started: float = 0.0  # The latest call.
    refusals: int = 0
    first_refused: float = inf
    hinted: bool = False  # The server said how long to wait.
    tokens: int = 0  # Set aside for the latest call.
    lease: bytes = b""  # Its place among the calls of all replicas.


class Crowding:
    def __init__(self) -> None:
        self.running = 0
        self.wary = False  # There was a 429 not long ago.
        self._served = 0
        self._served_at = -inf  # When the last served call ended,
        self._served_since = -inf  # and when the latest of them began.
        self._forget()

    def _forget(self) -> None:
        self.wary = False
        self._window = inf
        self._crowd = 0
        self._recovered = False
        self._refused_at = self._probed_at = -inf
        self._refused_in_a_row = 0
        self._served_in_a_row = inf

    def delay(self, ticket: Ticket, now: float) -> float:
        """Seconds until this call should start. Infinite until another ends."""
        if now - self._refused_at > 2 * _MINUTE and not self.running:
            self._forget()
        if self.running + 1 > self._window:
            return inf
        if not self._refused_in_a_row or not self._hopeful(ticket, now):
            return 0.0
        pause = min(0.01 * 1.3 ** min(self._refused_in_a_row, 30), _LONGEST_PAUSE)
        return max(self._refused_at, self._probed_at) + pause - now

    def start(self, ticket: Ticket, now: float) -> None:
        self.running += 1
        ticket.started = self._probed_at = now

    def served(self, ticket: Ticket, now: float) -> None:
        self._served += 1
        self._served_at = now
        if ticket.started > self._served_since:
            self._served_since = ticket.started
        if self.wary:
            self._recovered |= ticket.refusals > 0
            self._refused_in_a_row = 0
            self._served_in_a_row += 1
            # Slowly near the size that was refused, and ever faster while all goes well.
            self._window += self._served_in_a_row / 50
            if now - self._refused_at > 2 * _MINUTE:
                self._forget()

    def refused(self, ticket: Ticket, now: float, hinted: bool) -> None:
        if now - self._refused_at > 2 * _MINUTE:
            self._forget()
        self.wary = True
        if not ticket.refusals:
            ticket.first_refused = now
            self._crowd += 1
        ticket.refusals += 1
        ticket.hinted = hinted
        # A stray 429 changes nothing. One that met a call on its own is not about concurrency.
        if self._served_in_a_row < 20:
            self._window = self.running or inf
        # Calls sent together are one probe, and one that later calls overtook is no probe at all.
        if ticket.started >= self._refused_at and not self._overtaken(ticket):
            self._refused_in_a_row += 1
        self._served_in_a_row = 0
        self._refused_at = now

    def crowded(self, ticket: Ticket, now: float) -> bool:
        """Whether this refusal is down to our own load, on a server that is still serving."""
        return (
            self._recovered
            and self._crowd >= _CROWD
            and 0 < ticket.refusals < _MOST_REFUSALS
            and (ticket.patient or self._served_at > ticket.first_refused)
            and self._hopeful(ticket, ticket.started)
        )

    def _overtaken(self, ticket: Ticket) -> bool:
        return self._served_since > ticket.first_refused

    def _hopeful(self, ticket: Ticket, now: float) -> bool:
        """Whether the server has served lately enough to be expected to serve again."""
        longest = _MINUTE if ticket.patient and not ticket.hinted else _MOMENT
        return now - self._served_at < min(longest, 2.0 * self._served)
