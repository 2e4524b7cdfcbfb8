"""`evalship.step`: marking the parts of an app, so that a run is seen as one tree of steps."""

import inspect
import sys
import time
from collections.abc import AsyncGenerator, Awaitable, Callable, Generator, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import fields, is_dataclass
from enum import Enum
from functools import wraps
from itertools import islice
from typing import Any, TypeVar, get_args, overload

from msgspec import Struct
from msgspec.structs import asdict, replace

from evalship.cases import to_chunks
from evalship.core.errors import UsageError, unknown
from evalship.core.jsontext import Json, as_text
from evalship.core.messages import is_chat
from evalship.core.reply import Reply
from evalship.core.request import Chunk
from evalship.core.scope import InScope, current_scope
from evalship.core.steps import Step, StepKind
from evalship.core.usercode import describe
from evalship.tracing import CUT, Arguments, begin_step, end_step

F = TypeVar("F", bound=Callable[..., Any])

_KINDS = get_args(StepKind)
_MOST_VALUES = 50_000  # In the copy of one input or output.
_DEEPEST = 30
_MOST_YIELDED = 20_000
_SHORTEST_PASSAGE = 20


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
            return type(function)(self(function.__func__))  # type: ignore[return-value]
        name = getattr(function, "__name__", type(function).__name__)
        positional = _positional_names(function)

        def begin(args: tuple[Any, ...], kwargs: Json) -> _OpenStep:
            opened = _OpenStep(self, name)
            opened.take_input(_arguments(positional, args, kwargs, self.kind))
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
        if outer.steps is not None:
            outer.steps.append(step)

    def inside(self) -> InScope:
        return InScope(self.scope)

    def take_input(self, given: Any) -> None:
        given = Arguments(_copy(given)) if isinstance(given, Arguments) else _copy(given)
        if self.step.kind == "model" and given is not None and not is_chat(given):
            values = given.values() if isinstance(given, dict) else ()
            asked = [{"role": "user", "content": as_text(given)}]
            given = next(filter(is_chat, values), asked)
        self.step.input = given

    def end(self, result: Any, error: BaseException | None = None) -> None:
        step = self.step
        step.latency, step.output = time.time() - step.started, None
        if error is None or (isinstance(error, SystemExit) and not error.code):
            step.outcome = "ok"
        elif isinstance(error, Exception | SystemExit):
            step.outcome, step.reason = "crashed", _copy(describe(error))
        with suppress(Exception):
            step.output = None if result is None else _output(step.kind, result)
        with suppress(Exception):
            end_step(self._trace, step, self._outer)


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


def _positional_names(function: Callable[..., Any]) -> list[str]:
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):  # Some built-in functions have no signature.
        return []
    return [one.name for one in parameters if one.kind <= one.POSITIONAL_OR_KEYWORD]


def _arguments(names: list[str], args: tuple[Any, ...], kwargs: Json, kind: StepKind) -> Any:
    """The arguments by name. A lone one stands for itself, unless it is a tool's."""
    given = dict(zip(names, args, strict=False)) | kwargs
    if len(args) > len(names):
        given["args"] = args[len(names) :]
    if names[:1] in (["self"], ["cls"]):
        given.pop(names[0], None)
    if kind == "tool":
        return given
    return Arguments(given) if len(given) > 1 else next(iter(given.values()), None)


def _output(kind: StepKind, result: Any) -> Any:
    if kind == "retrieval":
        return _chunks(result)
    if kind == "model" and isinstance(result, Reply):
        return result.message
    output = _copy(result)
    if kind != "model" or is_chat([output]):
        return output
    with suppress(LookupError, TypeError):  # A response of OpenAI's SDK.
        return output["choices"][0]["message"]
    return {"role": "assistant", "content": as_text(output)}


def _chunks(result: Any) -> tuple[Chunk, ...]:
    """What a retriever found. In a shape that is not known, each longer text is a chunk."""
    if isinstance(result, str | list | tuple):  # An iterator is the app's to read.
        with suppress(UsageError):
            return tuple(Chunk(_copy(it.text), it.id) for it in to_chunks(result))
    data = _copy(result)
    with suppress(UsageError):
        if isinstance(data, dict) and all(isinstance(it, str) for it in data.values()):
            return to_chunks(data)
    return tuple(_passages(data))


def _passages(data: Any) -> Iterator[Chunk]:
    if isinstance(data, str) and len(data) >= _SHORTEST_PASSAGE:
        yield Chunk(data)
    elif isinstance(data, dict | list):
        with suppress(UsageError):
            if isinstance(data, dict):
                yield from to_chunks([data])
                return
        for item in data.values() if isinstance(data, dict) else data:
            yield from _passages(item)


def _copy(value: Any) -> Any:
    """A bounded copy as JSON data, which the app cannot change afterwards."""
    left = _MOST_VALUES

    def copy(value: Any, depth: int) -> Any:
        nonlocal left
        left -= 1
        if type(value) is str:
            return value if value.isascii() else value.encode(errors="replace").decode()
        if value is None or type(value) in (bool, int, float):
            return value
        if left < 0 or depth > _DEEPEST:
            return CUT
        try:
            if isinstance(value, Mapping):
                items = islice(value.items(), left)
                return {copy(str(key), 0): copy(item, depth + 1) for key, item in items}
            if isinstance(value, list | tuple | set | frozenset):
                return [copy(item, depth + 1) for item in islice(value, left)]
            return copy(_unwrap(value), depth + 1)
        except Exception:
            return f"<{type(value).__name__}>"

    return copy(value, 0)


def _unwrap(value: Any) -> Any:
    """The data in an object. No `repr` is called, since some run a query or show a key."""
    if isinstance(value, Reply | Chunk):
        return value.text
    results = sys.modules.get("evalship.evals.result")
    if isinstance(value, Enum) or (results and isinstance(value, results.Output)):
        return value.value
    if isinstance(value, Struct):
        return asdict(value)
    if is_dataclass(value):
        return {it.name: getattr(value, it.name) for it in fields(value) if it.repr}
    kind = type(value)
    if hasattr(kind, "model_dump"):
        return value.model_dump(exclude_none=True, warnings=False)
    if isinstance(value, int | float):
        return float(value) if isinstance(value, float) else int(value)
    if isinstance(value, bytes | bytearray) or kind.__str__ is object.__str__:
        return f"<{kind.__name__}>"
    return "".join(str(value))  # `str` may return a subclass as it is.
