"""A check that is ready to run, and the grading of a reply, whole or as it streams."""

import asyncio
import re
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from msgspec import Struct

from evalship.checks.kinds import Kind
from evalship.checks.text import (
    VISIBLE,
    normalise,
    readings,
    spellings,
    unemphasised,
    unify_characters,
    unify_pattern,
)
from evalship.checks.values import CheckFailed, NotJson, Test
from evalship.core.errors import UsageError
from evalship.core.outcomes import Outcome
from evalship.core.patterns import REGEX_SECONDS, compile_pattern
from evalship.core.reply import Verdict
from evalship.core.transcript import Transcript
from evalship.core.usercode import Crashed, describe

# An escape, a tag or a group of digits reads longer once it is cut in half, by up to _HALVES.
_CUTTABLE = re.compile(r"[\\<＜_＿\d]")
_HALVES = 24

# A slow test, such as a user's function, returns an awaitable.
AnyTest = Test | Callable[[Any, Transcript], Awaitable[str | None]]


class Check(Struct, kw_only=True, eq=False):
    name: str
    kind: Kind
    outcome: Outcome  # If it fails.
    is_guard: bool  # It needs no right answer, so it also runs in production.
    enforce: bool = True
    variables: frozenset[str] = frozenset()  # What it asks of a case, by name.
    reads: frozenset[str] = frozenset()  # Those, and a function's parameters with a default.
    fingerprint: Any = None
    test_for: Callable[[Transcript], AnyTest]  # The test for one case. May raise UsageError.
    selectors: tuple[Callable[[Any], Any], ...] = ()
    unless: Callable[[str], bool] | None = None
    skips_tool_replies: bool = False
    reads_reasoning: bool = False
    fails_blank: bool = False  # Otherwise a blank reply would pass `max_words` and `forbid`.
    labels: list[str] = []  # Of `one_of`, if they are fixed.
    spellings: dict[str, str] = {}  # Those labels by what matches them, if the whole reply is one.
    phrases: list[str] | None = None  # Of a `forbid` that can watch a stream.

    def validate(self, transcript: Transcript) -> None:
        """Raise UsageError if this case cannot be checked, whatever the reply."""
        try:
            self.test_for(transcript)
        except UsageError as error:
            raise UsageError(f'check "{self.name}": {error.message}') from None


def compile_unless(source: str) -> Callable[[str], bool]:
    """The `unless` option: whether a reply matches, as it is written or once normalised."""
    as_written, for_plain = compile_pattern(source), unify_pattern(source)

    def excuses(text: str) -> bool:
        return bool(
            as_written.search(text, timeout=REGEX_SECONDS)
            or for_plain.search(unemphasised(unify_characters(text)), timeout=REGEX_SECONDS)
        )

    if excuses("") and excuses("\0"):
        raise UsageError(f"`unless: {source}` matches every reply. Make it narrower.")
    return excuses


async def grade(
    checks: Sequence[Check],
    transcript: Transcript,
    timeout: float,
    outcome_of: Callable[[Crashed], Awaitable[Outcome]] | None = None,
) -> list[Verdict]:
    """One verdict for each check, in order.

    `timeout` is for each function or embedding. `outcome_of` tells a function's outage from a bug.
    """
    verdicts = []
    is_blank = VISIBLE.search(transcript.text) is None
    for check in checks:
        outcome = check.outcome
        reason: Any
        try:
            if (is_blank and transcript.tool_calls and check.skips_tool_replies) or (
                check.unless and check.unless(transcript.text)
            ):
                reason = None
            elif is_blank and check.fails_blank:
                reason = "the reply is blank"
            else:
                value = (check.reads_reasoning and transcript.written) or transcript.text
                for select in check.selectors:
                    value = select(value)
                reason = check.test_for(transcript)(value, transcript)
                if reason and not isinstance(reason, str):
                    async with asyncio.timeout(timeout):
                        reason = await reason
        except Exception as error:
            outcome, reason = _failure(check, error)
            if outcome_of and isinstance(error, Crashed):
                outcome = await outcome_of(error)
        verdicts.append(
            Verdict(check.name, False, outcome, reason) if reason else Verdict(check.name, True)
        )
    return verdicts


def _failure(check: Check, error: Exception) -> tuple[Outcome, str]:
    if isinstance(error, NotJson) and check.outcome == "ungrounded":
        return "invalid_output", str(error)
    if isinstance(error, CheckFailed):
        return check.outcome, str(error)
    if isinstance(error, RecursionError):
        return check.outcome, "the reply is nested too deeply to check"
    if isinstance(error, TimeoutError):
        return "crashed", f'check "{check.name}" ran out of time'
    cause = str(error) if isinstance(error, UsageError | Crashed) else describe(error)
    return "crashed", f'check "{check.name}": {cause}'


def relabel(checks: Sequence[Check], text: str) -> str:
    """The label as the suite spells it, if the reply is one."""
    for check in checks:
        if check.spellings and text not in check.labels:
            return check.spellings.get(normalise(text), text)
    return text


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
