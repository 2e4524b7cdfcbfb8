"""The text of a trace: copied when the request ends, and masked later, off the request path."""

import asyncio
import logging
import re
import time
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from evalship.core.jsontext import encode
from evalship.core.patterns import REGEX_SECONDS, compile_pattern
from evalship.core.reply import Reply
from evalship.core.request import Chunk, Json, Request
from evalship.core.secrets import scrub
from evalship.tracing.redaction import SECRET_NAME, may_be_sensitive, redact

CUT = "[cut]"
WITHHELD = "[withheld]"
ATTACHMENT = "attachment"

LONGEST = 20_000  # Characters kept of one text.
_MOST_BYTES = 200_000  # Of one trace. Past it, each text is cut to a tenth of that.
# A text is masked with this much more than is kept, so a secret at the cut is seen whole.
_MARGIN = 1_000
_TO_CUT = "\uffff"
_SHORTEST_CHUNK = 8  # Replacing a shorter one would garble ordinary words.
_FUNCTION_SECONDS = 10.0
_PARTS = msgspec.json.Decoder(tuple[Any, msgspec.Raw, Any, Any, Any, Any, Any])
_SECRET_KEY = re.compile(rf"(?i){SECRET_NAME}$")
# A reason cuts what it quotes, and half an address or a number would not be known for one.
_AT_A_CUT = re.compile(r"""(?:\d[\d ()+.-]{0,32})?[^\s"']{0,80}…[^\s"']*""")
# The frame of a chat message, which no rule may break.
_OUR_KEYS = frozenset(("", "role", "content", "type", "text", "function", "name", "arguments"))
_OUR_VALUES = frozenset(("system", "developer", "user", "assistant", "tool", "text", "function"))


class Text(Struct, array_like=True, gc=False):
    """All of a trace that users or models wrote. Reasons are here because they quote it."""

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
    chunks = _chunk_marks(request.context)
    for longest in (LONGEST, LONGEST // 10):
        data = encode(_trim(plain, chunks, longest))
        if len(data) <= _MOST_BYTES:
            return data
    return blank(CUT)


def blank(mark: str) -> bytes:
    """A snapshot that says why it has no text."""
    return encode(msgspec.structs.astuple(Text(mark, output=mark))[:-1])


def chunk_ids(context: Sequence[Chunk]) -> list[str]:
    """A chunk without an id is known by its number, as in the prompt."""
    ids = (chunk.id or str(number) for number, chunk in enumerate(context, 1))
    return [redact(name) if "@" in name else scrub(name) for name in ids]


def max_tokens_of(request: Request) -> int | None:
    most = request.body.get("max_tokens") or request.body.get("max_completion_tokens")
    return most if isinstance(most, int) and 0 < most < 2**63 else None


def _chunk_marks(context: Sequence[Chunk]) -> list[tuple[str, str]]:
    marks = [
        (chunk.text.strip(), f"[chunk {name}]")
        for chunk, name in zip(context, chunk_ids(context), strict=True)
        if len(chunk.text.strip()) >= _SHORTEST_CHUNK
    ]
    # A prompt may show its chunks as JSON.
    quoted = [(encode(text)[1:-1].decode(), mark) for text, mark in marks]
    return marks + [form for form, mark in zip(quoted, marks, strict=True) if form != mark]


def _trim(value: Any, chunks: list[tuple[str, str]], longest: int) -> Any:
    if isinstance(value, str):
        if value.startswith("data:") and ";base64," in value[:100]:
            return f"[{ATTACHMENT}]"
        if chunks and len(value) >= _SHORTEST_CHUNK:
            value = _replace_chunks(value, chunks)
        return value[: longest + _MARGIN] + _TO_CUT if len(value) > longest + _MARGIN else value
    if isinstance(value, dict):
        if "role" in value and isinstance(value.get("content"), list):
            value = {**value, "content": list(map(_without_attachment, value["content"]))}
        return {key: _trim(item, chunks, longest) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_trim(item, chunks, longest) for item in value]
    return value


def _without_attachment(part: Any) -> Any:
    is_attached = isinstance(part, dict) and "type" in part and "text" not in part
    return {"type": "text", "text": f"[{ATTACHMENT}]"} if is_attached else part


def _replace_chunks(text: str, chunks: list[tuple[str, str]]) -> str:
    # Chunks are usually in order, so one pass takes them out and leaves little to search again.
    pieces, position = [], 0
    for chunk, mark in chunks:
        found = text.find(chunk, position)
        if found < 0:
            break
        pieces += [text[position:found], mark]
        position = found + len(chunk)
    text = "".join(pieces) + text[position:]
    for chunk, mark in chunks:
        text = text.replace(chunk, mark)
    return text


class Masker:
    """The built-in redaction, and then a suite's own patterns and functions."""

    def __init__(self, rules: Sequence[Any], folder: Path) -> None:
        self._rules = [_build_rule(rule, folder) for rule in rules]
        self._resting_until = 0.0
        self._warned = False
        # System prompts and earlier turns come again and again.
        self._remembered = lru_cache(maxsize=128)(self._apply)
        # So do a suite's variables, but a rule that has failed on them must get another chance.
        self._variables = lru_cache(maxsize=0 if rules else 8)(self._mask_variables)

    def snapshot(self, data: bytes) -> str:
        """A snapshot as it may be stored."""
        if not self._rules and len(data) < LONGEST // 10 and not may_be_sensitive(data):
            plain = data.decode()
            if scrub(plain) == plain:
                return plain
        try:
            return self._mask_parts(data)
        except (ValueError, RecursionError):  # One odd value must not cost the rest of its batch.
            return blank(WITHHELD).decode()

    def _mask_parts(self, data: bytes) -> str:
        input, variables, *rest, reasons = _PARTS.decode(data)
        rest.append([_AT_A_CUT.sub("…", one) if "…" in one else one for one in reasons])
        masked_input = self._value(input)
        masked_variables, changed = self._variables(scrub(bytes(variables).decode()))
        changed = changed or masked_input != input
        return encode((masked_input, masked_variables, *self._value(rest), changed)).decode()

    def _mask_variables(self, data: str) -> tuple[Json, bool]:
        variables = msgspec.json.decode(data)
        masked = self._value(variables)
        return masked, masked != variables or "[secret]" in data

    def text(self, text: str) -> str:
        """The text masked. If a rule fails, none of it is kept."""
        try:
            masked = self._remembered(scrub(text.removesuffix(_TO_CUT)))
        except Exception as error:
            if isinstance(error, TimeoutError) and time.monotonic() > self._resting_until:
                self._resting_until = time.monotonic() + _FUNCTION_SECONDS
            if not self._warned:
                self._warned = True
                # Only the kind of error, because its message may quote the text.
                logging.getLogger("evalship").warning(
                    "evalship: a rule in trace.redact failed (%s), so traces withhold that text.",
                    type(getattr(error, "error", error)).__name__,
                )
            return WITHHELD
        return masked[:-_MARGIN] + CUT if text.endswith(_TO_CUT) else masked

    def _apply(self, text: str) -> str:
        if self._rules and time.monotonic() < self._resting_until:
            raise TimeoutError  # Waiting for each text of a batch in turn would hold up the exit.
        # Ours go first: a user's rule might take the middle out of a card, and leave the rest.
        text = redact(text)
        for rule in self._rules:
            text = rule(text)
        return text

    def _value(self, value: Any, key: str = "") -> Any:
        if isinstance(value, dict):
            return {
                name if name in _OUR_KEYS else self.text(name): self._value(item, name[-40:])
                for name, item in value.items()
            }
        if isinstance(value, list):
            return [self._value(item, key) for item in value]
        if not value or value is True or (key in ("role", "type") and value in _OUR_VALUES):
            return value
        if key not in _OUR_KEYS:
            if _SECRET_KEY.search(key):
                return "[secret]"
            # A name says what a bare number is, as in {"phone": 5550100} or {"order": ...}.
            if (number := str(value)).isdecimal() and len(number) < 20:
                named = redact(f"{key}: {number}").rpartition(": ")[2]
                masked = self.text(number) if self._rules and named == number else named
                return value if masked == number else masked
        masked = self.text(str(value))
        return value if masked == str(value) else masked


def _build_rule(rule: Any, folder: Path) -> Callable[[str], str]:
    if isinstance(rule, str):
        return partial(compile_pattern(rule).sub, _mask_match, timeout=REGEX_SECONDS)
    from evalship.core import loop, usercode

    function = usercode.load_function(rule["python"], folder)

    def apply(text: str) -> str:
        masked = loop.run(asyncio.wait_for(usercode.call(function, text), _FUNCTION_SECONDS))
        if not isinstance(masked, str):
            raise TypeError("a redaction function returns text")
        return masked

    return apply


def _mask_match(match: Any) -> str:
    return "[redacted]" if match[0] else ""
