"""The words of a search, and how they match stored text in any letter case and any script."""

import re
from collections import defaultdict
from functools import cache
from unicodedata import combining

from evalship.core.jsontext import encode

_MOST_WORDS = 32  # A longer search is taken as one phrase.
_LAST_CASED = 0x1E943  # No later character has a case.
_DOT = "\u0307"
_ALSO_NOT_ASCII = "f+[fil]|st|[iks]"  # Ligatures, ß and a few signs fold to these.


class Word(str):
    """A folded word, as it stands in JSON. As a parameter, it is for `Connection.may_hold`."""


def words_of(search: str) -> list[Word]:
    """What a trace must have all of, longest first. Words in double quotes stay together."""
    found = [one or other for one, other in re.findall(r'"([^"]+)"|(\S+)', search)]
    stored = (
        encode(word.encode(errors="replace").decode())[1:-1]
        for word in (found if len(found) <= _MOST_WORDS else [search.strip()])
    )
    words = dict.fromkeys(Word(fold(word).decode()) for word in stored)
    return sorted(words, key=len, reverse=True)


def fold(text: bytes) -> bytes:
    """Unicode's case folding, under which Turkish's dotted and dotless i are one letter too."""
    if text.isascii():
        return text.lower()
    folded = text.decode(errors="replace").casefold()
    return folded.replace("\u0131", "i").replace(f"i{_DOT}", "i").encode()


def outline_of(word: str) -> str:
    """A pattern for LIKE, which is quick but knows only ASCII's cases, so it skips the rest."""
    letters = (
        it if it.isascii() or (it.upper() == it and not combining(it)) else "%" for it in word
    )
    return re.sub(f"(?:{_ALSO_NOT_ASCII}|[%_\\\\])+", "%", f"%{''.join(letters)}%")


def pattern_of(word: str) -> str:
    """A regular expression for every text that folds to this word, and for a few others.

    It has no character classes, so it also works where a character is read as its bytes.
    """
    parts = []
    for at, letter in enumerate(word):
        sources = _sources().get(letter, {})
        own = f"\\{letter}" if letter.isascii() and not letter.isalnum() else letter
        # One character may stand for this letter and the one before it, as ß does for ss.
        is_optional = at and any(word[at - 1 : at + 1] in it for it in sources.values())
        parts.append(f"(?:{'|'.join([own, *sources])}){'?' * bool(is_optional)}")
        parts += [f"(?:{_DOT})?"] * (letter == "i")
    return "".join(parts)


@cache
def _sources() -> dict[str, dict[str, str]]:
    """For a letter, each other character whose folded form has it, with that form."""
    sources = defaultdict[str, dict[str, str]](dict)
    for character in map(chr, range(_LAST_CASED + 1)):
        if character.casefold() != character or character == "\u0131":
            for letter in (folded := fold(character.encode()).decode()):
                sources[letter][character] = folded
    return sources
