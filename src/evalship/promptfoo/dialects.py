"""Translates JavaScript's regexes and Ajv's schemas, which promptfoo uses, into Python's."""

import re
from collections.abc import Callable
from typing import Any

from evalship.core.errors import UsageError
from evalship.core.jsontext import Json

Caveat = Callable[[str], None]  # Called with each difference that a translation leaves.

_ESCAPE = r"\\(?:x[\da-fA-F]{2}|u[\da-fA-F]{4}|c[a-zA-Z]|k<\w+>|.)"
_TOKEN = re.compile(
    rf"(?s){_ESCAPE}|\[(?:\\.|[^\]\\])*+\]?|\(\?(?:[:=!]|<[=!]?)?|(?:[*+?]|\{{\d+,?\d*+\}})[?+]?|."
)
_IN_CLASS = re.compile(rf"(?s)(-?)(\\[dwsDWS])(-?)|{_ESCAPE}|\[")
# In JavaScript, digits and word characters are ASCII only.
_WORD = "0-9A-Za-z_"
_RANGES = {
    r"\d": "0-9",
    r"\w": _WORD,
    r"\D": r"\x00-/:-\U0010ffff",
    r"\W": r"\x00-/:-@\[-^`\x7b-\U0010ffff",
}
_SPELLINGS = {
    **{escape: f"[{ranges}]" for escape, ranges in _RANGES.items()},
    r"\b": f"(?:(?<![{_WORD}])(?=[{_WORD}])|(?<=[{_WORD}])(?![{_WORD}]))",
    r"\B": f"(?:(?<=[{_WORD}])(?=[{_WORD}])|(?<![{_WORD}])(?![{_WORD}]))",
    "$": r"\Z",
    ".": r"[^\n\r\u2028\u2029]",
    "[^]": "(?s:.)",
    "[]": "(?!)",
}

_DATE = r"\d{4}-(0[1-9]|1[0-2])-(0[1-9]|[12]\d|3[01])"
_TIME = r"([01]\d|2[0-3]):[0-5]\d:([0-5]\d|60)(\.\d+)?([Zz]|[+-]\d\d(:?\d\d)?)"
_BYTE = r"(25[0-5]|(2[0-4]|1\d|[1-9]?)\d)"
_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}[Tt ]{_TIME}",
    "email": r'[^\s@.,;:<>()"]+(\.[^\s@.,;:<>()"]+)*@[a-zA-Z\d-]+(\.[a-zA-Z\d-]+)+',
    "uri": r"[a-zA-Z][a-zA-Z\d+.-]*:[!-~]+",
    "url": r"(https?|ftp)://\S+",
    "uuid": r"(urn:uuid:)?[\da-fA-F]{8}(-[\da-fA-F]{4}){3}-[\da-fA-F]{12}",
    "ipv4": rf"{_BYTE}(\.{_BYTE}){{3}}",
}
# Schema keywords whose keys are the user's own names, and those whose values are not schemas.
_BY_NAME = ("properties", "patternProperties", "definitions", "$defs", "dependencies")
_DATA = ("const", "enum", "default", "examples")


def to_pattern(source: str, caveat: Caveat, *, unicode: bool = False) -> str:
    """A pattern that matches what JavaScript's does. `unicode` is its `u` flag."""

    def escape(token: str) -> str:
        letter, rest = token[1:2], token[2:]
        if letter == "c" and rest:
            return rf"\x{ord(rest) % 32:02x}"
        if letter == "k" and rest:
            return f"(?P={rest[1:-1]})"
        if rest or not letter.isalpha() or letter in "bfnrtvsS" or (unicode and letter in "pP"):
            return token
        caveat(f'to promptfoo, {token} is only the letter "{letter}", so it is that here too.')
        return letter

    def in_class(found: re.Match[str]) -> str:
        if found[2]:  # Beside a class such as \d, a hyphen is a literal and not a range.
            return "\\-" * len(found[1]) + _RANGES.get(found[2], found[2]) + "\\-" * len(found[3])
        return r"\[" if found[0] == "[" else escape(found[0])

    def respelled(token: str) -> str:
        if token in _SPELLINGS:
            return _SPELLINGS[token]
        if token == "(?" or (token[0] in "*+?{" and token[1:].endswith("+")):
            raise UsageError("its pattern has a flag or other syntax that JavaScript lacks.")
        if token[0] == "[":
            return "[" + _IN_CLASS.sub(in_class, token[1:])
        if token == "{" and not unicode:
            return r"\{"
        return escape(token) if token[0] == "\\" else token

    if not unicode and re.search(r"[\U00010000-\U0010ffff]|\\u[dD][89a-fA-F]", source):
        caveat("an emoji is one character here, and two to promptfoo.")
    if re.search(r"\\[1-9k]", source) and re.search(r"\||\)[?*{]", source):
        caveat("a reference to a group that did not match fails here, and passes in promptfoo.")
    return "".join(map(respelled, _TOKEN.findall(source)))


def to_schema(schema: Json, caveat: Caveat) -> Json:
    """A schema that passes what Ajv does, which reads draft 7, `nullable` and `format`."""
    draft: Json = {}

    def converted(part: Any) -> Any:
        if not isinstance(part, dict):
            return list(map(converted, part)) if isinstance(part, list) else part
        new: Json = {}
        for key, value in part.items():
            if key in _BY_NAME and isinstance(value, dict):
                new[key] = {name: converted(inner) for name, inner in value.items()}
            else:
                new[key] = value if key in _DATA else converted(value)
        if "dependencies" in new or isinstance(new.get("items"), list):
            draft["$schema"] = "http://json-schema.org/draft-07/schema#"
        if new.pop("nullable", False) and isinstance(new.get("type"), str):
            new["type"] = [new["type"], "null"]
        if isinstance(name := new.get("format"), str):
            how = "checked by its shape only" if name in _FORMATS else "not checked"
            caveat(f'the format "{name}" is {how}.')
            if name in _FORMATS:
                new.setdefault("pattern", f"^{_FORMATS[name]}$")
        if isinstance(new.get("pattern"), str):
            new["pattern"] = to_pattern(new["pattern"], caveat, unicode=True)
        return new

    result: Json = converted(schema)
    return draft | result
