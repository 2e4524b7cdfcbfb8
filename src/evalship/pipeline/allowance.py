"""The `limits` that a suite sets on a model, kept by one process."""

import threading
import time
from math import inf

from evalship.core.reply import Usage
from evalship.core.request import Request, estimate_tokens
from evalship.core.settings import Limits
from evalship.pipeline.crowding import Ticket
from evalship.pipeline.line import Line

# Timers fire late, so a call may make up this much lost time. The minute is longer to match.
SLACK_SECONDS = 0.02

_CAPS = ("max_tokens", "max_completion_tokens")


class Allowance:
    """Calls are spread evenly over the minute, since servers also count by the second."""

    def __init__(self, limits: Limits) -> None:
        self.concurrency = limits.concurrency or inf
        self.request_seconds = (60 + SLACK_SECONDS) / (limits.requests_per_minute or inf)
        self.token_seconds = (60 + SLACK_SECONDS) / (limits.tokens_per_minute or inf)
        self._line = Line()
        self._lock = threading.Lock()
        self._running = 0
        self._requests_until = self._tokens_until = 0.0  # When the calls so far are paid off.
        self._usual_output = 256.0

    async def acquire(self, request: Request, ticket: Ticket) -> None:
        if self.token_seconds:
            caps = [cap for name in _CAPS if isinstance(cap := request.body.get(name), int)]
            ticket.tokens = estimate_tokens(request.body) + min([round(self._usual_output), *caps])
        await self._line.wait(lambda: self._enter(ticket))

    def release(self, ticket: Ticket, usage: Usage | None, refused: bool) -> float:
        """Free the place. Returns the seconds of allowance used beyond what was set aside."""
        used = 0 if refused else ticket.tokens
        with self._lock:
            self._running -= 1
            if usage is not None:
                used = usage.input_tokens + usage.output_tokens
                self._usual_output += (usage.output_tokens - self._usual_output) / 4
            extra = (used - ticket.tokens) * self.token_seconds
            self._tokens_until += extra
        self._line.ring()
        return extra

    async def _enter(self, ticket: Ticket) -> float:
        if (seconds := self._delay()) <= 0:
            self._take(ticket)
        return seconds

    def _delay(self) -> float:
        if self._running >= self.concurrency:
            return inf
        return max(self._requests_until, self._tokens_until) - time.monotonic()

    def _take(self, ticket: Ticket) -> None:
        since = time.monotonic() - SLACK_SECONDS
        with self._lock:
            self._running += 1
            self._requests_until = max(self._requests_until, since) + self.request_seconds
            self._tokens_until = max(self._tokens_until, since) + ticket.tokens * self.token_seconds
