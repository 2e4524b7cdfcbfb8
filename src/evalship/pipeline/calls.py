"""Calling one model, with rate limits, a timeout and retries."""

import asyncio
import time
from collections.abc import Sequence
from typing import Any

from evalship.core.errors import CallFailed
from evalship.core.messages import TOKEN_CAPS
from evalship.core.outcomes import Outcome
from evalship.core.reply import Attempt, Completion, Delta, Emit, Reply, Usage
from evalship.core.request import Request
from evalship.pipeline.breaker import CircuitBreaker
from evalship.pipeline.deadline import Deadline
from evalship.pipeline.guards import StreamBuffer
from evalship.pipeline.lease import Lease
from evalship.pipeline.limiter import limiter_for
from evalship.pipeline.plan import Plan
from evalship.providers import Model
from evalship.wires import ModelMissing, StaleConnection

_STALE_SECONDS = 2.0  # A connection that had closed while idle fails sooner than this.
_SKIPPED = "its last calls all failed"


class ModelCaller:
    """Calls one model. Each call adds an attempt to the reply and updates the reply from it."""

    def __init__(self, model: Model, plan: Plan, alias: str | None = None) -> None:
        self._alias = alias
        self._breaker = CircuitBreaker()
        self._model = model
        self._lease = Lease()
        self._timeout = plan.timeout
        self._limiter = limiter_for(model, plan.cache, plan.is_shadow)

    async def ask(
        self,
        request: Request,
        reply: Reply,
        buffer: StreamBuffer | None,
        retries: int,
        later: "Sequence[ModelCaller]" = (),
    ) -> int:
        """Call until the model answers or retrying is no use. Returns the retries left.

        `later` is the rest of the ladder. If one of those can take over while this model's breaker
        is open, the model gets one call as a probe, or none.
        """
        model, limiter, breaker = self._model, self._limiter, self._breaker
        is_probe = breaker.is_open and self._may_skip(request, later)
        if is_probe and not breaker.begin_probe():
            skip = self._add_attempt(reply, breaker.outcome, _SKIPPED, time.time())
            skip.skipped, skip.cost_usd = True, 0.0
            return retries
        tries, ticket = 0, None
        try:
            if not model.ready and not model.missing:
                await model.prepare()
            while True:
                tries += 1
                ticket = await limiter.acquire(request, ticket)
                began = time.time()
                attempt = self._add_attempt(reply, "cancelled", "", began)
                try:
                    try:
                        completion = await self._complete(request, buffer, tries == 1)
                    except StaleConnection:
                        if time.time() - began > _STALE_SECONDS:
                            raise
                        # The connection probably closed while idle, so the call is sent again even
                        # with no retries left. It uses one up if it can, since the server may have
                        # seen the first.
                        retries = max(retries - 1, 0)
                        completion = await self._complete(request, buffer, False)
                except CallFailed as error:
                    failure = error
                    self._note_failure(request, reply, failure)
                else:
                    self._note_completion(request, reply, completion)
                    return retries
                finally:
                    attempt.latency = time.time() - began
                    limiter.release(ticket, attempt)
                    if attempt.outcome != "rate_limited":
                        breaker.record(attempt)
                if (
                    not failure.retry
                    or attempt.outcome == "model_not_found"
                    or (buffer and buffer.opened)
                    or (breaker.is_open and self._may_skip(request, later))
                ):
                    break
                # A 429 caused by our own concurrency is not counted as a retry.
                is_free = failure.outcome == "rate_limited" and limiter.caused_by_load(ticket)
                wait = limiter.wait_before_retry(ticket, failure, tries)
                if not (retries or is_free) or wait is None:
                    break
                retries -= not is_free
                await asyncio.sleep(wait)
            # A busy server is not down, so a 429 is an outage only once waiting has not helped.
            if attempt.outcome == "rate_limited":
                breaker.record(attempt)
            return retries
        finally:
            if is_probe:
                breaker.end_probe(reply.outcome)

    def _may_skip(self, request: Request, later: "Sequence[ModelCaller]") -> bool:
        """Whether this is production, and a later model of the ladder is not failing too."""
        # An eval must measure the model that it names. The lease stands for a gate whose scope
        # does not reach this request.
        if not request.scope.is_live or self._lease.is_held():
            return False
        return not all(other._breaker.is_open for other in later)

    def _add_attempt(self, reply: Reply, outcome: Outcome, reason: str, began: float) -> Attempt:
        attempt = Attempt(self._model.id, outcome, reason, began - reply.started)
        attempt.alias = self._alias
        reply.attempts.append(attempt)
        copy_to_reply(reply, attempt, None)
        return attempt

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
            with Deadline.after(self._timeout) as deadline:
                emit = _watching(buffer, deadline) if buffer else None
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

    def _note_completion(self, request: Request, reply: Reply, completion: Completion) -> None:
        completion.model, completion.alias = self._model.id, self._alias
        if not completion.finish_reason and self._reached_cap(request, completion):
            completion.outcome, completion.finish_reason = "truncated", "length"
        copy_to_attempt(reply.attempts[-1], completion)
        copy_to_reply(reply, reply.attempts[-1], completion)

    def _note_failure(self, request: Request, reply: Reply, failure: CallFailed) -> None:
        attempt = reply.attempts[-1]
        attempt.outcome = failure.outcome
        attempt.reason = failure.reason
        attempt.status = failure.status
        attempt.retry_after = failure.retry_after
        attempt.cost_usd = None if failure.billed else self._model.cost(Usage())
        if _lacks_the_model(failure):
            reply.fallback = True  # So that no later model's reply is cached in its place.
            if not request.scope.is_live:
                attempt.outcome = "model_not_found"
                attempt.reason = f"{self._model.id} is missing or retired. {failure.reason}"
        copy_to_reply(reply, attempt, None)


def _watching(buffer: StreamBuffer, deadline: Deadline) -> Emit:
    """The `emit` for one attempt's stream. Each piece of text extends the deadline."""

    async def emit(delta: Delta) -> None:
        await buffer.feed(delta)
        # Keep-alives and empty events do not count, or a dead stream would never end.
        if delta.text or delta.tool_calls or delta.reasoning:
            deadline.extend()

    buffer.reset()
    return emit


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
