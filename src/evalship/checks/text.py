"""The one normalisation of text that checks compare by, and the guards on a reply's words."""

import json
import re
from collections.abc import Iterable
from functools import cache
from typing import TYPE_CHECKING, Any, Literal
from unicodedata import normalize

from evalship.checks.values import Test, as_texts, join_first, preview
from evalship.core.errors import UsageError
from evalship.core.jsontext import as_text
from evalship.core.patterns import REGEX_SECONDS, compile_pattern
from evalship.core.transcript import Transcript

if TYPE_CHECKING:
    from regex import Pattern

# These three are the insides of character classes.
_HAN_AND_KANA = "\u3005-\u3007\u3041-\u30fa\u30fc\u3400-\u9fff\uf900-\ufaff\U00020000-\U000323af"
_SOUTHEAST_ASIAN = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff"  # Thai, Lao, Burmese and Khmer.
UNSPACED = _HAN_AND_KANA + _SOUTHEAST_ASIAN  # Scripts that put no space between words.

_INVISIBLE = "\u00ad\u034f\u061c\u0640\u200b-\u200f\u202a-\u202e\u2060-\u2069\ufe00-\ufe0f\ufeff"
VISIBLE = re.compile(rf"[^\s{_INVISIBLE}]")
_TYPOGRAPHY = dict(zip("‘’‚‛ʼ´′“”„‟″‐‑‒–—―−⁄∕٫٬٪", "'''''''\"\"\"\"\"-------//.,%", strict=True))
# A pattern that opens with "not ASCII" is searched for several times as fast.
_VARIANT = rf"[^\0-\x7f](?<=[{''.join(_TYPOGRAPHY)}{_INVISIBLE}\d])"
_BEFORE_FRACTION = r"(?<=\d)(?=[¼-¾⅐-⅞])"
# NFKC would turn 10² into 102, and Acme™ into AcmeTM.
_RAISED = r"([⁰¹²³⁴-⁻™]+|(?<=\d)[₀-₉]+)"
_FULL_STOPS = tuple(".。।۔։።")
_SECOND_DOT = re.compile("i\u0307+")
_TAG = "</?(?:b|i|u|em|strong|mark|code)>"
_GROUP_MARK = r"(?<=\d)[,' ](?=\d{3}|\d\d,\d)"
_EMPHASIS = rf"""
    (?=[*_`<]) (?:
      (?<![0-9A-Za-z)*]) (\*{{1,3}}) (?![\s)]) ([^*\n]++) (?<!\s) \1   # Not a*b*c or COUNT(*).
    | (?<!\w) (_{{1,3}}) (?!\s) ([^_\n]++) (?<!\s) \3 (?!\w)
    | (?<!`) ` ([^`\n]++) ` (?!`)
    | {_TAG} )
"""
# All that may be emphasis or digit grouping. A stream cannot wait to see if a mark is closed.
_MAYBE_MARKUP = rf"""
    (?=[*_`~<,'\ ]) (?: [`~]+ | {_TAG} | {_GROUP_MARK}
    | (?<![\d*]) \*+ | (?<!\*) \*++ (?!\d) | (?<![0-9a-z_]) _+ | (?<!_) _++ (?![0-9a-z]) )
"""
_ESCAPES = re.compile(r'(?:\\u[0-9a-fA-F]{4}|\\[nrt"/\\])+')
_MANY_WORDS = re.compile(r"(?s)\S.{0,65536}\S*")
_MANY_MARKS = re.compile(r"([^\0-\x7f](?<![\w\s])[^\w\s\0-\x7f]{31})")
_WORD = rf"[{_HAN_AND_KANA}]|[{_SOUTHEAST_ASIAN}]{{1,4}}|[^\W{UNSPACED}][^\s、。{UNSPACED}]*"


@cache
def compiled(source: str, flags: int = 0) -> re.Pattern[str]:
    """A verbose pattern. It is compiled on first use, since most runs need few of them."""
    return re.compile(source, re.VERBOSE | flags)


def _composed(form: Literal["NFC", "NFKC"], text: str) -> str:
    """Accents in one spelling. In pieces, since a run of accents is sorted in quadratic time."""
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
    if _composed("NFKC", text) == text:
        return text
    pieces = compiled(_RAISED).split(compiled(_BEFORE_FRACTION).sub(" ", text))
    pieces[::2] = [_composed("NFKC", piece) for piece in pieces[::2]]
    return compiled(_VARIANT).sub(_usual_form, "".join(pieces))  # NFKC makes some, as in ½.


def fold(text: str) -> str:
    """What a search for a phrase compares: `plain`, without letter case or line wrapping."""
    if not text.isascii():
        # The capital İ of Turkish folds to an i with a second dot.
        text = _composed("NFC", _SECOND_DOT.sub("i", unify_characters(text).casefold()))
    # The sentinels keep a space at either end, which is how a phrase asks for a whole word.
    return " ".join(map(" ".join, _words(f"|{text.lower()}|")))[1:-1]


def normalise(text: str) -> str:
    """What `equals` compares: `fold`, without outer space or a final full stop."""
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


def readings(text: str) -> list[str]:
    """Each way in which a text may say a forbidden phrase. The last is the shortest."""
    found = []
    for folded in map(fold, with_unescaped(text)):
        found.append(folded)
        if (bare := compiled(_MAYBE_MARKUP).sub("", folded)) != folded:
            found.append(fold(bare) if "  " in bare else bare)
    return found


def spellings(phrase: str) -> set[str]:
    """What to look for in `readings`: a phrase, with and without its digits grouped."""
    folded = fold(phrase)
    return {folded, compiled(_GROUP_MARK).sub("", folded)}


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
    """A user's regex, made to match text that is `plain`."""

    def escaped(found: re.Match[str]) -> str:
        return re.escape(unify_characters(found[1])) if found[1] else found[0]

    try:
        return compile_pattern(re.sub(r"\\?([^\0-\x7f]+)|\\.", escaped, source))
    except UsageError:  # The ends of a range such as [ª-ÿ] may no longer be in order.
        return compile_pattern(source)


def one_of(argument: Any, exact: bool = False) -> Test:
    labels = as_texts(argument)
    allowed = set(labels if exact else map(normalise, labels))
    choices = join_first([preview(label, 30) for label in labels], most=6)

    def test(value: Any, _: Transcript) -> str | None:
        text = as_text(value)
        if (text if exact else normalise(text)) in allowed:
            return None
        return f"{preview(value)} is not one of {choices}"

    return test


def forbid(argument: Any) -> Test:
    phrases = {phrase: spellings(phrase) for phrase in as_texts(argument, may_be_empty=True)}
    if not all(map(VISIBLE.search, phrases)):
        raise UsageError("is blank. Fill it in.")
    if list(phrases) == [argument] and re.search("[,;|\n]", argument):
        raise UsageError(
            f"is {preview(argument)}, which may be one phrase or several. "
            'Write it as a list, as in ["a, b"] or ["a", "b"].'
        )

    def test(value: Any, _: Transcript) -> str | None:
        said = "\0".join(readings(f" {as_text(value)} ")).__contains__
        found = [preview(phrase) for phrase, ways in phrases.items() if any(map(said, ways))]
        return f"says {join_first(found)}, which is forbidden" if found else None

    return test


def regex(argument: Any) -> Test:
    if isinstance(argument, list | dict) or not as_text(argument):
        raise UsageError(f"is {preview(argument)}. Give one regular expression, in single quotes.")
    source = _composed("NFC", as_text(argument))
    pattern = compile_pattern(source)

    def test(value: Any, _: Transcript) -> str | None:
        if pattern.search(_composed("NFC", as_text(value)), timeout=REGEX_SECONDS):
            return None
        return f"does not match /{source}/"

    return test
