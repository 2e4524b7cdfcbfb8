"""An adaptive rate limit, learned from a server's 429s. It does no I/O and is given the time.

A 429 has one of three causes, and each needs a different response:

- Too many concurrent calls. Concurrency is capped at a window that the server has accepted.
- Too many calls per second or minute. Calls are spaced further and further apart until one works.
- Something unrelated to our load. Slowing down does not help, so retries keep to their budget.

Our load is taken to be the cause only after several requests were refused and a retry succeeded.
"""

from math import inf

from msgspec import Struct

_REFUSALS_FOR_OVERLOAD = 4  # This many different requests must be refused before load is blamed.
_MAX_REFUSALS = 60  # After this many, one request gets no more free retries.
_MAX_DOUBLINGS = 10  # Of the pause between refused calls, which by then is ten seconds.
_MINUTE = 65.0  # A per-minute quota has reset after this many seconds.
_SHORT_OUTAGE_SECONDS = 5.0
_QUIET_SECONDS = 1.0


class Ticket(Struct, gc=False):
    """What the limits know about one request to one model, across all its retries."""

    can_wait: bool  # True for evals, where late is better than failed. False if a user is waiting.
    number: int = 0  # The sequence number of its latest call.
    started: float = 0.0
    refusals: int = 0
    first_refused: float = inf
    tokens: int = 0  # Reserved for its latest call.
    lease: bytes = b""  # The id of its concurrency slot in Redis.


class AdaptiveLimit:
    """Call `start` and `end` around each call, and then `served` or `refused`. Not thread-safe."""

    def __init__(self) -> None:
        self._calls = self._running = self._retrying = 0
        self._served = 0
        self._served_at = -inf  # When the latest successful call ended.
        self._served_start = -inf  # The latest start of any successful call.
        self._latency = 0.0
        self._reset()

    def _reset(self) -> None:
        self.throttled = False  # Whether there was a recent 429.
        self._window = inf  # The most calls that may run at once.
        self._proven_window = 0  # The most that the server has been seen to accept at once.
        self._running_at_refusal = 0  # How many other calls were running at the last 429.
        self._refused_requests = self._refused_three_times = 0
        self._recovered = False  # Whether a refused request has since succeeded.
        self._retry_after: float | None = None  # The longest Retry-After.
        self._refused_at = self._started_at = -inf
        self._last_refused = self._refused_in_a_row = 0
        self._served_in_a_row = inf

    def delay(self, ticket: Ticket, now: float) -> float:
        """Seconds until this call should start. Infinite until another ends."""
        if self._running + 1 > self._window:
            return inf
        # Spread the window's calls over one call's latency, since a burst could hit a rate limit.
        pause = 0.7 * self._latency / self._window
        if self._refused_in_a_row and self._may_recover(ticket, now):
            longest = inf if self._retry_after is None else max(self._retry_after / 2, 0.25)
            backoff = 0.01 * 2 ** min(self._refused_in_a_row, _MAX_DOUBLINGS)
            pause = max(pause, min(backoff, longest))
        # Until load is known to be the cause, retries use up the budget, so give a last retry the
        # best chance. It waits until no other retry is running and fewer calls are running than
        # at the last 429. The first few also wait for a quiet second.
        if ticket.can_wait and ticket.refusals > 1 and not self._recovered:
            if self._retrying or 0 < self._running_at_refusal <= self._running:
                return inf
            if self._retry_after is None and self._served and self._refused_three_times < 2:
                pause = max(pause, _QUIET_SECONDS)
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
        if ticket.started > self._served_start:
            self._served_start = ticket.started
        if self.throttled:
            self._latency += (now - ticket.started - self._latency) / 4
            self._recovered |= ticket.refusals > 0
            if ticket.refusals or ticket.number > self._last_refused:
                self._refused_in_a_row = 0
            self._served_in_a_row += 1
            # Grow the window slowly just after a 429, and faster the longer calls succeed.
            self._window += self._served_in_a_row / 50
            if now - self._refused_at > 2 * _MINUTE:
                self._reset()

    def refused(self, ticket: Ticket, now: float, retry_after: float | None) -> None:
        if now - self._refused_at > 2 * _MINUTE:
            self._reset()
        if not ticket.refusals:
            ticket.first_refused = now
            self._refused_requests += 1
        ticket.refusals += 1
        self._refused_three_times += ticket.refusals == 3
        # Calls that were already running at the last 429 count as part of the same attempt.
        is_new_attempt = ticket.started >= self._refused_at
        # If the newest call was refused, the server accepted the older ones that still run.
        if self.throttled and is_new_attempt and ticket.number == self._calls:
            self._proven_window = max(self._proven_window, self._running)
        # Ignore one 429 after many successes. With no other call running, concurrency is not
        # the cause, so the window is lifted.
        if self._served_in_a_row < 20:
            self._window = max(self._running, self._proven_window) if self._running else inf
        if ticket.number > self._last_refused + 1:
            self._refused_in_a_row = 0
        self._last_refused = max(self._last_refused, ticket.number)
        # If later requests succeeded, this one may be refused for a reason of its own, such as its
        # size. That is no reason to slow the others, unless load is known to be the cause.
        overtaken = self._served_start > ticket.first_refused
        if is_new_attempt and (self._overloaded or not overtaken):
            self._refused_in_a_row += 1
        if retry_after is not None:
            self._retry_after = max(retry_after, self._retry_after or 0)
        self._refused_at, self._running_at_refusal = now, self._running
        self.throttled, self._served_in_a_row = True, 0

    def caused_by_load(self, ticket: Ticket) -> bool:
        """Whether our own load caused this 429, on a server that is otherwise working."""
        # A server with a per-minute quota refuses everything until the minute is over.
        quota_is_spent = (
            self._refused_in_a_row >= _MAX_DOUBLINGS
            and self._retry_after is None
            and ticket.refusals > 2
        )
        return (
            (self._overloaded or quota_is_spent)
            and ticket.refusals < _MAX_REFUSALS
            and (ticket.can_wait or self._served_at > ticket.first_refused)
            and self._may_recover(ticket, ticket.started)
        )

    @property
    def _overloaded(self) -> bool:
        return self._recovered and self._refused_requests >= _REFUSALS_FOR_OVERLOAD

    def _may_recover(self, ticket: Ticket, now: float) -> bool:
        """Whether a call succeeded recently enough that waiting is likely to help."""
        longest = (
            _MINUTE if ticket.can_wait and self._retry_after is None else _SHORT_OUTAGE_SECONDS
        )
        # A few successful calls cannot have used up a minute's quota, so wait less after those.
        return now - self._served_at < min(longest, 2.0 * self._served) + (self._retry_after or 0)
