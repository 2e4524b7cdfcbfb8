"""A run's steps read as a conversation: who said what, and which tools ran."""

from collections.abc import Iterator, Sequence
from typing import Any, Literal

from msgspec import Struct

from evalship.core.jsontext import Json, as_text
from evalship.core.linking import link, steps_of, with_open_calls
from evalship.core.messages import is_chat, text_of, tool_call
from evalship.core.reasoning import split_reasoning
from evalship.core.steps import TURN, Step


class Line(Struct):
    # `model` is text that a model wrote for the app or for a tool, and that no user saw.
    role: Literal["user", "assistant", "model", "tool", "retrieval"]
    text: str  # Empty for a tool or a retrieval, whose step says it all.
    step: Step
    earlier: bool = False  # It is history that the run was handed, and not the run's own work.


def lines(steps: Sequence[Step]) -> list[Line]:
    """The lines of linked steps, with those of tool calls that got no result."""
    turns = _turns(steps)
    found: list[Line] = []
    in_tool: set[str] = set()
    turn = None
    for step in with_open_calls(steps):
        if step.kind == "tool" or step.parent in in_tool:
            in_tool.add(step.id)
        if step.id in turns:
            _end_turn(turn, found)
            turn = step
            found += _asked(step)
        elif step.kind in ("tool", "retrieval"):
            found.append(Line(step.kind, "", step))
        elif step.kind == "model":
            is_aside = step.id in in_tool
            if not (turn or is_aside):
                found += _asked(step)
            message = step.output if isinstance(step.output, dict) else {"content": step.output}
            # Within a turn, the app decides what the user sees. A recorded message has no latency.
            is_shown = not turn or not step.latency or message.get("tool_calls")
            if text := split_reasoning(text_of(message.get("content")))[1]:
                found.append(
                    Line("assistant" if is_shown and not is_aside else "model", text, step)
                )
    _end_turn(turn, found)
    return found


def as_chat(steps: Sequence[Step]) -> list[Json]:
    """Linked steps as Chat messages, in which each tool call is followed by its result."""
    chat: list[Json] = []
    for line in lines(steps):
        step = line.step
        if line.role in ("user", "assistant"):
            chat.append({"role": line.role, "content": line.text})
        elif line.role == "tool":
            if not chat or chat[-1]["role"] != "assistant":
                chat.append({"role": "assistant", "content": ""})
            call = tool_call(step.call_id or step.id, step.name, as_text(step.input or {}))
            chat[-1].setdefault("tool_calls", []).append(call)
            if step.outcome != "cancelled":
                content = as_text(step.output) or step.reason
                result = {"role": "tool", "tool_call_id": call["id"], "content": content}
                chat.append(result | ({"is_error": True} if step.has_failed else {}))
    return chat


def _turns(steps: Sequence[Step]) -> set[str]:
    """The steps that each hold one thing that the user said, and the answer to it."""
    apps = [step for step in steps if step.kind == "app"]
    ids = {step.id for step in steps}
    return {step.id for step in apps if step.name == TURN and not step.is_span} or {
        step.id for step in apps if step.parent not in ids and _is_speech(step.input)
    }


def _is_speech(value: Any) -> bool:
    return isinstance(value, str) or is_chat(value)


def _asked(step: Step) -> Iterator[Line]:
    """The lines of a step's input."""
    if not is_chat(step.input):
        if step.input:
            yield Line("user", as_text(step.input), step)
        return
    messages = step.input
    last = max((at for at, one in enumerate(messages) if one["role"] == "user"), default=0)
    if any(message["role"] == "assistant" for message in messages):
        try:
            history = lines(link(steps_of(messages)))
        except ValueError:  # A case's own messages may have any shape.
            history = []
        if any(line.role != "user" for line in history):
            for line in history:
                is_last = line is history[-1] and line.role == "user"
                yield Line(line.role, line.text, step if is_last else line.step, not is_last)
            return
    for at, message in enumerate(messages):
        if message["role"] == "user":
            yield Line("user", text_of(message.get("content")), step, at < last)


def _end_turn(turn: Step | None, found: list[Line]) -> None:
    """Add the turn's answer, which is often its last model's text."""
    if turn is None:
        return
    last = found[-1] if found and found[-1].role in ("assistant", "model") else None
    answer = turn.output
    if isinstance(answer, dict) and answer.get("role") == "assistant":
        answer = text_of(answer.get("content"))
    text = as_text(answer)
    if last and not last.earlier and (answer is None or last.text.strip() == text.strip()):
        last.role = "assistant"
    elif text:
        found.append(Line("assistant", text, turn))
