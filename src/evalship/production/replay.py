"""What to give a suite so that it goes through a trace again, up to one of the user's turns."""

import re
from typing import Any

from msgspec import Struct

from evalship.core.dialogue import as_chat
from evalship.core.errors import UsageError
from evalship.core.jsontext import Json
from evalship.core.messages import is_chat, last_user_text, text_of
from evalship.reports.numbers import count
from evalship.suite import INSTRUCTIONS, Suite
from evalship.tracing.trace import CallInput, Trace

_OBJECT = re.compile(r"<\w+>")  # All that a step keeps of an object such as a web request.


class Replay(Struct):
    input: Any
    vars: Json
    chunk_ids: list[str]
    after: list[Json]  # What the app did from that turn until the user's next.
    earlier_turn: int | None = None  # None if it is the last.


def replay(suite: Suite, trace: Trace, turn: int | None = None) -> Replay:
    """`turn` counts the user's messages from 1, and is by default the last."""
    asked, run = _asked(suite, trace), as_chat(trace.steps)
    # Where the provider remembers the conversation, each call has only one turn of it.
    if turn and _has_history(run) and _only_text(asked.input) == last_user_text(run):
        asked = CallInput(run, asked.vars, asked.chunk_ids)
    is_conversation = is_chat(asked.input) and bool(_user_turns(asked.input))
    chat = asked.input if is_conversation else [{"role": "user", "content": asked.input}]
    starts = _user_turns(chat)
    turn = turn or len(starts)
    if turn > len(starts):
        raise UsageError(
            f"trace {trace.request_id} has {count(len(starts), 'turn')} of the user's, "
            f"so there is no turn {turn}."
        )
    cut = starts[turn - 1] + 1
    input = _as_input(suite, trace, chat[:cut]) if is_conversation else asked.input
    if turn < len(starts):
        return Replay(input, asked.vars, asked.chunk_ids, chat[cut : starts[turn]], turn)
    after = run[max(_user_turns(run), default=-1) + 1 :]
    return Replay(input, asked.vars, asked.chunk_ids, after)


def request_input(suite: Suite, trace: Trace) -> Any:
    """The input of one request. Unlike a case's, it keeps tools' results after the user's turn."""
    if not is_chat(trace.input) or trace.input[-1]["role"] != "user":
        return trace.input
    return _as_input(suite, trace, trace.input)


def said_by_user(trace: Trace) -> list[Any]:
    """The content of each of the user's turns."""
    chat = _conversation(trace)
    return [chat[at].get("content") for at in _user_turns(chat)]


def _asked(suite: Suite, trace: Trace) -> CallInput:
    """A prompt gets what the app gave to its call, and a target what the app itself was given."""
    call = trace.call or CallInput(trace.input, trace.vars, trace.chunk_ids)
    if call.input is None and not call.vars:
        call = CallInput(_conversation(trace) or None, {}, call.chunk_ids)
    if not trace.call or not suite.settings.target:
        return call
    given = trace.input
    if given is None or (isinstance(given, str) and _OBJECT.fullmatch(given)):
        return CallInput(call.input, {}, trace.chunk_ids)
    chat = _conversation(trace)
    # An app that remembers a session is given one turn, which means little without the others.
    if isinstance(given, str) and _has_history(chat) and given in last_user_text(chat):
        last = _user_turns(chat)[-1]
        given = [*without_instructions(chat[:last]), {"role": "user", "content": given}]
    return CallInput(given, trace.vars, trace.chunk_ids)


def _conversation(trace: Trace) -> list[Json]:
    """The messages as the app wrote them, or else as a model got them, or else as steps show."""
    given = trace.call.input if trace.call else trace.input
    for chat in (given, trace.messages if given is None else [], trace.input):
        if is_chat(chat) and _user_turns(chat):
            return list(chat)
    if given is not None:
        return [{"role": "user", "content": given}]
    run = as_chat(trace.steps)
    return run if _user_turns(run) else list(trace.messages)


def _as_input(suite: Suite, trace: Trace, chat: list[Json]) -> Any:
    # A prompt or a target gives its own instructions, or a fix to them would never be tested.
    is_argument = trace.call and is_chat(trace.input) and not trace.trace_id
    if suite.prompt.instructs or (suite.settings.target and not is_argument):
        chat = without_instructions(chat)
    if suite.user:  # A model plays the user, and the input is its goal.
        return "\n".join(text_of(chat[at].get("content")) for at in _user_turns(chat))
    return chat_or_text(chat)


def chat_or_text(chat: list[Json]) -> list[Json] | str:
    """A chat as a case's input, which is plain text if the chat is one message of text."""
    return (len(chat) == 1 and _only_text(chat)) or chat


def _only_text(input: Any) -> str | None:
    """An input as text, if all that it has besides instructions is one text of the user's."""
    if is_chat(input) and len(said := without_instructions(input)) == 1:
        input = said[0].get("content")
    return input if isinstance(input, str) else None


def without_instructions(chat: list[Json]) -> list[Json]:
    return [message for message in chat if message["role"] not in INSTRUCTIONS]


def _user_turns(chat: list[Json]) -> list[int]:
    return [at for at, message in enumerate(chat) if message["role"] == "user"]


def _has_history(chat: list[Json]) -> bool:
    turns = _user_turns(chat)
    return len(turns) > 1 and any(one["role"] == "assistant" for one in chat[: turns[-1]])
