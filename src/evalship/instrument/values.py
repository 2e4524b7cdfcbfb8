"""What a step keeps of an app's arguments and results, which may be any objects at all."""

import inspect
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import fields, is_dataclass
from enum import Enum
from itertools import islice
from typing import Any

from msgspec import Struct
from msgspec.structs import asdict

from evalship.cases import to_chunks
from evalship.core.errors import UsageError
from evalship.core.jsontext import Json, as_text
from evalship.core.messages import is_chat
from evalship.core.reply import Reply
from evalship.core.request import Chunk
from evalship.core.steps import StepKind
from evalship.tracing import CUT, Arguments

_MOST_VALUES = 50_000  # In the copy of one input or output.
_DEEPEST = 30
_SHORTEST_PASSAGE = 20


def positional_names(function: Callable[..., Any]) -> list[str]:
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):  # Some built-in functions have no signature.
        return []
    return [one.name for one in parameters if one.kind <= one.POSITIONAL_OR_KEYWORD]


def arguments_of(names: list[str], args: tuple[Any, ...], kwargs: Json, kind: StepKind) -> Any:
    """The arguments by name. A lone one stands for itself, unless it is a tool's."""
    given = dict(zip(names, args, strict=False)) | kwargs
    if len(args) > len(names):
        given["args"] = args[len(names) :]
    if names[:1] in (["self"], ["cls"]):
        given.pop(names[0], None)
    if kind == "tool":
        return given
    return Arguments(given) if len(given) > 1 else next(iter(given.values()), None)


def input_of(kind: StepKind, given: Any, last_chat: list[Json]) -> Any:
    input = copy_of(given, last_chat)
    input = Arguments(input) if isinstance(given, Arguments) else input
    if kind != "model" or input is None or is_chat(input):
        return input
    values = input.values() if isinstance(input, dict) else ()
    return next(filter(is_chat, values), [{"role": "user", "content": as_text(input)}])


def output_of(kind: StepKind, result: Any) -> Any:
    if kind == "retrieval":
        return _chunks(result)
    if kind == "model" and isinstance(result, Reply):
        return result.message
    output = copy_of(result)
    if kind != "model" or is_chat([output]):
        return output
    with suppress(LookupError, TypeError):  # A response of OpenAI's SDK.
        return output["choices"][0]["message"]
    return {"role": "assistant", "content": as_text(output)}


def _chunks(result: Any) -> tuple[Chunk, ...]:
    """What a retriever found. In a shape that is not known, each longer text is a chunk."""
    if isinstance(result, str | list | tuple):  # An iterator is the app's to read.
        with suppress(UsageError):
            return tuple(Chunk(copy_of(it.text), it.id) for it in to_chunks(result))
    data = copy_of(result)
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


def copy_of(value: Any, earlier: Sequence[Json] = ()) -> Any:
    """A bounded copy as JSON data, which the app cannot change afterwards.

    An agent sends its whole history at each step. So a list that begins with the `earlier` copy
    shares its items, and only the rest is copied.
    """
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
                shared = earlier if earlier and _begins_with(value, earlier) else ()
                left -= len(shared)
                rest = islice(value, len(shared), len(shared) + max(left, 0))
                return [*shared, *[copy(item, depth + 1) for item in rest]]
            return copy(_unwrap(value), depth + 1)
        except Exception:
            return f"<{type(value).__name__}>"

    return copy(value, 0)


def _begins_with(items: Any, start: Sequence[Json]) -> bool:
    try:
        return type(items) is list and items[: len(start)] == start
    except Exception:  # An array, for one, is neither equal nor unequal.
        return False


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
    kind: Any = type(value)
    if hasattr(kind, "model_dump"):
        return value.model_dump(exclude_none=True, warnings=False)
    if isinstance(value, int | float):
        return float(value) if isinstance(value, float) else int(value)
    if isinstance(value, bytes | bytearray) or kind.__str__ is object.__str__:
        return f"<{kind.__name__}>"
    return "".join(str(value))  # `str` may return a subclass as it is.
