"""Equal requests in flight share one call."""

import asyncio
from collections.abc import Awaitable, Callable
from copy import deepcopy
from typing import Any, TypeVar

T = TypeVar("T")

_ABANDONED = object()

# Each loop has flights of its own. A sync call made inside a running loop blocks that loop, so
# it would wait for ever on a leader there.
_flights: dict[tuple[asyncio.AbstractEventLoop, bytes], list[asyncio.Future[Any]]] = {}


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
