"""Child processes: knowing that this is one, and forgetting the parent's threads and locks."""

import os
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Protocol
from weakref import WeakSet

_FORKED_WITHOUT_EXEC = 0x40  # Among a process's flags on Linux.
_IMPORTED_IN = os.getpid()


class Resettable(Protocol):
    def _reset(self) -> None: ...


def in_child(forget: Callable[[], None]) -> Callable[[], None]:
    """Call this in each child, as it starts."""
    if hasattr(os, "register_at_fork"):  # Windows has no fork.
        os.register_at_fork(after_in_child=forget)
    return forget


def reset_in_child(owner: Resettable) -> None:
    """Call its `_reset` in each child, for as long as it lives."""
    _owners.add(owner)


_owners: WeakSet[Resettable] = WeakSet()


@in_child
def _reset_owners() -> None:
    for owner in list(_owners):
        owner._reset()


@cache
def is_child() -> bool:
    """Whether this process may end by `os._exit` or be terminated, with no time to save."""
    if os.getpid() != _IMPORTED_IN or runs_jobs():
        return True
    with suppress(OSError):  # The fork may have come before the import.
        flags = Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[6]
        return bool(int(flags) & _FORKED_WITHOUT_EXEC)
    return False


def runs_jobs() -> bool:
    """Whether this is a worker of RQ or of a `multiprocessing.Pool`, and so not a web server's."""
    multiprocessing = sys.modules.get("multiprocessing")
    in_pool = multiprocessing and "PoolWorker" in multiprocessing.current_process().name
    return bool(in_pool) or "RQ_JOB_ID" in os.environ


in_child(is_child.cache_clear)
