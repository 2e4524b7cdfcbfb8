"""One call of an app, whether a function, a server or a program, and the transcript of its run."""

import math
import time
from collections import Counter
from collections.abc import AsyncIterator, Iterator
from typing import Any
from uuid import uuid4

import msgspec
from msgspec.structs import replace

from evalship.cases import Case, to_chunks
from evalship.core.errors import UsageError
from evalship.core.jsontext import Json, as_text, encode
from evalship.core.linking import link
from evalship.core.messages import function_of
from evalship.core.reply import Reply
from evalship.core.request import listed
from evalship.core.scope import current_scope
from evalship.core.steps import Step
from evalship.core.transcript import Transcript
from evalship.evals.result import Output
from evalship.evals.targets.recorded import steps_after
from evalship.suite import Suite


class AppCall:
    """Gathers the steps of a run, under one step for the app itself."""

    def __init__(self, suite: Suite, case: Case) -> None:
        self.root = Step.begin(kind="app", name=suite.label, input=case.given)
        self.steps = [self.root]
        outer = current_scope()
        chosen = [suite.model_settings(model) for model in suite.chosen]
        self.session = outer.session or str(uuid4())
        self.scope = replace(
            outer,
            step=self.root,
            steps=self.steps,
            session=self.session,
            model=encode(chosen).decode() if chosen else None,
        )
        self._case = case
        self._stated_cost: float | None = None
        self._reported: list[Json] = []
        self._began = time.perf_counter()

    def read(self, output: Output) -> Transcript:
        """What the app answered. Raises UsageError, LookupError, TypeError or ValueError."""
        self._stated_cost = None if output.cost_usd is None else _dollars(output.cost_usd)
        calls = None if output.tool_calls is None else _tool_calls(output.tool_calls)
        self._reported = calls or []
        answer = output.value
        if isinstance(answer, Reply):
            calls, answer = calls or answer.tool_calls or calls, answer.text
        if isinstance(answer, Iterator | AsyncIterator):
            raise TypeError("an iterator is no answer: join its pieces and return the text")
        # Copies, since the app may keep one history or state for all cases, and change it later.
        history, state = msgspec.json.decode(encode((output.messages, output.state)))
        text = as_text(answer).encode(errors="replace").decode()
        result = Transcript.of_answer(text, calls, state=state)
        if output.context is not None:
            chunks = to_chunks(output.context)
            result.steps.append(self._step(kind="retrieval", output=chunks))
        if history is not None:
            result.steps += steps_after(self._case.input, history, self.root.id)
            result.messages[:0] = history  # A conversation hands it back as the app wrote it.
        return result

    def _step(self, **fields: Any) -> Step:
        return Step.begin(parent=self.root.id, outcome="ok", **fields)

    def end(self, result: Transcript) -> None:
        """Stop the clock, so that waiting for spans is no part of the latency."""
        root = self.root
        root.latency = result.latency = time.perf_counter() - self._began
        root.outcome, root.reason = result.outcome, result.reason
        root.output = result.text if result.messages else None

    def finish(self, result: Transcript, *, uncounted: bool = False) -> Transcript:
        """Add the steps. `uncounted` means that the app may have paid for calls that they lack."""
        result.steps[:0] = self.steps
        if self._reported:
            self._add_reported(result.steps)
        if self._stated_cost is not None:
            self._apply_cost(result.steps, self._stated_cost, uncounted)
        elif uncounted:
            self.root.cost_usd = None
        return result

    def _add_reported(self, steps: list[Step]) -> None:
        """Give a step to each call that the app says it made, unless it has one."""
        seen = Counter(step.name for step in link(steps) if step.kind == "tool")
        for function in map(function_of, self._reported):
            name = as_text(function["name"])
            seen[name] -= 1
            if seen[name] < 0:
                steps.append(self._step(kind="tool", name=name, input=function["arguments"]))

    def _apply_cost(self, steps: list[Step], stated: float, uncounted: bool) -> None:
        """Make the steps add up to what the app says that the run cost."""
        uncounted = uncounted or any(step.cost_usd is None for step in link(steps))
        steps[:] = map(_without_unknown_cost, steps)
        seen = sum(step.cost_usd or 0.0 for step in link(steps))
        if stated >= seen or math.isclose(stated, seen):
            self.root.cost_usd = max(stated - seen, 0.0)
        elif uncounted:  # It is too little to be the whole, so it is the part that was not seen.
            self.root.cost_usd = stated


def _without_unknown_cost(step: Step) -> Step:
    if step.cost_usd is not None:
        return step
    if isinstance(step, Reply):
        attempts = [replace(one, cost_usd=one.cost_usd or 0.0) for one in step.attempts]
        return replace(step, attempts=attempts)
    return replace(step, cost_usd=0.0)


def _dollars(value: Any) -> float:
    if isinstance(value, bool | list | dict) or not 0 <= float(value) < math.inf:
        raise ValueError(f"cost_usd must be a number from 0, not {as_text(value)[:40]}")
    return float(value)


def _tool_calls(calls: Any) -> list[Json]:
    """Tool calls in OpenAI's shape, from names, mappings or an SDK's objects."""
    shaped = []
    for call in calls:
        if isinstance(call, str):
            call = {"name": call}
        call = _fields(function_of(_fields(call)))
        given = (call[key] for key in ("arguments", "args", "input") if key in call)
        function = {"name": call["name"], "arguments": as_text(next(given, None) or {})}
        shaped.append({"type": "function", "function": function})
    return shaped


def _fields(value: Any) -> Json:
    return value if isinstance(value, dict) else vars(value)


def offered_model(suite: Suite) -> Json:
    """The field `model`, for an app that asks for it: that of `--model`, or else the suite's."""
    ladder = listed(suite.settings.model)
    if len(suite.chosen) > 1:
        raise UsageError("this target takes one model, and not a ladder. Name one.")
    return {"model": suite.model_settings(ladder[0]).id} if ladder else {}
