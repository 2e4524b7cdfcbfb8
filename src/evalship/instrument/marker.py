"""`evalship.step`, as a decorator of any sort of function and as a block."""

import inspect
import time
from collections.abc import AsyncGenerator, Awaitable, Callable, Generator, Iterator
from contextlib import contextmanager, suppress
from functools import wraps
from itertools import groupby, islice
from operator import itemgetter
from typing import Any, TypeVar, get_args, overload

from msgspec.structs import replace

from evalship.core.errors import UsageError, unknown
from evalship.core.jsontext import Json
from evalship.core.runtime import is_child
from evalship.core.scope import InScope, current_scope
from evalship.core.steps import MOST_STEPS, Step, StepKind
from evalship.core.usercode import describe
from evalship.instrument.values import arguments_of, copy_of, input_of, output_of, positional_names
from evalship.tracing import begin_step, chunk_marks, may_export, strictest

F = TypeVar("F", bound=Callable[..., Any])

_KINDS = get_args(StepKind)
_MOST_YIELDED = 20_000
_MOST_WAITING = 200  # Steps that have ended, in a trace that has not.


@overload
def step(name: F, /) -> F: ...
@overload
def step(
    name: str | None = None, *, kind: StepKind = "app", user: object = None, session: object = None
) -> "StepMarker": ...
def step(
    name: Any = None, *, kind: StepKind = "app", user: object = None, session: object = None
) -> Any:
    """Make a function or a block one step of a run. The outermost step is the trace.

    A function's step keeps its arguments, and its result or error. A block's keeps its error, and
    any `input` and `output` that you give it. `kind` is `app`, `tool`, `retrieval` or `model`.

    Example:
        @evalship.step(kind="tool")
        def refund(order): ...


        with evalship.step("support", user="u-17", session="s-3") as run:
            run.output = refund("A-2")
    """
    if kind not in _KINDS:
        raise UsageError(unknown("kind of step", str(kind), _KINDS))
    if callable(name) or isinstance(name, classmethod):
        return StepMarker(None, kind, user, session)(name)
    return StepMarker(name, kind, user, session)


class StepMarker:
    """What `step` returns: a decorator, and a context manager for `with` and `async with`."""

    def __init__(self, name: str | None, kind: StepKind, user: object, session: object) -> None:
        self.name, self.kind = name, kind
        self.user, self.session = (None if it in (None, "") else str(it) for it in (user, session))
        self._blocks: list[tuple[_OpenStep, InScope]] = []

    def __enter__(self) -> Step:
        opened = _OpenStep(self, self.kind)
        inside = opened.inside()
        inside.__enter__()
        self._blocks.append((opened, inside))
        return opened.step

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        # Threads and tasks may share a marker, so each finds its own block by its scope.
        present = current_scope().step
        own = (block for block in self._blocks[::-1] if block[0].step is present)
        opened, inside = block = next(own, self._blocks[-1])
        self._blocks.remove(block)
        inside.__exit__()
        opened.take_input(opened.step.input)
        opened.end(opened.step.output, error)

    async def __aenter__(self) -> Step:
        return self.__enter__()

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self.__exit__(kind, error, traceback)

    def __call__(self, function: F) -> F:
        if isinstance(function, staticmethod | classmethod):
            return type(function)(self(function.__func__))
        name = getattr(function, "__name__", type(function).__name__)
        positional = positional_names(function)

        def begin(args: tuple[Any, ...], kwargs: Json) -> _OpenStep:
            opened = _OpenStep(self, name)
            opened.take_input(arguments_of(positional, args, kwargs, self.kind))
            return opened

        return wraps(function)(_wrapper(function, begin))  # type: ignore[return-value]


class _OpenStep:
    """A step that has begun. None of this may raise, since it runs inside the app's own call."""

    def __init__(self, marker: StepMarker, name: str) -> None:
        outer = current_scope()
        self.step = step = Step.begin(kind=marker.kind, name=str(marker.name or name))
        step.parent = outer.step.id if outer.step else None
        if step.kind == "model":
            step.cost_usd = None
        if marker.user or marker.session:
            user, session = marker.user or outer.user, marker.session or outer.session
            outer = replace(outer, user=user, session=session)
        self._outer = outer
        self.scope = replace(outer, step=step, trace=outer.trace or step.id)
        self._trace = begin_step(outer.trace or step.id, step)
        if outer.steps is not None and len(outer.steps) <= MOST_STEPS:
            outer.steps.append(step)

    def inside(self) -> InScope:
        return InScope(self.scope)

    def take_input(self, given: Any) -> None:
        with suppress(Exception):
            self.step.input = input_of(self.step.kind, given, self._last_chat())

    def _last_chat(self) -> list[Json]:
        """What the run's latest model step was sent, if this is one too."""
        if self.step.kind != "model":
            return []
        # An eval's run may be many traces, since its app need not mark an outermost step.
        run = self._outer.steps or [step for _, step in list(self._trace.ended)]
        models = (it for it in islice(reversed(run), _MOST_WAITING) if it.kind == "model")
        # Until a step ends, and in a request, the input is still the app's own object.
        copies = (it.input for it in models if type(it) is Step and it.outcome != "cancelled")
        return next(copies, None) or []

    def end(self, result: Any, error: BaseException | None = None) -> None:
        step = self.step
        step.latency, step.output = time.time() - step.started, None
        if error is None or (isinstance(error, SystemExit) and not error.code):
            step.outcome = "ok"
        elif isinstance(error, Exception | SystemExit):
            step.outcome, step.reason = "crashed", copy_of(describe(error))
        with suppress(Exception):
            step.output = None if result is None else output_of(step.kind, result)
        with suppress(Exception):
            self._record()

    def _record(self) -> None:
        step, trace, outer = self.step, self._trace, self._outer
        trace.running.discard(step.id)
        if step.kind == "retrieval" and step.output:
            trace.add_marks(chunk_marks(step.output))
        # In an eval the outermost step has a parent, which is no part of the trace.
        kept = step if outer.trace else replace(step, parent=None)
        trace.ended.append((replace(self.scope, step=None), kept))
        is_over = step.parent not in trace.running
        if is_over or len(trace.ended) >= _MOST_WAITING:
            # A run that has called no suite, or may yet call another, falls under all of them.
            tracer = strictest(list(trace.tracers) if is_over and trace.tracers else None)
            for scope, group in groupby(trace.take_ended(), itemgetter(0)):
                tracer.record_steps([one for _, one in group], scope, spools=True)
            if is_child() and tracer.has_unsaved:
                tracer.save()
        if may_export():
            strictest().export_step(step, outer)


def _wrapper(
    function: Callable[..., Any], begin: Callable[[tuple[Any, ...], Json], _OpenStep]
) -> Callable[..., Any]:
    """A function of the same sort as this one, since frameworks look before they call."""

    def plain(*args: Any, **kwargs: Any) -> Any:
        opened = begin(args, kwargs)
        try:
            with opened.inside():
                result = function(*args, **kwargs)
        except BaseException as error:
            opened.end(None, error)
            raise
        if inspect.iscoroutine(result):  # Another decorator hid that the function is async.
            return _awaited(opened, lambda: result)
        opened.end(result)
        return result

    async def coroutine(*args: Any, **kwargs: Any) -> Any:
        return await _awaited(begin(args, kwargs), lambda: function(*args, **kwargs))

    def generator(*args: Any, **kwargs: Any) -> Generator[Any, Any, Any]:
        with _Yields(begin(args, kwargs)) as yields:
            inner = function(*args, **kwargs)
            resume, sent = inner.send, None
            while True:
                try:
                    with yields.resumed():
                        item = yields.note(resume(sent))
                except StopIteration as stop:
                    return stop.value
                try:
                    resume, sent = inner.send, (yield item)
                except BaseException as error:
                    resume, sent = inner.throw, error

    async def async_generator(*args: Any, **kwargs: Any) -> AsyncGenerator[Any, Any]:
        with _Yields(begin(args, kwargs)) as yields:
            inner = function(*args, **kwargs)
            resume, sent = inner.asend, None
            while True:
                try:
                    with yields.resumed():
                        item = yields.note(await resume(sent))
                except StopAsyncIteration:
                    return
                try:
                    resume, sent = inner.asend, (yield item)
                except BaseException as error:
                    resume, sent = inner.athrow, error

    if inspect.isasyncgenfunction(function):
        return async_generator
    if inspect.isgeneratorfunction(function):
        return generator
    return coroutine if inspect.iscoroutinefunction(function) else plain


async def _awaited(opened: _OpenStep, call: Callable[[], Awaitable[Any]]) -> Any:
    try:
        with opened.inside():
            result = await call()
    except BaseException as error:
        opened.end(None, error)
        raise
    opened.end(result)
    return result


class _Yields:
    """The step of a generator, whose output is what it yields."""

    def __init__(self, opened: _OpenStep) -> None:
        self._opened = opened
        self._scope = opened.scope
        self._items: list[Any] = []

    def __enter__(self) -> "_Yields":
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        items = self._items
        is_text = self._opened.step.kind != "retrieval" and all(type(it) is str for it in items)
        self._opened.end("".join(items) if items and is_text else items or None, error)

    @contextmanager
    def resumed(self) -> Iterator[None]:
        """The generator gets back the scope that it paused in, which its consumer never sees."""
        with InScope(self._scope):
            try:
                yield
            finally:
                self._scope = current_scope()

    def note(self, item: Any) -> Any:
        if len(self._items) < _MOST_YIELDED:
            self._items.append(item)
        return item
