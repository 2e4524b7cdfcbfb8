"""A suite in production: its pipeline, its semantic cache, and the judges that sample it."""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any

from msgspec.structs import replace

from evalship.cache import open_cache, redis_for
from evalship.core.reply import Emit, Reply
from evalship.core.request import Request
from evalship.core.settings import CacheSettings, ModelSettings, SemanticSettings, TraceSettings
from evalship.pipeline import Plan, SimilarQuestions, assemble
from evalship.pipeline.rejections import rejections_for
from evalship.suite import Suite


class Service:
    """Serves one suite, for the client and the gateway.

    `send` is `Pipeline.send`. If the suite has sampled judges, it also offers them the reply.
    """

    def __init__(self, served: Suite | Plan) -> None:
        self.suite = served if isinstance(served, Suite) else None
        plan = served.plan() if isinstance(served, Suite) else served
        self.pipeline = assemble(plan, _semantic_cache(plan) if plan.cache.semantic else None)
        self.send: Callable[..., Coroutine[Any, Any, Reply]] = self.pipeline.send
        if self.suite and any(judge.sample for judge in self.suite.settings.judges):
            from evalship.evals.judges.sampling import Sampler

            self._sampler = Sampler(self.suite, self.pipeline)
            self.send = self._send_and_sample
        store = self.pipeline.tracer.store
        if store.is_shared and plan.cache.mode != "off" and not redis_for(plan.cache):
            self.send = rejections_for(store, open_cache(plan.cache), plan.cache.ttl).wrap(
                self.send
            )

    @classmethod
    def passthrough(cls, model: str, trace_url: str | None = None) -> "Service":
        """One model with no prompt or guards, but with the cache, retries and traces."""
        models = {model: ModelSettings(model)}
        trace = TraceSettings(url=trace_url)
        return cls(Plan(name="", models=models, ladder=[model], trace=trace, passthrough=True))

    async def flag(self, *args: Any, **kwargs: Any) -> None:
        """`Pipeline.flag`, which is refused promptly if a shared store is down."""
        await asyncio.to_thread(self.pipeline.tracer.require_store)
        await self.pipeline.flag(*args, **kwargs)

    async def _send_and_sample(
        self, request: Request, emit: Emit | None = None, reply: Reply | None = None
    ) -> Reply:
        reply = await self.pipeline.send(request, emit, reply)
        if reply.outcome == "ok" and request.scope.source == "production":
            if request.scope.step:  # It may hold objects of the app's that cannot be copied.
                request = replace(request, scope=replace(request.scope, step=None))
            self._sampler.offer(request, reply)
        return reply


def _semantic_cache(plan: Plan) -> SimilarQuestions:
    from evalship.semantic.cache import SemanticCache

    settings = plan.cache.semantic
    if not isinstance(settings, SemanticSettings) or settings.verifier is None:
        return SemanticCache(plan.cache, None)
    uncached = CacheSettings(mode="off", url=plan.cache.url)
    verifier = replace(
        plan, version="", ladder=[settings.verifier], routes=[], guards=[], cache=uncached
    )
    return SemanticCache(plan.cache, assemble(verifier).send)
