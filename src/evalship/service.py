"""A suite in production: its pipeline, its semantic cache, its sampled judges and its candidate."""

import asyncio
from collections.abc import Callable, Coroutine
from functools import partial
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from evalship.cache import open_cache, redis_for
from evalship.core.reply import Emit, Reply
from evalship.core.request import Request
from evalship.core.settings import CacheSettings, ModelSettings, SemanticSettings, TraceSettings
from evalship.pipeline import Pipeline, Plan, SimilarQuestions, assemble, rejections_for
from evalship.suite import Suite
from evalship.tracing import Tracer

if TYPE_CHECKING:
    from evalship.evals.judges.sampling import JudgeSampler
    from evalship.rollout.candidate import Candidate


class Service:
    """Serves one suite, for the client and the gateway.

    `send` is `Pipeline.send`. It also offers the reply to any sampled judges, and sends the
    `candidate` the requests that `candidate.assign` gave it. `admit` and `tell` are passed on to
    `Candidate`.
    """

    def __init__(
        self,
        served: Suite | Plan,
        admit: Callable[[Suite], None] | None = None,
        tell: Callable[[str], None] | None = None,
    ) -> None:
        self.suite = suite = served if isinstance(served, Suite) else None
        plan = served.plan() if isinstance(served, Suite) else served
        self.pipeline = _assemble(plan)
        self.send: Callable[..., Coroutine[Any, Any, Reply]] = self.pipeline.send
        self._sampler: JudgeSampler | None = None
        self.candidate: Candidate | None = None
        if suite and any(judge.sample for judge in suite.settings.judges):
            from evalship.evals.judges import sampling

            self._sampler, self.send = sampling.JudgeSampler(suite), self._send
        tracer = self.pipeline.tracer
        if suite and suite.settings.candidate:
            from evalship.rollout import candidate, shadow

            with_tracer = partial(_assemble, tracer=tracer)
            self.candidate = candidate.Candidate(suite, self.pipeline, with_tracer, admit, tell)
            self._start_shadow, self.send = partial(shadow.start_shadow, self.candidate), self._send
        may_cache = plan.cache.mode != "off" or self.candidate
        if tracer.store.is_shared and may_cache and not redis_for(plan.cache):
            rejections = rejections_for(tracer.store, open_cache(plan.cache), plan.cache.ttl)
            self.send = rejections.wrap(self.send)

    @classmethod
    def passthrough(cls, model: str, trace_url: str | None = None) -> "Service":
        """One model with no prompt or guards, but with the cache, retries and traces."""
        models = {model: ModelSettings(model)}
        trace = TraceSettings(url=trace_url)
        return cls(Plan(name="", models=models, ladder=[model], trace=trace, passthrough=True))

    async def flag(self, request_id: str, note: str = "", good: bool = False) -> None:
        """`Pipeline.flag`, which is refused promptly if a shared store is down."""
        await asyncio.to_thread(self.pipeline.tracer.require_store)
        await self.pipeline.flag(request_id, note, good)

    async def prepare(self) -> None:
        await self.pipeline.prepare()
        if self.candidate:
            await self.candidate.prepare()

    def answering(self, request: Request) -> tuple[Pipeline, Request]:
        """The side whose reply the caller gets, and the request in its prompt."""
        split = self.candidate.split if self.candidate else None
        if request.for_candidate and split and not split.trial.shadow:
            return split.pipeline, request.for_candidate
        return self.pipeline, request

    async def _send(
        self, request: Request, emit: Emit | None = None, reply: Reply | None = None
    ) -> Reply:
        if request.for_candidate and self.candidate and not self.candidate.settings.shadow:
            await self.candidate.prepare()
            if not self.candidate.split:
                request.assignment = request.for_candidate = None
        pipeline, request = self.answering(request)
        reply = await pipeline.send(request, emit, reply)
        if request.scope.source != "production":
            return reply
        judge = None
        # One draw is for a request and its shadow, so that the same judges see both.
        if (sampler := self._sampler) and (names := sampler.draw()):
            judge = partial(sampler.judge, names)
            if reply.outcome == "ok":
                sampler.start(names, pipeline, request, reply)
        if request.for_candidate:
            self._start_shadow(request.for_candidate, reply, judge)
        return reply


def _assemble(plan: Plan, tracer: Tracer | None = None) -> Pipeline:
    return assemble(plan, _semantic_cache(plan, tracer) if plan.cache.semantic else None, tracer)


def _semantic_cache(plan: Plan, tracer: Tracer | None) -> SimilarQuestions:
    from evalship.semantic.cache import SemanticCache

    settings = plan.cache.semantic
    if not isinstance(settings, SemanticSettings) or settings.verifier is None:
        return SemanticCache(plan.cache, None)
    uncached = CacheSettings(mode="off", url=plan.cache.url)
    verifier = replace(
        plan, version="", ladder=[settings.verifier], routes=[], guards=[], cache=uncached
    )
    return SemanticCache(plan.cache, assemble(verifier, None, tracer).send)
