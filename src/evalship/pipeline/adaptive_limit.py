"""What a server's 429s say about our own load, and how far to hold back. No I/O and no clock.

A 429 has three kinds of cause. Too many calls at once: then calls are held to the number that the
server has taken. Too many in a while: then calls go ever further apart until one is served. Or
nothing to do with load, and then holding back is useless and retries must stay within their
budget. Load is blamed only once several requests were refused and one of them was later served.
"""

from math import inf

from msgspec import Struct

_CROWD = 4  # Refused requests.
_MOST_REFUSALS = 60  # Of one request, whatever their cause.
_MINUTE = 65.0  # Servers count by the minute, so a full count has reset after this.
_MOMENT = 5.0
_LULL = 1.0
_PROBES = 10  # Refused in a row, by when they are ten seconds apart.


class Ticket(Struct, gc=False):
    """One request's dealings with one model, through all its retries."""

    patient: bool  # An eval would rather be late than unanswered. A user is waiting.
    number: int = 0  # Of the latest call, in the order that calls start.
    started: float = 0.0
    refusals: int = 0
    first_refused: float = inf
    tokens: int = 0  # Set aside for the latest call.
    lease: bytes = b""  # Its place among the calls of all replicas.


class AdaptiveLimit:
    def __init__(self) -> None:
        self._calls = self._running = self._retrying = 0
        self._served = 0
        self._served_at = -inf  # When the last served call ended,
        self._served_since = -inf  # and when the latest of them began.
        self._latency = 0.0
        self._forget()

    def _forget(self) -> None:
        self.wary = False  # There was a 429 not long ago.
        self._window = inf
        self._taken = 0  # The most calls that the server has been seen to take at once.
        self._refused_beside = 0  # Calls that were running.
        self._crowd = self._given_up = 0  # Requests refused once, and three times.
        self._recovered = False
        self._hint: float | None = None  # The longest Retry-After.
        self._refused_at = self._started_at = -inf
        self._last_refused = self._refused_in_a_row = 0
        self._served_in_a_row = inf

    def delay(self, ticket: Ticket, now: float) -> float:
        """Seconds until this call should start. Infinite until another ends."""
        if self._running + 1 > self._window:
            return inf
        # A window's calls are spread over the time that one takes, or they would trip a rate.
        pause = 0.7 * self._latency / self._window
        if self._refused_in_a_row and self._hopeful(ticket, now):
            longest = inf if self._hint is None else max(self._hint / 2, 0.25)
            pause = max(pause, min(0.01 * 2 ** min(self._refused_in_a_row, _PROBES), longest))
        # Until load is known to be the cause, retries cost. So a last try gets its best chance:
        # after any retry that may settle the matter, in less company, and at first after a lull.
        if ticket.patient and ticket.refusals > 1 and not self._recovered:
            if self._retrying or 0 < self._refused_beside <= self._running:
                return inf
            if self._hint is None and self._served and self._given_up < 2:
                pause = max(pause, _LULL)
        return self._started_at + pause - now

    def start(self, ticket: Ticket, now: float) -> None:
        self._running += 1
        self._retrying += ticket.refusals > 0
        ticket.number = self._calls = self._calls + 1
        ticket.started = self._started_at = now

    def end(self, ticket: Ticket) -> None:
        self._running -= 1
        self._retrying -= ticket.refusals > 0

    def served(self, ticket: Ticket, now: float) -> None:
        self._served += 1
        self._served_at = now
        if ticket.started > self._served_since:
            self._served_since = ticket.started
        if self.wary:
            self._latency += (now - ticket.started - self._latency) / 4
            self._recovered |= ticket.refusals > 0
            if ticket.refusals or ticket.number > self._last_refused:
                self._refused_in_a_row = 0
            self._served_in_a_row += 1
            # Slowly near the size that was refused, and ever faster while all goes well.
            self._window += self._served_in_a_row / 50
            if now - self._refused_at > 2 * _MINUTE:
                self._forget()

    def refused(self, ticket: Ticket, now: float, hint: float | None) -> None:
        if now - self._refused_at > 2 * _MINUTE:
            self._forget()
        if not ticket.refusals:
            ticket.first_refused = now
            self._crowd += 1
        ticket.refusals += 1
        self._given_up += ticket.refusals == 3
        alone = ticket.started >= self._refused_at  # Calls sent together are one probe.
        if self.wary and alone and ticket.number == self._calls:  # All that still run were let in.
            self._taken = max(self._taken, self._running)
        # A stray 429 changes nothing. One that met a call on its own is not about concurrency.
        if self._served_in_a_row < 20:
            self._window = max(self._running, self._taken) if self._running else inf
        if ticket.number > self._last_refused + 1:
            self._refused_in_a_row = 0
        self._last_refused = max(self._last_refused, ticket.number)
        # A request that later ones overtook may be refused for its own sake. It says nothing of
        # the server, unless load is known to be the cause.
        overtaken = self._served_since > ticket.first_refused
        if alone and (self._overloaded or not overtaken):
            self._refused_in_a_row += 1
        if hint is not None:
            self._hint = max(hint, self._hint or 0)
        self._refused_at, self._refused_beside = now, self._running
        self.wary, self._served_in_a_row = True, 0

    def crowded(self, ticket: Ticket) -> bool:
        """Whether this refusal is down to our own load, on a server that is still serving."""
        # A server that counts by the minute serves nobody until the minute is over.
        shut = self._refused_in_a_row >= _PROBES and self._hint is None and ticket.refusals > 2
        return (
            (self._overloaded or shut)
            and ticket.refusals < _MOST_REFUSALS
            and (ticket.patient or self._served_at > ticket.first_refused)
            and self._hopeful(ticket, ticket.started)
        )

    @property
    def _overloaded(self) -> bool:
        return self._recovered and self._crowd >= _CROWD

    def _hopeful(self, ticket: Ticket, now: float) -> bool:
        """Whether the server has served lately enough to be expected to serve again."""
        longest = _MINUTE if ticket.patient and self._hint is None else _MOMENT
        # One that has served few calls is not counting by the minute, unless it says so.
        return now - self._served_at < min(longest, 2.0 * self._served) + (self._hint or 0)
