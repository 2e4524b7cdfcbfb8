"""Keeping chunks' text out of traces, which hold a mark with the chunk's id in its place.

A chunk is replaced as a step's text is copied, if it is known by then. But the retrieval and the
prompt that quotes it may reach different processes, in either order. So a step also stores a
fingerprint of each chunk, by which the store finds it in the trace's other steps.
"""

import json
from collections.abc import Callable, Iterable, Sequence
from zlib import crc32

from msgspec import Struct

from evalship.core.jsontext import encode
from evalship.core.request import Chunk
from evalship.core.secrets import scrub
from evalship.tracing.redaction import redact

_SHORTEST_CHUNK = 8  # Replacing a shorter one would garble ordinary words.
# Looking for every chunk in every text is quadratic, so a trace may search this many characters.
_MOST_SEARCHED = 100_000_000
_SEARCH_OVERHEAD = 250  # What starting a search costs, in characters.
_OPENING_BYTES = 6
_MOST_FINGERPRINTS = 300  # Of one step.


class SearchTooLong(Exception):
    """The text may still hold a chunk, so it must not be kept."""


def chunk_ids(context: Sequence[Chunk]) -> list[str]:
    """The chunks' ids, masked. One without an id is known by its number, as in the prompt."""
    ids = (chunk.id or str(number) for number, chunk in enumerate(context, 1))
    return [redact(name) if "@" in name else scrub(name) for name in ids]


def chunk_mark(id: str | None) -> str:
    """What a trace keeps in place of a chunk's text."""
    return f"[chunk {id}]"


def chunk_marks(context: Sequence[Chunk]) -> dict[str, str]:
    """Each form that a chunk's text may take in a prompt, with its mark."""
    marks = {
        text: chunk_mark(name)
        for chunk, name in zip(context, chunk_ids(context), strict=True)
        if len(text := chunk.text.strip()) >= _SHORTEST_CHUNK
    }
    # A prompt or a tool's result may show its chunks as JSON, or as Python prints a list.
    for text, mark in list(marks.items()):
        marks.setdefault(encode(text)[1:-1].decode(), mark)
        if not text.isascii():
            marks.setdefault(json.dumps(text)[1:-1], mark)
        if "'" in text or '"' in text:
            marks.setdefault(repr(text)[1:-1], mark)
    return marks


class ChunkReplacer:
    """Replaces the chunks in the texts of one step with their marks."""

    def __init__(self, marks: dict[str, str]) -> None:
        self._marks = marks
        self._left = _MOST_SEARCHED

    def replace(self, text: str) -> str:
        if len(text) < _SHORTEST_CHUNK:
            return text
        # Chunks are usually in order, so one pass takes them out and leaves little to search.
        pieces, position = [], 0
        for chunk, mark in self._marks.items():
            found = text.find(chunk, position)
            if found < 0:
                break
            pieces += [text[position:found], mark]
            position = found + len(chunk)
        text = "".join(pieces) + text[position:]
        for chunk, mark in self._marks.items():
            if self._left < 0:
                raise SearchTooLong
            self._left -= len(text) + _SEARCH_OVERHEAD
            text = text.replace(chunk, mark)
        return text


class ChunkFingerprint(Struct, array_like=True, frozen=True):
    """Enough to find a chunk in a stored text, which is masked JSON, but not to read it."""

    opening: bytes
    length: int
    checksum: int
    mark: bytes


def fingerprints(marks: dict[str, str], mask: Callable[[str], str]) -> list[ChunkFingerprint]:
    found = []
    for text, mark in list(marks.items())[:_MOST_FINGERPRINTS]:
        data = encode(mask(text))[1:-1]
        if len(data) >= 3 * _OPENING_BYTES:
            opening = data[:_OPENING_BYTES]
            found.append(ChunkFingerprint(opening, len(data), crc32(data), encode(mark)[1:-1]))
    return found


def without_chunks(data: bytes, known: Iterable[ChunkFingerprint]) -> bytes:
    """A stored text, or a piece of one, with the marks of these chunks in their place."""
    left = _MOST_SEARCHED
    for one in known:
        pieces, done, at = [], 0, data.find(one.opening)
        left -= len(data) + _SEARCH_OVERHEAD
        while at >= 0 and left >= 0:
            left -= one.length + _SEARCH_OVERHEAD
            if crc32(data[at : at + one.length]) == one.checksum:
                pieces += [data[done:at], one.mark]
                done = at + one.length
            at = data.find(one.opening, max(at + 1, done))
        if left < 0:
            raise SearchTooLong
        data = b"".join(pieces) + data[done:]
    return data
