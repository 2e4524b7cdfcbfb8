"""The one way for a request to reach a model."""

import asyncio
import time

from msgspec.structs import replace

from evalship.core.errors import CannotMeasure
from evalship.core.outcomes import UNANSWERED
from evalship.core.reply import Emit, Reply, new_reply
from evalship.core.request import Request
from evalship.core.settings import CacheSettings, SemanticSettings
from evalship.pipeline.attribution import attribute, counted
from evalship.pipeline.caching import CachePolicy, Lease, share, with_whole_cost
from evalship.pipeline.calls import Caller, settle
from evalship.pipeline.guards import StreamBuffer, guard
from evalship.pipeline.plan import Plan
from evalship.pipeline.routes import Ladder, Router, Undecided
from evalship.providers import connect
from evalship.tracing import Tracer
from evalship.wires.errors import blames_the_input


class Pipeline:
    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.models = {name: connect(model, plan.folder) for name, model in plan.models.items()}
        self.router = Router(plan, self.models)
        self.tracer = Tracer(plan.name, plan.trace, plan.folder)
        self._callers = {model: Caller(model, plan) for model in self.models.values()}
        self._lease = Lease()
        verifier = _verifier(plan)
        self._memory = CachePolicy(plan, verifier.send if verifier else None)

    async def send(
        self, request: Request, emit: Emit | None = None, reply: Reply | None = None
    ) -> Reply:
        """Route, recall or ask, and trace. A failure is a reply whose outcome is not `ok`.

        A caller that must see the reply while it streams hands in a `new_reply()` to fill.
        """
        reply = reply or new_reply()
        attribute(request, reply)
        request.fresh = request.fresh or self._lease.is_held()
        if is_eval := request.source != "production":
            counted.set(True)
        buffer = StreamBuffer(emit, self.plan, reply) if emit else None
        receipt = None
        try:
            ladder = self.router.choose(request)
            reply.route = ladder.route
            key = self._memory.key(ladder, request)
            if key is None:
                await self._climb(ladder, request, reply, buffer)
            else:
                rejected = await self._memory.recall(key, ladder, request, reply)
                if reply.cache == "off":
                    reply.cache, reply.cache_key = "miss", key
                    if buffer:  # A stream cannot wait for another's last word, so it never shares.
                        await self._climb(ladder, request, reply, buffer)
                    else:
                        await self._climb_or_follow(key, ladder, request, reply)
                    if not reply.cached:
                        self._memory.keep(key, ladder, request, reply, rejected)
                receipt = self._memory.receipt(ladder, request, reply)
            if buffer and (reply.outcome == "ok" or (self.plan.passthrough and reply.completion)):
                await buffer.finish()
        except Undecided as error:
            reply.outcome, reply.reason = "crashed", str(error)
        finally:
            reply.latency = time.time() - reply.started
            # The trace keeps the receipt, so that any process can flag this reply later.
            self.tracer.record(request, replace(reply, cache_key=receipt) if receipt else reply)
            if is_eval:
                counted.set(False)
        return reply

    async def _climb(
        self, ladder: Ladder, request: Request, reply: Reply, buffer: StreamBuffer | None = None
    ) -> Reply:
        """Ask each model in turn, until a reply passes the guards or has begun to stream."""
        retries = self.plan.retries
        for model in ladder.models:
            refused = reply.outcome == "bad_request" and not blames_the_input(reply.reason)
            reply.fallback |= refused or reply.outcome in UNANSWERED
            retries = await self._callers[model].ask(request, reply, buffer, retries)
            if reply.completion and self.plan.guards:
                await guard(self.plan, request, reply)
            # Only an eval has that outcome. It must not measure the next model in this one's place.
            if reply.outcome in ("ok", "model_not_found") or (buffer and buffer.opened):
                break
        return reply

    async def _climb_or_follow(
        self, key: bytes, ladder: Ladder, request: Request, reply: Reply
    ) -> None:
        """Equal requests in flight share one climb, and each runs its own guards on the result."""
        # Production never follows an eval, which waits longer and does not always fall back.
        key += request.source.encode()
        leader, followed = await share(key, lambda: self._climb(ladder, request, reply))
        if not followed:
            return
        reply.fallback = leader.fallback
        if leader.completion:
            await self._memory.replay(with_whole_cost(leader), request, reply)
            reply.cache = "hit"
        else:
            reply.attempts.append(replace(leader.attempts[-1], cached=True, start=0.0))
            settle(reply, reply.attempts[-1], None)

    def require_keys(self) -> None:
        for model in self.models.values():
            if model.missing:
                raise CannotMeasure(model.missing)

    async def prepare(self) -> None:
        """Do now the slow work that the first request would otherwise wait for."""
        for model in self.models.values():
            if not model.ready and not model.missing:
                await model.prepare()
        if self._memory.semantic:
            await self._memory.semantic.prepare()

    async def flag(self, request_id: str, note: str = "") -> None:
        """Mark a reply as wrong, and stop serving it from the cache."""
        if receipt := await asyncio.to_thread(self.tracer.flag, request_id, note):
            await self._memory.reject(receipt)

    async def reject(self, request: Request, reply: Reply) -> None:
        """Stop serving a reply from the cache, because a judge has failed it."""
        if receipt := self._memory.receipt(self.router.choose(request), request, reply):
            await self._memory.reject(receipt)


def _verifier(plan: Plan) -> Pipeline | None:
    """The way to the model that checks semantic matches, if the suite names one."""
    semantic = plan.cache.semantic
    if not isinstance(semantic, SemanticSettings) or semantic.verifier is None:
        return None
    cache = CacheSettings(mode="off", url=plan.cache.url)
    return Pipeline(replace(plan, ladder=[semantic.verifier], routes=[], guards=[], cache=cache))
