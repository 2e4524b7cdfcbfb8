"""`Model.complete` beside bare posts of the same JSON, by an aiohttp session and by our client.

    python benchmarks/providers.py

Times are CPU microseconds, the best of many short turns, so that a busy machine matters little.
"""

import asyncio
import socket
import subprocess
import sys
import time
import timeit
from pathlib import Path

import aiohttp
import msgspec

from evalship.core.reply import Usage
from evalship.core.request import Request
from evalship.core.runtime import run
from evalship.core.settings import ModelSettings
from evalship.providers import connect, http
from evalship.providers.access import Address
from evalship.wires.client import client_for

AT_ONCE, PIECES = 16, 1000
REPLIES = {
    "chat": {"choices": [{"message": {"content": "yes"}, "finish_reason": "stop"}]},
    "responses": {
        "status": "completed",
        "output": [{"type": "message", "content": [{"type": "output_text", "text": "yes"}]}],
    },
    "messages": {"content": [{"type": "text", "text": "yes"}], "stop_reason": "end_turn"},
    "gemini": {"candidates": [{"content": {"parts": [{"text": "yes"}]}, "finishReason": "STOP"}]},
}


async def best(calls, each, turns=40):
    """The least CPU a call for each function, timed in alternation."""

    async def worker(call):
        for _ in range(each):
            await call()

    least = [float("inf")] * len(calls)
    for _ in range(turns):
        for place, call in enumerate(calls):
            start = time.thread_time()
            await asyncio.gather(*(worker(call) for _ in range(AT_ONCE)))
            least[place] = min(least[place], (time.thread_time() - start) / AT_ONCE / each * 1e6)
    return least


async def compare(session, url, size):
    model = connect(ModelSettings("openai:gpt-6-luna", base_url=url))
    request = Request({"messages": [{"role": "user", "content": "x" * size}], "temperature": 0})
    place, headers = f"{url}/chat/completions", {"content-type": "application/json"}
    endpoint, body = http.Endpoint(Address(place, {})), {"model": model.name, **request.body}

    async def by_session():
        async with session.post(place, data=msgspec.json.encode(body), headers=headers) as response:
            return msgspec.json.decode(await response.read())

    async def by_endpoint():
        response = await endpoint.post(msgspec.json.encode(body), reuse=True)
        return msgspec.json.decode(await http.read(response))

    times = await best([by_session, by_endpoint, lambda: model.complete(request)], each=20)
    print("{:>7} B prompt: session {:.1f}, post {:.1f}, complete {:.1f}".format(size, *times))


def translations():
    """Each wire format, for a conversation with a tool: out, and a short reply back."""
    tool = {"type": "function", "function": {"name": "find", "parameters": {"type": "object"}}}
    for wire, reply in REPLIES.items():
        client, raw, times = client_for(wire), msgspec.json.encode(reply), []
        for turns in (10, 1000):
            roles = ["user", "assistant"] * (turns // 2) + ["user"]
            messages = [{"role": role, "content": "word " * 40} for role in roles]

            def both_ways(client=client, raw=raw, messages=messages):
                body = {"messages": messages, "tools": [tool]}
                msgspec.json.encode(client.translate(body, "model", False))
                assert client.parse(raw).text == "yes"

            times.append(min(timeit.repeat(both_ways, number=100)) * 1e4)
        print(f"{wire}, 10 and 1,000 turns: {times[0]:.0f}, {times[1]:.0f}")


async def main(url):
    options = {"cookie_jar": aiohttp.DummyCookieJar(), "timeout": aiohttp.ClientTimeout()}
    async with aiohttp.ClientSession(**options) as session:
        for size in (100, 20_000, 200_000):
            await compare(session, url, size)

    async def emit(delta):
        pass

    model, usage = connect(ModelSettings("openai:gpt-6-luna", base_url=url)), Usage(900, 50, 600)
    request = Request({"messages": [], "max_tokens": PIECES})
    [stream] = await best([lambda: model.complete(request, emit)], each=1, turns=10)
    print(f"a streamed piece: {stream / PIECES:.2f}")
    print(f"a price: {min(timeit.repeat(lambda: model.cost(usage), number=1000)) * 1000:.2f}")


if __name__ == "__main__":
    translations()
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    server = subprocess.Popen([sys.executable, Path(__file__).with_name("instant.py"), str(port)])
    try:
        while server.poll() is None:
            with socket.socket() as probe:
                if probe.connect_ex(("127.0.0.1", port)) == 0:
                    break
            time.sleep(0.05)
        run(main(f"http://127.0.0.1:{port}/v1"))
    finally:
        server.kill()
