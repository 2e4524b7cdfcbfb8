"""Which requests may use the cache, what goes into it, and how equal requests share one call."""

import asyncio
import os
import threading
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from copy import deepcopy
from pathlib import Path
from typing import Any, TypeVar

from msgspec.structs import replace

from evalship.cache import DIGEST_BYTES, Digests, answer_digest, open_cache, request_key
from evalship.checks import VISIBLE
from evalship.core.errors import WarnOnce
from evalship.core.reply import Attempt, Completion, Reply, new_id, total_cost
from evalship.core.request import Request
from evalship.core.store import home, make_private
from evalship.pipeline.calls import describe, settle
from evalship.pipeline.guards import guard
from evalship.pipeline.plan import Plan
from evalship.pipeline.routes import Ladder

LAPSE_SECONDS = 10
_RENEW_SECONDS = 1


T = TypeVar("T")

_ABANDONED = object()

# Each loop has flights of its own. A sync call made inside a running loop blocks that loop, so
# it would wait for ever on a leader there.
_flights: dict[tuple[asyncio.AbstractEventLoop, bytes], list[asyncio.Future[Any]]] = {}


_KEY_BYTES = 32


# Each run has a file of its own in one folder, and keeps touching it. The folder exists only while
# there are such files, so that the usual answer costs a request one system call.
class Lease:
    def __init__(self) -> None:
        self._folder = str(home() / "leases")
        self._warn = WarnOnce()

    def is_held(self) -> bool:
        if not os.access(self._folder, os.F_OK):
            return False
        try:
            return any(map(_is_live, Path(self._folder).iterdir()))
        except OSError:  # The last run has just removed the folder.
            return False

    @contextmanager
    def hold(self) -> Iterator[None]:
        file, ended = Path(self._folder, new_id(time.time())), threading.Event()

        def keep_renewing() -> None:
            while not ended.wait(_RENEW_SECONDS):
                self._renew(file)

        self._renew(file)
        # A thread, because a target or a check may block any event loop.
        renewer = threading.Thread(target=keep_renewing, name="evalship", daemon=True)
        renewer.start()
        try:
            yield
        finally:
            ended.set()
            renewer.join()
            with suppress(OSError):  # The folder is not empty while another run holds the lease.
                for other in file.parent.iterdir():
                    if other == file or not _is_live(other):
                        other.unlink(missing_ok=True)
                file.parent.rmdir()

    def _renew(self, file: Path) -> None:
        for _ in range(3):  # A run that is ending may remove the folder between these steps.
            try:
                make_private(file.parent.parent)
                file.parent.mkdir(exist_ok=True)
                file.touch()
                return
            except OSError as error:
                cause = error.strerror
        self._warn(f"cannot write {file}: {cause}. Other processes may answer from their cache.")


def _is_live(file: Path) -> bool:
    try:
        # Either way, so that a clock that was set back cannot keep a dead run's lease alive.
        return abs(time.time() - file.stat().st_mtime) < LAPSE_SECONDS
    except OSError:
        return False


async def share(key: bytes, call: Callable[[], Awaitable[T]]) -> tuple[T, bool]:
    """The result of `call`, or a copy of that of an equal call in flight, and which it was."""
    loop = asyncio.get_running_loop()
    flight = (loop, key)
    while flight in _flights:
        landing = loop.create_future()
        _flights[flight].append(landing)
        if (landed := await landing) is not _ABANDONED:
            return landed, True

    followers = _flights[flight] = []
    ending: object = _ABANDONED  # The leader's own troubles, such as a cancel, are not shared.
    try:
        ending = result = await call()
        return result, False
    finally:
        del _flights[flight]
        for follower in followers:
            if not follower.done():
                follower.set_result(ending if ending is _ABANDONED else deepcopy(ending))


class CachePolicy:
    def __init__(self, plan: Plan, verify: Callable[[Request], Awaitable[Reply]] | None) -> None:
        self.cache = open_cache(plan.cache)
        self._plan = plan
        self.semantic = None
        if plan.cache.semantic:
            from evalship.semantic.cache import SemanticCache

            self.semantic = SemanticCache(plan.cache, verify)

    def key(self, ladder: Ladder, request: Request) -> bytes | None:
        """The request's cache key, or None if the cache must not see it."""
        mode = self._plan.cache.mode
        if request.fresh or mode == "off" or (mode == "auto" and not ladder.is_cold(request)):
            return None
        # What a provider's search or tool finds is in no key, and a replay would not run it.
        if ladder.uses_provider_tools(request):
            return None
        return request_key(ladder.identity, request)

    async def recall(self, key: bytes, ladder: Ladder, request: Request, reply: Reply) -> Digests:
        """Settle the reply on an earlier one, if there is one that may still be served.

        Returns the digests of the answers that were rejected for this request.
        """
        found, matched = await self.cache.get(key, self._plan.cache.ttl), None
        rejected = found.rejected
        semantic = None if found.completion or request.source != "production" else self.semantic
        if semantic and (similar := await semantic.find(ladder.identity, request)):
            key, matched = similar
            found = await self.cache.get(key, self._plan.cache.ttl)
            rejected += found.rejected
        if found.completion is not None:
            await self.replay(found.completion, request, reply)
            if _is_reusable(reply, rejected):
                reply.cache = "hit" if matched is None else "semantic"
                reply.cache_key, reply.matched = key, matched
            else:
                reply.attempts.clear()
                settle(reply, Attempt("", "cancelled"), None)
        return rejected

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

    def keep(
        self,
        key: bytes,
        ladder: Ladder,
        request: Request,
        reply: Reply,
        rejected: Digests,
    ) -> None:
        # A stand-in for a model that was down should not go on answering once it is back.
        if reply.fallback or not _is_reusable(reply, rejected):
            return
        self.cache.put(key, with_whole_cost(reply), self._plan.cache.ttl)
        if self.semantic and request.source == "production":
            self.semantic.add(ladder.identity, request, key)

    def receipt(self, ladder: Ladder, request: Request, reply: Reply) -> bytes | None:
        """What `reject` needs to know of a reply: its cache keys, then its answer's digest."""
        if (keys := reply.cache_key) is None:
            return None
        if reply.cache == "semantic":  # That key is the earlier question's.
            keys += request_key(ladder.identity, request)
        return keys + answer_digest(reply)

    async def reject(self, receipt: bytes) -> None:
        """Drop a reply, and keep its answer out of the cache if the model gives it again."""
        digest = receipt[-DIGEST_BYTES:]
        for end in range(_KEY_BYTES, len(receipt) + 1, _KEY_BYTES):
            await self.cache.drop(receipt[end - _KEY_BYTES : end], digest)


def _is_reusable(reply: Reply, rejected: Digests) -> bool:
    if reply.outcome != "ok" or reply.completion is None:
        return False
    says = VISIBLE.search(reply.text) or reply.tool_calls or reply.completion.wire == "embeddings"
    return bool(says) and not (rejected and answer_digest(reply) in rejected)


def with_whole_cost(reply: Reply) -> Completion:
    """The reply's completion, at the cost of all the models that answered on the way to it."""
    assert reply.completion is not None
    costs = (attempt.cost_usd for attempt in reply.attempts if attempt.finish_reason is not None)
    return replace(reply.completion, cost_usd=total_cost(costs))
