"""What of a stream may reach the caller, and when."""

import time

from evalship.checks import stream_guard
from evalship.core.reply import Delta, Emit, Reply
from evalship.pipeline.plan import Plan


class Valve:
    """Stands between a provider's events and the caller's `emit`, for one request.

    Until the first word it holds everything back, so that a failed attempt leaves no mark and
    another can take its place. Once `opened`, the request cannot be retried.
    """

    def __init__(self, emit: Emit, plan: Plan, reply: Reply) -> None:
        self.opened = False
        self._emit = emit
        self._plan = plan
        self._reply = reply
        self._guarded = any(guard.enforce for guard in plan.guards)
        self.reset()

    def reset(self) -> None:
        """Begin an attempt."""
        self._held: list[Delta] = []
        self._guard = stream_guard(self._plan.guards) if self._guarded else None

    async def feed(self, delta: Delta) -> None:
        if not self._guarded:
            speaks = delta.text or delta.tool_calls or (delta.reasoning and self._plan.passthrough)
            if self.opened or speaks:
                await self._release(delta)
            else:
                self._held.append(delta)
        elif self._guard is not None and (safe := self._guard.feed(delta.text)):
            await self._release(Delta(safe))

    async def finish(self) -> None:
        """Let out the rest of a reply that passed: all of it, if none has gone yet."""
        if not self._guarded and (self.opened or self._held):
            await self._release(None)
            return
        text = self._guard.rest() if self._guard and self.opened else self._reply.text
        calls = [{**call, "index": index} for index, call in enumerate(self._reply.tool_calls)]
        if text or calls:
            await self._release(Delta(text, calls or None))

    async def _release(self, delta: Delta | None) -> None:
        self.opened = True
        if self._held:
            held, self._held = self._held, []
            for earlier in held:
                await self._emit(earlier)
        if delta is not None:
            if self._reply.first_word is None and (delta.text or delta.tool_calls):
                self._reply.first_word = time.time() - self._reply.started
            await self._emit(delta)
