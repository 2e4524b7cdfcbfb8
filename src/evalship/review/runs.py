"""A logged conversation as an app must be given it: without the work that it is to do again."""

from collections.abc import Iterator

from msgspec.structs import replace

from evalship.core.history import to_chat
from evalship.core.jsontext import Json, as_text
from evalship.core.linking import steps_of, tool_steps
from evalship.core.messages import text_of, tool_call
from evalship.production.replay import chat_or_text, without_instructions
from evalship.review.queue import Item
from evalship.suite import Suite


def turns_to_review(suite: Suite, item: Item) -> Iterator[Item]:
    """The user's last turn, and the last one in which a tool ran, since many end in "Thanks".

    Raises ValueError if the conversation cannot be read.
    """
    chat = without_instructions(item.input)
    # Anthropic's format puts a tool's result in a message of the user's.
    starts = [at for at, message in enumerate(chat) if _is_from_user(message)]
    if not starts:
        raise ValueError("the user says nothing")
    last = starts[-1]
    calls = [*calls_in(suite, chat[last + 1 :]), *item.tool_calls]
    yield replace(item, input=chat_or_text(chat[: last + 1]), tool_calls=calls)
    for start, end in zip(starts[-2::-1], starts[::-1], strict=False) if not calls else ():
        if calls := calls_in(suite, done := chat[start + 1 : end]):
            said = text_of(done[-1].get("content")) if done[-1]["role"] == "assistant" else ""
            yield replace(
                item, input=chat_or_text(chat[: start + 1]), output=said, tool_calls=calls
            )
            return


def calls_in(suite: Suite, messages: list[Json]) -> list[Json]:
    """The tool calls of a turn, except those that failed and that `actions` would not count."""
    actions = [check for check in suite.checks if "actions" in check.fingerprint]
    steps = [
        step
        for step in tool_steps(steps_of(messages))
        if not any(
            step.outcome == "crashed" or (it.is_error and it.is_error(step)) for it in actions
        )
    ]
    return [
        tool_call(f"call_{at}", it.name, as_text(it.input or {})) for at, it in enumerate(steps)
    ]


def _is_from_user(message: Json) -> bool:
    return all(it["role"] == "user" for it in to_chat([message]) or [message])
