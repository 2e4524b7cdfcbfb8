"""Showing a reply as it arrives, without ever showing what a guard forbids."""

import re
from collections.abc import Sequence

from evalship.checks.check import Check
from evalship.checks.text import readings, spellings

# An escape, a tag or a group of digits reads longer once it is cut in half, by up to _HALVES.
_CUTTABLE = re.compile(r"[\\<＜_＿\d]")
_HALVES = 24


class StreamGuard:
    """Holds back as much text as the longest forbidden phrase could span."""

    def __init__(self, phrases: list[str]) -> None:
        self._phrases = [way for phrase in phrases for way in spellings(phrase)]
        self._longest = max(map(len, self._phrases), default=0)
        self._held: list[str] = []
        self._edge = " "  # The start of a reply counts as a space.
        self._stopped = False

    def feed(self, text: str) -> str:
        """Take the next piece, and return what is now safe to show."""
        if not self._phrases:
            return text
        self._held.append(text)
        # Endless space must not be read anew each time.
        if self._stopped or not readings(text)[-1].strip():
            return ""
        held = "".join(self._held)
        folded = "\0".join(readings(self._edge + held))
        if any(phrase in folded for phrase in self._phrases):
            self._stopped = True
            return ""
        span = self._longest + (_HALVES if _CUTTABLE.search(held) else 0)
        keep = span + 1
        while keep < len(held) and len(readings(held[-keep:])[-1]) <= span:
            keep += keep // 2
        self._held = [held[-keep:]]
        if keep < len(held):
            self._edge = ""
        return held[:-keep]

    def rest(self) -> str:
        """What is still held. Show it only once the whole reply has passed."""
        held, self._held = self._held, []
        return "".join(held)


def stream_guard(checks: Sequence[Check]) -> StreamGuard | None:
    """A guard for one stream, or None if the enforced guards need the whole reply."""
    phrases = []
    for check in checks:
        if check.is_guard and check.enforce:
            if check.phrases is None:
                return None
            phrases += check.phrases
    return StreamGuard(phrases)
