"""The causes of failures, found without a model, for evals and production alike.

Each failure offers the facts that are true of it, from the most telling to the least, and is
counted under the first one that it shares with another failure.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from msgspec import Struct

from evalship.checks import normalise
from evalship.core.linking import retried
from evalship.core.outcomes import Outcome
from evalship.core.reply import Verdict
from evalship.core.steps import Step
from evalship.reports.numbers import count
from evalship.reports.text import Tone, line, opening

MOST_CAUSES = 5  # In a report, without --all.
_GRADED = ("ungrounded", "invalid_output", "wrong_answer", "over_budget", "judge_failed")
# What differs between two reports of one error: a quoted value, or a word with a digit in it.
_PARTICULAR = re.compile(r"""(?<!\w)(?:'[^']*'|"[^"]*")|(?<!HTTP )(?<![\w-])[\w-]*\d[\w-]*""")
_EXCEPTION = re.compile(r'((?:check "[^"]*": )?[\w.]+): .*( \([^()]+:\d+\))', re.DOTALL)
_PAIR = re.compile(r'expected ("[^"]*"|[\w.-]+), got ("[^"]*"|[\w.-]+)')
_TURN = re.compile(r"^turn \d+: ")


class Failed(NamedTuple):
    """What causes are found from: a case that failed, or a trace."""

    id: str
    outcome: Outcome
    reason: str
    verdicts: Sequence[Verdict]  # Those that failed.
    steps: list[Step]
    input: str
    output: str | None


class Cause(Struct):
    """A fact that is true of several failures, and what to do about it."""

    cause: str
    count: int
    cases: list[str]  # Ids of cases, or of traces. The first is the example's.
    outcome: Outcome  # Of the example.
    example: str
    advice: str


class Causes(Struct):
    """Failures by their cause. Each is in one at most, and `rest` tells of the others."""

    title: str = ""
    found: list[Cause] = []  # The largest first.
    total: int = 0

    @property
    def rest(self) -> str:
        left = self.total - sum(one.count for one in self.found)
        return f"{left:,} with no shared cause" if left and self.found else ""

    def rows(self, most: int | None = MOST_CAUSES) -> list[tuple[str, Tone]]:
        """The lines under the title. A next step that several causes share is given once."""
        rows: list[tuple[str, Tone]] = []
        shown, given = self.found[:most], set()
        width = len(f"{self.total:,}")
        for one in shown:
            rows.append((f"{one.count:>{width},}  {one.cause}", "plain"))
            rows.append((f"{'':{width}}  e.g. {one.example}  [{line(one.cases[0], 40)}]", "muted"))
            if one.advice not in given:
                given.add(one.advice)
                rows.append((f"{'':{width}}  next: {one.advice}", "plain"))
        others = [self.rest] * bool(self.rest)
        if smaller := self.found[len(shown) :]:
            number = sum(one.count for one in smaller)
            others.insert(0, f"{number:,} in {count(len(smaller), 'smaller cause')} (see --json)")
        return rows + [(f"… and {', and '.join(others)}", "muted")] * bool(others)

    def explains(self, outcome: str) -> bool:
        """Whether `rows` gives a next step for this outcome, so that a report needs no other."""
        return any(one.outcome == outcome for one in self.found[:MOST_CAUSES])


class _Fact(NamedTuple):
    text: str
    advice: str
    detail: str = ""  # Replaces the text, if all who share the fact have the same.
    shortcut: str = ""  # Ends the advice, on the same condition.


def find_causes(
    failures: Iterable[Failed], advice: Callable[[Outcome], str], labels: Container[str] = ()
) -> list[Cause]:
    """The facts that two or more failures share, largest first. `labels` are those of `one_of`."""
    offers = [
        ((one.id, one.outcome, _example(one)), [*filter(None, _facts(one, advice, labels))])
        for one in failures
    ]
    shared = Counter(text for _, ranks in offers for text in {f.text for r in ranks for f in r})
    groups: dict[str, list[tuple[Any, _Fact]]] = defaultdict(list)
    for failure, ranks in offers:
        for rank in ranks:
            fact = max(rank, key=lambda one: shared[one.text])
            if shared[fact.text] > 1:
                groups[fact.text].append((failure, fact))
                break
    found = [_cause(group) for group in groups.values() if len(group) > 1]
    return sorted(found, key=lambda cause: -cause.count)


def _cause(group: list[tuple[Any, _Fact]]) -> Cause:
    (_, outcome, example), fact = group[0]
    detail = fact.detail if all(it.detail == fact.detail for _, it in group) else ""
    shortcut = fact.shortcut if all(it.shortcut == fact.shortcut for _, it in group) else ""
    ids = [failure[0] for failure, _ in group]
    text = line(detail or fact.text, 200)
    return Cause(text, len(ids), ids, outcome, example, line(fact.advice + shortcut, 380))


def _example(failure: Failed) -> str:
    is_on_text = failure.outcome in (*_GRADED, "truncated") and len(failure.steps) < 2
    answer = line(failure.output or "", 60) if is_on_text else ""
    ending = answer or opening(failure.reason or failure.outcome, 80)
    return " → ".join(filter(None, [opening(failure.input, 32), ending]))


def _facts(
    failure: Failed, advice: Callable[[Outcome], str], labels: Container[str]
) -> Iterator[list[_Fact]]:
    """Facts in ranks. Within a rank, the one that most failures share is taken."""
    outcome, verdicts, remedy = failure.outcome, failure.verdicts, advice(failure.outcome)
    is_graded = outcome in _GRADED and bool(verdicts)
    if is_graded:
        yield _wrapping(verdicts)
    if outcome in (*_GRADED, "crashed"):
        yield from _tool_errors(failure.steps)
    if is_graded:
        yield [fact for one in verdicts for fact in _no_answer(one)]
        if all(one.outcome == "wrong_answer" for one in verdicts):
            yield [fact for one in verdicts for fact in _confusion(one, labels)]
        yield [fact for one in verdicts for fact in _wrong_parts(one, failure.steps)]
        yield [_guard(one, advice) for one in verdicts if one.outcome != "wrong_answer"]
        yield [fact for one in verdicts for fact in _same_reason(one)]
    elif outcome == "truncated":
        yield [_Fact("truncated: the reply was cut off before its end", remedy)]
    elif outcome == "wrong_answer":
        yield [_Fact("flagged as wrong", remedy)]
    else:
        reason = _TURN.sub("", failure.reason)
        if reason:
            yield [_Fact(f"{outcome}: {_in_general(reason)}", remedy, f"{outcome}: {reason}")]
        if outcome != "crashed":  # Two different exceptions have nothing in common.
            yield [_Fact(outcome, remedy)]


def _in_general(error: str) -> str:
    """An error without what differs each time. An exception is told by its type and its place."""
    error = line(error, 400)
    if raised := _EXCEPTION.fullmatch(error):
        return raised[1] + raised[2]
    return _PARTICULAR.sub("…", error)


def _name(verdict: Verdict) -> str:
    return _TURN.sub("", verdict.name)


def _reason(verdict: Verdict) -> str:
    return _TURN.sub("", verdict.reason)


def _wrapping(verdicts: Sequence[Verdict]) -> list[_Fact]:
    first = verdicts[0]
    if not first.wrapping or any(one.wrapping != first.wrapping for one in verdicts):
        return []
    # A guard knows the form of an answer, but not whether it is right.
    is_right = any(one.outcome == "wrong_answer" for one in verdicts)
    text = f"{'right' if is_right else 'valid'} but for {first.wrapping}"
    names = " and ".join(dict.fromkeys(map(_name, verdicts)))
    shortcut = f", or give {names} the option extract: '{first.extract}'" if first.extract else ""
    return [_Fact(text, "have the prompt ask for the answer alone, as plain text", "", shortcut)]


def _tool_errors(steps: list[Step]) -> Iterator[list[_Fact]]:
    if failed := [step for step in steps if step.kind == "tool" and step.has_failed]:
        mended = retried(steps)
        yield [
            _Fact(
                f'the tool "{step.name}" failed: {_in_general(step.reason or step.outcome)}',
                f'fix "{step.name}", or the arguments that it is called with',
                f'the tool "{step.name}" failed: {step.reason or step.outcome}',
            )
            for step in failed
            if step.id not in mended
        ]


def _no_answer(verdict: Verdict) -> Iterator[_Fact]:
    reason = _reason(verdict)
    if reason == "the reply is blank":
        yield _Fact(reason, "raise max_tokens if the model reasons first, and check its stop words")
    elif reason.startswith("nothing matches /"):
        advice = "have the prompt ask for that form, allow a longer reply, or widen extract"
        yield _Fact(f"no answer in the reply: {reason}", advice)
    elif reason.startswith("not valid JSON"):
        yield _Fact("not valid JSON", "ask for JSON alone in the prompt, or set response_format")


def _confusion(verdict: Verdict, labels: Container[str]) -> Iterator[_Fact]:
    if pair := _PAIR.fullmatch(_reason(verdict)):
        expected, got = (text.strip('"') for text in pair.groups())
        # That two sums are wrong by the same amount is chance.
        is_label = expected in labels or any(map(str.isalpha, expected))
        if is_label and normalise(expected) != normalise(got):
            field = "".join(f"{path}: " for path in verdict.fields[:1])
            yield _Fact(
                f'{field}"{normalise(expected)}" taken for "{normalise(got)}"',
                "say in the prompt what tells the two apart, with an example of each",
                f'{field}"{expected}" taken for "{got}"',
            )


def _wrong_parts(verdict: Verdict, steps: list[Step]) -> Iterator[_Fact]:
    """The fields of an answer, the calls and the arguments that a check blames."""
    tool = next((it.name for it in steps if it.id == verdict.step and it.kind == "tool"), None)
    for path in verdict.fields if not any(_no_answer(verdict)) else ():
        field = re.sub(r"\[\d+\]", "[]", path)
        if verdict.step:
            text = f'{f"{tool} was called" if tool else "a call was made"} with a wrong "{field}"'
            yield _Fact(text, f'say in the tool\'s description how to choose "{field}"')
        else:
            advice = f'say in the prompt what "{field}" must hold, with an example'
            yield _Fact(f'the field "{field}" is wrong', advice)
    if tool and re.match(r"called [^;]*(, not expected|, which is forbidden)", _reason(verdict)):
        advice = f"say in the prompt when not to call {tool}"
        yield _Fact(f"a call to {tool} was not expected", advice)
    for call in verdict.missing:
        advice = f"say in the prompt when to call {call['name']}"
        yield _Fact(f"an expected call to {call['name']} is missing", advice)


def _guard(verdict: Verdict, advice: Callable[[Outcome], str]) -> _Fact:
    judge = "the judge " * (verdict.outcome == "judge_failed")
    text = f"rejected by {judge}{_name(verdict)}"
    remedy = advice(verdict.outcome)
    if verdict.outcome == "invalid_output":
        remedy = f"state in the prompt what {_name(verdict)} requires, or loosen that check"
    return _Fact(text, remedy, f"{text}: {_reason(verdict)}" if verdict.reason else "")


def _same_reason(verdict: Verdict) -> Iterator[_Fact]:
    """Such as a phrase that several answers lack."""
    reason = _reason(verdict)
    is_telling = not reason.startswith(("expected ", "similarity ")) and "False" not in reason
    if verdict.outcome == "wrong_answer" and is_telling:
        advice = "give the prompt what these answers lack, or correct the check"
        yield _Fact(f"{_name(verdict)}: {reason}", advice)
