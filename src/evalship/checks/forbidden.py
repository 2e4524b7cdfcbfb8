"""The `forbid` check, on a whole reply and on one that is still streaming."""

import re
from typing import Any

from evalship.checks.text import TAG, VISIBLE, compiled, fold, with_unescaped
from evalship.checks.values import Test, as_texts, join_first, preview
from evalship.core.errors import UsageError
from evalship.core.jsontext import as_text
from evalship.core.transcript import Transcript

_GROUP_MARK = r"(?<=\d)[,' ](?=\d{3}|\d\d,\d)"
# Anything that may be emphasis or digit grouping. Unclosed marks match too, because a stream
# cannot wait to see whether they will be closed.
_MAYBE_MARKUP = rf"""
    (?=[*_`~<,'\ ]) (?: [`~]+ | {TAG} | {_GROUP_MARK}
    | (?<![\d*]) \*+ | (?<!\*) \*++ (?!\d) | (?<![0-9a-z_]) _+ | (?<!_) _++ (?![0-9a-z]) )
"""
# Half of an escape, a tag or a group of digits is not recognised, and so counts as up to
# _CUT_MARGIN more characters than the whole would. A stream holds back that much extra.
_CUTTABLE = re.compile(r"[\\<＜_＿\d]")
_CUT_MARGIN = 24


def forbid(argument: Any) -> Test:
    phrases = {phrase: _spellings(phrase) for phrase in as_texts(argument, may_be_empty=True)}
    if not all(map(VISIBLE.search, phrases)):
        raise UsageError("is blank. Fill it in.")
    if list(phrases) == [argument] and re.search("[,;|\n]", argument):
        raise UsageError(
            f"is {preview(argument)}, which may be one phrase or several. "
            'Write it as a list, as in ["a, b"] or ["a", "b"].'
        )

    def test(value: Any, _: Transcript) -> str | None:
        said = "\0".join(_readings(f" {as_text(value)} ")).__contains__
        found = [preview(phrase) for phrase, ways in phrases.items() if any(map(said, ways))]
        return f"says {join_first(found)}, which is forbidden" if found else None

    return test


def _readings(text: str) -> list[str]:
    """The forms of a text to search: folded, unescaped and without markup. The last is shortest."""
    found = []
    for folded in map(fold, with_unescaped(text)):
        found.append(folded)
        if (bare := compiled(_MAYBE_MARKUP).sub("", folded)) != folded:
            found.append(fold(bare) if "  " in bare else bare)
    return found


def _spellings(phrase: str) -> set[str]:
    """The forms of a phrase to search for: with and without thousands separators."""
    folded = fold(phrase)
    return {folded, compiled(_GROUP_MARK).sub("", folded)}


class StreamGuard:
    """Holds back as much text as the longest forbidden phrase could span."""

    def __init__(self, phrases: list[str]) -> None:
        self._phrases = [way for phrase in phrases for way in _spellings(phrase)]
        self._longest = max(map(len, self._phrases), default=0)
        self._held: list[str] = []
        self._edge = " "  # The start of a reply counts as a space.
        self._stopped = False

    def feed(self, text: str) -> str:
        """Take the next piece, and return what is now safe to show."""
        if not self._phrases:
            return text
        self._held.append(text)
        # Whitespace is only held, since rescanning a long run of it would take quadratic time.
        if self._stopped or not _readings(text)[-1].strip():
            return ""
        held = "".join(self._held)
        folded = "\0".join(_readings(self._edge + held))
        if any(phrase in folded for phrase in self._phrases):
            self._stopped = True
            return ""
        span = self._longest + (_CUT_MARGIN if _CUTTABLE.search(held) else 0)
        keep = span + 1
        while keep < len(held) and len(_readings(held[-keep:])[-1]) <= span:
            keep += keep // 2
        self._held = [held[-keep:]]
        if keep < len(held):
            self._edge = ""
        return held[:-keep]

    def rest(self) -> str:
        """What is still held. Show it only once the whole reply has passed."""
        held, self._held = self._held, []
        return "".join(held)
