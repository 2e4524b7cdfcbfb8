"""What a forked child must forget: its parent's threads, locks and connections."""

import os
from collections.abc import Callable
from typing import Protocol
from weakref import WeakSet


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
