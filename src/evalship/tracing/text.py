"""The text of a trace: copied and trimmed when the request ends, for `masker` to mask later."""

from collections.abc import Sequence
from typing import Any

import msgspec
from msgspec import Struct

from evalship.core.jsontext import Json, encode
from evalship.core.messages import token_cap
from evalship.core.reply import Reply
from evalship.core.request import Chunk, Request
from evalship.core.secrets import scrub
from evalship.tracing.redaction import redact

CUT = "[cut]"
WITHHELD = "[withheld]"
ATTACHMENT = "attachment"
ROLES = ("user", "assistant", "system", "developer", "tool")

LONGEST = 20_000  # Characters kept of one text.
_MOST_BYTES = 4_000_000  # Of one trace. Past it, each text is cut to a tenth of LONGEST.
# A text is masked with this much more than is kept, so a secret at the cut is seen whole.
MARGIN = 1_000
TO_CUT = "\uffff"  # Ends a text whose margin must be cut off once it is masked.
_SHORTEST_CHUNK = 8  # Replacing a shorter one would garble ordinary words.
# Looking for every chunk in every text is quadratic, so a trace may search this many characters.
_MOST_SEARCHED = 100_000_000
_SEARCH_OVERHEAD = 250  # What starting a search costs, in characters.


class Text(Struct, array_like=True, gc=False):
    """All of a trace that users or models wrote. That includes reasons, which may quote them."""

    input: Any = None
    vars: Json = {}
    messages: list[Json] = []
    output: str = ""
    tool_calls: list[Json] = []
    matched: str | None = None
    reasons: list[str] = []  # The request's, then each attempt's, then each guard's.
    masked: bool = False  # Whether `input` or `vars` differ from what was sent.


def snapshot(request: Request, reply: Reply) -> bytes:
    """The text as JSON, which the caller cannot change afterwards. It is not masked yet."""
    reasons = []
    if reply.reason or len(reply.attempts) > 1 or reply.verdicts:
        reasons = [reply.reason, *[attempt.reason for attempt in reply.attempts]]
        reasons += [verdict.reason for verdict in reply.verdicts]
    messages = request.body.get("messages", ())
    parts = (
        request.input,
        request.vars,
        messages,
        reply.text,
        reply.tool_calls,
        reply.matched,
        reasons,
    )
    if not request.context:
        size = 0
        for message in messages:
            content = message.get("content") or ""
            size += len(content) if type(content) is str else LONGEST
        if size < LONGEST and len(data := encode(parts)) < LONGEST:
            return data
    plain = msgspec.to_builtins(parts, enc_hook=str, str_keys=True)
    marks = _chunk_marks(request.context)
    for longest in (LONGEST, LONGEST // 10):
        data = encode(_trim(plain, _ChunkReplacer(marks), longest))
        if len(data) <= _MOST_BYTES:
            return data
    return blank(CUT)


def blank(mark: str) -> bytes:
    """A snapshot whose input and output are only a mark, such as `[cut]`."""
    return encode(msgspec.structs.astuple(Text(mark, output=mark))[:-1])


def plain_content(value: Json) -> str:
    """The text of a message that has only a role and a text, or else "".

    Most of a chat is such messages, so trimming and masking take a shortcut for them.
    """
    content = value.get("content")
    return (
        content if type(content) is str and len(value) == 2 and value.get("role") in ROLES else ""
    )


def chunk_ids(context: Sequence[Chunk]) -> list[str]:
    """The chunks' ids, masked. One without an id is known by its number, as in the prompt."""
    ids = (chunk.id or str(number) for number, chunk in enumerate(context, 1))
    return [redact(name) if "@" in name else scrub(name) for name in ids]


def max_tokens_of(request: Request) -> int | None:
    most = token_cap(request.body)
    return most if most and most < 2**63 else None


def _chunk_marks(context: Sequence[Chunk]) -> list[tuple[str, str]]:
    marks = [
        (chunk.text.strip(), f"[chunk {name}]")
        for chunk, name in zip(context, chunk_ids(context), strict=True)
        if len(chunk.text.strip()) >= _SHORTEST_CHUNK
    ]
    # A prompt may show its chunks as JSON.
    quoted = [(encode(text)[1:-1].decode(), mark) for text, mark in marks]
    return marks + [form for form, mark in zip(quoted, marks, strict=True) if form != mark]


class _ChunkReplacer:
    """Replaces the chunks in the texts of one trace with their marks."""

    def __init__(self, marks: list[tuple[str, str]]) -> None:
        self.marks = marks
        self._left = _MOST_SEARCHED

    def replace(self, text: str) -> str:
        # Chunks are usually in order, so one pass takes them out and leaves little to search.
        pieces, position = [], 0
        for chunk, mark in self.marks:
            found = text.find(chunk, position)
            if found < 0:
                break
            pieces += [text[position:found], mark]
            position = found + len(chunk)
        text = "".join(pieces) + text[position:]
        for chunk, mark in self.marks:
            if self._left < 0:
                return CUT  # It may still hold a chunk, which no trace keeps.
            self._left -= len(text) + _SEARCH_OVERHEAD
            text = text.replace(chunk, mark)
        return text


def _trim(value: Any, chunks: _ChunkReplacer, longest: int) -> Any:
    if isinstance(value, str):
        if value.startswith("data:") and ";base64," in value[:100]:
            return f"[{ATTACHMENT}]"
        if chunks.marks and len(value) >= _SHORTEST_CHUNK:
            value = chunks.replace(value)
        return value[: longest + MARGIN] + TO_CUT if len(value) > longest + MARGIN else value
    if isinstance(value, dict):
        content = "" if chunks.marks else plain_content(value)
        if 0 < len(content) <= longest and not content.startswith("data:"):
            return value
        if "role" in value and isinstance(value.get("content"), list):
            value = {**value, "content": list(map(_without_attachment, value["content"]))}
        return {key: _trim(item, chunks, longest) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_trim(item, chunks, longest) for item in value]
    return value


def _without_attachment(part: Any) -> Any:
    is_attached = isinstance(part, dict) and "type" in part and "text" not in part
    return {"type": "text", "text": f"[{ATTACHMENT}]"} if is_attached else part
