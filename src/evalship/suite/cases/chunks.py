"""Retrieved passages, in the shapes that people and retrievers give them."""

from collections.abc import Iterable, Mapping
from typing import Any

from evalship.core.errors import UsageError
from evalship.core.request import Chunk

_TEXT = ("text", "content", "page_content")
_FIELDS = ("id", *_TEXT)


def to_chunks(value: object) -> tuple[Chunk, ...]:
    """From a text, a list of texts or of `{id, text}`, or a mapping from ids to texts."""
    if value is None:
        return ()
    if isinstance(value, str):
        return (Chunk(value),) if value.strip() else ()
    if isinstance(value, Mapping):
        if any(name in value for name in _FIELDS):
            return (_chunk(value),)
        return tuple(_chunk({"id": name, "text": text}) for name, text in value.items())
    if isinstance(value, Iterable) and not hasattr(value, "page_content"):
        return tuple(map(_chunk, value))
    return (_chunk(value),)


def plain_chunks(context: Iterable[Chunk]) -> list[Any]:
    """Chunks as a case gives them: texts, or {"id", "text"}."""
    return [{"id": chunk.id, "text": chunk.text} if chunk.id else chunk.text for chunk in context]


def _chunk(item: Any) -> Chunk:
    if isinstance(item, Chunk):
        return item
    if isinstance(item, str | int | float):
        return Chunk(str(item))
    # A retriever's own objects, such as LangChain's documents, have these names as attributes.
    fields = item if isinstance(item, Mapping) else {k: getattr(item, k, None) for k in _FIELDS}
    for name in _TEXT:
        if isinstance(text := fields.get(name), str):
            return Chunk(text, None if fields.get("id") in (None, "") else str(fields["id"]))
    raise UsageError(
        "a chunk of the context has no text. Give each chunk as a text, or as {id, text}."
    )
