"""A gateway caller's body, decoded within limits and validated. A bad one is a GatewayError."""

import gc
import re
from codecs import BOM_UTF8
from typing import Any, Literal, TypeVar

import msgspec
from msgspec import Struct

from evalship.core.jsontext import Json
from evalship.wires.server import GatewayError

T = TypeVar("T")

_MAX_DEPTH = 100
_MAX_VALUES = 1_000_000

_decode = msgspec.json.Decoder(dict).decode
_CONTAINERS = (dict, list)
_REMOTE_OR_INLINE = re.compile(r"https?://|data:", re.I)


def decode(raw: bytes | bytearray) -> Json:
    """The JSON object in a body, if it is within the limits on values and depth."""
    # Tiny values take 30 times their size once decoded. Commas and brackets inside strings are
    # counted too, which does no harm: no model can read a million of them.
    if len(raw) > _MAX_VALUES and sum(map(raw.count, b",[{")) > _MAX_VALUES:
        message = f"The body has over {_MAX_VALUES:,} values, counted by commas and brackets."
        raise GatewayError(message, 413, "request_too_large")
    try:
        body: Json = _decode(raw.removeprefix(BOM_UTF8))
        # Each level takes two bytes, so most small bodies need no walk.
        if len(raw) <= 2 * _MAX_DEPTH or _is_shallow(body):
            return body
    except RecursionError:
        pass
    except (msgspec.DecodeError, ValueError) as error:
        raise GatewayError(f"The body must be one JSON object, in UTF-8. {error}.") from None
    raise GatewayError(f"The body is nested more than {_MAX_DEPTH} levels deep.")


def _is_shallow(body: Json) -> bool:
    level: list[Any] = [body]
    for _ in range(_MAX_DEPTH):
        # This lists what the dicts and lists hold, ten times as fast as a comprehension.
        if not (level := gc.get_referents(*level)):
            return True
    return not any(type(value) in _CONTAINERS for value in level)


def validate(data: object, shape: type[T], hint: str = "") -> T:
    """`data` as a `shape`. `hint` is added to the message if it does not fit."""
    try:
        return msgspec.convert(data, shape)
    except msgspec.ValidationError as error:
        raise GatewayError(f"The request is not valid. {error}.{hint}") from None


class _Function(Struct, gc=False):
    name: str
    arguments: str = ""
    parameters: Json | None = None


class _Tool(Struct, gc=False):
    type: str = "function"
    id: str = ""
    function: _Function | None = None


class _Part(Struct, gc=False):
    type: str
    text: str = ""
    image_url: str | Json | None = None
    audio_url: str | Json | None = None
    video_url: str | Json | None = None
    input_audio: Json | None = None


class _Message(Struct, gc=False):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: str | list[_Part] | None = None
    tool_calls: list[_Tool] | None = None
    tool_call_id: str | None = None


class _Chat(Struct):
    """The fields that evalship itself reads. Any others are passed on unchecked."""

    messages: list[_Message]
    tools: list[_Tool] | None = None
    tool_choice: str | Json | None = None
    response_format: Json | None = None
    stop: str | list[str] | None = None
    temperature: float | None = None
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    n: int | None = None


def check_chat(body: Json) -> None:
    """Refuse what is not a Chat Completions request, or would have a model's server open a file."""
    for message in validate(body, _Chat).messages:
        if type(message.content) is list:
            for part in message.content:
                for media in (part.image_url, part.audio_url, part.video_url, part.input_audio):
                    check_link(media.get("url") if isinstance(media, dict) else media)


def check_link(url: object) -> None:
    """Refuse a path in place of a URL: local models, llama.cpp and vLLM would open the file."""
    if url is not None and not (isinstance(url, str) and _REMOTE_OR_INLINE.match(url)):
        raise GatewayError(
            "Images and files must be data: or https: URLs, not paths on the server."
        )
