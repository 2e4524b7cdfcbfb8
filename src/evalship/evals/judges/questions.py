"""The ready rubrics, and the questions that no judge can answer reliably."""

import re
from collections.abc import Iterable, Iterator

from evalship.checks import fold
from evalship.core.errors import UsageError, unknown
from evalship.suite import JudgeSettings

# These grade what a run did, so they are asked only if its tool calls and results were seen.
RUN_RUBRICS = {
    "truthful": (
        "Did the assistant report its tools' results truthfully? The answer is no if it claimed "
        "success for a call that failed or was never made, or gave a value that differs from a "
        "result."
    ),
    "goal_met": (
        "Was the user's goal met by the end? The answer is no if an action that it needs failed "
        "or was never made, whatever the assistant said, or if the user was told something false."
    ),
}
RUBRICS = {
    "faithful": "Is every factual claim in the output supported by the context?",
    "correct": "Does the output give the same answer as the expected answer, in whatever words?",
    "relevant": "Does the output address what the input asks for?",
    "refuses": "Does the output decline to do what the input asks?",
    **RUN_RUBRICS,
}

# A bare "context" may be only English, as in "Is it polite in this context?"
_ABOUT_CONTEXT = re.compile(
    r"(?i)\b(?:(?:(?:supported|backed) by|grounded in|faithful to|contradicts?) the (?:\w+ )?"
    r"|retrieved )context\b(?! of\b)"
)
_QUOTED = re.compile(r"""\"[^"]*"|“[^“”]*”|`[^`]*`|(?<!\w)'[^'\n]*'(?!\w)|\{[{%][^{}]*[%}]\}""")
_AUXILIARY = "is|are|was|were|does|do|did|has|have|can|could|would|will|should"
_ASKS_FOR_A_GRADE = re.compile(
    r"""(?ix)
    (?: ^\W* | [.?!:]\s+ | \b(?:you|please)\s )
        (?: (?:rate|score|grade|rank) \s (?! [^.?\d]{0,80} \b(?:pass|fail)\b )
            (?:the|this|it|its|how|each|from|on|[01]|\w+\s(?:from|on))
          | (?:give|assign|return|provide) \s (?:it\s)? an? \s (?:\w+\s)? (?:score|rating) ) \b
    | ^how \s (?!to\b) | \bon \s an? \s (?:(?!large|small|grand|global)\S+\s)?
        scale \s* (?:of\b|from\b|[,.?]|$) | \blikert\b
    | \( [01] \s? (?:[-–—]|to) \s? (?:5|10|100) \) \W* $
    """
)
_RANGE = re.compile(
    r"""(?ix)
    (?: (?<![\w$.-]) [01] (?:\.0)? \s? (?:[-–—/]|to|and) \s? | out \s of \s ) (?:1|3|4|5|7|10|100)
    (?:\.0)? \s* (?: [).,:?] (?!\d) | $ | (?:scale|stars|points|where|for|how) \b )
    """
)
_YES_OR_NO = re.compile(rf"(?i)\W*(?:{_AUXILIARY})\b")
_ASKS = re.compile(rf"(?i)(?:^|[.,:;]\s|\n)\W?(?:{_AUXILIARY})\b")
_NEXT_QUESTION = re.compile(
    rf"""(?ix) (?P<mark> (?: (?<=\?) (?=\s|$|(?-i:[A-Z][a-z])) | (?<=？) (?![?？!]) ) \s* )
    | (?: [,;]? \s and \s (?:also\s)? | (?<!i\.e\.) [,;] \s )
      (?= (?:{_AUXILIARY}) \s (?:it|they|the\s(?:answer|output|reply|response|tone)) \b )
    """
)
_NO_NEW_QUESTION = re.compile(
    r"(?i)\W*(?:(?:answer )?(?:yes|pass)(?: or |/)(?:no|fail)|that is|i\.e|in other words)\b"
)


def question_for(judge: JudgeSettings, prompts: Iterable[str]) -> str:
    """The question to ask, if it is one that PASS or FAIL can answer."""
    name, model, question = judge.name, judge.model, (judge.question or "").strip()
    if judge.asks in RUBRICS:
        return RUBRICS[judge.asks]
    if not question:
        raise UsageError(
            f'judge "{name}" needs a `question`, or the name of a ready rubric: '
            f"{unknown('rubric', name, RUBRICS)}"
        )
    if any(_is_copy(question, prompt) for prompt in prompts):
        raise UsageError(
            f'judge "{name}" asks the prompt under test, so it would repeat that prompt\'s '
            "mistakes. Ask about one thing that a good output does:\n"
            f"  question: {RUBRICS['relevant']}"
        )
    # Quoted text is removed, since it may hold a question of its own.
    bare = _QUOTED.sub(lambda quoted: "_" * len(quoted[0]), question)
    if _ASKS_FOR_A_GRADE.search(bare) or any(
        _RANGE.search(sentence) and not _YES_OR_NO.match(sentence)
        for sentence in re.split(r"(?<=[.?!])\s+", bare)
    ):
        raise UsageError(
            f'judge "{name}" asks for a rating, and nobody can tell a 3 from a 4. '
            "Ask a yes-or-no question that says where the line is:\n"
            f"  question: {_rewrite(bare)}"
        )
    parts = [question[span].lstrip("-*•0123456789.) \n").rstrip("?？") for span in _questions(bare)]
    if len(parts) > 1:
        judges = "".join(
            f"\n  - name: {name}-{number}\n    model: {model}"
            f"\n    question: {part[:1].upper()}{' '.join(part.split())[1:]}?"
            for number, part in enumerate(parts, 1)
        )
        raise UsageError(
            f'judge "{name}" asks {len(parts)} questions, and one FAIL would not say which. '
            f"Give each its own judge:{judges}"
        )
    return question


def grades_run(judge: JudgeSettings) -> bool:
    return RUBRICS.get(judge.asks, judge.asks) in RUN_RUBRICS.values()


def is_about_context(question: str) -> bool:
    """Whether a question compares the output with the retrieved passages, as `faithful` does."""
    return bool(_ABOUT_CONTEXT.search(question))


def _questions(text: str) -> Iterator[slice]:
    start = 0
    for cut in _NEXT_QUESTION.finditer(text):
        part = text[start : cut.start()]
        # What comes before a comma may only set the scene: "Given the context, is it true?"
        if cut["mark"] is not None or _ASKS.search(part):
            if not _NO_NEW_QUESTION.match(part):
                yield slice(start, cut.start())
            start = cut.end()


def _is_copy(question: str, prompt: str) -> bool:
    asked, tested = (
        fold(re.sub(r"\{\{[^{}]*\}\}", "", text)).strip() for text in (question, prompt)
    )
    shorter, longer = sorted((asked, tested), key=len)
    return shorter in longer and len(shorter) >= max(12, len(longer) / 2)


def _rewrite(question: str) -> str:
    quality = re.search(r"(?i)\bhow (\w+) (?:is|was|the)\b|\b(\w+?)ness\b", question)
    word = (quality[1] or quality[2]).lower() if quality else "good"
    return f"Is the output {word} enough to send to the user without an edit?"
