"""What goes to a model."""

from typing import Any, Literal

from msgspec import Struct

Json = dict[str, Any]
Wire = Literal["chat", "responses", "messages", "gemini", "embeddings"]

EVAL_HEADER = "x-evalship-eval"  # Marks an HTTP request as an eval's.
FALLBACK_HEADER = "x-evalship-fallback"  # Marks a reply that another model gave in an outage.


class Chunk(Struct, frozen=True):
    """A retrieved passage."""

    text: str
    id: str | None = None

    def __str__(self) -> str:
        return self.text


class Native(Struct):
    """A gateway caller's own body, sent as it is to a provider that speaks the same format."""

    wire: Wire
    body: Json
    headers: dict[str, str] = {}  # Only those that select features, such as anthropic-beta.
    untranslatable: str = ""  # The feature that `Request.body` could not carry, if any.


class Request(Struct):
    body: Json  # Chat Completions JSON, without `model`, `stream` and `stream_options`.
    # What the prompt was rendered from, kept apart so that a trace can become a case.
    input: Any = None
    vars: Json = {}
    context: tuple[Chunk, ...] = ()
    native: Native | None = None
    source: Literal["production", "eval", "judge"] = "production"
    caller: str = ""  # Each caller has a cache of its own.
    repeat: int = 0  # So has each repeat of a case.
    fresh: bool = False  # No cache may answer or keep it: ours, or one further upstream.

    @property
    def user_text(self) -> str:
        """What the user last said, without the prompt around it."""
        if isinstance(self.input, str):
            return self.input
        if is_chat(self.input):
            return last_user_text(self.input)
        fields = self.input if isinstance(self.input, dict) else self.vars
        if fields:
            return "\n".join(value for value in fields.values() if isinstance(value, str))
        return last_user_text(self.body.get("messages", ()))


def listed(value: object) -> list[Any]:
    """A list as it is, nothing as an empty one, and anything else as its one item."""
    if isinstance(value, list):
        return value
    return [] if value is None else [value]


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
