"""Reading and building OpenAI's Chat JSON, the one format inside evalship.

In order: messages and their content, tool calls, and request bodies.
"""

import os
import re
from collections.abc import Iterable, Mapping
from typing import Any

import msgspec

from evalship.core.jsontext import Json, encode

# The two parameters that limit a reply's length. OpenAI renamed it, and both names are in use.
TOKEN_CAPS = ("max_tokens", "max_completion_tokens")

_DATA_URL = re.compile(r"data:([^;,]+)[^,]*;base64,")
_DEFAULTS = {
    "n": 1,
    "frequency_penalty": 0,
    "presence_penalty": 0,
    "logit_bias": {},
    "logprobs": False,
    "modalities": ["text"],
    "parallel_tool_calls": True,
    "stop": [],
    "tools": [],
}
# These are for OpenAI's own records and caches, and never change a reply.
_BOOKKEEPING = ("store", "metadata", "prompt_cache_key", "prompt_cache_retention")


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


def content_parts(message: Json) -> list[Json]:
    """A message's content as a list of parts. Empty text is left out, since servers refuse it."""
    content = message.get("content") or message.get("refusal") or []
    if isinstance(content, str):
        return [{"type": "text", "text": content}]
    return [part for part in content if part["type"] != "text" or part["text"]]


def split_data_url(url: str) -> tuple[str, str] | None:
    """The media type and base64 data of a `data:` URL, or None for any other URL."""
    match = _DATA_URL.match(url)
    return (match[1], url[match.end() :]) if match else None


def assistant_message(text: Iterable[str], calls: list[Json], **more: Any) -> Json:
    """An assistant's message, from the pieces of its text. Fields that are None are left out."""
    message = {"role": "assistant", "content": "".join(text) or None}
    return message | without_nulls(tool_calls=calls or None, **more)


def tool_call(id: str | None, name: str, arguments: object) -> Json:
    """A tool call. Some servers give no id, or give the arguments as an object and not as text.

    Raises TypeError if the id or the name is not a string.
    """
    id = id or f"call_{os.urandom(12).hex()}"
    if not (isinstance(id, str) and isinstance(name, str)):
        raise TypeError("not text")
    text = arguments if isinstance(arguments, str) else encode(arguments or {}).decode()
    return {"id": id, "type": "function", "function": {"name": name, "arguments": text}}


def function_of(call: Json) -> Json:
    """The part of a tool call that has `name` and `arguments`. Cases may give only that part."""
    return call.get("function") or call


def parse_arguments(call: Json) -> Any:
    """A tool call's arguments as data. Raises ValueError if they are not JSON."""
    return msgspec.json.decode(call["function"].get("arguments") or "{}")


def indexed_calls(calls: Iterable[Json]) -> list[Json]:
    """Whole tool calls as a stream's chunk has them, each with its index."""
    return [{**call, "index": index} for index, call in enumerate(calls)]


def token_cap(body: Mapping[str, Any]) -> int | None:
    """The most tokens that a body or a set of params allows the reply, under either name."""
    caps = (body.get(name) for name in TOKEN_CAPS)
    return min((cap for cap in caps if isinstance(cap, int) and cap > 0), default=None)


def pop_token_cap(body: Json) -> Any:
    """Remove the cap from a body and return it. If it has both names, the newer one counts."""
    return body.pop("max_completion_tokens", body.pop("max_tokens", None))


def pop_stops(body: Json) -> Any:
    """Remove `stop` from a body and return it as a list, or None."""
    stop = body.pop("stop", None)
    return [stop] if isinstance(stop, str) else stop


def without_defaults(body: Json, bookkeeping: Iterable[str] = _BOOKKEEPING) -> Json:
    """A copy of a body without the parameters that have no effect, so need no translation."""
    kept = {key: value for key, value in body.items() if _DEFAULTS.get(key) != value}
    for key in ("model", "stream", "stream_options", *bookkeeping):
        kept.pop(key, None)
    return kept


def without_nulls(**fields: Any) -> Json:
    """The fields that are not None, since servers refuse nulls."""
    return {name: value for name, value in fields.items() if value is not None}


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
