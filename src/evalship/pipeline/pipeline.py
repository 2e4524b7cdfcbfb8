"""`Pipeline.send`, which every request to a model goes through."""

import asyncio
import time
from collections.abc import Mapping, MutableSequence

from msgspec.structs import replace

from evalship.cache import open_cache
from evalship.core.errors import CannotMeasure
from evalship.core.outcomes import UNANSWERED
from evalship.core.reply import Emit, Reply
from evalship.core.request import Chunk, Request
from evalship.core.scope import enter_scope, leave_scope
from evalship.core.steps import Step, new_id
from evalship.pipeline.caching import CachePolicy, SimilarQuestions, singleflight, with_whole_cost
from evalship.pipeline.calls import ModelCaller, copy_to_reply
from evalship.pipeline.guards import StreamBuffer, guard
from evalship.pipeline.lease import Lease
from evalship.pipeline.plan import Plan
from evalship.pipeline.routes import Ladder, Router, RouteTimeout
from evalship.providers import Model, connect
from evalship.tracing import Tracer
from evalship.wires import blames_the_input

_production_requests = 0


class Pipeline:
    def __init__(
        self, plan: Plan, models: Mapping[str, Model], cache: CachePolicy, tracer: Tracer
    ) -> None:
        self.plan = plan
        self.models = models
        self.tracer = tracer
        self.router = Router(plan, models)
        self._cache = cache
        callers = {
            model: ModelCaller(model, plan, plan.alias(name)) for name, model in models.items()
        }
        self._callers = {
            ladder: _with_later([callers[model] for model in ladder.models])
            for ladder in self.router.ladders
        }
        self._lease = Lease()

    async def send(
        self, request: Request, emit: Emit | None = None, reply: Reply | None = None
    ) -> Reply:
        """Route, try the cache, ask the models, and trace.

        A failed call does not raise: the reply's outcome is not `ok`. To stream, pass `emit`. To
        read the reply while it streams, also pass a `Reply.begin()`, which is filled in place.
        """
        reply = reply or Reply.begin()
        reply.version = self.plan.version
        self._join_scope(request, reply)
        buffer = StreamBuffer(emit, self.plan, reply) if emit else None
        receipt = None
        # Only a guard's own requests and an eval look at the present step.
        is_watched = self.plan.guards or request.scope.source != "production"
        token = enter_scope(replace(request.scope, step=reply)) if is_watched else None
        try:
            if self.tracer.is_behind:
                await self.tracer.catch_up()
            ladder = self.router.choose(request)
            reply.route = ladder.route
            key = None if request.scope.fresh else self._cache.key(ladder, request)
            if key is None:
                await self._escalate(ladder, request, reply, buffer)
            else:
                await self._through_cache(key, ladder, request, reply, buffer)
            receipt = self._cache.receipt(ladder, request, reply)
            if buffer and (reply.outcome == "ok" or (self.plan.passthrough and reply.completion)):
                await buffer.finish()
        except RouteTimeout as error:
            reply.outcome, reply.reason = "crashed", str(error)
        finally:
            if token:
                leave_scope(token)
            reply.latency = time.time() - reply.started
            if reply.outcome != "ok" and request.scope.steps is not None:
                reply.output = reply.message or None  # `RequestFailed` erases the reply's own.
            self.tracer.record(request, reply, receipt)
        return reply

    def _join_scope(self, request: Request, reply: Reply) -> None:
        """Link the reply to its parent step, and add it to the steps that the scope collects."""
        global _production_requests
        scope = request.scope
        _production_requests += scope.source == "production"
        if scope.step is not None:
            reply.parent = scope.step.id
        if scope.steps is not None:
            reply.input = request.body.get("messages")
            if request.context:
                _add_retrieval(scope.steps, request.context, reply)
            scope.steps.append(reply)
        # A gate must not get cached replies, but its scope does not reach an app's own threads or
        # other processes. The lease tells those to skip the cache too.
        if not scope.fresh and self._lease.is_held():
            request.scope = replace(scope, fresh=True)

    async def _through_cache(
        self,
        key: bytes,
        ladder: Ladder,
        request: Request,
        reply: Reply,
        buffer: StreamBuffer | None,
    ) -> None:
        rejected = await self._cache.get(key, ladder, request, reply)
        if reply.cached:
            _name_cached(ladder, reply)
            return
        reply.cache, reply.cache_key = "miss", key
        if buffer:  # A stream cannot wait for another request to finish, so it never shares one.
            await self._escalate(ladder, request, reply, buffer)
        else:
            await self._escalate_once(key, ladder, request, reply)
        if reply.cached:
            _name_cached(ladder, reply)
        else:
            self._cache.put(key, ladder, request, reply, rejected)

    async def _escalate(
        self, ladder: Ladder, request: Request, reply: Reply, buffer: StreamBuffer | None = None
    ) -> Reply:
        """Ask each model in turn, until a reply passes the guards or has begun to stream."""
        retries = self.plan.retries
        for caller, later in self._callers[ladder]:
            if reply.attempts:
                refused = reply.outcome == "bad_request" and not blames_the_input(reply.reason)
                reply.fallback |= refused or reply.outcome in UNANSWERED
            retries = await caller.ask(request, reply, buffer, retries, later)
            if reply.completion and self.plan.guards:
                await guard(self.plan, request, reply)
            # Only an eval gets `model_not_found`. It must not measure the next model instead.
            if reply.outcome in ("ok", "model_not_found") or (buffer and buffer.opened):
                break
        return reply

    async def _escalate_once(
        self, key: bytes, ladder: Ladder, request: Request, reply: Reply
    ) -> None:
        """Equal requests in flight share their calls. Each runs its own guards on the result."""
        # Production never shares with an eval, which waits longer and does not always fall back.
        key += request.scope.source.encode()
        first, is_shared = await singleflight(key, lambda: self._escalate(ladder, request, reply))
        if not is_shared:
            return
        reply.fallback = first.fallback
        if first.completion:
            await self._cache.replay(with_whole_cost(first), request, reply)
            reply.cache = "hit"
        else:
            reply.attempts.append(replace(first.attempts[-1], cached=True, start=0.0))
            copy_to_reply(reply, reply.attempts[-1], None)

    def require_keys(self) -> None:
        for model in self.models.values():
            if model.missing:
                raise CannotMeasure(model.missing)

    async def prepare(self) -> None:
        """Do now the slow work that the first request would otherwise wait for."""
        for model in self.models.values():
            if not model.ready and not model.missing:
                await model.prepare()
        if self._cache.semantic:
            await self._cache.semantic.prepare()

    async def flag(self, request_id: str, note: str = "", good: bool = False) -> None:
        """Mark a trace as wrong, and stop serving its replies from the cache. `good` undoes it."""
        for receipt in await asyncio.to_thread(self.tracer.flags.add, request_id, note, good):
            await self._cache.reject(receipt)

    async def reject(self, request: Request, reply: Reply) -> None:
        """Stop serving a reply from the cache, because a judge has failed it."""
        if receipt := self._cache.receipt(self.router.choose(request), request, reply):
            self.tracer.rejected(receipt)
            await self._cache.reject(receipt)


def _with_later(callers: list[ModelCaller]) -> list[tuple[ModelCaller, list[ModelCaller]]]:
    """Each model of a ladder, with those after it."""
    return [(caller, callers[at + 1 :]) for at, caller in enumerate(callers)]


def _name_cached(ladder: Ladder, reply: Reply) -> None:
    """Give a cached reply its alias. The suite that first asked may have had other names."""
    if reply.completion and (aliases := ladder.aliases.get(reply.name)):
        stored = reply.completion.alias
        reply.attempts[-1].alias = stored if stored in aliases else aliases[0]


def _add_retrieval(steps: MutableSequence[Step], chunks: tuple[Chunk, ...], reply: Reply) -> None:
    """Note the chunks that an app hands to a request, unless its last retrieval has just those."""
    last = next((step for step in list(steps)[::-1] if step.kind == "retrieval"), None)
    if last is None or last.output != chunks:
        step = Step(new_id(reply.started), reply.started, "retrieval", "context", reply.parent)
        step.output, step.outcome = chunks, "ok"
        steps.append(step)


def assemble(
    plan: Plan, semantic: SimilarQuestions | None = None, tracer: Tracer | None = None
) -> Pipeline:
    """A pipeline with the models, cache and tracer that its plan names."""
    models = {name: connect(model, plan.folder) for name, model in plan.models.items()}
    cache = CachePolicy(plan, open_cache(plan.cache), semantic)
    return Pipeline(plan, models, cache, tracer or Tracer(plan.name, plan.trace, plan.folder))


def production_requests() -> int:
    """How many requests this process has made outside any eval's scope."""
    return _production_requests
