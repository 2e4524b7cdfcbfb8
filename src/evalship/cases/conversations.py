"""Conversations as fine-tuning files hold them, where the closing turn is the right answer."""

import re
from contextlib import suppress
from typing import Any

from evalship.cases.case import Case
from evalship.cases.cells import cell_data, dig
from evalship.cases.columns import CHAT_NAMES, Layout
from evalship.cases.needs import Needs
from evalship.checks import find_phrase, fold, number, ungrouped
from evalship.core.errors import UsageError
from evalship.core.jsontext import Json, as_text, parse_json
from evalship.core.messages import is_chat, last_user_text, text_of
from evalship.core.request import listed
from evalship.core.transcript import Transcript

_ROLES = {
    **{role: role for role in ("system", "developer", "tool", "function")},
    **dict.fromkeys(["user", "human"], "user"),
    **dict.fromkeys(["assistant", "gpt", "chatgpt", "model", "ai", "bot", "chatbot"], "assistant"),
}
_SPEAKER = ("role", "from", "type", "speaker")
_SPEECH = ("content", "value", "parts", "text", "message")
_OPEN_END = re.compile(r"(?:[{\[(:]|```\w+|<\w+>)\Z")


def as_chat(value: object) -> list[Json] | None:
    """A conversation in OpenAI's shape, from that or ShareGPT's, Gemini's or LangChain's."""
    if not isinstance(value, list) or not all(isinstance(turn, dict) for turn in value):
        return None
    chat = list(map(_turn, value))
    return chat if any(turn.get("role") in ("user", "assistant") for turn in chat) else None


def _turn(turn: Json) -> Json:
    speaker = next((turn[key] for key in _SPEAKER if key in turn), None)
    role = _ROLES.get(str(speaker).strip().lower())
    if role is None:
        return turn
    if isinstance(turn.get("data"), dict):  # LangChain's.
        turn = turn["data"]
    content = next((turn[key] for key in _SPEECH if key in turn), None)
    if isinstance(content, list) and all(type(it) is dict and [*it] == ["text"] for it in content):
        content = text_of(content)
    # An OpenAI turn keeps its other keys, such as tool calls. `weight` is only for training.
    own = turn if turn.get("role") == role else {}
    kept = {key: value for key, value in own.items() if key not in (*_SPEECH, "weight")}
    return kept | {"role": role, "content": content}


def answer_in(turn: Json) -> Any:
    """An assistant's tool calls, or else its text. None if it has neither."""
    content = turn.get("content")
    calls = turn.get("tool_calls") or ([turn["function_call"]] if turn.get("function_call") else [])
    for part in content if isinstance(content, list) and not calls else ():
        if isinstance(part, dict):  # Anthropic's, Gemini's and Bedrock's calls are parts.
            call = part if part.get("type") == "tool_use" else part.get("functionCall")
            if isinstance(call := call or part.get("toolUse"), dict):
                arguments = call.get("input", call.get("args", {}))
                calls.append({"name": call.get("name"), "arguments": arguments})
    return calls or (text_of(content) if isinstance(content, list) else content) or None


def withhold_answer(case: Case, layout: Layout, values: list[Any], needs: Needs) -> None:
    """Remove the closing answer from the input and the variables, so that no model sees it."""
    asked, own = case.input, case.expect
    for index in (layout.input, *layout.chats):
        data = cell_data(values[index])
        key = next((key for key in CHAT_NAMES if key in data), None) if type(data) is dict else None
        turns = data[key] if key else data
        if not (chat := as_chat(turns)):
            continue
        if own is None and (guess := layout.guesses.get("expect")):
            own = dig(case.vars, guess) or None
        names = [name for name, at in layout.variables if at == index]
        place = (*layout.path(index), key) if key else layout.path(index)
        at = _named_turn(chat, place, layout, case.where)
        if at is None:
            if "expect" in layout.disabled or (layout.recorded or "").startswith(f"{place[0]}."):
                continue
            as_turns = needs.receiver == "model" and needs.in_prompt.isdisjoint(names)
            # If the case has its own input, this may be only the history, or an unused log.
            is_aside = index != layout.input and asked is not None
            if is_aside and (not _asks(chat, asked) or (as_turns and own is not None)):
                continue
            if not _closes_with_answer(chat, case, own, needs, as_turns):
                continue
            at = len(chat) - 1
        if own is None and case.expect is None:
            case.expect = answer_in(chat[at])
            case.inferred += ("expect",)
        elif case.expect == turns[at]:  # `columns` names the whole turn.
            case.expect = answer_in(chat[at])
        while at > 1 and chat[at - 1].get("role") == "assistant":
            at -= 1
        rest = data | {key: turns[:at]} if key else turns[:at]
        rest = as_text(rest) if isinstance(values[index], str) else rest
        case.vars |= dict.fromkeys(names, rest)
        if index == layout.input:
            case.input = rest if key else chat[:at]
        elif asked is None:
            values[index] = rest  # So that the id does not depend on the answer.


def _named_turn(chat: list[Json], place: tuple[Any, ...], layout: Layout, where: str) -> int | None:
    """The turn of this conversation that the suite's `columns` names for `expect`, if any."""
    path = layout.path(layout.expect)
    if path[: len(place)] != place or len(path) == len(place):
        return None
    step = path[len(place)]
    if not re.fullmatch(r"-?[0-9]{1,9}", step) or not -len(chat) <= int(step) < len(chat):
        return None
    at = int(step) % len(chat)
    if chat[at].get("role") != "assistant" or not at:
        last = ".".join([*place, "-1", *path[len(place) + 1 :]])
        raise UsageError(
            f'`columns` takes `expect` from "{".".join(path)}", which in this row is not an '
            f'assistant\'s answer. Turns count from 0; the last is "{last}".',
            where,
        )
    return at


def _asks(chat: list[Json], input: Any) -> bool:
    """Whether the conversation's last question is the case's input."""
    own = as_chat(cell_data(input))
    return last_user_text(chat) == (last_user_text(own) if own else input)


def _closes_with_answer(
    chat: list[Json], case: Case, own: Any, needs: Needs, as_turns: bool
) -> bool:
    """Whether the last turn is the answer, and not a prefill or a part of a text to grade.

    `own` is the row's own `expect`. With `as_turns`, a model gets the conversation as messages.
    """
    last = chat[-1]
    answer = answer_in(last) if last.get("role") == "assistant" and chat[:-1] else None
    if answer is None or last.get("prefix") or last.get("partial"):
        return False
    said = as_text(answer).strip().casefold()
    is_open = bool(_OPEN_END.search(said[-40:]))
    if own is None:
        return needs.expect(case) or ((as_turns or needs.receiver == "app") and not is_open)
    meant = _meaning(answer)
    if needs.receiver and meant in map(_meaning, [own, *listed(own)]):
        return True
    if not as_turns or is_open:
        return False
    is_finished = isinstance(meant, dict | list) or said[-1:] in ".!?。！？"
    return is_finished or _gives_away(said, own)


def _meaning(answer: Any) -> Any:
    """An answer in a form to compare: JSON as data, and a number as its value."""
    text = fold(as_text(answer))
    for spelling in (text, ungrouped(text).lstrip("$€£¥").rstrip(".")):
        with suppress(ValueError):
            return parse_json(spelling)
    return cell_data(text.rstrip(". "))


def _gives_away(said: str, own: Any) -> bool:
    """Whether a text holds the answer, or one of its values, as words or as an amount."""
    data = cell_data(own)
    for value in data.values() if isinstance(data, dict) else listed(data):
        wanted = as_text(value).strip()
        if find_phrase(ungrouped(fold(said)), ungrouped(fold(wanted))) >= 0:
            return True
        with suppress(UsageError):  # It is not a number.
            if number(wanted)(said, Transcript(said)) is None:
                return True
    return False


def as_input(value: Any, variables: Json) -> Any:
    """A column's value as an input. Some formats keep the system message beside the turns."""
    data = cell_data(value)
    chat = as_chat(data["messages"] if type(data) is dict and [*data] == ["messages"] else data)
    if chat is None:
        return value
    system = variables.get("system") or variables.get("systemInstruction")
    system = text_of(system.get("parts") if isinstance(system, dict) else system)
    return [{"role": "system", "content": system}, *chat] if system and is_chat(chat) else chat
