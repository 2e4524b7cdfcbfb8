"""A model server on loopback that answers as each test scripts it.

    server.reply = "positive"                          # always
    server.reply = lambda call: call.text.upper()      # by request
    server.script(error(500), chat("cut", "length"))   # these first, then `reply`

A string becomes a chat completion, streamed word by word if the request asks for a stream.
"""

import asyncio
import json
import re
import threading
from dataclasses import dataclass, field

from aiohttp import web

USAGE = {"prompt_tokens": 10, "completion_tokens": 2, "total_tokens": 12}
CUT = object()  # As a part of a response: drop the connection here.


@dataclass
class Call:
    path: str
    headers: dict
    body: dict
    time: float

    @property
    def text(self):
        """The last message's content."""
        return self.body["messages"][-1]["content"]


@dataclass
class Response:
    """`parts` are sent in turn: bytes, a pause in seconds, or CUT."""

    parts: list
    status: int = 200
    headers: dict = field(default_factory=lambda: {"content-type": "application/json"})


def as_json(data, status=200, headers=None, delay=0):
    headers = {"content-type": "application/json", **(headers or {})}
    return Response([delay, json.dumps(data).encode()], status, headers)


def error(status, message="it failed", headers=None, **fields):
    return as_json({"error": {"message": message, **fields}}, status, headers)


def chat(text, finish="stop", usage=USAGE, delay=0, **message):
    message = {"role": "assistant", "content": text, **message}
    choice = {"index": 0, "message": message, "finish_reason": finish}
    body = {"id": "chatcmpl-1", "object": "chat.completion", "created": 1, "model": "scripted"}
    return as_json({**body, "choices": [choice], "usage": usage}, delay=delay)


def event(delta=None, finish=None, **fields):
    """One chunk of a chat stream."""
    choice = {"index": 0, "delta": delta or {}, "finish_reason": finish}
    body = {
        "id": "chatcmpl-1",
        "object": "chat.completion.chunk",
        "created": 1,
        "model": "scripted",
    }
    return f"data: {json.dumps({**body, 'choices': [choice], **fields})}\n\n".encode()


def stream(*parts):
    """An event stream. A string is one chunk of text; the rest are as in Response."""
    parts = [event({"content": part}) if isinstance(part, str) else part for part in parts]
    return Response(parts, headers={"content-type": "text/event-stream"})


def end(finish="stop"):
    return event(finish=finish) + event(choices=[], usage=USAGE) + b"data: [DONE]\n\n"


class Server:
    def __init__(self, ssl=None):
        self.reply = "ok"
        self.calls = []
        self.most_at_once = 0
        self._open = 0
        self._script = []
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        port = asyncio.run_coroutine_threadsafe(self._start(ssl), self._loop).result()
        self.origin = f"{'https' if ssl else 'http'}://127.0.0.1:{port}"
        self.url = f"{self.origin}/v1"

    def script(self, *replies):
        self._script += replies

    def close(self):
        asyncio.run_coroutine_threadsafe(self._runner.cleanup(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    async def _start(self, ssl):
        app = web.Application(client_max_size=2**28)
        app.router.add_route("*", "/{path:.*}", self._handle)
        self._runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.05)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", 0, ssl_context=ssl, backlog=2048).start()
        return self._runner.addresses[0][1]

    async def _handle(self, request):
        raw = await request.read()
        headers = {name.lower(): value for name, value in request.headers.items()}
        body = json.loads(raw) if "json" in request.content_type else raw
        call = Call(request.path_qs, headers, body, self._loop.time())
        self.calls.append(call)
        reply = self._script.pop(0) if self._script else self.reply
        if callable(reply):
            reply = reply(call)
        if isinstance(reply, str):
            words = re.findall(r"\s*\S+|\s+", reply)
            reply = stream(*words, end()) if call.body.get("stream") else chat(reply)
        self._open += 1
        self.most_at_once = max(self.most_at_once, self._open)
        try:
            return await self._send(request, reply)
        finally:
            self._open -= 1

    async def _send(self, request, reply):
        response = web.StreamResponse(status=reply.status, headers=reply.headers)
        for part in reply.parts:
            if part is CUT:
                request.transport.close()
            elif isinstance(part, bytes):
                await response.prepare(request)
                await response.write(part)
            elif part:
                await asyncio.sleep(part)
        return response
