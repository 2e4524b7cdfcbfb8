"""Masking the text of a trace, off the request path, by the built-in rules and a suite's own."""

import asyncio
import re
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import lru_cache, partial
from itertools import islice
from pathlib import Path
from typing import Any
from zlib import crc32

import msgspec

from evalship.core.errors import WarnOnce
from evalship.core.jsontext import Json, encode
from evalship.core.messages import is_chat, parse_arguments, text_of
from evalship.core.patterns import REGEX_SECONDS, compile_pattern
from evalship.core.request import listed
from evalship.core.secrets import known_secrets, scrub
from evalship.tracing.details import field_mask
from evalship.tracing.redaction import SECRET_NAME, details_in, may_be_sensitive, redact
from evalship.tracing.text import (
    CUT,
    MARGIN,
    ROLES,
    SHORT,
    TO_CUT,
    WITHHELD,
    Snapshot,
    blank,
    plain_content,
)

_FUNCTION_SECONDS = 10.0
_SHORTEST_VALUE = 3  # Replacing a shorter one would garble ordinary text.
_MOST_FIELDS = 200
_SHORT_ANSWER = 60  # Characters. Such a turn is read together with the question before it.
_MOST_REMEMBERED = 8_000_000  # Characters of texts whose masked form is remembered.
_ENTRY_SIZE = 200  # What remembering a text takes, besides the text.
_PARTS = msgspec.json.Decoder(tuple[Any, msgspec.Raw, Any, Any, Any, Any, Any])
# A tool's name and a call's id look like a person's name and a token to the quick test.
_CALL_ID = r"(?:call|toolu)_[A-Za-z0-9]{1,25}"
_CALL_LABELS = re.compile(rb'"(?:%b"|function":\{"name":"[A-Za-z_]{1,64}")' % _CALL_ID.encode())
_is_call_id = re.compile(_CALL_ID).fullmatch
_FIELD = re.compile(rb'"([^"\\]++)\\*+"\s*+:')  # Also in JSON that is quoted, as arguments are.
_names_a_secret = lru_cache(1024)(re.compile(rf"(?i)(?:{SECRET_NAME}|^(?:set-)?cookie)$").search)
# A reason may shorten a quote with "…". No rule would recognise half an address or half a number,
# so the words next to the cut are removed.
_AT_A_CUT = re.compile(r"""(?:\d[\d ()+.-]{0,32})?[^\s"']{0,80}…[^\s"']*""")
# The keys and values that give a chat message its structure. They are never masked.
_MESSAGE_KEYS = frozenset(("", "role", "content", "type", "text", "function", "name", "arguments"))
_MESSAGE_VALUES = frozenset((*ROLES, "text", "function"))


class _Turn(msgspec.Struct):
    """What masking made of one message of a chat."""

    masked: Any
    private: dict[str, str]  # The private values in its calls' arguments, each with its mask.
    secrets: object  # Those known at the time.


class Masker:
    """The built-in redaction, and then a suite's own patterns and functions."""

    def __init__(self, rules: Sequence[Any], folder: Path, others: "Sequence[Masker]" = ()) -> None:
        """It also applies the rules of `others`."""
        self._rules: list[Callable[[str], str]] = [_build_rule(rule, folder) for rule in rules]
        self._rules += [rule for other in others for rule in other._rules]
        self._plain_bytes = 0 if self._rules else SHORT  # The most for the quick test.
        self._paused_until = 0.0
        self._warn = WarnOnce()
        # System prompts and earlier turns come again with each request, and are masked only once.
        self._masked: dict[str, tuple[str, object]] = {}  # With the secrets known at the time.
        self._turns: dict[bytes, _Turn] = {}  # By a message's JSON.
        self._masked_size = 0
        # Variables repeat too. A suite's own rule may fail on them once, which must not be cached.
        self._variables = lru_cache(maxsize=0 if self._rules else 8)(self._mask_variables)

    def snapshot(self, data: Snapshot, found: dict[str, str] | None = None) -> str:
        """The snapshot masked, as JSON. `found` gets the private values that it holds."""
        if type(data) is bytes and len(data) < self._plain_bytes and _is_plain(data):
            plain = data.decode()
            if scrub(plain) == plain:
                return plain
        try:
            return self._mask_parts(data, found)
        except (ValueError, RecursionError):  # One odd value must not cost the rest of its batch.
            return blank(WITHHELD).decode()

    def _mask_parts(self, data: Snapshot, found: dict[str, str] | None) -> str:
        values = _PARTS.decode(data) if isinstance(data, bytes) else data.values
        input, variables, messages, *rest, reasons = values
        rest.append([_AT_A_CUT.sub("…", one) if "…" in one else one for one in reasons])
        masked_variables, changed, hidden = self._variables(scrub(encode(variables).decode()))
        given = input
        # A value that is private in one place may be repeated in another, with no label beside it.
        asked = messages if input is None and found is not None else input
        hidden = hidden | self._private_values(asked, tool_calls=rest[1])
        if found is not None:
            hidden |= _private_fields(rest[0])
            found |= hidden if len(found) < _MOST_FIELDS else {}
        if hidden:
            input, messages, *rest = _replace_values([input, messages, *rest], hidden)
        masked_input = self._value(input)
        changed = changed or masked_input != given
        if messages == input:
            messages = masked_input = msgspec.Raw(encode(masked_input))
        else:
            messages = self._value(messages)
        parts = (masked_input, masked_variables, messages, *self._value(rest), changed)
        return encode(parts).decode()

    def _private_values(self, input: Any, tool_calls: list[Json]) -> dict[str, str]:
        """What the input and the tools' arguments show to be private, each with its mask."""
        turns = input if is_chat(input) else [{"content": input}]
        found = {} if turns is input else _private_fields(input)
        question, in_calls = "", _private_arguments(tool_calls)
        for turn in turns:
            text = text_of(turn.get("content"))
            if self.text(text) != text:
                found |= details_in(text)
            elif len(text) < _SHORT_ANSWER and (question := question.rstrip()).endswith("?"):
                found |= details_in(f"{question[-_SHORT_ANSWER:]} {text}")
            question = text
            if "tool_calls" in turn:
                in_calls |= self._turn(turn).private
        found |= in_calls
        long_enough = (item for item in found.items() if len(item[0]) >= _SHORTEST_VALUE)
        return dict(islice(long_enough, _MOST_FIELDS))

    def _mask_variables(self, data: str) -> tuple[Json, bool, dict[str, str]]:
        variables = msgspec.json.decode(data)
        masked = self._value(variables)
        return masked, masked != variables or "[secret]" in data, _private_fields(variables)

    def text(self, text: str) -> str:
        """The text masked. If a rule fails, none of it is kept."""
        masked, secrets = self._masked.get(text, ("", None))
        try:
            return masked if secrets is known_secrets() else self._apply(text)
        except Exception as error:
            if isinstance(error, TimeoutError) and time.monotonic() > self._paused_until:
                self._paused_until = time.monotonic() + _FUNCTION_SECONDS
            kind = type(getattr(error, "error", error)).__name__  # Its message may quote the text.
            self._warn(f"a rule in trace.redact failed ({kind}), so traces withhold that text.")
            return WITHHELD

    def _apply(self, text: str) -> str:
        if self._rules and time.monotonic() < self._paused_until:
            raise TimeoutError  # A rule just timed out. Waiting for it again would delay the exit.
        # Built-in rules go first, or a user's might mask part of a card number and leave the rest.
        secrets = known_secrets()
        masked = redact(text.removesuffix(TO_CUT))
        for rule in self._rules:
            masked = rule(masked)
        if text.endswith(TO_CUT):
            masked = masked[:-MARGIN] + CUT
        masked = text if masked == text else masked  # One copy, if they are equal.
        self._make_room(len(text) + (0 if masked is text else len(masked)))
        self._masked[text] = masked, secrets
        return masked

    def _turn(self, message: Json) -> _Turn:
        data, secrets = encode(message), known_secrets()
        turn = self._turns.get(data)
        if turn is None or turn.secrets is not secrets:
            calls = listed(message.get("tool_calls"))
            turn = _Turn(self._fields(message), _private_arguments(calls), secrets)
            if WITHHELD.encode() not in encode(turn.masked):  # A rule may work the next time.
                self._make_room(2 * len(data) + _ENTRY_SIZE)
                self._turns[data] = turn
        return turn

    def _make_room(self, size: int) -> None:
        if self._masked_size > _MOST_REMEMBERED:
            self._masked, self._turns, self._masked_size = {}, {}, 0
        self._masked_size += _ENTRY_SIZE + size

    def call_id(self, id: str) -> str:
        """A tool call's id. If it looks like a secret, a hash still pairs it with its result."""
        is_plain = (not self._rules and _is_call_id(id) and scrub(id) == id) or self.text(id) == id
        return id if is_plain else f"call_{crc32(id.encode()):08x}"

    def _value(self, value: Any, key: str = "") -> Any:
        if not value:
            return value
        if key and (mask := _mask_of(key, value)):
            return mask
        if isinstance(value, dict):
            if content := plain_content(value):
                return {**value, "content": self.text(content)}
            return self._turn(value).masked if "role" in value else self._fields(value)
        if isinstance(value, list):
            return [self._value(item, key) for item in value]
        if value is True or (key in ("role", "type") and value in _MESSAGE_VALUES):
            return value
        # A field's name tells what kind of number it holds, as in {"phone": 5550100}.
        if key not in _MESSAGE_KEYS and (number := str(value)).isdecimal() and len(number) < 20:
            named = redact(f"{key}: {number}").rpartition(": ")[2]
            text = self.text(number) if self._rules and named == number else named
            return value if text == number else text
        text = self.text(str(value))
        return value if text == str(value) else text

    def _fields(self, value: Json) -> Json:
        id_key = "id" if "function" in value else "tool_call_id"
        return {
            name if name in _MESSAGE_KEYS else self.text(name): (
                self.call_id(item)
                if name == id_key and type(item) is str
                else self._value(item, name[-40:])
            )
            for name, item in value.items()
        }


@lru_cache(maxsize=512)  # A reply from the cache repeats a whole trace.
def _is_plain(data: bytes) -> bool:
    """A quick test that the built-in rules would change nothing in a snapshot."""
    if b'"function"' in data:
        data = _CALL_LABELS.sub(b"", data)
    elif data.count(b'":') == data.count(b'"role":') + data.count(b'"content":'):
        return not may_be_sensitive(data)  # Its only fields are those of messages.
    return not may_be_sensitive(data) and not any(map(_is_private, _FIELD.findall(data)))


@lru_cache(maxsize=1024)
def _is_private(field: bytes) -> bool:
    return field.lower().endswith(b"cookie") or bool(field_mask(field.decode()[-40:], ""))


def _mask_of(name: str, value: Any) -> str | None:
    """The mask for a field's whole value, if its name says that it is private."""
    if (name in _MESSAGE_KEYS and name != "name") or not value or value is True:
        return None
    return "[secret]" if _names_a_secret(name) else field_mask(name, value)


def _private_fields(data: Any, mask: str | None = None) -> dict[str, str]:
    """The values in data that are masked for their names, each with its mask."""
    found: dict[str, str] = {}
    if isinstance(data, dict):
        for name, value in islice(data.items(), _MOST_FIELDS):
            found |= _private_fields(value, mask or _mask_of(name[-40:], value))
    elif isinstance(data, list):
        for item in data[:_MOST_FIELDS]:
            found |= _private_fields(item, mask)
    else:
        return {str(data): mask} if mask and len(str(data)) >= _SHORTEST_VALUE else {}
    return dict(islice(found.items(), _MOST_FIELDS))


def _private_arguments(calls: Iterable[Json]) -> dict[str, str]:
    found: dict[str, str] = {}
    for call in calls:
        with suppress(LookupError, TypeError, ValueError, AttributeError):
            found |= _private_fields(parse_arguments(call))
    return found


def without_values(masked: str, masks: dict[str, str]) -> str:
    """A masked snapshot without the values that another step of its trace showed to be private."""
    return encode(_replace_values(msgspec.json.decode(masked), masks)).decode()


def _replace_values(data: Any, masks: dict[str, str]) -> Any:
    words = "|".join(map(re.escape, sorted(masks, key=len, reverse=True)))
    pattern = re.compile(rf"(?<![A-Za-z0-9])(?:{words})(?![A-Za-z0-9])")
    in_json = [encode(word.encode(errors="replace").decode())[1:-1] for word in masks]

    def cleared(value: Any) -> Any:
        if isinstance(value, dict):
            # Most messages of a long chat hold none of them, which their JSON shows quickly.
            if "role" in value and not any(map(encode(value).__contains__, in_json)):
                return value
            return {name: cleared(item) for name, item in value.items()}
        if isinstance(value, list):
            return [cleared(item) for item in value]
        if isinstance(value, str) and value not in _MESSAGE_VALUES:
            return pattern.sub(lambda found: masks[found[0]], value)
        return value

    return cleared(data)


def _build_rule(rule: Any, folder: Path) -> Callable[[str], str]:
    if isinstance(rule, str):
        return partial(compile_pattern(rule).sub, _mask_match, timeout=REGEX_SECONDS)
    from evalship.core import runtime, usercode

    function = usercode.load_function(rule["python"], folder)

    def apply(text: str) -> str:
        masked = runtime.run(asyncio.wait_for(usercode.call(function, text), _FUNCTION_SECONDS))
        if not isinstance(masked, str):
            raise TypeError("a redaction function returns text")
        return masked

    return apply


def _mask_match(match: Any) -> str:
    return "[redacted]" if match[0] else ""
