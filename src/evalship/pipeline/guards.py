"""Running a suite's guards on a reply, and holding its stream back until they allow it."""

import time

from evalship.checks import grade, relabel, stream_guard, with_wrapping
from evalship.core.messages import indexed_calls
from evalship.core.outcomes import OUTCOMES
from evalship.core.reasoning import ReasoningSplitter
from evalship.core.reply import Delta, Emit, Reply
from evalship.core.request import Request
from evalship.core.transcript import Transcript
from evalship.pipeline.plan import Plan


async def guard(plan: Plan, request: Request, reply: Reply) -> None:
    """Give the reply its verdicts, and the outcome of the first enforced guard that it fails."""
    transcript = Transcript.of_reply(request, reply)
    finished = reply.outcome
    reply.outcome = "cancelled"  # In case the request ends while a slow guard runs.
    verdicts = await grade(plan.guards, transcript, plan.timeout)
    reply.verdicts = with_wrapping(plan.guards, transcript, verdicts)
    reply.outcome = finished
    for at, verdict in enumerate(reply.verdicts):
        if verdict.passed:
            continue
        if verdict.outcome == "no_steps":  # A request has no state: the guard is at fault.
            verdict.outcome = "crashed"
        blocks = plan.guards[at].enforce
        if blocks and OUTCOMES.index(verdict.outcome) < OUTCOMES.index(reply.outcome):
            reply.outcome = reply.attempts[-1].outcome = verdict.outcome
            reply.reason = reply.attempts[-1].reason = f"{verdict.name}: {verdict.reason}"
    if reply.outcome == "ok":
        reply.text = relabel(plan.guards, reply.text)
        # Guards read the first choice, and the gateway would pass on a body that has them all.
        completion = reply.completion
        if completion and completion.wire == "chat" and completion.raw.count(b'"message"') > 1:
            completion.raw = b""


class StreamBuffer:
    """Holds a stream back from the caller until the guards allow it.

    Nothing is sent before the first word, so a failed attempt can still be retried unseen. Once
    `opened`, the request cannot be retried. Reasoning at the start of the stream is dropped, unless
    the reply only passes through the gateway.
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
        self._splitter = None if self._plan.passthrough else ReasoningSplitter()
        self._rewriting = False  # True once reasoning is found: raw events are then not sent on.

    async def feed(self, delta: Delta) -> None:
        if splitter := self._splitter:
            answer = splitter.feed(delta.text)[1] if delta.answer is None else delta.answer
            if not self._rewriting and (splitter.tagged or delta.answer is not None):
                self._rewriting, self._held = True, []
            if self._rewriting or self._guarded:
                if not (answer or delta.tool_calls):
                    return
                delta = Delta(answer, delta.tool_calls)
            elif answer or delta.tool_calls:
                self._splitter = None  # The reply did not start with a reasoning tag.
            else:  # The text so far may be the start of a tag.
                self._held.append(delta)
                return
        if not self._guarded:
            speaks = delta.text or delta.tool_calls or (delta.reasoning and self._plan.passthrough)
            if self.opened or speaks:
                await self._release(delta)
            else:
                self._held.append(delta)
        elif self._guard is not None and (safe := self._guard.feed(delta.text)):
            await self._release(Delta(safe))

    async def finish(self) -> None:
        """Send the part of a passing reply that is still held back, which may be all of it."""
        if self._splitter and self.opened and (last := self._splitter.finish()[1]):
            await self.feed(Delta(last, answer=last))
        if not self._guarded and (self.opened or self._held):
            await self._release(None)
            return
        text = self._reply.text
        if self._guard and self.opened:
            rest = self._guard.rest()
            # Reasoning with no opening tag streams as text, and only the answer has passed.
            if len(rest) <= len(text) or await self._is_allowed(rest):
                text = rest
        calls = indexed_calls(self._reply.tool_calls)
        if text or calls:
            await self._release(Delta(text, calls or None))

    async def _is_allowed(self, text: str) -> bool:
        enforced = [guard for guard in self._plan.guards if guard.enforce]
        verdicts = await grade(enforced, Transcript(text, steps=[self._reply]), self._plan.timeout)
        return all(verdict.passed for verdict in verdicts)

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
