"""Sending a reply to the caller, whole or as a stream."""

import asyncio
import re
from collections.abc import Iterator
from contextlib import contextmanager

import msgspec
from aiohttp import web
from msgspec.structs import replace

from evalship.core.jsontext import encode
from evalship.core.reply import Delta
from evalship.core.scope import FALLBACK_HEADER
from evalship.gateway.calls import Call
from evalship.gateway.errors import error_for
from evalship.gateway.ids import id_in, with_id
from evalship.wires.client import SHAPE_ERRORS
from evalship.wires.server import GatewayError, WireServer

_EVENT_STREAM = {
    "Content-Type": "text/event-stream; charset=utf-8",
    "Cache-Control": "no-cache",
    "X-Accel-Buffering": "no",  # Without it, nginx buffers the stream.
}
_UNGUARDED_FIELD = re.compile(rb'"(?:reasoning\w*|thinking|audio)":\s*["\[{]')
_ID_PREFIXES = {"chat": "chatcmpl-", "messages": "msg_"}
_LARGE_BYTES = 2**16


async def send_whole(http: web.BaseRequest, call: Call) -> web.Response:
    try:
        if not (body := _provider_body(call)):
            with _translating():
                body = encode(call.api.render(call.reply))
    except GatewayError as refusal:
        return _failed(call, refusal)
    headers = _headers(call, call.reply.outcome)
    headers["Content-Type"] = "application/json"
    response = web.Response(body=body, headers=headers)
    if len(body) > _LARGE_BYTES:  # Write it here, so that a slow reader counts as an open request.
        await response.prepare(http)
        await response.write_eof()
    return response


def error_response(api: WireServer, refusal: GatewayError) -> web.Response:
    headers = {**refusal.headers, "Content-Type": "application/json"}
    return web.Response(body=encode(api.error(refusal)), status=refusal.status, headers=headers)


class StreamRelay:
    """Sends a reply's events. Until the first, a failure can still be an HTTP error."""

    def __init__(self, http: web.BaseRequest, call: Call) -> None:
        self._http = http
        self._call = call
        self._writer = call.api.stream_writer(call.reply, call.stream_options)
        self._response: web.StreamResponse | None = None
        self._forwarding = False
        self._held = bytearray()
        self._unsent = bytearray()

    async def emit(self, delta: Delta) -> None:
        if delta.raw and self._call.speaks(delta.wire):
            self._forwarding = delta.forwarded = True
            data = self._writer.forward(_with_known_id(self._call, delta.raw))
            # Events before the first text are held and sent with it, in one write. The provider's
            # closing event, and all after it, is held until the pipeline accepts the reply.
            is_wordless = not (delta.text or delta.tool_calls or delta.reasoning)
            waits = is_wordless and (self._held or self._response is None)
            # Of a run of events, the first tells for all.
            if waits or self._writer.closing.search(data, 0, data.find(b"\n\n")):
                self._held += data
                data = b""
            elif self._held:
                data, self._held = bytes(self._held + data), bytearray()
        elif self._response is None and self._call.reply.completion:
            return  # The reply is already whole, and `finish` sends it with all its fields.
        else:
            data = self._writer.delta(delta)
        self._unsent += data
        if self._unsent and not (delta.more and self._response is not None):
            data, self._unsent = bytes(self._unsent), bytearray()
            try:
                response = await self._open() if self._response is None else self._response
                await response.write(data)
            except ConnectionError:
                raise asyncio.CancelledError from None  # The caller left. No provider failed.
            except asyncio.CancelledError:
                # If this is the model's deadline, it passed while the caller was not reading.
                # Cancelling once more keeps it from being reported as the model's timeout.
                if self._http.transport and (task := asyncio.current_task()):
                    self._http.transport.abort()
                    task.cancel()
                raise

    async def finish(self) -> web.StreamResponse:
        call, writer, response = self._call, self._writer, self._response
        try:
            raw = _provider_body(call)
            if self._forwarding:
                last = bytes(self._held) + writer.ending
            else:
                with _translating():
                    body = msgspec.json.decode(raw) if raw else call.api.render(call.reply)
                    last = writer.finish(body)
        except GatewayError as refusal:
            if response is None:
                return _failed(call, refusal)
            last = writer.fail(refusal)
        if response is None:
            response = await self._open(call.reply.outcome)
        await response.write_eof(bytes(self._unsent) + last)
        return response

    async def _open(self, outcome: str | None = None) -> web.StreamResponse:
        self._response = _Response(headers=_headers(self._call, outcome) | _EVENT_STREAM)
        await self._response.prepare(self._http)
        return self._response


class _Response(web.StreamResponse):
    _send_headers_immediately = False  # They share a write with the first event.


def _provider_body(call: Call) -> bytes:
    """The provider's own body, or b"" if the reply must be rendered. Raises if the request failed.

    Whatever the caller may not see is also removed from `call.reply`.
    """
    reply, completion = call.reply, call.reply.completion
    if completion is None or reply.outcome not in call.entry.answers:
        pipeline, _ = call.entry.service.answering(call.request)
        base_urls = (model.base_url for model in pipeline.models.values())
        native = call.request.native
        raise error_for(reply, base_urls, native.untranslatable if native else "")
    if not call.entry.suite:
        reply.text = completion.content  # What passes through keeps its reasoning.
    # Reasoning may have been split off, or a guard may have respelled a label.
    is_as_sent = reply.text == completion.content
    # Guards check only the text, so the other fields are removed. A reply with tool calls keeps
    # them, since the provider needs its reasoning back with the results.
    if call.entry.guarded and not reply.tool_calls:
        raw = b"" if _UNGUARDED_FIELD.search(completion.raw) else completion.raw
        message = {"role": "assistant", "content": reply.text}
        reply.completion = completion = replace(completion, message=message, raw=raw)
    return (
        _with_known_id(call, completion.raw) if call.speaks(completion.wire) and is_as_sent else b""
    )


def _with_known_id(call: Call, raw: bytes) -> bytes:
    """A provider's body or event, with an id that `/v1/flag` knows."""
    call.provider_id = call.provider_id or id_in(raw)
    if not (call.provider_id and call.entry.suite):
        return raw
    return with_id(raw, call.provider_id, _ID_PREFIXES[call.api.wire] + call.reply.request_id)


@contextmanager
def _translating() -> Iterator[None]:
    try:
        yield
    except SHAPE_ERRORS:
        message = "The model's reply has a part that this API cannot carry."
        raise GatewayError(message, 502, "provider_error") from None


def _failed(call: Call, refusal: GatewayError) -> web.Response:
    refusal.headers |= _headers(call, refusal.code)
    return error_response(call.api, refusal)


def _headers(call: Call, outcome: str | None) -> dict[str, str]:
    reply = call.reply
    headers = {
        "x-evalship-request-id": reply.request_id,
        "x-evalship-model": _header_safe(reply.model),
        "x-evalship-route": _header_safe(reply.route),
        "x-evalship-cache": reply.cache,
    }
    if reply.version:
        headers["x-evalship-version"] = reply.version
    if alias := reply.alias:
        headers["x-evalship-alias"] = _header_safe(alias)
    if reply.fallback:
        headers[FALLBACK_HEADER] = "1"
    if call.params and (overridden := call.overridden()):
        headers["x-evalship-overridden"] = _header_safe(", ".join(overridden))
    if outcome:  # A live stream has none yet.
        headers["x-evalship-outcome"] = outcome
    return headers


def _header_safe(text: str) -> str:
    return text if text.isascii() and text.isprintable() else ascii(text)[1:-1]
