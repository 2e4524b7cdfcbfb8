"""A model server that answers at once, on loopback. Usage: instant.py PORT [CERTIFICATE]

It says "positive" to a request that holds "love", and otherwise "negative". A stream has as many
pieces as the request's `max_tokens`.
"""

import asyncio
import json
import re
import ssl
import sys
from functools import cache

USAGE = {"prompt_tokens": 30, "completion_tokens": 1, "total_tokens": 31}


def response(body, kind):
    head = f"HTTP/1.1 200 OK\r\ncontent-type: {kind}\r\ncontent-length: {len(body)}\r\n\r\n"
    return (head + body).encode()


@cache
def whole(text):
    choice = {
        "index": 0,
        "message": {"role": "assistant", "content": text},
        "finish_reason": "stop",
    }
    return response(json.dumps({"choices": [choice], "usage": USAGE}), "application/json")


@cache
def streamed(pieces):
    chunks = [{"choices": [{"index": 0, "delta": {"content": " word"}}]}] * pieces
    chunks.append({"choices": [{"index": 0, "delta": {}, "finish_reason": "stop"}]})
    chunks.append({"choices": [], "usage": USAGE})
    events = [*map(json.dumps, chunks), "[DONE]"]
    return response("".join(f"data: {event}\n\n" for event in events), "text/event-stream")


async def serve(reader, writer):
    try:
        while True:
            head = await reader.readuntil(b"\r\n\r\n")
            body = await reader.readexactly(int(re.search(rb"(?i)length: (\d+)", head)[1]))
            if b'"stream":true' in body:
                writer.write(streamed(int(re.search(rb'tokens":(\d+)', body)[1])))
            elif b"Verdict: PASS" in body:  # A judge's question.
                writer.write(whole("Verdict: PASS"))
            else:
                writer.write(whole("positive" if b"love" in body else "negative"))
    except (asyncio.IncompleteReadError, OSError):
        writer.close()


async def main(port, certificate=None):
    context = certificate and ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    if context:
        context.load_cert_chain(certificate)
    server = await asyncio.start_server(serve, "127.0.0.1", int(port), ssl=context)
    await server.serve_forever()


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
