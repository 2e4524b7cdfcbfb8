"""A trace that `evalship.step` has begun in this process.

A request is recorded when it ends. The steps around it wait for the outermost one, since only then
is it known which suites' `trace` settings they fall under, and which of their text is a chunk.
"""

from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from typing import Any
from weakref import WeakValueDictionary

from evalship.core.runtime import reset_in_child
from evalship.core.scope import Scope
from evalship.core.steps import Step

_MOST_MARKS = 2_000


class OpenTrace:
    def __init__(self) -> None:
        self.tracers: set[Any] = set()  # Of the suites that it has called.
        self.marks: dict[str, str] = {}  # Of the chunks that it has seen.
        self._reset()
        reset_in_child(self)

    def _reset(self) -> None:
        """The steps around a fork end in the parent, so a child's own must not wait for them."""
        self.running: set[str] = set()
        self.ended = deque[tuple[Scope, Step]]()

    def add_marks(self, marks: dict[str, str]) -> dict[str, str]:
        """Returns all that are known by now."""
        if marks:  # A new dict each time, since other threads may be reading the old one.
            self.marks = dict(list((self.marks | marks).items())[-_MOST_MARKS:])
        return self.marks

    def take_ended(self) -> Iterator[tuple[Scope, Step]]:
        with suppress(IndexError):  # Other threads may be taking them too.
            while True:
                yield self.ended.popleft()


open_traces: WeakValueDictionary[str, OpenTrace] = WeakValueDictionary()


def begin_step(trace_id: str, step: Step) -> OpenTrace:
    """The step's trace, which lasts as long as any of its steps holds on to it."""
    trace = open_traces.get(trace_id) or open_traces.setdefault(trace_id, OpenTrace())
    trace.running.add(step.id)
    return trace
