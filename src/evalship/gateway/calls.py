"""From a caller's body to the request that the pipeline gets."""

import asyncio
from collections.abc import Callable, Mapping
from functools import partial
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
from evalship.core.request import Chunk, Native, Request, Wire, listed
from evalship.gateway.callers import Caller, scope_for
from evalship.gateway.catalog import Catalog, CatalogEntry
from evalship.gateway.errors import remedy
from evalship.suite import Suite
from evalship.wires.bodies import check_chat, decode, validate
from evalship.wires.responses.server import RESPONSES, RESPONSES_BY_REFERENCE
from evalship.wires.server import GatewayError, Untranslated, WireServer, pick

_MAX_BODY_BYTES = 32 * 2**20
_MAX_BODY_SECONDS = 60
_FEATURE_HEADERS = ("anthropic-version", "anthropic-beta", "openai-beta")
_CAPS = frozenset((*TOKEN_CAPS, "max_output_tokens"))
# These do not shape a reply.
_NEUTRAL = _CAPS | {"user", "safety_identifier", "metadata", "store", "prompt_cache_key", "n"}
# A caller may not set these on a suite, since some providers would use them as the prompt.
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
    """One request to the gateway, parsed, with the reply that it is getting."""

    api: WireServer
    caller: Caller
    entry: CatalogEntry
    request: Request
    stream: bool
    stream_options: Json
    params: Json  # Those that the caller sent to a suite.
    render: Callable[[Suite], Request] | None  # The same request, in any suite's prompt.
    reply: Reply = field(default_factory=Reply.begin)  # The pipeline fills it in as it goes.
    provider_id: str = ""  # The id in the provider's own reply, once that is on its way out.

    def speaks(self, wire: Wire) -> bool:
        """Whether a provider's bytes in this format may be forwarded to the caller."""
        # A Responses body repeats the instructions, which would leak a suite's prompt.
        return wire == self.api.wire and not (self.entry.suite and wire == "responses")

    def overridden(self) -> list[str]:
        """The caller's params for which the suite, or its model, has another value."""
        pipeline, request = self.entry.service.answering(self.request)
        models, reply = pipeline.plan.models, self.reply
        asked = [models[reply.alias]] if reply.alias in models else models.values()
        own = next((model.params for model in asked if model.id == reply.model), {})
        sent = request.body | own
        return [key for key, value in self.params.items() if value not in (None, sent.get(key))]


async def read_body(http: web.BaseRequest) -> Json:
    """The JSON object in a request's body."""
    # A small body comes with its headers, and then there is nothing to wait for.
    return decode(http.content.read_nowait() if http.content.is_eof() else await receive(http))


async def receive(http: web.BaseRequest) -> bytearray:
    """A request's body, unzipped, within the limits on its size and its time to arrive."""
    too_large = GatewayError(
        f"The body is over {_MAX_BODY_BYTES // 2**20} MiB.", 413, "request_too_large"
    )
    if (http.content_length or 0) > _MAX_BODY_BYTES:
        raise too_large
    if http.headers.get("Expect", "").lower() == "100-continue" and http.transport:
        http.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
    raw = bytearray()
    try:
        async with asyncio.timeout(_MAX_BODY_SECONDS):
            while part := await http.content.readany():
                raw += part
                if len(raw) > _MAX_BODY_BYTES:
                    raise too_large
    except TimeoutError:
        raise GatewayError(f"The body took over {_MAX_BODY_SECONDS} s to arrive.", 408) from None
    except (web.RequestPayloadError, HttpProcessingError):
        raise GatewayError("The body's transfer or content encoding is broken.") from None
    return raw


def read_call(
    api: WireServer, body: Json, headers: Mapping[str, str], caller: Caller, catalog: Catalog
) -> Call:
    """The call that a body asks for. Modifies `body`. Raises GatewayError."""
    envelope = validate(body, _Envelope)
    for key in _Envelope.__struct_fields__:
        body.pop(key, None)
    entry = catalog.find(envelope.model, api.wire)
    if "models" in body and not catalog.is_open:
        raise GatewayError(
            "`models` could reach a model that this gateway does not admit. Remove it."
        )
    if api is RESPONSES and "ai-sdk" in headers.get("user-agent", ""):
        api = RESPONSES if body.get("store") is False else RESPONSES_BY_REFERENCE
    lost = Untranslated()
    chat = api.to_chat(body, lost)
    if api.wire != "embeddings":
        chat.setdefault("messages", [])  # A suite's prompt may need only variables.
        check_chat(chat)
        if not chat["messages"] and not lost and not (entry.suite and envelope.evalship):
            raise GatewayError("The request has no message to answer.")
    elif entry.suite or envelope.stream:
        raise GatewayError(
            "Embeddings take a provider's model, not a suite, and cannot be streamed."
        )

    render = None
    try:
        if entry.suite:
            render = _renderer(entry.suite, chat, lost, envelope.evalship or _Extras())
            request = render(entry.suite)
        else:
            request = Request(chat)
            if envelope.evalship:  # Nothing renders them, but the trace keeps them.
                request.vars = envelope.evalship.vars or {}
                request.context = to_chunks(envelope.evalship.context)
    except UsageError as error:
        hint = 'Variables and chunks go in the body as "evalship": {"vars": {}, "context": []}.'
        raise GatewayError(f"{error.message} {hint}") from None
    if api.wire != "chat" and not entry.suite:
        features = {name: headers[name] for name in _FEATURE_HEADERS if name in headers}
        if not all(map(str.isascii, features.values())):
            raise GatewayError(f"The headers {', '.join(features)} must be ASCII.")
        request.native = Native(api.wire, body, features, lost[0] if lost else "")
    # An untranslated feature may depend on the provider's state, as a conversation or a search
    # does. And a stream is cached as one plain message, without logprobs or further choices.
    uncacheable = lost or (envelope.stream and (chat.get("logprobs") or (chat.get("n") or 1) > 1))
    if uncacheable:
        request.scope = replace(request.scope, fresh=True)
    request.scope = scope_for(request.scope, caller, headers, body)
    if api.wire == "messages" and request.scope.trace:
        request.failed_calls = _failed_calls(body)
    params = chat if entry.suite else {}
    options = envelope.stream_options or {}
    return Call(api, caller, entry, request, bool(envelope.stream), options, params, render)


def _failed_calls(body: Json) -> tuple[str, ...]:
    """The ids of the calls whose results Anthropic's format marks as errors. Chat's cannot."""
    failed = []
    for message in listed(body.get("messages")):
        for block in listed(message.get("content")) if isinstance(message, dict) else ():
            match block:
                case {"type": "tool_result", "tool_use_id": str(id), "is_error": True}:
                    failed.append(id)
    return tuple(failed)


def _renderer(
    suite: Suite, chat: Json, lost: Untranslated, extras: _Extras
) -> Callable[[Suite], Request]:
    if (chat.get("n") or 1) > 1:
        lost.append("`n`")  # The guards would check only the first choice.
    if lost:
        raise GatewayError(f'The suite "{suite.name}" cannot take {lost[0]}. {remedy(lost[0])}')
    context = None if extras.context is None else to_chunks(extras.context)
    return partial(_for_suite, chat.pop("messages") or None, extras.vars, context, chat)


def _for_suite(
    input: Any, vars: Json | None, context: tuple[Chunk, ...] | None, chat: Json, suite: Suite
) -> Request:
    request = suite.request(input, vars, context)
    if chat:
        own, fixed = request.body, {*suite.settings.params, *_PROMPTS}
        if fixed & _CAPS:
            fixed |= _CAPS
        request.body = {key: chat[key] for key in chat if key not in fixed} | request.body
        if "temperature" not in fixed:  # The suite's 0 is only a default.
            request.body |= pick(chat, "temperature")
        request.caller_params = any(
            request.body.get(key) not in (None, [], own.get(key)) for key in chat.keys() - _NEUTRAL
        )
    return request
