"""Several copies of one job, side by side."""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any


async def side_by_side(count: int, work: Callable[[], Coroutine[Any, Any, None]]) -> None:
    """The first error ends them all, and is raised as it is: a TaskGroup would wrap it."""
    workers = [asyncio.create_task(work()) for _ in range(count)]
    try:
        await asyncio.gather(*workers)
    finally:
        for worker in workers:
            worker.cancel()
        await asyncio.gather(*workers, return_exceptions=True)
