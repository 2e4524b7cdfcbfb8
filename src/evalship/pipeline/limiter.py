"""Rate limiting for one model: the suite's fixed `limits`, plus an adaptive limit after 429s."""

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

_MAX_RETRY_AFTER = 120.0
_MAX_BACKOFF = 8.0
_MAX_THROTTLE_SECONDS = 30.0  # The longest that the adaptive limit delays a user's retry.


class Limiter:
    """Call `acquire` before each call and `release` after it, from any loop or thread."""

    def __init__(self, identity: bytes, limits: Limits, redis: RedisConnection | None) -> None:
        self._identity = identity
        self._limits = limits
        self._redis = redis
        self._reset()
        reset_in_child(self)

    def _reset(self) -> None:
        # A forked child starts afresh, since its parent's calls would never release their slots.
        self._lock = threading.Lock()
        self._adaptive = AdaptiveLimit()
        self._queue = WaitQueue()
        self._fixed: FixedLimit | None = None
        if self._redis and self._limits != Limits():
            self._fixed = SharedLimit(self._limits, self._redis, self._identity)
        elif self._limits != Limits():
            self._fixed = FixedLimit(self._limits)

    async def acquire(self, request: Request, ticket: Ticket | None = None) -> Ticket:
        """Wait for a call's turn. A retry passes the ticket of the call before."""
        if ticket is None:
            ticket = Ticket(request.scope.source != "production")
        # The adaptive limit is only an estimate, so it never delays a user's first attempt.
        if self._adaptive.throttled and (ticket.can_wait or ticket.refusals):
            await self._throttle(ticket)
        else:
            with self._lock:
                self._adaptive.start(ticket, monotonic())
        if self._fixed is not None:
            try:
                await self._fixed.acquire(request, ticket)
            except BaseException:
                with self._lock:
                    self._adaptive.end(ticket)
                self._queue.notify()
                raise
            ticket.started = monotonic()
        return ticket

    def release(self, ticket: Ticket, attempt: Attempt) -> None:
        """Record the end of a call, whether it succeeded or not."""
        refused = attempt.outcome == "rate_limited"
        with self._lock:
            self._adaptive.end(ticket)
            if refused:
                self._adaptive.refused(ticket, monotonic(), attempt.retry_after)
            elif attempt.finish_reason is not None or attempt.outcome == "ok":
                self._adaptive.served(ticket, monotonic())
        if self._queue.waiting:
            self._queue.notify()
        if self._fixed is not None:
            self._fixed.release(ticket, attempt.usage, refused)

    def caused_by_load(self, ticket: Ticket) -> bool:
        """Whether our own load caused a 429. If so, its retry does not count against `retries`."""
        return self._adaptive.caused_by_load(ticket)

    def wait_before_retry(self, ticket: Ticket, failure: CallFailed, tries: int) -> float | None:
        """Seconds to wait after `tries` failures, or None if the server asks for too long."""
        doubled = 2.0 ** min(max(tries, ticket.refusals, 1) - 1, 8)
        if failure.retry_after is None:
            return min(0.5 * doubled, _MAX_BACKOFF) * random.uniform(0.75, 1)
        if failure.retry_after > _MAX_RETRY_AFTER:
            return None
        # Add jitter, so that calls that were refused together do not all retry together.
        return max(failure.retry_after, 0) + random.uniform(0.005, 0.01) * doubled

    async def _throttle(self, ticket: Ticket) -> None:
        async def enter() -> float:
            with self._lock:
                now = monotonic()
                if (seconds := self._adaptive.delay(ticket, now)) <= 0:
                    self._adaptive.start(ticket, now)
            return seconds

        try:
            async with asyncio.timeout(None if ticket.can_wait else _MAX_THROTTLE_SECONDS):
                await self._queue.wait(enter)
        except TimeoutError:
            with self._lock:
                self._adaptive.start(ticket, monotonic())


_limiters: weakref.WeakValueDictionary[object, Limiter] = weakref.WeakValueDictionary()
_limiters_lock = threading.Lock()


def limiter_for(model: Model, cache: CacheSettings, is_shadow: bool = False) -> Limiter:
    """The limiter that all users of this model, endpoint, key and `limits` share."""
    limits = model.limits or Limits()
    # A local model runs on this machine, so its limits are not shared with other replicas.
    redis = None if model.id.startswith("local:") else redis_for(cache)
    identity = model.identity + b"shadow" * is_shadow  # No user may wait for a shadow.
    with _limiters_lock:
        made = Limiter(identity, limits, redis)
        return _limiters.setdefault((identity, repr(limits), redis), made)


@in_child
def _replace_lock() -> None:
    # Another thread may have held it at the moment of the fork.
    global _limiters_lock
    _limiters_lock = threading.Lock()
