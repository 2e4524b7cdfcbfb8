"""What a pipeline remembers: which requests may use the cache, and what goes into it."""

from collections.abc import Awaitable, Callable

from msgspec.structs import replace

from evalship.cache import open_cache, request_key
from evalship.core.reply import Attempt, Completion, Reply, total_cost
from evalship.core.request import Request
from evalship.pipeline.calls import describe, settle
from evalship.pipeline.guards import guard
from evalship.pipeline.plan import Plan
from evalship.pipeline.routes import Ladder


class Memory:
    def __init__(self, plan: Plan, verify: Callable[[Request], Awaitable[Reply]] | None) -> None:
        self.cache = open_cache(plan.cache)
        self._plan = plan
        self.semantic = None
        if plan.cache.semantic:
            from evalship.pipeline.semantic.cache import SemanticCache

            self.semantic = SemanticCache(plan.cache, verify)

    def key(self, ladder: Ladder, request: Request) -> bytes | None:
        """The request's cache key, or None if the cache must not see it."""
        mode = self._plan.cache.mode
        if request.fresh or mode == "off" or (mode == "auto" and not ladder.is_cold(request)):
            return None
        return request_key(ladder.identity, request)

    async def recall(self, key: bytes, ladder: Ladder, request: Request, reply: Reply) -> bool:
        """Settle the reply on an earlier one, if there is one that still passes the guards."""
        completion, matched = await self.cache.get(key, self._plan.cache.ttl), None
        semantic = self.semantic if completion is None and request.source == "production" else None
        if semantic and (found := await semantic.find(ladder.identity, request)):
            key, matched = found
            completion = await self.cache.get(key, self._plan.cache.ttl)
        if completion is not None:
            await self.replay(completion, request, reply)
            if reply.outcome == "ok":
                reply.cache = "hit" if matched is None else "semantic"
                reply.cache_key, reply.matched = key, matched
                return True
            reply.attempts.clear()
        return False

    async def replay(self, completion: Completion, request: Request, reply: Reply) -> None:
        """Settle the reply on a completion that another request paid for."""
        attempt = Attempt(completion.model, "ok", cached=True)
        describe(attempt, completion)
        attempt.usage = None
        attempt.cost_usd = None if completion.cost_usd is None else 0.0
        reply.attempts.append(attempt)
        settle(reply, attempt, completion)
        if self._plan.guards:
            await guard(self._plan, request, reply)

    def keep(self, key: bytes, ladder: Ladder, request: Request, reply: Reply) -> None:
        # A stand-in for a model that was down should not go on answering once it is back.
        if reply.outcome != "ok" or reply.completion is None or reply.fallback:
            return
        self.cache.put(key, with_whole_cost(reply), self._plan.cache.ttl)
        if self.semantic and request.source == "production":
            self.semantic.add(ladder.identity, request, key)


def with_whole_cost(reply: Reply) -> Completion:
    """The reply's completion, at the cost of all the models that answered on the way to it."""
    assert reply.completion is not None
    costs = (attempt.cost_usd for attempt in reply.attempts if attempt.finish_reason is not None)
    return replace(reply.completion, cost_usd=total_cost(costs))
