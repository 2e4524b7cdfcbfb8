"""Checks on a whole run, `max_steps` and `state`, and the run as other checks read it."""

from collections.abc import Callable
from typing import Any, NamedTuple

from evalship.checks import evidence
from evalship.checks.numbers import limit_of
from evalship.checks.values import Reason, Test, cell_json, differences, preview, summarise
from evalship.core.dialogue import as_chat
from evalship.core.errors import UsageError
from evalship.core.transcript import Transcript


def max_steps(argument: Any) -> Test:
    limit = limit_of(argument, "steps")

    def test(_: Any, transcript: Transcript) -> str | None:
        steps = [step for step in transcript.linked if step.kind in ("model", "tool")]
        unseen = transcript.unseen_replies
        if (total := len(steps) + unseen) <= limit:
            return None
        count = f"{total:,} step{'s' * (total != 1)}"
        if unseen:
            return f"{count} ({unseen:,} seen only as a request to a model), limit {limit:,.9g}"
        return Reason(f"{count}, limit {limit:,.9g}", steps[int(limit)].id)

    return test


def state(argument: Any) -> Test:
    wanted = cell_json(argument)
    if not isinstance(wanted, dict) or not wanted:
        raise UsageError(f"is {preview(argument)}. Give fields and values, as in {{paid: true}}.")

    def test(_: Any, transcript: Transcript) -> str | None:
        got = cell_json(transcript.state)
        # As plain text, since these are not fields of the answer for a report to mark.
        return str(summarise(differences(wanted, got, extra_keys=True, keeps_empty=True)))

    return test


class RunPart(NamedTuple):
    evidence: evidence.Evidence
    read: Callable[[Transcript], Any]


# What a user's function can ask for by name, where the case has no variable of that name.
PARTS = {
    "steps": RunPart(evidence.steps, lambda transcript: transcript.linked),
    "state": RunPart(evidence.state, lambda transcript: transcript.state),
    "messages": RunPart(evidence.speech, lambda transcript: as_chat(transcript.linked)),
}
