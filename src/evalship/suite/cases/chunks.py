"""Retrieved passages, in the shapes that people and retrievers give them."""

from collections.abc import Iterable, Mapping
from typing import Any

from evalship.core.errors import UsageError
from evalship.core.request import Chunk

_TEXT = ("text", "content", "page_content")


def to_chunks(value: object) -> tuple[Chunk, ...]:
    """From a text, a list of texts or of `{id, text}`, or a mapping from ids to texts."""
    if value is None:
        return ()
    if isinstance(value, str):
        return (Chunk(value),) if value.strip() else ()
    if isinstance(value, Mapping):
        if "id" in value or any(name in value for name in _TEXT):
            return (_chunk(value),)
        return tuple(_chunk({"id": name, "text": text}) for name, text in value.items())
    if isinstance(value, Iterable) and not hasattr(value, "page_content"):
        return tuple(map(_chunk, value))
    return (_chunk(value),)


def _chunk(item: Any) -> Chunk:
    if isinstance(item, Chunk):
        return item
    if isinstance(item, str | int | float):
        return Chunk(str(item))
    # A retriever's own objects, such as LangChain's documents, have these names as attributes.
    get = item.get if isinstance(item, Mapping) else lambda name: getattr(item, name, None)
    for name in _TEXT:
        if isinstance(text := get(name), str):
            return Chunk(text, None if get("id") in (None, "") else str(get("id")))
    raise UsageError(
        "a chunk of the context has no text. Give each chunk as a text, or as {id, text}."
    )
