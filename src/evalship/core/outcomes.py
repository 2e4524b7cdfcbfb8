"""How a request or a case ended."""

from collections.abc import Iterable
from typing import Literal, get_args

# In order of precedence: a request that was rate limited has no citations either.
Outcome = Literal[
    "rate_limited",
    "timeout",
    "auth",
    "quota",
    "model_not_found",
    "bad_request",
    "provider_error",
    "cached_reply",
    "no_steps",
    "cancelled",
    "crashed",
    "filtered",
    "truncated",
    "ungrounded",
    "invalid_output",
    "wrong_answer",
    "over_budget",
    "judge_error",
    "judge_unreadable",
    "judge_failed",
    "ok",
]

OUTCOMES: tuple[Outcome, ...] = get_args(Outcome)

# These say nothing about the feature, only that it could not be reached or graded.
UNANSWERED: frozenset[Outcome] = frozenset(
    (
        "rate_limited",
        "timeout",
        "auth",
        "quota",
        "model_not_found",
        "provider_error",
        "cached_reply",
        "no_steps",
        "judge_error",
        "judge_unreadable",
    )
)


def first(outcomes: Iterable[Outcome]) -> Outcome:
    """The outcome that takes precedence, or `ok` when there is none."""
    return min(outcomes, key=OUTCOMES.index, default="ok")
