"""The `limits` that a suite sets on a model, kept by one process or by all that share a Redis."""

import asyncio
import os
import threading
import time
from collections import OrderedDict
from collections.abc import Awaitable, Callable
from contextlib import suppress
from math import inf
from typing import Any

from evalship.cache import PREFIX, RedisConnection, Work
from evalship.core.messages import estimate_tokens, token_cap
from evalship.core.reply import Usage
from evalship.core.request import Request
from evalship.core.runtime import blocked
from evalship.core.settings import Limits
from evalship.pipeline.adaptive_limit import Ticket

_GLANCE_SECONDS = 1.0


# Timers fire late, so a call may make up this much lost time. The minute is longer to match.
_SLACK_SECONDS = 0.02


class WaitQueue:
    """Only the caller at the head looks at the clock, so a long line costs nothing to keep."""

    def __init__(self) -> None:
        self.waiting: OrderedDict[asyncio.Event, asyncio.AbstractEventLoop] = OrderedDict()
        self._lock = threading.RLock()

    async def wait(self, enter: Callable[[], Awaitable[float]]) -> None:
        """Wait for the head of the line, and there until `enter` has no more seconds to wait."""
        loop, bell = asyncio.get_running_loop(), asyncio.Event()
        with self._lock:
            self.waiting[bell] = loop
        try:
            while True:
                bell.clear()
                seconds = await enter() if self._head() is bell else None
                if seconds is not None and seconds <= 0:
                    return
                # No bell rings for a head whose loop is closed under it, so glance now and then.
                timer = loop.call_later(min(seconds or _GLANCE_SECONDS, _GLANCE_SECONDS), bell.set)
                try:
                    await bell.wait()
                finally:
                    timer.cancel()
        finally:
            with self._lock:
                self.waiting.pop(bell, None)
            self.ring()

    def ring(self) -> None:
        """Have the head of the line look again."""
        with self._lock, suppress(RuntimeError):  # Its loop has just closed.
            if bell := self._head():
                self.waiting[bell].call_soon_threadsafe(bell.set)

    def _head(self) -> asyncio.Event | None:
        with self._lock:
            while self.waiting and next(iter(self.waiting.values())).is_closed():
                self.waiting.popitem(last=False)
            # A sync call made inside a loop goes ahead of that loop's calls, which wait for it.
            return next((bell for bell, loop in self.waiting.items() if loop not in blocked), None)


class FixedLimit:
    """Calls are spread evenly over the minute, since servers also count by the second."""

    def __init__(self, limits: Limits) -> None:
        self._concurrency = limits.concurrency or inf
        self._request_seconds = (60 + _SLACK_SECONDS) / (limits.requests_per_minute or inf)
        self._token_seconds = (60 + _SLACK_SECONDS) / (limits.tokens_per_minute or inf)
        self._line = WaitQueue()
        self._lock = threading.Lock()
        self._running: dict[int, asyncio.AbstractEventLoop] = {}  # By the id of a ticket.
        self._requests_until = self._tokens_until = 0.0  # When the calls so far are paid off.
        self._usual_output = 256.0

    async def acquire(self, request: Request, ticket: Ticket) -> None:
        if self._token_seconds:
            usual = round(self._usual_output)
            ticket.tokens = estimate_tokens(request.body) + min(
                usual, token_cap(request.body) or usual
            )
        await self._line.wait(lambda: self._enter(ticket))

    def release(self, ticket: Ticket, usage: Usage | None, refused: bool) -> float:
        """Free the place. Returns the seconds of allowance used beyond what was set aside."""
        used = 0 if refused else ticket.tokens
        with self._lock:
            del self._running[id(ticket)]
            if usage is not None:
                used = usage.input_tokens + usage.output_tokens
                self._usual_output += (usage.output_tokens - self._usual_output) / 4
            extra = (used - ticket.tokens) * self._token_seconds
            self._tokens_until += extra
        self._line.ring()
        return extra

    async def _enter(self, ticket: Ticket) -> float:
        if (seconds := self._delay()) <= 0:
            self._take(ticket)
        return seconds

    def _delay(self) -> float:
        # If a sync call has stopped the loops of all that run, no place would ever come free.
        with self._lock:
            is_full = len(self._running) >= self._concurrency
            if is_full and not blocked.issuperset(self._running.values()):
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


# A replica that is killed stops renewing its leases, so its places come free after this long.
_LEASE_SECONDS = 10
_POLL_SECONDS = 0.02

# The same rule as above, on Redis's clock. It returns the seconds to wait, or 0 once taken.
_TAKE = f"""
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

_RETURN = """
redis.call('ZREM', KEYS[2], ARGV[1])
if redis.call('EXISTS', KEYS[1]) == 1 then
    redis.call('HINCRBYFLOAT', KEYS[1], 'tokens', ARGV[2])
end
"""


class SharedLimit(FixedLimit):
    """While Redis is down, each replica goes on keeping the limits by itself."""

    def __init__(self, limits: Limits, link: RedisConnection, identity: bytes) -> None:
        super().__init__(limits)
        self._link = link
        self._most = limits.concurrency or 0
        name = PREFIX + b"limits:" + identity.hex().encode()
        self._keys = (name + b":pace", name + b":leases")
        self._renewals: dict[bytes, asyncio.TimerHandle] = {}

    async def acquire(self, request: Request, ticket: Ticket) -> None:
        ticket.lease = os.urandom(12)
        try:
            await super().acquire(request, ticket)
        except asyncio.CancelledError:
            self._link.tell(self._script(_RETURN, ticket.lease, 0))
            raise
        self._renew_later(ticket.lease)

    def release(self, ticket: Ticket, usage: Usage | None, refused: bool) -> float:
        extra = super().release(ticket, usage, refused)
        self._renewals.pop(ticket.lease).cancel()
        if returned := self._link.tell(self._script(_RETURN, ticket.lease, extra)):
            returned.add_done_callback(lambda _: self._line.ring())
        return extra

    async def _enter(self, ticket: Ticket) -> float:
        if (seconds := self._delay()) > 0:
            return seconds
        costs = (self._request_seconds, ticket.tokens * self._token_seconds)
        answer = await self._link.ask(self._script(_TAKE, ticket.lease, self._most, *costs))
        if (seconds := float(answer or 0)) <= 0:
            self._take(ticket)
        return seconds

    def _renew_later(self, lease: bytes) -> None:
        def renew() -> None:
            self._link.tell(self._script(_RENEW, lease))
            self._renew_later(lease)

        self._renewals[lease] = asyncio.get_running_loop().call_later(_LEASE_SECONDS / 3, renew)

    def _script(self, script: str, *arguments: Any) -> Work[Any]:
        return lambda redis: redis.eval(script, 2, *self._keys, *arguments)
