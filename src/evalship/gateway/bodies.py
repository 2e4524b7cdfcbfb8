"""A caller's body, read within limits and checked for the shape that the pipeline relies on."""

import asyncio
import re
from codecs import BOM_UTF8
from typing import Any, Literal, TypeVar

import msgspec
from aiohttp import web
from aiohttp.http import HttpProcessingError
from msgspec import Struct

from evalship.core.request import Json
from evalship.gateway.refusals import Refusal

T = TypeVar("T")

MOST_BYTES = 32 * 2**20
MOST_DEPTH = 100
MOST_VALUES = 1_000_000
MOST_SECONDS = 60

_decode = msgspec.json.Decoder(dict).decode
_CONTAINERS = (dict, list)
_REMOTE_OR_INLINE = re.compile(r"https?://|data:", re.I)


async def read_body(http: web.BaseRequest) -> Json:
    """The JSON object in a request's body."""
    # A small body comes with its headers, and then there is nothing to wait for.
    return decode(http.content.read_nowait() if http.content.is_eof() else await _receive(http))


def decode(raw: bytes | bytearray) -> Json:
    # Tiny values take 30 times their size once decoded. Marks inside text count too, since a
    # million of them is more than a model can read.
    if len(raw) > MOST_VALUES and sum(map(raw.count, b",[{")) > MOST_VALUES:
        message = f"The body has over {MOST_VALUES:,} values, counted by commas and brackets."
        raise Refusal(message, 413, "request_too_large")
    try:
        body: Json = _decode(raw.removeprefix(BOM_UTF8))
        # Each level takes two bytes, so most small bodies need no walk.
        if len(raw) <= 2 * MOST_DEPTH or _is_shallow(body):
            return body
    except RecursionError:
        pass
    except (msgspec.DecodeError, ValueError) as error:
        raise Refusal(f"The body must be one JSON object, in UTF-8. {error}.") from None
    raise Refusal(f"The body is nested more than {MOST_DEPTH} levels deep.")


async def _receive(http: web.BaseRequest) -> bytearray:
    too_large = Refusal(f"The body is over {MOST_BYTES // 2**20} MiB.", 413, "request_too_large")
    if (http.content_length or 0) > MOST_BYTES:
        raise too_large
    if http.headers.get("Expect", "").lower() == "100-continue" and http.transport:
        http.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
    raw = bytearray()
    try:
        async with asyncio.timeout(MOST_SECONDS):
            while part := await http.content.readany():
                raw += part
                if len(raw) > MOST_BYTES:
                    raise too_large
    except TimeoutError:
        raise Refusal(f"The body took over {MOST_SECONDS} s to arrive.", 408) from None
    except (web.RequestPayloadError, HttpProcessingError):
        raise Refusal("The body's transfer or content encoding is broken.") from None
    return raw


def _is_shallow(body: Json) -> bool:
    level: list[Any] = [body]
    for _ in range(MOST_DEPTH):
        level = [
            child
            for parent in level
            for child in (parent.values() if type(parent) is dict else parent)
            if type(child) in _CONTAINERS
        ]
        if not level:
            return True
    return False


def shaped(data: object, shape: type[T], hint: str = "") -> T:
    try:
        return msgspec.convert(data, shape)
    except msgspec.ValidationError as error:
        raise Refusal(f"The request is not valid. {error}.{hint}") from None


class _Function(Struct):
    name: str
    arguments: str = ""
    parameters: Json | None = None


class _Tool(Struct):
    type: str = "function"
    id: str = ""
    function: _Function | None = None


class _Part(Struct):
    type: str
    text: str = ""
    image_url: str | Json | None = None
    audio_url: str | Json | None = None
    video_url: str | Json | None = None
    input_audio: Json | None = None


class _Message(Struct):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: str | list[_Part] | None = None
    tool_calls: list[_Tool] | None = None
    tool_call_id: str | None = None


class _Chat(Struct):
    """The fields that are read on the way to a model. Any others pass unseen."""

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
    for message in shaped(body, _Chat).messages:
        if type(message.content) is list:
            for part in message.content:
                for media in (part.image_url, part.audio_url, part.video_url, part.input_audio):
                    check_link(media.get("url") if isinstance(media, dict) else media)


def check_link(url: object) -> None:
    # Local models, llama.cpp and vLLM can all take a path here.
    if url is not None and not (isinstance(url, str) and _REMOTE_OR_INLINE.match(url)):
        raise Refusal("Images and files must be data: or https: URLs, not paths on the server.")
