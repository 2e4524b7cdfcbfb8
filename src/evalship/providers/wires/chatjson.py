"""Reading a Chat request, and building a Chat reply, for the formats that translate them."""

import os
import re
from collections.abc import Iterable
from typing import Any

import msgspec

from evalship.core.errors import CallFailed
from evalship.core.jsontext import encode
from evalship.core.request import Json
from evalship.providers.wires import cannot

# The cost of a reply with fees that the price list lacks. Too low a figure would pass for true.
UNLISTED = float("inf")

# Every parameter of Chat that may lack a counterpart. Any other name is the target's own.
_CHAT_ONLY = frozenset(
    {"audio", "frequency_penalty", "function_call", "functions", "logit_bias", "logprobs"}
    | {"modalities", "n", "parallel_tool_calls", "prediction", "presence_penalty", "seed", "stop"}
    | {"top_logprobs", "verbosity", "web_search_options"}
)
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
# Notes for OpenAI's own records and caches. They never change a reply.
_BOOKKEEPING = ("store", "metadata", "prompt_cache_key", "prompt_cache_retention")
_DATA_URL = re.compile(r"data:([^;,]+)[^,]*;base64,")


def without_defaults(body: Json, bookkeeping: Iterable[str] = _BOOKKEEPING) -> Json:
    """A copy without the parameters that ask for nothing, which need no counterpart."""
    kept = {key: value for key, value in body.items() if _DEFAULTS.get(key) != value}
    for key in ("model", "stream", "stream_options", *bookkeeping):
        kept.pop(key, None)
    return kept


def own_parameters(rest: Json, target: str, has: Iterable[str] = ()) -> Json:
    """What is left of a request when all that can be translated has been taken from it."""
    if lost := sorted(rest.keys() & _CHAT_ONLY.difference(has)):
        raise CallFailed(
            "bad_request",
            f'"{lost[0]}" cannot be sent to {target}. '
            f"Remove it, or put `{lost[0]}: null` in this model's params.",
        )
    return rest


def take_cap(body: Json) -> Any:
    return body.pop("max_completion_tokens", body.pop("max_tokens", None))


def take_stops(body: Json) -> Any:
    stop = body.pop("stop", None)
    return [stop] if isinstance(stop, str) else stop


def given(**fields: Any) -> Json:
    """The fields that have a value, since servers refuse nulls."""
    return {name: value for name, value in fields.items() if value is not None}


def parts(message: Json) -> list[Json]:
    """A message's content as a list. Blank text is left out, since servers refuse that too."""
    content = message.get("content") or message.get("refusal") or []
    if isinstance(content, str):
        return [{"type": "text", "text": content}]
    return [part for part in content if part["type"] != "text" or part["text"]]


def only_text(message: Json, target: str) -> str:
    for part in parts(message):
        if part["type"] != "text":
            raise cannot(f'"{part["type"]}" content in a {message["role"]} message', target)
    return "\n".join(part["text"] for part in parts(message))


def inline(url: str) -> tuple[str, str] | None:
    """The media type and base64 data of a `data:` URL."""
    match = _DATA_URL.match(url)
    return (match[1], url[match.end() :]) if match else None


def inline_file(part: Json, target: str) -> tuple[str, str]:
    if "file_data" not in part["file"]:
        raise cannot("a file that was uploaded to OpenAI (file_id)", target)
    data = part["file"]["file_data"]
    return inline(data) or ("application/pdf", data)


def arguments(call: Json) -> Any:
    return msgspec.json.decode(call["function"].get("arguments") or "{}")


def tool_call(id: str | None, name: str, arguments: object) -> Json:
    """A call in Chat's shape. Some servers give no id, and the arguments as an object."""
    text = arguments if isinstance(arguments, str) else encode(arguments or {}).decode()
    return {
        "id": string(id or f"call_{os.urandom(12).hex()}"),
        "type": "function",
        "function": {"name": string(name), "arguments": text},
    }


def assistant(text: Iterable[str], calls: list[Json], **more: Any) -> Json:
    message = {"role": "assistant", "content": "".join(text) or None}
    return message | given(tool_calls=calls or None, **more)


def count(usage: Json | None, name: str) -> int:
    """A number of tokens. Servers leave it out, or send null, for none."""
    tokens = int((usage or {}).get(name) or 0)
    if not 0 <= tokens <= 2**40:
        raise ValueError(f"{name} is no count")
    return tokens


def label(value: object) -> str | None:
    """An id or a name that a reply states. One that is not text is no reason to fail the reply."""
    return value if value and isinstance(value, str) else None


def string(value: object) -> str:
    """Checks what a server sent as text, before it travels on as such."""
    if not isinstance(value, str):
        raise TypeError("not text")
    return value
