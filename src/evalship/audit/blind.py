"""An audit as a `Labelling`. It shows what the judge saw, and nothing of what the judge said."""

import json
from contextlib import suppress

from evalship.audit.labelling import Card, Choice, Labelling, Mark, OutputRow, ShownTurn, turns_of
from evalship.audit.session import Audit
from evalship.core.errors import UsageError
from evalship.core.jsontext import as_text
from evalship.core.messages import is_chat
from evalship.evals.judges.labels import Grade, Label
from evalship.reports.text import input_text

_GRADES: dict[str, Grade] = {"PASS": "PASS", "FAIL": "FAIL"}


class BlindAudit(Labelling):
    """The labels that an audit has, and then its `queue`."""

    choices = (Choice("p", "PASS", "pass: yes", "good"), Choice("f", "FAIL", "fail: no", "bad"))

    def __init__(self, audit: Audit, queue: list[Label]) -> None:
        self._audit = audit
        self._labels = {label.key: label for label in (*audit.labels(), *queue)}

    def entries(self) -> list[OutputRow]:
        # Only a sampled output can go back to wait. One from a file or a review would be lost.
        return [
            OutputRow(key, input_text(x.input), x.output, Mark(x.label or ""), bool(x.drawn))
            for key, x in self._labels.items()
        ]

    def card(self, key: str) -> Card:
        label = self._labels[key]
        question, shown = self._audit.question(label)
        evidence: dict[str, str | list[ShownTurn]] = dict(shown)
        if label.conversation:
            evidence["conversation"] = list(map(_turn, label.conversation.split("\n")))
        elif is_chat(label.input):
            evidence["input"] = turns_of(label.input)
        return Card(f"judge {label.judge}", question, evidence)

    def save(self, key: str, decision: Mark) -> None:
        label = self._labels.get(key) or self._audit.sampled_earlier(key)
        if label is None:
            raise UsageError("Nothing was saved: the judge or the case has changed since.")
        self._audit.save(label, _GRADES.get(decision.verdict))


def _turn(row: str) -> ShownTurn:
    """A line of the conversation that a judge reads, without the quoting of its JSON."""
    role, _, text = row.partition(": ") if ": " in row else ("", "", row)
    with suppress(ValueError, RecursionError):  # A long value has lost its middle.
        value, end = json.JSONDecoder().raw_decode(text)
        text = f"{value}({text[end:].strip()})" if role == "tool call" else as_text(value)
    return ShownTurn(role, text)
