"""Calling one model, with rate limits, a timeout and retries."""

import asyncio
import time
from collections.abc import Callable
from typing import Any

from evalship.core.errors import CallFailed
from evalship.core.messages import TOKEN_CAPS
from evalship.core.reply import Attempt, Completion, Delta, Emit, Reply, Usage
from evalship.core.request import Request
from evalship.pipeline.breaker import CircuitBreaker
from evalship.pipeline.guards import StreamBuffer
from evalship.pipeline.limiter import limiter_for
from evalship.pipeline.plan import Plan
from evalship.providers import Model
from evalship.wires import ModelMissing, StaleConnection

_STALE_SECONDS = 2.0  # A connection that had closed while idle fails sooner than this.


class ModelCaller:
    """Calls one model. Each call adds an attempt to the reply and updates the reply from it."""

    def __init__(self, model: Model, plan: Plan, alias: str | None = None) -> None:
        self.alias = alias
        self.breaker = CircuitBreaker()
        self._model = model
        self._timeout = plan.timeout
        self._limiter = limiter_for(model, plan.cache, plan.is_shadow)

    async def ask(
        self,
        request: Request,
        reply: Reply,
        buffer: StreamBuffer | None,
        retries: int,
        may_skip: Callable[[], bool] = bool,
    ) -> int:
        """Call until the model answers or retrying is no use. Returns the retries left.

        While its breaker is open and `may_skip()`, the model gets one call as a probe, or none.
        """
        breaker = self.breaker
        if not (breaker.is_open and may_skip()):
            return await self._call(request, reply, buffer, retries, may_skip)
        if not breaker.begin_probe():
            self._skip(reply)
            return retries
        try:
            return await self._call(request, reply, buffer, retries, may_skip)
        finally:
            breaker.end_probe(reply.outcome)

    def _skip(self, reply: Reply) -> None:
        reason = "its last calls all failed"
        attempt = Attempt(self._model.id, self.breaker.outcome, reason, time.time() - reply.started)
        attempt.alias, attempt.skipped, attempt.cost_usd = self.alias, True, 0.0
        reply.attempts.append(attempt)
        copy_to_reply(reply, attempt, None)

    async def _call(
        self,
        request: Request,
        reply: Reply,
        buffer: StreamBuffer | None,
        retries: int,
        may_skip: Callable[[], bool],
    ) -> int:
        model, limiter, tries, ticket = self._model, self._limiter, 0, None
        if not model.ready and not model.missing:
            await model.prepare()
        while True:
            tries += 1
            ticket = await limiter.acquire(request, ticket)
            began = time.time()
            attempt = Attempt(model.id, "cancelled", start=began - reply.started, alias=self.alias)
            reply.attempts.append(attempt)
            copy_to_reply(reply, attempt, None)
            try:
                try:
                    completion = await self._complete(request, buffer, reuse=tries == 1)
                except StaleConnection:
                    if time.time() - began > _STALE_SECONDS:
                        raise
                    # The connection probably closed while idle, so the call is sent again even with
                    # no retries left. It uses one up if it can, since the server may have seen the
                    # first.
                    retries = max(retries - 1, 0)
                    completion = await self._complete(request, buffer, reuse=False)
            except CallFailed as error:
                failure = error
                self._describe_failure(attempt, failure)
                if _lacks_the_model(failure):
                    reply.fallback = True  # So that no later model's reply is cached in its place.
                    if not request.scope.is_live:
                        attempt.outcome = "model_not_found"
                        attempt.reason = f"{model.id} is missing or retired. {failure.reason}"
                copy_to_reply(reply, attempt, None)
            else:
                completion.model, completion.alias = model.id, self.alias
                if not completion.finish_reason and self._reached_cap(request, completion):
                    completion.outcome, completion.finish_reason = "truncated", "length"
                copy_to_attempt(attempt, completion)
                copy_to_reply(reply, attempt, completion)
                return retries
            finally:
                attempt.latency = time.time() - began
                limiter.release(ticket, attempt)
                if attempt.outcome != "rate_limited":
                    self.breaker.record(attempt)
            if (
                not failure.retry
                or attempt.outcome == "model_not_found"
                or (buffer and buffer.opened)
                or (self.breaker.is_open and may_skip())
            ):
                break
            # A 429 caused by our own concurrency is not counted as a retry.
            price = 0 if failure.outcome == "rate_limited" and limiter.caused_by_load(ticket) else 1
            wait = limiter.wait_before_retry(ticket, failure, tries)
            if retries < price or wait is None:
                break
            retries -= price
            await asyncio.sleep(wait)
        # A busy server is not down, so a 429 is an outage only once waiting has not helped.
        if attempt.outcome == "rate_limited":
            self.breaker.record(attempt)
        return retries

    async def _complete(
        self, request: Request, buffer: StreamBuffer | None, reuse: bool
    ) -> Completion:
        if self._model.missing:
            raise CallFailed("auth", self._model.missing)
        if self._parameter(request, "background"):
            # The job would outlive the call, and each retry would start and pay for another.
            reason = (
                '"background" is not supported, since evalship waits for each reply. Remove it.'
            )
            raise CallFailed("bad_request", reason)
        try:
            async with asyncio.timeout(self._timeout) as deadline:
                emit = self._watching(buffer, deadline) if buffer else None
                return await self._model.complete(request, emit, reuse)
        except TimeoutError:
            reason = f"no whole reply within {self._timeout:g} s"
            raise CallFailed("timeout", reason, retry=True, billed=True) from None

    def _parameter(self, request: Request, name: str) -> Any:
        if request.native and name in request.native.body:
            return request.native.body[name]
        return self._model.settings.params.get(name, request.body.get(name))

    def _reached_cap(self, request: Request, completion: Completion) -> bool:
        """Without a finish reason, this is the only sign that a reply was cut off."""
        caps = [self._parameter(request, name) for name in TOKEN_CAPS]
        written = completion.usage.output_tokens if completion.usage else 0
        return any(isinstance(cap, int) and 0 < cap <= written for cap in caps)

    def _watching(self, buffer: StreamBuffer, deadline: asyncio.Timeout) -> Emit:
        """The `emit` for one attempt's stream. Each piece of text extends the deadline."""
        clock = asyncio.get_running_loop().time
        moved = clock()

        async def emit(delta: Delta) -> None:
            nonlocal moved
            await buffer.feed(delta)
            # Keep-alives and empty events do not count, or a dead stream would never end.
            alive = delta.text or delta.tool_calls or delta.reasoning
            # Rescheduling the timer is slow, so it is done once for a burst of events.
            if alive and clock() - moved > self._timeout / 1000 and not deadline.expired():
                moved = clock()
                deadline.reschedule(moved + self._timeout)

        buffer.reset()
        return emit

    def _describe_failure(self, attempt: Attempt, failure: CallFailed) -> None:
        attempt.outcome = failure.outcome
        attempt.reason = failure.reason
        attempt.status = failure.status
        attempt.retry_after = failure.retry_after
        attempt.cost_usd = None if failure.billed else self._model.cost(Usage())


def _lacks_the_model(failure: CallFailed) -> bool:
    # OpenRouter also answers 404 for a model that only lacks a feature, such as images.
    gone = failure.status in (404, 410) and "No endpoints found that" not in failure.reason
    return gone or isinstance(failure, ModelMissing)


def copy_to_attempt(attempt: Attempt, completion: Completion) -> None:
    """Copy a completion's outcome, usage and cost to its attempt."""
    attempt.outcome = completion.outcome
    attempt.finish_reason = completion.finish_reason
    attempt.temperature = completion.temperature
    attempt.usage = completion.usage
    attempt.cost_usd = completion.cost_usd
    attempt.provider_request_id = completion.provider_request_id
    attempt.served_model = completion.served_model
    if completion.outcome != "ok":
        what = {"truncated": "was cut off", "filtered": "was withheld"}.get(completion.outcome)
        attempt.reason = f"the reply {what or 'failed'} (finish reason: {completion.finish_reason})"


def copy_to_reply(reply: Reply, attempt: Attempt, completion: Completion | None) -> None:
    """Copy an attempt's model, outcome and text to the reply."""
    reply.name = attempt.model
    reply.outcome = attempt.outcome
    reply.reason = attempt.reason
    reply.completion = completion
    reply.text = completion.text if completion else ""
    reply.verdicts = []
