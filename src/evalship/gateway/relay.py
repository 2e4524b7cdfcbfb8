"""A reply on its way to the caller: whole, or as a stream."""

import asyncio
from functools import cached_property

import msgspec
from aiohttp import web

from evalship.core.jsontext import encode
from evalship.core.reply import Delta, Reply
from evalship.core.request import Json
from evalship.gateway.calls import Call
from evalship.gateway.formats.format import Events, Format
from evalship.gateway.refusals import Refusal, failure


def whole(call: Call, reply: Reply) -> web.Response:
    headers = _headers(reply)
    headers["x-evalship-outcome"] = reply.outcome
    try:
        body = _own_body(call, reply) or encode(call.format.render(reply))
    except Refusal as refusal:
        refusal.headers |= headers
        return refuse(call.format, refusal)
    headers["Content-Type"] = "application/json"
    return web.Response(body=body, headers=headers)


def refuse(format: Format, refusal: Refusal) -> web.Response:
    headers = {**refusal.headers, "Content-Type": "application/json"}
    return web.Response(body=encode(format.error(refusal)), status=refusal.status, headers=headers)


def _headers(reply: Reply) -> dict[str, str]:
    return {
        "x-evalship-request-id": reply.request_id,
        "x-evalship-model": _header_safe(reply.model),
        "x-evalship-route": _header_safe(reply.route),
        "x-evalship-cache": reply.cache,
    }


def _header_safe(text: str) -> str:
    return text if text.isascii() and text.isprintable() else ascii(text)[1:-1]


def _own_body(call: Call, reply: Reply) -> bytes:
    """The provider's own body, if the caller may have it. Raises if there is nothing to give."""
    completion = reply.completion
    if completion is None or reply.outcome not in call.served.answers:
        raise failure(reply)
    # A guard may have respelled a label.
    return completion.raw if call.speaks(completion.wire) and reply.text == completion.text else b""


class Stream:
    """Sends a reply's events. Until the first, a failure can still be an HTTP error."""

    def __init__(self, http: web.BaseRequest, call: Call) -> None:
        self._http = http
        self._call = call
        self._response: web.StreamResponse | None = None
        self._forwarding = False
        self._held = b""

    @cached_property
    def _events(self) -> Events:
        return self._call.format.events(self._call.reply, self._call.stream_options)

    async def emit(self, delta: Delta) -> None:
        if delta.raw and self._call.speaks(delta.wire):
            self._forwarding = True
            data = self._events.forward(delta.raw)
            # The provider's word that all went well waits until the pipeline agrees.
            if self._events.closing.search(data) or (self._held and not delta.text):
                self._held += data
                return
            data, self._held = self._held + data, b""
        elif self._response is None and self._call.reply.completion:
            return  # The reply is already whole, and `finish` has more of it than this.
        else:
            data = self._events.delta(delta)
        if data:
            try:
                await (await self._open()).write(data)
            except ConnectionError:
                raise asyncio.CancelledError from None  # The caller left. No provider failed.

    async def finish(self) -> web.StreamResponse:
        call, reply, events = self._call, self._call.reply, self._events
        try:
            raw = _own_body(call, reply)
            if self._forwarding:
                last = self._held + events.ending
            else:
                last = events.finish(msgspec.json.decode(raw) if raw else call.format.render(reply))
        except Refusal as refusal:
            if self._response is None:
                return whole(call, reply)
            last = events.fail(refusal)
        response = await self._open({"x-evalship-outcome": reply.outcome})
        await response.write_eof(last)
        return response

    async def _open(self, more: Json | None = None) -> web.StreamResponse:
        if self._response is None:
            headers = {**_headers(self._call.reply), **_EVENT_STREAM, **(more or {})}
            self._response = web.StreamResponse(headers=headers)
            await self._response.prepare(self._http)
        return self._response


_EVENT_STREAM = {
    "Content-Type": "text/event-stream; charset=utf-8",
    "Cache-Control": "no-cache",
    "X-Accel-Buffering": "no",  # Or nginx holds the words back.
}
