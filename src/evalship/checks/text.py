"""How checks normalise text before they compare it.

Each step includes the one before it:

    unify_characters   one form for each quote, dash, digit and accent
    fold               also ignores letter case and line wrapping
    normalise          also ignores outer space and a final full stop
"""

import json
import re
from collections.abc import Iterable
from functools import cache
from typing import TYPE_CHECKING, Literal
from unicodedata import normalize

from evalship.core.errors import UsageError
from evalship.core.patterns import compile_pattern

if TYPE_CHECKING:
    from regex import Pattern

# Ranges of characters, to be put between square brackets in a pattern.
_HAN_AND_KANA = "\u3005-\u3007\u3041-\u30fa\u30fc\u3400-\u9fff\uf900-\ufaff\U00020000-\U000323af"
_SOUTHEAST_ASIAN = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff"  # Thai, Lao, Burmese and Khmer.
UNSPACED = _HAN_AND_KANA + _SOUTHEAST_ASIAN  # Scripts that put no space between words.

_INVISIBLE = "\u00ad\u034f\u061c\u0640\u200b-\u200f\u202a-\u202e\u2060-\u2069\ufe00-\ufe0f\ufeff"
VISIBLE = re.compile(rf"[^\s{_INVISIBLE}]")
_TYPOGRAPHY = dict(zip("‘’‚‛ʼ´′“”„‟″‐‑‒–—―−⁄∕٫٬٪", "'''''''\"\"\"\"\"-------//.,%", strict=True))
# Starting with "any non-ASCII character" makes the search several times faster.
_VARIANT = rf"[^\0-\x7f](?<=[{''.join(_TYPOGRAPHY)}{_INVISIBLE}\d])"
_BEFORE_FRACTION = r"(?<=\d)(?=[¼-¾⅐-⅞])"
# NFKC would turn 10² into 102, and Acme™ into AcmeTM.
_RAISED = r"([⁰¹²³⁴-⁻™]+|(?<=\d)[₀-₉]+)"
_FULL_STOPS = tuple(".。।۔։።")
_SECOND_DOT = re.compile("i\u0307+")
TAG = "</?(?:b|i|u|em|strong|mark|code)>"
_EMPHASIS = rf"""
    (?=[*_`<]) (?:
      (?<![0-9A-Za-z)*]) (\*{{1,3}}) (?![\s)]) ([^*\n]++) (?<!\s) \1   # Not a*b*c or COUNT(*).
    | (?<!\w) (_{{1,3}}) (?!\s) ([^_\n]++) (?<!\s) \3 (?!\w)
    | (?<!`) ` ([^`\n]++) ` (?!`)
    | {TAG} )
"""
_ESCAPES = re.compile(r'(?:\\u[0-9a-fA-F]{4}|\\[nrt"/\\])+')
_MANY_WORDS = re.compile(r"(?s)\S.{0,65536}\S*")
_MANY_MARKS = re.compile(r"([^\0-\x7f](?<![\w\s])[^\w\s\0-\x7f]{31})")
_WORD = rf"[{_HAN_AND_KANA}]|[{_SOUTHEAST_ASIAN}]{{1,4}}|[^\W{UNSPACED}][^\s、。{UNSPACED}]*"


@cache
def compiled(source: str, flags: int = 0) -> re.Pattern[str]:
    """A verbose pattern. It is compiled on first use, since most runs need few of them."""
    return re.compile(source, re.VERBOSE | flags)


def composed(form: Literal["NFC", "NFKC"], text: str) -> str:
    """Unicode normalisation, done in pieces since a long run of accents takes quadratic time."""
    if len(text) < 256 or text.isascii():
        return normalize(form, text)
    return "".join(normalize(form, piece) for piece in _MANY_MARKS.split(text))


def _usual_form(variant: re.Match[str]) -> str:
    return str(int(variant[0])) if variant[0].isdecimal() else _TYPOGRAPHY.get(variant[0], "")


def unify_characters(text: str) -> str:
    """One spelling for each quote, dash, space, digit, accent and width of letter."""
    if text.isascii():
        return text
    text = compiled(_VARIANT).sub(_usual_form, text)
    if composed("NFKC", text) == text:
        return text
    pieces = compiled(_RAISED).split(compiled(_BEFORE_FRACTION).sub(" ", text))
    pieces[::2] = [composed("NFKC", piece) for piece in pieces[::2]]
    return compiled(_VARIANT).sub(_usual_form, "".join(pieces))  # NFKC makes ½ into 1⁄2.


def fold(text: str) -> str:
    """Text as a search for a phrase sees it, with no letter case or line wrapping."""
    if not text.isascii():
        # The capital İ of Turkish folds to an i with a second dot.
        text = composed("NFC", _SECOND_DOT.sub("i", unify_characters(text).casefold()))
    # The sentinels keep a space at either end, which is how a phrase asks for a whole word.
    return " ".join(map(" ".join, _words(f"|{text.lower()}|")))[1:-1]


def normalise(text: str) -> str:
    """Text as `equals` sees it: folded, with no outer space or final full stop."""
    is_one_word = text.isascii() and " " not in text and text.isprintable()
    text = text.lower() if is_one_word else fold(text).strip()
    if text.endswith(_FULL_STOPS) and (rest := text[:-1].rstrip()):
        return text if rest.endswith(_FULL_STOPS) else rest
    return text


def unemphasised(text: str) -> str:
    """A text without the marks that make it bold, italic or code."""
    for _ in range(2):  # One kind may be inside another.
        if any(mark in text for mark in "*_`<"):
            text = compiled(_EMPHASIS).sub(
                lambda found: found[2] or found[4] or found[5] or "", text
            )
    return text


def with_unescaped(text: str) -> list[str]:
    """A text as it stands, and as a caller that parses it as JSON would see it."""
    if "\\" not in text:
        return [text]
    return [text, _ESCAPES.sub(lambda run: json.loads(f'"{run[0]}"'), text)]


def _words(text: str) -> Iterable[list[str]]:
    """A text's words in batches, since a list of them all takes twenty times its memory."""
    if len(text) < 2**16:
        return (text.split(),)
    return (batch[0].split() for batch in _MANY_WORDS.finditer(text))


def count_words(text: str) -> int:
    """Where a script has no spaces, a word is one Chinese or Japanese character, or four others."""
    if text.isascii() or not compiled(rf"[^\0-\x7f](?<=[{UNSPACED}])").search(text):
        return sum(map(len, _words(text)))
    return sum(1 for _ in compiled(_WORD).finditer(unify_characters(text)))


def unify_pattern(source: str) -> "Pattern[str]":
    """A user's regex, made to match text that has been through `unify_characters`."""

    def escaped(found: re.Match[str]) -> str:
        return re.escape(unify_characters(found[1])) if found[1] else found[0]

    try:
        return compile_pattern(re.sub(r"\\?([^\0-\x7f]+)|\\.", escaped, source))
    except UsageError:  # The ends of a range such as [ª-ÿ] may no longer be in order.
        return compile_pattern(source)
