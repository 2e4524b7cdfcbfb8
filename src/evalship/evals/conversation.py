"""A conversation with a target: its turns so far, and the history that the next turn is sent."""

from collections.abc import Iterator
from functools import cache
from itertools import chain
from typing import Any
from uuid import uuid4

from msgspec.structs import replace

from evalship.cases import Case, other_variables
from evalship.core.history import to_chat
from evalship.core.jsontext import Json
from evalship.core.scope import InScope, Scope
from evalship.core.steps import TURN, Step
from evalship.core.transcript import Transcript
from evalship.evals.targets.target import Target


class Conversation:
    def __init__(self, target: Target, case: Case, scope: Scope) -> None:
        self._target = target
        self._case = case
        # A new one for each run of the case, so that an app remembers nothing of the last.
        self._scope = replace(scope, session=str(uuid4()))
        self._history: list[Json] = []
        self.turns: list[Step] = []  # Each with the user's text and the answer.
        self.runs: list[Transcript] = []  # What the target did at each, with the history as input.

    @property
    def is_broken(self) -> bool:
        """Whether the last turn got no proper answer, so that there is nothing to go on from."""
        return bool(self.runs) and self.runs[-1].outcome != "ok"

    async def say(self, text: str) -> None:
        """Take one turn."""
        sent = [*self._history, {"role": "user", "content": text}]
        turn = Step.begin(kind="app", name=TURN, input=text)
        with InScope(self._scope):
            run = await self._target.answer(at_turn(self._case, sent))
        turn.output = run.text if run.messages else None
        turn.outcome, turn.reason, turn.latency = run.outcome, run.reason, run.latency
        ids = {step.id for step in run.steps}
        for step in run.steps:
            if step.parent not in ids:
                step.parent = turn.id
                if isinstance(step.input, list):  # Or each turn would store all the earlier ones.
                    step.input = text
        self._history = sent + _added(run, text)
        self.turns.append(turn)
        # Only the answer is kept, since the app's history may hold all the earlier turns again.
        answer = run.messages[-1:]
        self.runs.append(replace(run, messages=answer, steps=[turn, *run.steps], input=sent))

    def so_far(self, turns: int | None = None) -> Transcript:
        """The turns as one run, which ends as the last did. Its latency is the slowest turn's."""
        runs = self.runs[:turns] or [Transcript()]
        last = runs[-1]
        answer: Json = {"role": "assistant", "content": last.written}
        if all("tool_calls" in message for run in runs for message in run.messages[-1:]):
            answer["tool_calls"] = []  # The app reports its calls, and they are among the steps.
        return replace(
            last,
            messages=[answer] if last.messages else [],
            steps=[step for run in runs for step in run.steps],
            latency=max(run.latency for run in runs),
            unseen_replies=sum(run.unseen_replies for run in runs),
            state=next((run.state for run in reversed(runs) if run.state is not None), None),
            turns=runs,
        )


def at_turn(case: Case, history: list[Json], expect: Any = None) -> Case:
    """The case at one turn. The input's own column would give the target the user's goal."""
    return replace(case, input=history, expect=expect, vars=other_variables(case))


def _added(run: Transcript, said: str) -> list[Json]:
    """What a turn adds to the history: the app's own messages as it wrote them, and its answer.

    The tool calls of an answer are left out, since providers refuse a call that has no result.
    """
    history = run.messages[:-1]
    read = cache(lambda at: _read(history[at]))

    def users() -> Iterator[int]:
        return (at for at in reversed(range(len(history))) if read(at).get("role") == "user")

    # The app may have wrapped what the user said, or added messages of its own in that role.
    start = next(chain((at for at in users() if said in read(at)["content"]), users()), -1) + 1
    added = [history[at] for at in range(start, len(history)) if read(at).get("role") != "system"]
    last = read(len(history) - 1) if added else {}
    has_answer = last.get("role") == "assistant" and last["content"].strip()
    if run.text.strip() and not has_answer:
        added.append({"role": "assistant", "content": run.text})
    return added


def _read(item: Any) -> Json:
    """An item of any history as a Chat message. Anthropic's tool results are not the user's."""
    return next(iter(to_chat([item])), {})
