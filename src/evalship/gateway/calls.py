"""From a caller's body to the request that the pipeline gets."""

import asyncio
from collections.abc import Mapping
from typing import Any

from aiohttp import web
from aiohttp.http import HttpProcessingError
from msgspec import Struct, field
from msgspec.structs import replace

from evalship.cases import to_chunks
from evalship.core.errors import UsageError
from evalship.core.jsontext import Json
from evalship.core.messages import TOKEN_CAPS
from evalship.core.reply import Reply
from evalship.core.request import Native, Request, Wire
from evalship.gateway.catalog import Catalog, Served
from evalship.suite import Suite
from evalship.wires.bodies import Refusal, check_chat, decode, remedy, shaped
from evalship.wires.responses.server import RESPONSES, RESPONSES_BY_REFERENCE
from evalship.wires.serving import Format, Lost, picked

_FEATURE_HEADERS = ("anthropic-version", "anthropic-beta", "openai-beta")
_CAPS = frozenset((*TOKEN_CAPS, "max_output_tokens"))
# Some provider or other would read each of these in place of the suite's prompt.
_PROMPTS = frozenset(
    ("system", "instructions", "systemInstruction", "input", "contents", "prompt", "chat_template")
)


class _Extras(Struct, forbid_unknown_fields=True):
    vars: Json | None = None
    context: Any = None


class _Envelope(Struct):
    model: str
    stream: bool | None = None
    stream_options: Json | None = None
    evalship: _Extras | None = None


class Call(Struct):
    """One request to the gateway, understood."""

    format: Format
    served: Served
    request: Request
    stream: bool
    stream_options: Json
    params: Json  # Those that the caller sent to a suite.
    reply: Reply = field(default_factory=Reply.begin)  # The pipeline fills it in as it goes.
    provider_id: str = ""  # The id in the provider's own reply, once that is on its way out.

    def speaks(self, wire: Wire) -> bool:
        """Whether the caller may have a provider's bytes in this format."""
        # A Response repeats its instructions, and a suite's are not the caller's to read.
        return wire == self.format.wire and not (self.served.suite and wire == "responses")

    def overridden(self) -> list[str]:
        """The caller's params for which the suite, or its model, has another value."""
        models = self.served.live.pipeline.models.values()
        own = next((model.settings.params for model in models if model.id == self.reply.model), {})
        sent = self.request.body | own
        return [key for key, value in self.params.items() if value not in (None, sent.get(key))]


def read_call(format: Format, body: Json, headers: Mapping[str, str], catalog: Catalog) -> Call:
    """Takes `body` apart. Raises Refusal."""
    envelope = shaped(body, _Envelope)
    for key in _Envelope.__struct_fields__:
        body.pop(key, None)
    served = catalog.find(envelope.model, format.wire)
    if "models" in body and not catalog.is_open:
        raise Refusal("`models` could reach a model that this gateway does not admit. Remove it.")
    if format is RESPONSES and "ai-sdk" in headers.get("user-agent", ""):
        format = RESPONSES if body.get("store") is False else RESPONSES_BY_REFERENCE
    lost = Lost()
    chat = format.to_chat(body, lost)
    if format.wire != "embeddings":
        chat.setdefault("messages", [])  # A suite's prompt may need only variables.
        check_chat(chat)
        if not chat["messages"] and not lost and not (served.suite and envelope.evalship):
            raise Refusal("The request has no message to answer.")
    elif served.suite or envelope.stream:
        raise Refusal("Embeddings take a provider's model, not a suite, and cannot be streamed.")

    try:
        if served.suite:
            request = _for_suite(served.suite, chat, lost, envelope.evalship or _Extras())
        else:
            request = Request(chat)
            if envelope.evalship:  # Nothing renders them, but the trace keeps them.
                request.vars = envelope.evalship.vars or {}
                request.context = to_chunks(envelope.evalship.context)
    except UsageError as error:
        hint = 'Variables and chunks go in the body as "evalship": {"vars": {}, "context": []}.'
        raise Refusal(f"{error.message} {hint}") from None
    if format.wire != "chat" and not served.suite:
        features = {name: headers[name] for name in _FEATURE_HEADERS if name in headers}
        if not all(map(str.isascii, features.values())):
            raise Refusal(f"The headers {', '.join(features)} must be ASCII.")
        request.native = Native(format.wire, body, features, lost[0] if lost else "")
    # What Chat cannot say may rest on the provider's state, as a conversation or a search does.
    # And a stream is stored as one plain message, which would lose the rest on a replay.
    too_rich = lost or (envelope.stream and (chat.get("logprobs") or (chat.get("n") or 1) > 1))
    if too_rich:
        request.scope = replace(request.scope, fresh=True)
    request.scope = request.scope.with_headers(headers)
    params = chat if served.suite else {}
    options = envelope.stream_options or {}
    return Call(format, served, request, bool(envelope.stream), options, params)


def _for_suite(suite: Suite, chat: Json, lost: Lost, extras: _Extras) -> Request:
    if (chat.get("n") or 1) > 1:
        lost.append("`n`")  # Only the first choice would meet the guards.
    if lost:
        raise Refusal(f'The suite "{suite.name}" cannot take {lost[0]}. {remedy(lost[0])}')
    context = None if extras.context is None else to_chunks(extras.context)
    request = suite.request(chat.pop("messages") or None, extras.vars, context)
    if chat:
        fixed = {*suite.settings.params, *_PROMPTS}
        if fixed & _CAPS:
            fixed |= _CAPS
        request.body = {key: chat[key] for key in chat if key not in fixed} | request.body
        if "temperature" not in fixed:  # The suite's 0 is only a default.
            request.body |= picked(chat, "temperature")
    return request


MOST_BYTES = 32 * 2**20


MOST_SECONDS = 60


async def read_body(http: web.BaseRequest) -> Json:
    """The JSON object in a request's body."""
    # A small body comes with its headers, and then there is nothing to wait for.
    return decode(http.content.read_nowait() if http.content.is_eof() else await _receive(http))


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
