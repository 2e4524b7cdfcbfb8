"""The `limits` that a suite sets on a model, enforced per process or, with Redis, across all."""

import asyncio
import os
import threading
import time
from collections import OrderedDict
from collections.abc import Awaitable, Callable
from contextlib import suppress
from math import inf
from typing import Any

from evalship.cache import RedisConnection, Work, redis_key
from evalship.core.messages import estimate_tokens, token_cap
from evalship.core.reply import Usage
from evalship.core.request import Request
from evalship.core.runtime import blocked_loops
from evalship.core.settings import Limits
from evalship.pipeline.adaptive_limit import Ticket

_RECHECK_SECONDS = 1.0

# Timers fire late, so a call may start this much early to catch up. The minute is lengthened by
# the same amount, so that the limit still holds.
_SLACK_SECONDS = 0.02


class WaitQueue:
    """A first-in, first-out queue of waiters, which may be on different event loops.

    Only the first waiter checks whether it may go, so a long queue costs little.
    """

    def __init__(self) -> None:
        self.waiting: OrderedDict[asyncio.Event, asyncio.AbstractEventLoop] = OrderedDict()
        self._lock = threading.RLock()

    async def wait(self, enter: Callable[[], Awaitable[float]]) -> None:
        """Wait to be first, then call `enter` until it succeeds. It returns the seconds to wait."""
        loop, wakeup = asyncio.get_running_loop(), asyncio.Event()
        with self._lock:
            self.waiting[wakeup] = loop
        try:
            while True:
                wakeup.clear()
                seconds = await enter() if self._first() is wakeup else None
                if seconds is not None and seconds <= 0:
                    return
                # If the first waiter's loop is closed, it never notifies the next. So also poll.
                timer = loop.call_later(
                    min(seconds or _RECHECK_SECONDS, _RECHECK_SECONDS), wakeup.set
                )
                try:
                    await wakeup.wait()
                finally:
                    timer.cancel()
        finally:
            with self._lock:
                self.waiting.pop(wakeup, None)
            self.notify()

    def notify(self) -> None:
        """Wake the first waiter, so that it checks again."""
        with self._lock, suppress(RuntimeError):  # Its loop has just closed.
            if wakeup := self._first():
                self.waiting[wakeup].call_soon_threadsafe(wakeup.set)

    def _first(self) -> asyncio.Event | None:
        with self._lock:
            while self.waiting and next(iter(self.waiting.values())).is_closed():
                self.waiting.popitem(last=False)
            # Skip waiters whose loop is blocked by a sync call: they cannot run until it ends.
            return next(
                (wakeup for wakeup, loop in self.waiting.items() if loop not in blocked_loops), None
            )


class FixedLimit:
    """The limits of one process. Calls are evenly spaced, since servers also limit per second."""

    def __init__(self, limits: Limits) -> None:
        self._concurrency = limits.concurrency or inf
        self._request_seconds = (60 + _SLACK_SECONDS) / (limits.requests_per_minute or inf)
        self._token_seconds = (60 + _SLACK_SECONDS) / (limits.tokens_per_minute or inf)
        self._queue = WaitQueue()
        self._lock = threading.Lock()
        self._running: dict[int, asyncio.AbstractEventLoop] = {}  # By the id of a ticket.
        self._requests_until = self._tokens_until = 0.0  # When each rate allows the next call.
        self._mean_output_tokens = 256.0

    async def acquire(self, request: Request, ticket: Ticket) -> None:
        if self._token_seconds:
            usual = round(self._mean_output_tokens)
            ticket.tokens = estimate_tokens(request.body) + min(
                usual, token_cap(request.body) or usual
            )
        await self._queue.wait(lambda: self._enter(ticket))

    def release(self, ticket: Ticket, usage: Usage | None, refused: bool) -> float:
        """Free the slot. Returns the tokens used beyond those reserved, as seconds of the rate."""
        used = 0 if refused else ticket.tokens
        with self._lock:
            del self._running[id(ticket)]
            if usage is not None:
                used = usage.input_tokens + usage.output_tokens
                self._mean_output_tokens += (usage.output_tokens - self._mean_output_tokens) / 4
            extra = (used - ticket.tokens) * self._token_seconds
            self._tokens_until += extra
        self._queue.notify()
        return extra

    async def _enter(self, ticket: Ticket) -> float:
        if (seconds := self._delay()) <= 0:
            self._take(ticket)
        return seconds

    def _delay(self) -> float:
        # If every running call is on a blocked loop, no slot can come free, so exceed the limit.
        with self._lock:
            is_full = len(self._running) >= self._concurrency
            if is_full and not blocked_loops.issuperset(self._running.values()):
                return inf
        return max(self._requests_until, self._tokens_until) - time.monotonic()

    def _take(self, ticket: Ticket) -> None:
        since = time.monotonic() - _SLACK_SECONDS
        with self._lock:
            self._running[id(ticket)] = asyncio.get_running_loop()
            self._requests_until = max(self._requests_until, since) + self._request_seconds
            self._tokens_until = (
                max(self._tokens_until, since) + ticket.tokens * self._token_seconds
            )


# A replica that is killed stops renewing its leases, so its slots come free after this long.
_LEASE_SECONDS = 10
_POLL_SECONDS = 0.02

# FixedLimit's rule in Lua, on Redis's clock. Returns the seconds to wait, or 0 if it took a slot.
_ACQUIRE = f"""
local time = redis.call('TIME')
local now = time[1] + time[2] / 1e6
local lease, most, request_cost, token_cost = ARGV[1], tonumber(ARGV[2]), ARGV[3], ARGV[4]
redis.call('ZREMRANGEBYSCORE', KEYS[2], 0, now)
if redis.call('ZSCORE', KEYS[2], lease) then return '0' end
if most > 0 and redis.call('ZCARD', KEYS[2]) >= most then return '{_POLL_SECONDS}' end
local paid = redis.call('HMGET', KEYS[1], 'requests', 'tokens')
local requests = math.max(tonumber(paid[1]) or 0, now - {_SLACK_SECONDS})
local tokens = math.max(tonumber(paid[2]) or 0, now - {_SLACK_SECONDS})
if math.max(requests, tokens) > now then return tostring(math.max(requests, tokens) - now) end
redis.call('HSET', KEYS[1], 'requests', requests + request_cost, 'tokens', tokens + token_cost)
redis.call('EXPIRE', KEYS[1], math.ceil(request_cost + token_cost) + 600)
redis.call('ZADD', KEYS[2], now + {_LEASE_SECONDS}, lease)
redis.call('EXPIRE', KEYS[2], {_LEASE_SECONDS})
return '0'
"""

_RENEW = f"""
local time = redis.call('TIME')
redis.call('ZADD', KEYS[2], 'XX', time[1] + {_LEASE_SECONDS}, ARGV[1])
redis.call('EXPIRE', KEYS[2], {_LEASE_SECONDS})
"""

_RELEASE = """
redis.call('ZREM', KEYS[2], ARGV[1])
if redis.call('EXISTS', KEYS[1]) == 1 then
    redis.call('HINCRBYFLOAT', KEYS[1], 'tokens', ARGV[2])
end
"""


class SharedLimit(FixedLimit):
    """The limits of all replicas, through Redis. While it is down, each enforces them alone."""

    def __init__(self, limits: Limits, redis: RedisConnection, identity: bytes) -> None:
        super().__init__(limits)
        self._redis = redis
        self._slots = limits.concurrency or 0
        name = redis_key(b"limits:", identity)
        self._keys = (name + b":pace", name + b":leases")
        self._renewals: dict[bytes, asyncio.TimerHandle] = {}

    async def acquire(self, request: Request, ticket: Ticket) -> None:
        ticket.lease = os.urandom(12)
        try:
            await super().acquire(request, ticket)
        except asyncio.CancelledError:
            self._redis.write_later(self._script(_RELEASE, ticket.lease, 0))
            raise
        self._renew_later(ticket.lease)

    def release(self, ticket: Ticket, usage: Usage | None, refused: bool) -> float:
        extra = super().release(ticket, usage, refused)
        self._renewals.pop(ticket.lease).cancel()
        if released := self._redis.write_later(self._script(_RELEASE, ticket.lease, extra)):
            released.add_done_callback(lambda _: self._queue.notify())
        return extra

    async def _enter(self, ticket: Ticket) -> float:
        if (seconds := self._delay()) > 0:
            return seconds
        costs = (self._request_seconds, ticket.tokens * self._token_seconds)
        answer = await self._redis.read(self._script(_ACQUIRE, ticket.lease, self._slots, *costs))
        if (seconds := float(answer or 0)) <= 0:
            self._take(ticket)
        return seconds

    def _renew_later(self, lease: bytes) -> None:
        def renew() -> None:
            self._redis.write_later(self._script(_RENEW, lease))
            self._renew_later(lease)

        self._renewals[lease] = asyncio.get_running_loop().call_later(_LEASE_SECONDS / 3, renew)

    def _script(self, script: str, *arguments: Any) -> Work[Any]:
        return lambda redis: redis.eval(script, 2, *self._keys, *arguments)
