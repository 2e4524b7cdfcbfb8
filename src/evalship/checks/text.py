"""Checks on the words of a reply."""

import json
import re
from collections.abc import Iterable
from typing import Any, Literal
from unicodedata import normalize

from evalship.checks.subject import Subject, Test
from evalship.checks.values import shown, some, texts
from evalship.core.errors import UsageError
from evalship.core.jsontext import as_text
from evalship.core.patterns import REGEX_SECONDS, compile_pattern

_TYPOGRAPHY = str.maketrans("‘’‚“”„‐‑–—−", "'''\"\"\"-----", "\u00ad\u200b\u200c\u200d\u2060\ufeff")
_ESCAPES = re.compile(r'(?:\\u[0-9a-fA-F]{4}|\\[nrt"/\\])+')
_MANY_WORDS = re.compile(r"(?s)\S.{0,65536}\S*")
_MANY_MARKS = re.compile(r"([^\w\s\0-\x7f]{32})")


def _composed(form: Literal["NFC", "NFKC"], text: str) -> str:
    """Accents in one spelling. In pieces, since a run of accents is sorted in quadratic time."""
    if len(text) < 256 or text.isascii():
        return normalize(form, text)
    return "".join(normalize(form, piece) for piece in _MANY_MARKS.split(text))


def normalise(text: str) -> str:
    """What `equals` compares: no outer space, letter case or final full stop."""
    text = text.strip().casefold() if text.isascii() else _composed("NFC", text.strip().casefold())
    return text[:-1].rstrip() if len(text) > 1 and text[-1] in ".。" else text


def fold(text: str) -> str:
    """What a search for a phrase compares: the words, however they are set or wrapped."""
    if not text.isascii():
        text = _composed("NFKC", _composed("NFKC", text.translate(_TYPOGRAPHY)).casefold())
    # The sentinels keep a space at either end, which is how a phrase asks for a whole word.
    return " ".join(map(" ".join, words(f"|{text.lower()}|")))[1:-1]


def readings(text: str) -> list[str]:
    """A text folded as it stands, and as a caller that parses it as JSON would see it."""
    if "\\" not in text:
        return [fold(text)]
    return [fold(text), fold(_ESCAPES.sub(lambda run: json.loads(f'"{run[0]}"'), text))]


def words(text: str) -> Iterable[list[str]]:
    """A text's words in batches, since a list of them all takes twenty times its memory."""
    if len(text) < 2**16:
        return (text.split(),)
    return (batch[0].split() for batch in _MANY_WORDS.finditer(text))


def one_of(argument: Any, exact: bool = False) -> Test:
    labels = texts(argument)
    allowed = set(labels if exact else map(normalise, labels))
    choices = some([shown(label, 30) for label in labels], most=6)

    def test(value: Any, _: Subject) -> str | None:
        text = as_text(value)
        if (text if exact else normalise(text)) in allowed:
            return None
        return f"{shown(value)} is not one of {choices}"

    return test


def forbid(argument: Any) -> Test:
    phrases = {fold(phrase): phrase for phrase in texts(argument, may_be_empty=True)}
    if not all(map(str.strip, phrases)):
        raise UsageError("is blank. Fill it in.")
    if list(phrases.values()) == [argument] and re.search("[,;|\n]", argument):
        raise UsageError(
            f"is {shown(argument)}, which may be one phrase or several. "
            'Write it as a list, as in ["a, b"] or ["a", "b"].'
        )

    def test(value: Any, _: Subject) -> str | None:
        text = "\0".join(readings(f" {as_text(value)} "))
        found = [shown(phrase) for folded, phrase in phrases.items() if folded in text]
        return f"says {some(found)}, which is forbidden" if found else None

    return test


def contains(argument: Any, exact: bool = False, any_of: bool = False) -> Test:
    prepare = str if exact else fold
    phrases = {phrase: prepare(phrase.strip()) for phrase in texts(argument)}

    def test(value: Any, _: Subject) -> str | None:
        text = prepare(as_text(value))
        absent = [shown(phrase) for phrase, ready in phrases.items() if not _holds(text, ready)]
        if not absent or (any_of and len(absent) < len(phrases)):
            return None
        return f"does not contain {some(absent, between=' or ')}"

    return test


def _holds(text: str, phrase: str) -> bool:
    """Whether the phrase is there, and not as a piece of another number: 8 is not in 128."""
    if not phrase or phrase not in text:
        return False
    before = r"(?<!\d)(?<!\d[.,])(?<!(?<!\w)-)" if phrase[0].isdigit() else ""
    after = r"(?!\d|,\d|\.0*[1-9])" if phrase[-1].isdigit() else ""
    return not (before or after) or bool(re.search(before + re.escape(phrase) + after, text))


def regex(argument: Any) -> Test:
    if isinstance(argument, list | dict) or not as_text(argument):
        raise UsageError(f"is {shown(argument)}. Give one regular expression, in single quotes.")
    source = _composed("NFC", as_text(argument))
    pattern = compile_pattern(source)

    def test(value: Any, _: Subject) -> str | None:
        if pattern.search(_composed("NFC", as_text(value)), timeout=REGEX_SECONDS):
            return None
        return f"does not match /{source}/"

    return test
