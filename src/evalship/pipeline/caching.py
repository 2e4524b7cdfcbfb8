"""Which requests may use the cache, what goes into it, and how equal requests share one call."""

import asyncio
from collections.abc import Awaitable, Callable
from copy import deepcopy
from typing import Any, Protocol, TypeVar

from msgspec.structs import replace

from evalship.cache import DIGEST_BYTES, Cache, Digests, answer_digest, request_key
from evalship.checks import VISIBLE
from evalship.core.reply import Attempt, Completion, Reply, total_cost
from evalship.core.request import Request
from evalship.pipeline.calls import copy_to_attempt, copy_to_reply
from evalship.pipeline.guards import guard
from evalship.pipeline.plan import Plan
from evalship.pipeline.routes import Ladder
from evalship.tracing.flags import is_undo
from evalship.tracing.identity import id_digest

T = TypeVar("T")

_KEY_BYTES = 32
_ABANDONED = object()

# Calls are shared only within one loop. A sync call made inside a running loop blocks that loop,
# so it would wait for ever for a call there.
_waiting: dict[tuple[asyncio.AbstractEventLoop, bytes], list[asyncio.Future[Any]]] = {}


async def singleflight(key: bytes, call: Callable[[], Awaitable[T]]) -> tuple[T, bool]:
    """The result of `call`, or a copy from an equal call in flight, and whether it is a copy."""
    loop = asyncio.get_running_loop()
    flight = (loop, key)
    while flight in _waiting:
        waiter = loop.create_future()
        _waiting[flight].append(waiter)
        if (copied := await waiter) is not _ABANDONED:
            return copied, True

    waiters = _waiting[flight] = []
    shared: object = _ABANDONED  # If this call is cancelled or raises, a waiter makes its own.
    try:
        shared = result = await call()
        return result, False
    finally:
        del _waiting[flight]
        for waiter in waiters:
            if not waiter.done():
                waiter.set_result(shared if shared is _ABANDONED else deepcopy(shared))


class SimilarQuestions(Protocol):
    """What the semantic cache does. It is a feature above this layer, so it is handed in."""

    async def prepare(self) -> None: ...

    async def find(self, identity: bytes, request: Request) -> tuple[bytes, str] | None: ...

    def add(self, identity: bytes, request: Request, key: bytes) -> None: ...


class CachePolicy:
    """What may be read from the cache and written to it, for one pipeline."""

    def __init__(self, plan: Plan, cache: Cache, semantic: SimilarQuestions | None) -> None:
        self._cache = cache
        self.semantic = semantic
        self._plan = plan

    def key(self, ladder: Ladder, request: Request) -> bytes | None:
        """The request's cache key, or None if no reply to it may be cached."""
        mode = self._plan.cache.mode
        if mode == "off" or (mode == "auto" and not ladder.is_deterministic(request)):
            return None
        # A provider's own search or tool can give a new result each time, and a hit would skip it.
        if ladder.uses_provider_tools(request):
            return None
        return request_key(ladder.identity, request)

    async def get(self, key: bytes, ladder: Ladder, request: Request, reply: Reply) -> Digests:
        """Answer with an earlier reply, if there is one that may still be served.

        Returns the digests of the answers that were rejected for this request.
        """
        found, matched = await self._cache.get(key, self._plan.cache.ttl), None
        rejected = found.rejected
        semantic = (
            None if found.completion or request.scope.source != "production" else self.semantic
        )
        if semantic and (similar := await semantic.find(ladder.identity, request)):
            key, matched = similar
            found = await self._cache.get(key, self._plan.cache.ttl)
            rejected += found.rejected
        if found.completion is not None:
            await self.replay(found.completion, request, reply)
            if _is_reusable(reply, rejected):
                reply.cache = "hit" if matched is None else "semantic"
                reply.cache_key, reply.matched = key, matched
            else:
                reply.attempts.clear()
                copy_to_reply(reply, Attempt("", "cancelled"), None)
        return rejected

    async def replay(self, completion: Completion, request: Request, reply: Reply) -> None:
        """Answer with a completion that another request paid for."""
        attempt = Attempt(completion.model, "ok", cached=True)
        copy_to_attempt(attempt, completion)
        attempt.usage = None
        attempt.cost_usd = None if completion.cost_usd is None else 0.0
        reply.attempts.append(attempt)
        copy_to_reply(reply, attempt, completion)
        if self._plan.guards:
            await guard(self._plan, request, reply)

    def put(
        self, key: bytes, ladder: Ladder, request: Request, reply: Reply, rejected: Digests
    ) -> None:
        # A fallback model's reply is not cached, or it would still be served after the outage.
        if reply.fallback or not _is_reusable(reply, rejected):
            return
        owner = id_digest(request.scope.user) if request.scope.user else None
        self._cache.put(key, with_whole_cost(reply), self._plan.cache.ttl, owner)
        if self.semantic and request.scope.source == "production":
            self.semantic.add(ladder.identity, request, key)

    def receipt(self, ladder: Ladder, request: Request, reply: Reply) -> bytes | None:
        """What `reject` needs to know of a reply: its cache keys, then its answer's digest."""
        keys, scope = reply.cache_key, request.scope
        if scope.fresh and scope.source == "production":  # Others may still get it from the cache.
            keys = self.key(ladder, request)
        if keys is None:
            return None
        if reply.cache == "semantic":  # That key is the earlier question's.
            keys += request_key(ladder.identity, request)
        return keys + answer_digest(reply)

    async def reject(self, receipt: bytes) -> None:
        """Drop a reply, and keep its answer out of the cache if the model gives it again."""
        await reject(self._cache, receipt)


async def reject(cache: Cache, receipt: bytes, *, again: bool = True) -> None:
    """Without `again`, a reply that has taken the place of a rejected one stays."""
    keys = keys_in(receipt)
    digest = receipt[len(keys) * _KEY_BYTES :][:DIGEST_BYTES]
    for key in keys:
        if is_undo(receipt):
            await cache.allow(key, digest)
        elif again or digest not in (await cache.get(key)).rejected:
            await cache.drop(key, digest)


def keys_in(receipt: bytes) -> list[bytes]:
    """The cache keys at the start of a receipt."""
    ends = range(_KEY_BYTES, len(receipt) + 1, _KEY_BYTES)
    return [receipt[end - _KEY_BYTES : end] for end in ends]


def _is_reusable(reply: Reply, rejected: Digests) -> bool:
    if reply.outcome != "ok" or reply.completion is None:
        return False
    says = VISIBLE.search(reply.text) or reply.tool_calls or reply.completion.wire == "embeddings"
    return bool(says) and not (rejected and answer_digest(reply) in rejected)


def with_whole_cost(reply: Reply) -> Completion:
    """A copy of the reply's completion, whose cost includes earlier attempts that answered."""
    assert reply.completion is not None
    costs = [attempt.cost_usd for attempt in reply.attempts if attempt.finish_reason is not None]
    return replace(reply.completion, cost_usd=total_cost(costs))
