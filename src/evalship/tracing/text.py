"""The text of a trace: copied and trimmed when the request ends, for `masker` to mask later."""

from collections.abc import Sequence
from typing import Any

import msgspec
from msgspec import Struct

from evalship.core.jsontext import Json, encode, to_data
from evalship.core.messages import is_chat, text_of, token_cap
from evalship.core.reply import Reply
from evalship.core.request import Chunk, Request
from evalship.core.steps import Step
from evalship.tracing.chunks import ChunkReplacer, SearchTooLong

CUT = "[cut]"
WITHHELD = "[withheld]"
ATTACHMENT = "attachment"
CHUNKS = "[chunks]"  # Under `trace.chunks`, their texts are stored as a variable of this name.
ROLES = ("user", "assistant", "system", "developer", "tool")

LONGEST = 20_000  # Characters kept of one text.
SHORT = 2_000  # A snapshot below this size is JSON, which the masker can test in one go.
_MOST_BYTES = 4_000_000  # Of one trace. Past it, each text is cut to a tenth of LONGEST.
_LONGEST_ESCAPE = 6  # The most bytes that JSON takes for a character.
_VALUE_SIZE = 16  # What a value counts for, besides its text.
# A text is masked with this much more than is kept, so a secret at the cut is seen whole.
MARGIN = 1_000
TO_CUT = "\uffff"  # Ends a text whose margin must be cut off once it is masked.


class Text(Struct, array_like=True, gc=False):
    """All of a trace that users or models wrote. That includes reasons, which may quote them."""

    input: Any = None
    vars: Json = {}
    messages: list[Json] = []
    output: Any = ""  # Text, unless it is what a tool or the app returned.
    tool_calls: list[Json] = []
    matched: str | None = None
    reasons: list[str] = []  # The request's, then each attempt's, then each guard's.
    masked: bool = False  # Whether `input` or `vars` differ from what was sent.


class Parts(Struct):
    """A long snapshot. It shares its strings with the request, so repeats take no memory."""

    values: list[Any]
    size: int

    def __len__(self) -> int:
        return self.size


Snapshot = bytes | Parts  # The fields of a `Text` but the last. If bytes, they are a JSON list.


class Arguments(dict[str, Any]):
    """A step's input, if it is several arguments of a function and not one mapping."""


def snapshot(
    request: Request, reply: Reply, marks: dict[str, str] | None = None, keeps_chunks: bool = False
) -> Snapshot:
    """A copy of the text, which the caller cannot change afterwards. It is not masked yet.

    `marks` are those of the chunks that it may quote.
    """
    reasons = []
    if reply.reason or len(reply.attempts) > 1 or reply.verdicts:
        reasons = [reply.reason, *[attempt.reason for attempt in reply.attempts]]
        reasons += [verdict.reason for verdict in reply.verdicts]
    messages, variables = messages_of(request), request.vars
    if keeps_chunks:
        marks, variables = None, _with_chunks(variables, request.context)
    parts = (
        request.input,
        variables,
        messages,
        reply.text,
        reply.tool_calls,
        reply.matched,
        reasons,
    )
    if not marks:
        size = 0
        for message in messages:
            content = message.get("content") or ""
            size += len(content) if type(content) is str else LONGEST
        if size < SHORT and len(data := encode(parts)) < LONGEST:
            return data
    return _trimmed(parts, marks or {})


def messages_of(request: Request) -> Any:
    """Its messages, where a result that reports an error has `is_error`, as in a history."""
    messages = request.body.get("messages", ())
    if failed := request.failed_calls:
        return [m | {"is_error": True} if m.get("tool_call_id") in failed else m for m in messages]
    return messages


def step_snapshot(step: Step, marks: dict[str, str], keeps_chunks: bool = False) -> Snapshot:
    """`snapshot` for a step that is not a request of ours."""
    marks = {} if keeps_chunks else marks
    text = Text(step.input, output=step.output, reasons=[step.reason] if step.reason else [])
    if isinstance(step.input, Arguments):
        text.input, text.vars = None, step.input
    if step.kind == "retrieval":
        text.output = None
        if keeps_chunks:
            text.vars = _with_chunks(text.vars, step.output)
    elif step.kind == "model":
        if is_chat(step.input):
            text.input, text.messages = None, step.input
        if isinstance(step.output, dict):
            text.output = text_of(step.output.get("content"))
            text.tool_calls = step.output.get("tool_calls") or []
    parts = msgspec.structs.astuple(text)[:-1]
    if not marks and _needs_no_trim(data := encode(parts), LONGEST):
        return data
    return _trimmed(parts, marks)


def _needs_no_trim(data: bytes, longest: int) -> bool:
    """Whether JSON is too short to hold a text to cut, and has no attachment."""
    return len(data) < longest and b'"content":[' not in data and b";base64," not in data


def _with_chunks(variables: Json, chunks: Sequence[Chunk] | None) -> Json:
    return {**variables, CHUNKS: [chunk.text for chunk in chunks]} if chunks else variables


def _trimmed(parts: tuple[Any, ...], marks: dict[str, str]) -> Snapshot:
    input, variables, messages, *rest = to_data(parts)
    is_twice = input == messages  # As when a chat is sent with no prompt around it.
    for longest in (LONGEST, LONGEST // 10):
        trimmer = _Trimmer(marks, longest)
        kept = trimmer.trim(input)
        if is_twice:
            trimmer.size *= 2
        trimmed = [kept, trimmer.trim(variables), kept if is_twice else trimmer.trim(messages)]
        trimmed += [trimmer.trim(part) if part else part for part in rest]
        if SHORT <= trimmer.size <= _MOST_BYTES // _LONGEST_ESCAPE:
            return Parts(trimmed, trimmer.size)
        if len(data := encode(trimmed)) <= _MOST_BYTES:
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


def max_tokens_of(request: Request) -> int | None:
    most = token_cap(request.body)
    return most if most and most < 2**63 else None


class _Trimmer:
    """Takes out attachments and chunks, and cuts texts. `size` is about how much it has kept."""

    def __init__(self, marks: dict[str, str], longest: int) -> None:
        self.size = 0
        self._chunks = ChunkReplacer(marks) if marks else None
        self._longest = longest + MARGIN

    def trim(self, value: Any) -> Any:
        self.size += _VALUE_SIZE
        if isinstance(value, str):
            value = self._text(value)
            self.size += len(value)
        elif isinstance(value, dict):
            content = "" if self._chunks else plain_content(value)
            if 0 < len(content) <= self._longest and not content.startswith("data:"):
                self.size += len(content)
                return value
            if "role" in value:
                if not self._chunks and _needs_no_trim(data := encode(value), self._longest):
                    self.size += len(data)
                    return value
                if isinstance(value.get("content"), list):
                    value = {**value, "content": list(map(_without_attachment, value["content"]))}
            self.size += sum(map(len, value))
            return {key: self.trim(item) for key, item in value.items()}
        elif isinstance(value, list | tuple):
            return list(map(self.trim, value))
        return value

    def _text(self, text: str) -> str:
        if text.startswith("data:") and ";base64," in text[:100]:
            return f"[{ATTACHMENT}]"
        try:
            text = self._chunks.replace(text) if self._chunks else text
        except SearchTooLong:
            return CUT
        return text[: self._longest] + TO_CUT if len(text) > self._longest else text


def _without_attachment(part: Any) -> Any:
    is_attached = isinstance(part, dict) and "type" in part and "text" not in part
    return {"type": "text", "text": f"[{ATTACHMENT}]"} if is_attached else part
