"""When a call may start: within the suite's `limits`, and no faster than the server will take."""

import asyncio
import random
import threading
import weakref
from time import monotonic

from evalship.cache import RedisConnection, redis_for
from evalship.core.errors import CallFailed
from evalship.core.reply import Attempt
from evalship.core.request import Request
from evalship.core.runtime import in_child, reset_in_child
from evalship.core.settings import CacheSettings, Limits
from evalship.pipeline.adaptive_limit import AdaptiveLimit, Ticket
from evalship.pipeline.fixed_limit import FixedLimit, SharedLimit, WaitQueue
from evalship.providers import Model

_LONGEST_RETRY_AFTER = 120.0
_LONGEST_BACK_OFF = 8.0
_LONGEST_HOLD = 30.0  # Of a retry that a user is waiting for.


class Limiter:
    """Safe across event loops and threads."""

    def __init__(self, identity: bytes, limits: Limits, link: RedisConnection | None) -> None:
        self._identity = identity
        self._limits = limits
        self._link = link
        self._reset()
        reset_in_child(self)

    def _reset(self) -> None:
        # A parent's calls never end in a child, so their places would be lost for good.
        self._lock = threading.Lock()
        self._crowding = AdaptiveLimit()
        self._line = WaitQueue()
        self._allowance: FixedLimit | None = None
        if self._link and self._limits != Limits():
            self._allowance = SharedLimit(self._limits, self._link, self._identity)
        elif self._limits != Limits():
            self._allowance = FixedLimit(self._limits)

    async def acquire(self, request: Request, ticket: Ticket | None = None) -> Ticket:
        """Wait for a call's turn. A retry passes the ticket of the call before."""
        if ticket is None:
            ticket = Ticket(request.scope.source != "production")
        # A user's first call is never held back on a guess: it may be served, or fall back.
        if self._crowding.wary and (ticket.patient or ticket.refusals):
            await self._hold_back(ticket)
        else:
            with self._lock:
                self._crowding.start(ticket, monotonic())
        if self._allowance is not None:
            try:
                await self._allowance.acquire(request, ticket)
            except BaseException:
                with self._lock:
                    self._crowding.end(ticket)
                self._line.ring()
                raise
            ticket.started = monotonic()
        return ticket

    def release(self, ticket: Ticket, attempt: Attempt) -> None:
        """End a call, however it went."""
        refused = attempt.outcome == "rate_limited"
        with self._lock:
            self._crowding.end(ticket)
            if refused:
                self._crowding.refused(ticket, monotonic(), attempt.retry_after)
            elif attempt.finish_reason is not None or attempt.outcome == "ok":
                self._crowding.served(ticket, monotonic())
        if self._line.waiting:
            self._line.ring()
        if self._allowance is not None:
            self._allowance.release(ticket, attempt.usage, refused)

    def crowded(self, ticket: Ticket) -> bool:
        """After a 429: whether our own load caused it, so that a retry should cost nothing."""
        return self._crowding.crowded(ticket)

    def wait_before_retry(self, ticket: Ticket, failure: CallFailed, tries: int) -> float | None:
        """Seconds to wait after `tries` failures, or None if the server asks for too long."""
        doubled = 2.0 ** min(max(tries, ticket.refusals, 1) - 1, 8)
        if failure.retry_after is None:
            return min(0.5 * doubled, _LONGEST_BACK_OFF) * random.uniform(0.75, 1)
        if failure.retry_after > _LONGEST_RETRY_AFTER:
            return None
        # A little longer than asked, so that those refused together do not return together.
        return max(failure.retry_after, 0) + random.uniform(0.005, 0.01) * doubled

    async def _hold_back(self, ticket: Ticket) -> None:
        async def enter() -> float:
            with self._lock:
                now = monotonic()
                if (seconds := self._crowding.delay(ticket, now)) <= 0:
                    self._crowding.start(ticket, now)
            return seconds

        try:
            async with asyncio.timeout(None if ticket.patient else _LONGEST_HOLD):
                await self._line.wait(enter)
        except TimeoutError:
            with self._lock:
                self._crowding.start(ticket, monotonic())


_limiters: weakref.WeakValueDictionary[object, Limiter] = weakref.WeakValueDictionary()
_making = threading.Lock()


def limiter_for(model: Model, cache: CacheSettings) -> Limiter:
    """The limiter that all users of this model, endpoint, key and `limits` share."""
    limits = model.limits or Limits()
    # A model in this process uses this machine's cores, which no replica shares.
    link = None if model.id.startswith("local:") else redis_for(cache)
    with _making:
        made = Limiter(model.identity, limits, link)
        return _limiters.setdefault((model.identity, repr(limits), link), made)


@in_child
def _unlock() -> None:
    global _making
    _making = threading.Lock()
