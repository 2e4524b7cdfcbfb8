"""Runs that are over: saved outputs, saved messages, and the history that an app returns."""

from contextlib import suppress
from itertools import takewhile
from typing import Any

from evalship.cases import Case
from evalship.core.errors import UsageError, unknown
from evalship.core.history import to_chat
from evalship.core.jsontext import Json, as_text, parse_json
from evalship.core.linking import steps_of
from evalship.core.messages import text_of
from evalship.core.steps import Step
from evalship.core.transcript import Transcript
from evalship.evals.targets.target import Target


def recorded_target(column: str) -> Target:
    async def answer(case: Case) -> Transcript:
        return Transcript.of_answer(as_text(_cell(case, column)))

    return Target(answer, lambda case: _cell(case, column))


def transcript_target(column: str) -> Target:
    def history(case: Case) -> list[Json]:
        found = _cell(case, column)
        try:
            return to_chat(parse_json(found) if isinstance(found, str) else found)
        except ValueError as error:
            raise UsageError(f'cannot read "{column}" as a list of messages: {error}.') from None

    async def answer(case: Case) -> Transcript:
        chat = history(case)
        # An input that is text may be the user's goal, or any one of the turns.
        steps = steps_after(case.input, chat) if _as_chat(case.input) else []
        steps = steps or steps_of(chat)
        said = (step.output["content"] for step in reversed(steps) if step.kind == "model")
        return Transcript.of_answer(next(filter(str.strip, said), ""), steps=steps)

    return Target(answer, history)


def _cell(case: Case, column: str) -> Any:
    found: Any = case.vars
    for name in [column] if column in found else column.split("."):
        known = found if isinstance(found, dict) else {}
        if name not in known:
            raise UsageError(unknown("column", name, known))
        found = found[name]
    return found


def _as_chat(input: Any) -> list[Json]:
    """Empty if the input is not a conversation."""
    try:
        return to_chat(input) if isinstance(input, list) else []
    except ValueError:
        return []


def _from_last_turn(input: Any, history: Any) -> tuple[Any, Any]:
    """Both without the earlier turns, if the history repeats those just as the input has them.

    Otherwise each turn of a conversation would read all the turns before it again.
    """
    if not (isinstance(input, list) and isinstance(history, list)):
        return input, history
    for turn in reversed(range(1, len(input))):
        match input[turn]:
            case {"role": "user", "content": str()}:
                # An input from Python may hold anything, such as an array that cannot be compared.
                with suppress(Exception):
                    start = history.index(input[0])
                    if history[start : start + turn + 1] == input[: turn + 1]:
                        return input[turn:], history[start + turn :]
                break
    return input, history


def steps_after(input: Any, history: Any, parent: str | None = None) -> list[Step]:
    """The steps of a history, without the earlier turns that it repeats from the input.

    The run begins at the input's last user message. It is found by its text, since an app may add
    instructions, wrap the text in a template, or keep tool calls that the input does not have.
    """
    input, history = _from_last_turn(input, history)
    chat = to_chat(history)
    given = _as_chat(input) or [{"role": "user", "content": text_of(input)}]
    asked = [one["content"].strip() for one in given if one["role"] == "user"]
    users = [at for at, message in enumerate(chat) if message["role"] == "user"]
    found = [at for at in users if any(asked[-1:]) and asked[-1] in chat[at]["content"]]
    if len(given) == 1:  # What quotes it straight after a result is the app's own reminder.
        quoting = {at for at in found if chat[at]["content"].strip() != asked[-1]}
        reminders = {at for at in quoting if at and chat[at - 1]["role"] == "tool"}
        found = [at for at in found if at not in reminders]
    times = sum(asked[-1] in text for text in asked)  # The user may have said the same before.
    if len(found) < times and 1 < len(asked) <= len(users):
        start = users[len(asked) - 1]
    elif found:
        start = found[:times][-1]
    else:
        return steps_of(chat, parent)
    last = max(at for at, message in enumerate(given) if message["role"] == "user")
    # The input may go on after the user's message, with calls that were made before this run.
    repeated = sum(message["role"] == "assistant" for message in given[last:])
    answers = [at for at in range(start, len(chat)) if chat[at]["role"] == "assistant"]
    rest = answers[repeated - 1] + 1 if 0 < repeated <= len(answers) else start + 1
    for _ in takewhile(lambda message: message["role"] == "tool", reversed(given)):
        rest += rest < len(chat) and chat[rest]["role"] == "tool"
    return steps_of([chat[start], *chat[rest:]], parent)
