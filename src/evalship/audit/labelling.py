"""What `audit` and `review` have in common: outputs to label, and the way through them.

The terminal and the viewer draw any `Labelling`, and know nothing else of either.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from evalship.core.history import to_chat
from evalship.core.jsontext import as_text
from evalship.core.messages import text_of
from evalship.reports.timeline import call_text

# After a label, keys and clicks are ignored for this long, so a double press cannot label the next
# output unread. It is longer than a keyboard's usual delay before a held key repeats.
PAUSE_SECONDS = 0.7


class Choice(NamedTuple):
    """A verdict that a person can give, and its key."""

    key: str
    verdict: str
    text: str
    tone: str = ""
    asks_for_answer: bool = False


class Mark(NamedTuple):
    """What a person said of an output. With no verdict, the output is still waiting."""

    verdict: str = ""
    expect: str = ""
    note: str = ""


class OutputRow(NamedTuple):
    """An output, as a row in the list of labels."""

    key: str
    input: str
    output: str
    decision: Mark
    can_undo: bool = True
    decided: float = 0  # When it got its verdict, if that is known.


class ShownTurn(NamedTuple):
    role: str
    text: str


class Card(NamedTuple):
    """All that a person is shown of one output."""

    source: str
    question: str
    evidence: dict[str, str | list[ShownTurn]]  # By heading.
    warning: str = ""
    draft: str = ""  # What a correction starts from.


class Labelling(ABC):
    """Outputs for a person to label. Each label is saved as it is given."""

    choices: Sequence[Choice]
    answers: Sequence[str] = ()  # If there are any, a correction is one of them.
    takes_notes = False

    @abstractmethod
    def entries(self) -> list[OutputRow]:
        """The outputs in the order to show them, labelled or not."""

    @abstractmethod
    def card(self, key: str) -> Card: ...

    @abstractmethod
    def save(self, key: str, decision: Mark) -> None:
        """Raises UsageError if the decision is refused, and then nothing has changed."""


def next_waiting(entries: Sequence[OutputRow], after: str = "") -> str:
    """The key of the first output with no verdict, or of the first after that key, or else ""."""
    start = next((at + 1 for at, entry in enumerate(entries) if entry.key == after), 0)
    return next((entry.key for entry in entries[start:] if not entry.decision.verdict), "")


def to_undo(entries: Sequence[OutputRow], last: str) -> OutputRow | None:
    """The label that undo takes back: the one just given, or else the latest."""
    labelled = [entry for entry in entries if entry.decision.verdict and entry.can_undo]
    return max(reversed(labelled), key=lambda it: (it.key == last, it.decided), default=None)


def turns_of(messages: Any) -> list[ShownTurn]:
    """A conversation in any vendor's shape, with a turn for each tool call and result."""
    with suppress(ValueError):
        messages = to_chat(messages)
    return [turn for message in messages for turn in _turns(message)]


def _turns(message: dict[str, Any]) -> Iterator[ShownTurn]:
    role, content = as_text(message["role"]), message.get("content")
    calls = message.get("tool_calls") or []
    if role == "tool":
        role = "tool failed" if message.get("is_error") else "tool result"
    if text := text_of(content) or as_text(content or ""):
        yield ShownTurn(role, text)
    elif not calls:
        yield ShownTurn(role, "(blank)")
    for call in calls if isinstance(calls, list) else [calls]:
        yield ShownTurn("tool call", call_text(call))
