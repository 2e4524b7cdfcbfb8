"""Making one list of steps from all that was seen of a run.

A call may be seen several times: by `Client` or the gateway, as a span, and in a history that the
app returns. A tool may not be seen at all, except as a result in the next request.
"""

import re
from collections import defaultdict, deque
from collections.abc import Hashable, Iterable, Iterator
from typing import Any

from msgspec import Struct

from evalship.core.history import to_chat
from evalship.core.jsontext import Json, as_text, canonical, parse_json
from evalship.core.messages import function_of, is_chat, text_of
from evalship.core.steps import NO_RESULT, TURN, Step, new_id

_SEARCHED = 256  # Candidates for one match, which keeps the time linear.
# What the OpenAI Agents SDK, LangGraph and pydantic-ai tell a model when its tool did not succeed.
_FRAMEWORK_ERROR = re.compile(
    r"(?s)An error occurred while (running the tool|parsing tool arguments)\."
    r"|Tool '[^']+' timed out after [\d.]+ seconds\.$"
    r"|(Tool execution was not approved|The tool call was denied)\.$"
    r"|Error.*\n Please fix (your mistakes|the error and try again)\.$"
    r"|.*\n\nFix the errors and try again\.$"
)


def link(steps: Iterable[Step]) -> list[Step]:
    """Copies of the steps in order of start, with each call once and a step for each tool's result.

    A model step keeps only the messages that were new to it. Linking again changes nothing.
    """
    unique = {step.id: step.copy() for step in steps}.values()
    if len(unique) == 1:  # Most runs are one request for a text, with nothing to link.
        [only] = unique
        if only.kind != "tool" and not isinstance(only.input, list):
            return [only]
    timed = sorted((step for step in unique if step.started), key=lambda step: step.started)
    recorded = [step for step in unique if not step.started]
    return _add_tools(_merge_recorded(_merge_spans(timed), recorded))


def steps_of(history: Any, parent: str | None = None) -> list[Step]:
    """The steps of a recorded conversation. They have no times, and their cost is unknown.

    If the user spoke more than once, each turn is a step too. Raises ValueError for a bad history.
    """
    chat = to_chat(history)
    has_turns = sum(message["role"] == "user" for message in chat) > 1
    steps: list[Step] = []
    asked: list[Json] = []
    turn = None
    called: set[str | None] = set()  # Ids and names.
    for message in chat:
        name = message.get("name") if message["role"] == "tool" else None
        if message["role"] == "assistant":
            step = Step(new_id(0), 0.0, input=asked, output=message, outcome="ok", cost_usd=None)
            step.parent, asked = turn.id if turn else parent, []
            steps.append(step)
            for call in message.get("tool_calls", ()):
                called |= {call["id"], call["function"]["name"]} - {None}
        elif isinstance(name, str) and called.isdisjoint((name, message.get("tool_call_id"))):
            # An app that reads its calls from a model's text records only their results.
            step = Step(new_id(0), 0.0, "tool", name, turn.id if turn else parent, reason=NO_RESULT)
            _add_result(step, message["content"], message.get("is_error"))
            steps.append(step)
        elif message["role"] == "user" and has_turns:
            turn = Step(new_id(0), 0.0, "app", TURN, parent, input=message["content"], outcome="ok")
            steps += [_holder(asked), turn]
            asked = []
        else:
            asked.append(message)
    linked = _add_tools([*steps, _holder(asked)])
    return [step for step in linked if step.id]


def _add_result(step: Step, result: Any, is_error: object = False) -> None:
    """Give a tool's step what the model was told. What the step itself saw comes first."""
    if step.output is None:
        step.output = result
    if step.reason == NO_RESULT:
        step.outcome, step.reason = ("crashed", as_text(result)) if is_error else ("ok", "")
    if step.outcome == "ok" and isinstance(result, str) and _FRAMEWORK_ERROR.match(result):
        step.outcome, step.reason = "crashed", result


def _holder(messages: list[Json]) -> Step:
    """Stands in for the request that would have carried these results."""
    return Step("", 0.0, input=messages)


def tool_steps(steps: Iterable[Step]) -> list[Step]:
    """Each tool call of a linked run, in order. One with no result has the outcome `cancelled`."""
    return [step for step in with_open_calls(steps) if step.kind == "tool"]


def with_open_calls(steps: Iterable[Step]) -> list[Step]:
    """Linked steps, and after each model step its calls that have no result."""
    found: dict[str, Step] = {}
    waiting: defaultdict[Hashable, list[Step]] = defaultdict(list)
    for step in steps:
        if step.kind == "tool" and (calls := waiting[step.call_id, step.name]):
            found.pop(calls.pop().id, None)
        found[step.id] = step
        for call in reversed(made := list(_calls(step))):
            waiting[call.call_id, call.name].append(call)
        found |= {call.id: call for call in made}
    return list(found.values())


def retried(steps: Iterable[Step]) -> set[str]:
    """The ids of the tool calls that failed, where a later call to the same tool succeeded."""
    failures: defaultdict[str, list[str]] = defaultdict(list)
    found: set[str] = set()
    for step in (step for step in steps if step.kind == "tool"):
        if step.has_failed:
            failures[step.name].append(step.id)
        elif step.outcome == "ok":
            found.update(failures.pop(step.name, ()))
    return found


def _calls(step: Step) -> Iterator[Step]:
    """A model's calls, as the steps that they would be with no result."""
    output = step.output if step.kind == "model" and isinstance(step.output, dict) else {}
    made = [*(output.get("tool_calls") or ()), output.get("function_call")]
    for number, call in enumerate(filter(None, made), 1):
        function, id = call.get("custom") or function_of(call), f"{step.id}-{number}"
        yield Step(
            id,
            step.started and step.started + step.latency,
            "tool",
            as_text(function.get("name")),
            step.parent,
            input=_arguments(function.get("arguments", function.get("input"))),
            call_id=call.get("id") or id,
            reason=NO_RESULT,
        )


def _arguments(given: Any) -> Any:
    try:
        return parse_json(given or "{}") if isinstance(given, str) else given
    except ValueError:
        return given


def _said(message: Any) -> Hashable:
    """What tells one assistant message from another, in any format. None if it is not known."""
    if not isinstance(message, dict):
        return None
    calls = message.get("tool_calls") or ()
    names = tuple(as_text(function_of(call).get("name")) for call in calls)
    return text_of(message.get("content")).strip(), names


def _fill(kept: Step, other: Step) -> None:
    """Give a step what only another record of the same call has."""
    for name in ("name", "input", "output", "call_id", "usage", "cost_usd"):
        if getattr(kept, name) in (None, ""):
            setattr(kept, name, getattr(other, name))


def _merge_spans(steps: list[Step]) -> list[Step]:
    """Drop each model span that stands for a call which another step has already."""
    if not any(step.is_span for step in steps):
        return steps
    by_id = {step.id: step for step in steps}
    models = [step for step in steps if step.kind == "model"]
    dropped: dict[str, Step] = {}
    for step in models:
        if outer := _span_around(step, by_id):
            dropped[outer.id] = step  # The last, if the SDK retried.
    running: list[Step] = []
    for step in models:
        if step.id in dropped:
            continue
        running = [one for one in running[-_SEARCHED:] if one.ended >= step.started]
        if twin := next((one for one in running if _is_same_call(one, step)), None):
            running.remove(twin)
            kept, span = (step, twin) if twin.is_span else (twin, step)
            dropped[span.id] = kept
        else:
            running.append(step)
    for outer in models:
        if outer.id in dropped:
            _fill(dropped[outer.id], outer)
    for step in steps:
        if step.parent in dropped:
            step.parent = by_id[step.parent].parent
    return [step for step in steps if step.id not in dropped]


def _span_around(step: Step, by_id: dict[str, Step]) -> Step | None:
    """The model span that a call is inside of, with only spans such as HTTP's between them."""
    for _ in range(8):
        outer = by_id.get(step.parent or "")
        if outer is None or outer is step or not outer.is_span or outer.kind != "app":
            is_model = outer and outer is not step and outer.is_span and outer.kind == "model"
            return outer if is_model else None
        step = outer
    return None


def _is_same_call(first: Step, second: Step) -> bool:
    """Whether two model steps that overlap in time are records of one call."""
    said = {_said(first.output), _said(second.output)} - {None}
    if len(said) > 1 or not (first.is_span or second.is_span):
        return False
    if first.call_id and second.call_id:
        return first.call_id == second.call_id
    # Equal requests may run side by side, so two spans must show signs of different emitters.
    if first.is_span and second.is_span and not (first.call_id or second.call_id):
        return False
    used = {(it.usage.input_tokens, it.usage.output_tokens) for it in (first, second) if it.usage}
    return len(used) < 2


def _merge_recorded(timed: list[Step], recorded: list[Step]) -> list[Step]:
    """Add a history's steps. Where one was also seen as it happened, that record wins."""
    if not (timed and recorded):
        return timed or recorded
    queues: defaultdict[Hashable, deque[Step]] = defaultdict(deque)
    for step in sorted(timed, key=lambda step: step.reason == NO_RESULT):
        for key in _twin_keys(step):
            queues[key].append(step)
    silent = deque(step for step in timed if step.kind == "model" and _is_silent(step))
    taken: set[str] = set()
    added = []
    moment = timed[0].started - (timed[0].kind != "app") * 1e-6  # First, but within the root.
    for step in recorded:
        choices = [queues[key] for key in _twin_keys(step)] + [silent] * (step.kind == "model")
        if twin := _take(choices, taken):
            twin.call_id = step.call_id or twin.call_id
            _fill(twin, step)
            if step.kind == "tool":
                _add_result(twin, step.output, step.has_failed)
            moment = max(moment, twin.started)
        else:
            step.started = moment
            added.append(step)
    return sorted(timed + added, key=lambda step: step.started)


def _is_silent(step: Step) -> bool:
    return step.output is None and step.outcome == "ok"


def _twin_keys(step: Step) -> list[Hashable]:
    """The ways to find the same step in another record of the run, the surest first."""
    if step.kind == "tool":
        return [(step.name, canonical(_arguments(step.input))), step.name]
    said = _said(step.output) if step.kind == "model" else None
    return [said] if said else []


def _take(queues: list[deque[Step]], taken: set[str]) -> Step | None:
    for queue in queues:
        while queue:
            if (step := queue.popleft()).id not in taken:
                taken.add(step.id)
                return step
    return None


class _OpenCall(Struct):
    asked: Step  # As the model made it.
    order: int  # Of the model step.
    ran: Step | None = None


def _add_tools(steps: list[Step]) -> list[Step]:
    """Match each model's calls with the tool steps and the results that follow."""
    linked: list[Step] = []
    calls = deque[_OpenCall]()
    heard: set[Hashable] = set()
    for order, step in enumerate(steps):
        if step.kind == "tool":
            step.input = _arguments(step.input)
            _match_tool(step, calls)
            if step.is_span and step.output is not None:
                _add_result(step, step.output)
        elif step.kind == "model":
            if is_chat(step.input):
                new = _unheard(step.input, heard)
                follows = all(one["role"] != "assistant" for one in new)
                step.input = [
                    it for it in new if not _match_result(it, step, calls, linked, follows)
                ]
            heard.add(_said(step.output))
            while len(calls) > _SEARCHED:
                calls.popleft()
            calls += (_OpenCall(call, order) for call in _calls(step))
        linked.append(step)
    return linked


def _unheard(messages: list[Json], heard: set[Hashable]) -> list[Json]:
    """The messages after the last answer that an earlier step holds."""
    start, answers = len(messages), []
    while start:
        if messages[start - 1]["role"] == "assistant":
            if (said := _said(messages[start - 1])) in heard:
                break
            answers.append(said)
        start -= 1
    heard.update(answers)
    return messages[start:]


def _match_tool(step: Step, calls: deque[_OpenCall]) -> None:
    def distance(call: _OpenCall) -> tuple[bool, bool, int]:
        return call.asked.call_id != step.call_id, call.asked.input != step.input, -call.order

    named = [call for call in calls if call.asked.name == step.name]
    # A call that waited for approval has a second step when it runs.
    named = [call for call in named if call.ran is None] or [
        call for call in named if call.ran and call.ran.reason == NO_RESULT
    ]
    if call := min(named, key=distance, default=None):
        call.ran, step.call_id = step, call.asked.call_id
        # Checks compare what the model asked for, and not the function's other parameters.
        step.input = call.asked.input


def _match_result(
    message: Json, request: Step, calls: deque[_OpenCall], linked: list[Step], follows_answer: bool
) -> bool:
    """If a message is the result of an open call, give it to that call's step."""
    if message["role"] != "tool":
        return False
    id, name = message.get("tool_call_id"), message.get("name")
    # Some records give a call no id, or another one than its result has.
    fitting = [call for call in calls if call.asked.call_id == id] or [
        call for call in calls if follows_answer and name in (None, call.asked.name)
    ]
    if not fitting:
        return False
    call = max(fitting, key=lambda call: call.order)
    calls.remove(call)
    if call.ran is None:
        step = call.ran = call.asked
        step.started = min(max(step.started, linked[-1].started), request.started)
        linked.append(step)
    content = message.get("content")
    _add_result(call.ran, text_of(content) or content, message.get("is_error"))
    return True
