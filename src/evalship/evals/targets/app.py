"""One call of an app, whether a function, a server or a program, and the transcript of its run."""

import math
import re
import time
from collections import Counter
from collections.abc import AsyncIterator, Collection, Iterable, Iterator
from functools import cache
from typing import Any
from uuid import uuid4

import msgspec
from msgspec.structs import replace

from evalship.cases import Case, to_chunks
from evalship.checks import Check
from evalship.core.errors import UsageError, warn
from evalship.core.jsontext import Json, as_text, canonical, encode
from evalship.core.linking import link
from evalship.core.messages import function_of
from evalship.core.reply import Reply
from evalship.core.request import listed
from evalship.core.scope import current_scope
from evalship.core.settings import ModelSettings
from evalship.core.steps import MOST_STEPS, Step, Usage
from evalship.core.traffic import Outbound
from evalship.core.transcript import Transcript
from evalship.evals.result import Output
from evalship.evals.targets.recorded import steps_after
from evalship.providers.prices import Prices
from evalship.suite import Suite

_BILLED = ("ok", "truncated", "filtered")
_MOST_BYTES = 64 * 2**20  # Of a history, and of a state.

warn_once = cache(warn)


class AppCall:
    """Gathers the steps of a run, under one step for the app itself."""

    def __init__(self, suite: Suite, case: Case, checks: list[Check]) -> None:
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
            suite=str(suite.sources.files[0]) if suite.path and suite.sources.files[1:] else None,
        )
        self._suite, self._case, self._checks = suite, case, checks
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
        history, state = _decode(encode(output.messages), "messages"), _copy_state(output.state)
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

    def needs_spans(self, result: Transcript) -> bool:
        """Whether a check or judge reads a part of the run that the app has not reported."""
        if not result.messages or any(step.kind == "model" for step in result.steps):
            return False
        given = {"tool_calls"} & result.messages[-1].keys()
        if self._case.context or result.steps:
            given.add("context")
        if "tool_calls" not in given and _judges_runs(self._suite):
            return True
        has_turns = self._suite.settings.conversation
        return any(
            check.reads_steps and given.isdisjoint(check.kind.needs)
            for check in self._checks
            if not (has_turns and check.reads_conversation)
        )

    def finish(
        self, result: Transcript, spans: list[Step], gap: str = "", sent: Outbound | None = None
    ) -> Transcript:
        """Add the steps. `gap` says why spans may be missing, and `sent` what the app sent."""
        if len(self.steps) > MOST_STEPS:
            gap = f"it made {MOST_STEPS:,} steps or more"
        if gap and result.outcome == "ok" and self.needs_spans(result):
            result.outcome, result.reason = "no_steps", f"only a part of the run was seen: {gap}"
        # A tool that is marked with `step` has a span too, if its framework is traced.
        marked = {step.name for step in self.steps if step.kind == "tool"}
        spans = without(spans, (it for it in spans if it.kind == "tool" and it.name in marked))
        for step in spans:
            if step.usage:
                self._reprice(step, step.usage)
        steps = result.steps
        steps[:0] = [self.root, *spans, *self.steps[1:]]
        if self._reported:
            self._add_reported(steps)
        once = spans and link(spans)
        traced = sum(step.kind == "model" and step.outcome in _BILLED for step in once)
        # These are marked with `step`, which is another way to trace an SDK's call.
        traced += sum(step.kind == "model" and type(step) is Step for step in self.steps)
        if sent and all(step.started for step in steps):  # A history speaks for the whole run.
            result.unseen_replies = max(sent.replies - traced, 0)
        uncounted = bool(gap or (sent and sent.exceeds(traced)))
        if self._stated_cost is not None:
            self._apply_cost(steps, self._stated_cost, uncounted)
        elif uncounted:
            self.root.cost_usd = None
        return result

    def _reprice(self, step: Step, usage: Usage) -> None:
        """Use the suite's price for a span's model. A span may name another provider, or a date."""
        settings = self._suite.settings
        for model in (*settings.models.values(), *listed(settings.model)):
            if isinstance(model, ModelSettings) and model.price:
                name = re.escape(model.id.partition(":")[2])
                if re.fullmatch(rf"([^:]*:)?{name}(-[\d-]{{8,10}})?", step.name):
                    step.cost_usd = Prices(model.price).cost(usage)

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


def _judges_runs(suite: Suite) -> bool:
    if not suite.settings.judges:
        return False
    from evalship.evals.judges.questions import grades_run

    return any(map(grades_run, suite.settings.judges))


def without(spans: list[Step], repeats: Iterable[Step]) -> list[Step]:
    """Drop the spans whose calls other steps have. Their children move up."""
    parents = {step.id: step.parent for step in repeats}
    for step in spans:
        if step.parent in parents:
            above = parents[step.parent]
            step.parent = parents.get(above or "", above)
    return [step for step in spans if step.id not in parents]


def _without_unknown_cost(step: Step) -> Step:
    if step.cost_usd is not None:
        return step
    if isinstance(step, Reply):
        attempts = [replace(one, cost_usd=one.cost_usd or 0.0) for one in step.attempts]
        return replace(step, attempts=attempts)
    return replace(step, cost_usd=0.0)


def _copy_state(state: Any) -> Any:
    try:  # A set is sorted, so that it compares the same way in every run.
        return _decode(canonical(state), "state")
    except TypeError:  # Keys that are not text cannot be.
        return _decode(encode(state), "state")


def _decode(data: bytes, name: str) -> Any:
    if len(data) > _MOST_BYTES:
        raise ValueError(
            f'"{name}" is over {_MOST_BYTES >> 20} MiB as JSON. Return only what the checks read'
        )
    return msgspec.json.decode(data)


def _dollars(value: Any) -> float:
    if isinstance(value, bool | list | dict) or not 0 <= float(value) < math.inf:
        raise ValueError(f"cost_usd must be a number from 0, not {as_text(value)[:40]}")
    return float(value)


def _tool_calls(calls: Any) -> list[Json]:
    """Tool calls in OpenAI's shape, from names, mappings or an SDK's objects."""
    shaped = []
    for number, call in enumerate(calls, 1):
        if number > MOST_STEPS:
            raise ValueError(f'"tool_calls" has over {MOST_STEPS:,} calls')
        if isinstance(call, str):
            call = {"name": call}
        call = _fields(function_of(_fields(call)))
        given = (call[key] for key in ("arguments", "args", "input") if key in call)
        function = {"name": call["name"], "arguments": as_text(next(given, None) or {})}
        shaped.append({"type": "function", "function": function})
    return shaped


def _fields(value: Any) -> Json:
    return value if isinstance(value, dict) else vars(value)


def offered_fields(suite: Suite, wanted: Collection[str], case: Case) -> Json:
    """`session` and `model`, for an app that asks for them. A case's own fields come first."""
    fields = {"session": current_scope().session or ""}
    if "model" in wanted and suite.chosen:
        if "model" in suite.variables(case.input, case.vars):
            raise UsageError(
                'its own "model" would hide --model from the target. Remove one of the two.'
            )
        if len(suite.chosen) > 1:
            raise UsageError("the target takes one model, and not a ladder. Name one.")
        fields["model"] = suite.model_settings(suite.chosen[0]).id
    return fields
