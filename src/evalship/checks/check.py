"""A check that is ready to run, and the grading of a reply, whole or as it streams."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from pathlib import Path
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from evalship.checks.evidence import Evidence, NoEvidence
from evalship.checks.forbidden import StreamGuard
from evalship.checks.kinds import Kind
from evalship.checks.text import (
    VISIBLE,
    normalise,
    unemphasised,
    unify_characters,
    unify_pattern,
)
from evalship.checks.values import CheckFailed, NotJson, Reason, Test
from evalship.core.errors import UsageError
from evalship.core.outcomes import Outcome
from evalship.core.patterns import LIMIT, compile_pattern
from evalship.core.reply import Verdict
from evalship.core.steps import Step
from evalship.core.transcript import Transcript
from evalship.core.usercode import Crashed, describe

# A slow test, such as a user's function, returns an awaitable.
AnyTest = Test | Callable[[Any, Transcript], Awaitable[str | None]]


class Check(Struct, kw_only=True, eq=False):
    """One item of a suite's `checks`, as `build_check` makes it."""

    name: str
    kind: Kind
    outcome: Outcome  # Of a reply that fails it.
    is_guard: bool  # It needs no right answer, so it also runs in production.
    enforce: bool = True
    variables: frozenset[str] = frozenset()  # The variables that each case must have.
    reads: frozenset[str] = frozenset()  # Those, and a function's optional parameters.
    fingerprint: Any = None  # Its argument and options, so that the gate can tell it was edited.
    function: Callable[..., Any] | None = None  # Of a `python` check,
    reference: Any = None  # how the suite named it,
    folder: Path = Path()  # and from where.
    test_for: Callable[[Transcript], AnyTest]  # The test for one case. May raise UsageError.
    selectors: tuple[Callable[[Any], Any], ...] = ()  # `at` and `extract`, in that order.
    at: str | None = None  # The path to the part of the reply that it reads.
    reads_conversation: bool = False  # It is given all that the assistant said.
    evidence: Evidence | None = None  # What must have been seen of the run.
    needs_steps: bool = False  # Without them, its case is unanswered.
    parts: frozenset[str] = frozenset()  # Those of `run.PARTS` that its function asks for.
    is_error: Callable[[Step], bool] | None = None  # Whether a call's result matches `failed`.
    unless: Callable[[str], bool] | None = None
    skips_tool_replies: bool = False  # It passes a reply that only calls a tool.
    reads_reasoning: bool = False  # It is given the reply with its <think> block.
    fails_blank: bool = False  # Otherwise a blank reply would pass `max_words` and `forbid`.
    labels: list[str] = []  # Of `one_of`, if they are fixed.
    spellings: dict[str, str] = {}  # Those labels by their normalised form, for `relabel`.
    phrases: list[str] | None = None  # What it forbids in a stream. None if it needs it whole.

    @property
    def reads_steps(self) -> bool:
        """Whether a step that is yet to arrive could change its verdict."""
        return self.needs_steps or self.kind.needs in (("tool_calls",), ("context",))

    @property
    def is_pure(self) -> bool:
        """Whether it reads only text, and calls no user's function or model."""
        return self.kind.needs == ("text",) and not self.kind.is_function

    def validate(self, transcript: Transcript) -> None:
        """Raise UsageError if this case cannot be checked, whatever the reply."""
        try:
            self.test_for(transcript)
        except UsageError as error:
            raise UsageError(f'check "{self.name}": {error.message}') from None


async def grade(
    checks: Sequence[Check],
    transcript: Transcript,
    timeout: float,
    outcome_of: Callable[[Crashed], Awaitable[Outcome]] | None = None,
) -> list[Verdict]:
    """One verdict for each check, in order.

    `timeout` applies to each user's function or embedding. When such a function raises,
    `outcome_of` decides whether that was an outage or a bug.
    """
    verdicts: list[Verdict] = []
    for check in checks:
        outcome = check.outcome
        reason: Any
        try:
            if check.evidence:
                check.evidence(transcript)
            reason = (_test_conversation if check.reads_conversation else _test)(check, transcript)
            if reason and not isinstance(reason, str):
                async with asyncio.timeout(timeout):
                    reason = await reason
        except Exception as error:
            outcome, reason = _failure(check, error)
            if outcome == "no_steps" and any(it.reason == reason for it in verdicts):
                reason = reason.partition(". ")[0]  # An earlier verdict gives the remedy.
            if outcome_of and isinstance(error, Crashed):
                outcome = await outcome_of(error)
        verdicts.append(_failed(check, outcome, reason) if reason else Verdict(check.name, True))
    return verdicts


def passes(check: Check, transcript: Transcript) -> bool:
    """Whether a pure check passes a made-up reply, such as a real one without its wrapping."""
    try:
        return not _test(check, transcript)
    except (CheckFailed, UsageError, RecursionError, TimeoutError):
        return False


def _test(check: Check, transcript: Transcript) -> Awaitable[str | None] | str | None:
    is_blank = VISIBLE.search(transcript.text) is None
    # A function that is given the run, and not variables of those names, has something to read.
    if (
        is_blank
        and check.skips_tool_replies
        and transcript.tool_calls
        and check.parts <= transcript.variables().keys()
    ):
        return None
    if check.unless and check.unless(transcript.text):
        return None
    if is_blank and check.fails_blank:
        return "the reply is blank"
    value = (check.reads_reasoning and transcript.written) or transcript.text
    for select in check.selectors:
        value = select(value)
    return check.test_for(transcript)(value, transcript)


def _test_conversation(check: Check, transcript: Transcript) -> Awaitable[str | None] | str | None:
    turns = transcript.said
    whole = replace(transcript, text="\n\n".join(text for text, _ in turns))
    reason = _test(replace(check, reads_reasoning=False), whole)
    if isinstance(reason, str) and check.kind.is_forbidden:
        test = check.test_for(transcript)
        return Reason(reason, next((step for text, step in turns if test(text, whole)), None))
    return reason


def _failed(check: Check, outcome: Outcome, reason: str) -> Verdict:
    verdict = Verdict(check.name, False, outcome, str(reason))
    if isinstance(reason, Reason):
        verdict.step, verdict.fields, verdict.missing = reason.step, reason.fields, reason.missing
    if check.at:
        within = (path if path.startswith("[") else f".{path}" for path in verdict.fields)
        verdict.fields = tuple(check.at + path for path in within) or (check.at,)
    return verdict


def _failure(check: Check, error: Exception) -> tuple[Outcome, str]:
    if isinstance(error, NoEvidence):
        return "no_steps", str(error)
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
    """If the reply is a label of `one_of`, the suite's spelling of it. Otherwise the reply."""
    for check in checks:
        if check.spellings and text not in check.labels:
            return check.spellings.get(normalise(text), text)
    return text


def stream_guard(checks: Sequence[Check]) -> StreamGuard | None:
    """A guard for one stream, or None if the enforced guards need the whole reply."""
    phrases = []
    for check in checks:
        if check.is_guard and check.enforce:
            if check.phrases is None:
                return None
            phrases += check.phrases
    return StreamGuard(phrases)


def compile_unless(source: str) -> Callable[[str], bool]:
    """The `unless` option: whether a reply matches, as it is written or once normalised."""
    as_written, unified = compile_pattern(source), unify_pattern(source)

    def excuses(text: str) -> bool:
        return bool(
            as_written.search(text, **LIMIT)
            or unified.search(unemphasised(unify_characters(text)), **LIMIT)
        )

    if excuses("") and excuses("\0"):
        raise UsageError(f"`unless: {source}` matches every reply. Make it narrower.")
    return excuses
