"""Chat messages, in OpenAI's JSON: the one format inside evalship."""

from evalship.core.jsontext import Json


def is_chat(value: object) -> bool:
    """Whether a value is a list of chat messages."""
    return (
        isinstance(value, list)
        and bool(value)
        and all(isinstance(item, dict) and "role" in item for item in value)
    )


def text_of(content: object) -> str:
    """The text in a message's content, which is a string, a list of parts or null."""
    if isinstance(content, list):
        return "\n".join(
            part["text"]
            for part in content
            if isinstance(part, dict) and isinstance(part.get("text"), str)
        )
    return content if isinstance(content, str) else ""


def last_user_text(messages: list[Json]) -> str:
    turns = (message for message in reversed(messages) if message.get("role") == "user")
    return text_of(next(turns, {}).get("content"))


def estimate_tokens(body: Json) -> int:
    """A prompt's size at four characters a token, for routes, limits and estimates.

    The model also reads the tools that it is offered, and the calls that it made earlier.
    """
    size = len(str(body.get("tools") or body.get("functions") or ""))
    for turn in body.get("messages", ()):
        size += len(text_of(turn.get("content")))
        if calls := turn.get("tool_calls") or turn.get("function_call"):
            size += len(str(calls))
    return size // 4 + 1
