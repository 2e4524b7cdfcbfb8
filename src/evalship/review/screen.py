"""A review as a `Labelling`, which the terminal and the viewer draw as they do an audit."""

from evalship.audit.labelling import Card, Choice, Labelling, Mark, OutputRow, ShownTurn, turns_of
from evalship.core.errors import UsageError
from evalship.core.jsontext import as_text
from evalship.core.messages import is_chat
from evalship.reports.text import input_text
from evalship.reports.timeline import call_text
from evalship.review.queue import Item, Queue
from evalship.review.verdicts import decide, why_not_ok
from evalship.suite import Context


class Review(Labelling):
    takes_notes = True

    def __init__(self, queue: Queue) -> None:
        self._queue = queue
        self.answers = queue.allowed_answers
        self.choices = (
            Choice("p", "ok", "approve", "good"),
            Choice(
                "f",
                "wrong",
                "correct it" if queue.needs_expect else "wrong",
                "bad",
                asks_for_answer=queue.needs_expect,
            ),
            Choice("d", "drop", "drop"),
        )

    def entries(self) -> list[OutputRow]:
        return [
            OutputRow(
                item.id,
                input_text(item.input) or item.asked,
                item.output or " ".join(map(call_text, item.tool_calls)),
                Mark(item.verdict or "", as_text(item.expect), item.note),
                decided=item.decided,
            )
            for item in self._queue.items()
        ]

    def card(self, key: str) -> Card:
        item = self._queue.get(key)
        if item is None:
            raise UsageError("this request was erased from the queue. Start the review again.")
        warning = why_not_ok(self._queue, item)
        return Card(
            item.source,
            "Is this answer right?",
            _evidence(item),
            warning=warning and f"It cannot be approved: {warning}",
            # Mending one field is less work than typing a whole object.
            draft=item.output if item.output.lstrip().startswith("{") else "",
        )

    def save(self, key: str, decision: Mark) -> None:
        decide(self._queue, key, decision.verdict or None, decision.expect, decision.note)


def _evidence(item: Item) -> dict[str, str | list[ShownTurn]]:
    shown: dict[str, str | list[ShownTurn]] = {
        "variables": "\n".join(f"{name}: {as_text(value)}" for name, value in item.vars.items()),
        "input": turns_of(item.input) if is_chat(item.input) else as_text(item.input),
        "context": str(Context(item.context)),
        "tool calls": "\n".join(map(call_text, item.tool_calls)),
    }
    shown = {heading: part for heading, part in shown.items() if part}
    return shown | {"output": item.output} if item.output or not item.tool_calls else shown
