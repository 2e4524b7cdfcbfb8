"""A gateway caller's body, decoded within limits and checked, and the refusal of a bad one."""

import re
from codecs import BOM_UTF8
from collections.abc import Iterable
from math import ceil
from typing import Any, Literal, TypeVar
from urllib.parse import urlsplit

import msgspec
from msgspec import Struct

from evalship.core.jsontext import Json
from evalship.core.outcomes import Outcome
from evalship.core.reply import Reply
from evalship.core.secrets import scrub

T = TypeVar("T")

MOST_DEPTH = 100
MOST_VALUES = 1_000_000

_decode = msgspec.json.Decoder(dict).decode
_CONTAINERS = (dict, list)
_REMOTE_OR_INLINE = re.compile(r"https?://|data:", re.I)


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


_STATUSES: dict[Outcome, int] = {
    "rate_limited": 429,
    "quota": 429,
    "timeout": 504,
    "model_not_found": 404,
    "bad_request": 400,
    "filtered": 422,
    "truncated": 422,
    "ungrounded": 422,
    "invalid_output": 422,
}


_KINDS = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    504: "timeout_error",
}


_LONGEST = 2000


_HIDDEN = "[address]"


_ADDRESS = re.compile(
    r"""(?ix) (?<![\w.-]) (
        [a-z]{2,8} : \\?/ \\?/ [^\s"'<>]* [^\s"'<>.,:;)]
      | \[ [\da-f]* : [\da-f]* : [\da-f:.]* \] (:\d+)?
      | [\da-f]{1,4} (:[\da-f]{1,4}){0,6} :: [\da-f:]+
      | \d{1,3} (\.\d{1,3}){3} (:\d+)?
      | [a-z][\w.-]* : \d{2,5}
      | [\w.-]+ \. (internal|local|localhost|lan|corp|svc|com|net|org|io|ai|cloud|dev|app)
      | port [ =:]+ \d{2,5}
    ) (?!\w)"""
)


_NO_STATE = "The gateway keeps no conversations, so send the earlier turns in `input`."


_REMEDIES = {
    "`previous_response_id`": _NO_STATE,
    "`conversation`": _NO_STATE,
    'input item of type "item_reference"': (
        f"{_NO_STATE} In the AI SDK, set providerOptions: {{openai: {{store: false}}}}."
    ),
}


class Refusal(Exception):
    """An error for the caller. `code` is an outcome, or says why no model was asked."""

    def __init__(self, message: str, status: int = 400, code: str = "bad_request") -> None:
        super().__init__(message)
        self.message = scrub(message)[:_LONGEST]
        self.status = status
        self.code = code
        # The pipeline has done the retrying, and an SDK's would multiply it.
        self.headers = {"x-should-retry": "false"}

    @property
    def kind(self) -> str:
        usual = "invalid_request_error" if self.status < 500 else "api_error"
        return _KINDS.get(self.status, usual)


def remedy(feature: str) -> str:
    """What a caller should do about a feature that cannot be translated."""
    return _REMEDIES.get(feature, "Remove it.")


def without_addresses(message: str, base_urls: Iterable[str] = ()) -> str:
    """A message with no URL, IP address or server's name, and no part of these base URLs."""
    for url in map(urlsplit, base_urls):
        for part in (url.hostname, url.port, url.path.rstrip("/").removesuffix("/v1")):
            if part:
                message = re.sub(rf"(?i)(?<!\w){re.escape(str(part))}(?!\w)", _HIDDEN, message)
    return _ADDRESS.sub(_HIDDEN, message)


def failure(reply: Reply, base_urls: Iterable[str], untranslatable: str) -> Refusal:
    """The error for a request that no model could serve."""
    last = reply.attempts[-1] if reply.attempts else None
    status = _STATUSES.get(reply.outcome, 502)
    if reply.outcome == "bad_request" and last and last.status in (404, 413, 422):
        status = last.status
    # A guard's reason quotes the text that it blocked, so only the trace gets to keep it.
    guards = [verdict.name for verdict in reply.verdicts if verdict.outcome == reply.outcome]
    see_trace = f"See why with: evalship traces {reply.request_id}"
    if guards:
        message = f"The model's reply failed the suite's guards ({', '.join(guards)}). {see_trace}"
    elif untranslatable and reply.reason.startswith(untranslatable):
        message = f"{reply.reason} {remedy(untranslatable)}"
    elif (message := without_addresses(reply.reason, base_urls)) != reply.reason:
        message = f"{message.rstrip('.')}. {see_trace}"
    refusal = Refusal(message, status, reply.outcome)
    if reply.outcome == "rate_limited":
        refusal.headers["Retry-After"] = str(ceil((last and last.retry_after) or 1))
    return refusal
