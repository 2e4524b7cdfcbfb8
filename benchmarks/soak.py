"""Soak the gateway on loopback: many open streams, then many requests of which a tenth fail.

    python benchmarks/soak.py [--streams 1000] [--requests 200000] [--no-traces]

It exits 1 unless each caller got its own reply or the right error, each request has a trace or
was counted as dropped, and the gateway's memory levelled off. It reads memory from /proc (Linux).
"""

import argparse
import asyncio
import json
import logging
import re
import resource
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import aiohttp
import uvloop
from aiohttp import web

SUITE = "model: openai:echo\nprompt: '{{ input }}'\ntimeout: 1\nretries: 0\n"
HELD_SUITE = "model: openai:echo\n"
CALLERS = 64
MOST_GROWTH_MIB = 8  # Over the second half of the requests.

# What the model does, and the outcome that the caller must be told.
FAULTS = {
    "500": "provider_error",
    "429": "rate_limited",
    "400": "bad_request",
    "401": "auth",
    "html": "provider_error",
    "cut": "provider_error",
    "error": "provider_error",
    "length": "truncated",
    "silent": "timeout",
}


def event(delta, finish=None):
    choice = {"index": 0, "delta": delta, "finish_reason": finish}
    return f"data: {json.dumps({'choices': [choice]})}\n\n".encode()


class Echo:
    """A model that repeats the request's text, "ID KIND", or fails as KIND says."""

    def __init__(self):
        self.release = asyncio.Event()

    async def __call__(self, request):
        body = await request.json()
        text = body["messages"][-1]["content"]
        kind = text.split()[1]
        finish = "length" if kind == "length" else "stop"
        if kind.isdigit():
            return web.json_response({"error": {"message": text}}, status=int(kind))
        if kind == "html":
            return web.Response(text="<html>Bad gateway</html>", content_type="text/html")
        if kind == "silent":
            await asyncio.sleep(5)
        if not body.get("stream") and kind != "cut":
            choice = {"message": {"role": "assistant", "content": text}, "finish_reason": finish}
            failed = {"error": {"message": text}}
            return web.json_response(failed if kind == "error" else {"choices": [choice]})
        response = web.StreamResponse(headers={"content-type": "text/event-stream"})
        await response.prepare(request)
        await response.write(event({"content": text[:3]}))
        if kind == "held":
            await self.release.wait()
        if kind == "cut":
            request.transport.close()
        elif kind == "error":
            await response.write(b'data: {"error": {"message": "it failed"}}\n\n')
        else:
            last = event({"content": text[3:]}) + event({}, finish) + b"data: [DONE]\n\n"
            await response.write(last)
        return response


def understood(raw, streamed):
    """The text of a reply, and its outcome."""
    text = ""
    for line in re.findall(r"^data: (\{.*)$", raw, re.M) if streamed else [raw]:
        data = json.loads(line)
        if "error" in data:
            return text, data["error"]["code"]
        for choice in data["choices"]:
            text += (choice.get("delta") or choice.get("message") or {}).get("content") or ""
    return text, "ok"


class Soak:
    def __init__(self, session, pid):
        self.session, self.pid = session, pid
        self.outcomes = Counter()
        self.wrong = []
        self.memory = []

    async def ask(self, number, kind, stream, suite="echo", opened=None):
        text = f"{number} {kind} {'.' * 200}"
        body = {"model": suite, "stream": stream, "messages": [{"role": "user", "content": text}]}
        async with self.session.post("/v1/chat/completions", json=body) as response:
            if opened:
                await opened.wait()
            got, outcome = understood(await response.text(), stream and response.ok)
        self.outcomes[outcome] += 1
        # On a machine that stalls for a second, any request can rightly time out.
        expected = (FAULTS.get(kind, "ok"), "timeout")
        if outcome not in expected or not (
            got == text if outcome == "ok" else text.startswith(got)
        ):
            self.wrong.append(f"{text[:30]} got {outcome}: {got[:30]}")

    async def hold_streams(self, count, model):
        opened = asyncio.Barrier(count + 1)
        asks = asyncio.gather(*(self.ask(n, "held", True, "held", opened) for n in range(count)))
        await asyncio.wait_for(opened.wait(), 100)
        at_once, memory = await self.metric("open_requests"), self.resident_mib()
        model.release.set()
        await asks
        return at_once, memory

    async def send_requests(self, count):
        numbers, faults = iter(range(count)), [kind for kind in FAULTS if kind != "silent"]

        async def caller():
            for number in numbers:
                kind = "fine" if number % 10 else faults[number // 10 % len(faults)]
                await self.ask(number, "silent" if number % 1000 == 0 else kind, number % 3 == 0)
                if (number + 1) % max(count // 10, 1) == 0:
                    self.memory.append(self.resident_mib())

        await asyncio.gather(*(caller() for _ in range(CALLERS)))

    async def metric(self, name):
        async with self.session.get("/metrics") as response:
            values = re.findall(rf"^evalship_{name}(?:{{.*}})? (\S+)$", await response.text(), re.M)
        return int(sum(map(float, values)))

    def resident_mib(self):
        pages = int(Path(f"/proc/{self.pid}/statm").read_text().split()[1])
        return round(pages * resource.getpagesize() / 2**20)


async def soak(folder, streams, requests, traces):
    model = Echo()
    quiet = logging.Logger("model", logging.CRITICAL)  # About calls that the gateway gave up on.
    server = web.Server(model, handler_cancellation=True, logger=quiet)
    upstream = web.ServerRunner(server, shutdown_timeout=0.1)
    await upstream.setup()
    await web.TCPSite(upstream, "127.0.0.1", 0, backlog=4096).start()
    (folder / "echo.eval.yaml").write_text(SUITE)
    (folder / "held.eval.yaml").write_text(HELD_SUITE)
    if not traces:
        (folder / "state").write_text("A file, so that nothing can be saved below it.")
    base_url = f"http://127.0.0.1:{upstream.addresses[0][1]}/v1"
    env = {"OPENAI_BASE_URL": base_url, "EVALSHIP_HOME": str(folder / "state")}
    evalship = Path(sys.executable).with_name("evalship")
    gateway = await asyncio.create_subprocess_exec(
        evalship, "serve", ".", "--port", "0", cwd=folder, env=env, stderr=subprocess.PIPE
    )
    try:
        while not (found := re.search(rb"http://[\d.:]+", line := await gateway.stderr.readline())):
            assert line, "the gateway did not start"
        connector = aiohttp.TCPConnector(limit=0)
        async with aiohttp.ClientSession(found[0].decode(), connector=connector) as session:
            run, began = Soak(session, gateway.pid), time.monotonic()
            at_once, held_mib = await run.hold_streams(streams, model)
            await run.send_requests(requests)
            seconds = time.monotonic() - began
            await asyncio.sleep(1)  # The last batch of traces is written, or counted as dropped.
            counted = await run.metric("requests_total")
            dropped = await run.metric("traces_dropped_total")
    finally:
        gateway.terminate()
        log = (await gateway.communicate())[1].decode()
        await upstream.cleanup()
    traced = 0
    if traces:
        command = [evalship, "failures", "--json", "-"]
        summary = subprocess.run(command, env=env, capture_output=True, check=True).stdout
        traced = json.loads(summary)["requests"]
    return {
        "streams_open_at_once": at_once,
        "mib_with_streams_open": held_mib,
        "requests": streams + requests,
        "counted": counted,
        "traced": traced,
        "dropped": dropped,
        "outcomes": dict(run.outcomes.most_common()),
        "wrong": run.wrong[:10],
        "mib_at_each_tenth": run.memory,
        "tracebacks": log.count("Traceback"),
        "seconds": round(seconds, 1),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--streams", type=int, default=1000)
    parser.add_argument("--requests", type=int, default=200_000)
    parser.add_argument("--no-traces", action="store_true", help="make the state unwritable")
    args = parser.parse_args()
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    with tempfile.TemporaryDirectory() as folder:
        found = uvloop.run(soak(Path(folder), args.streams, args.requests, not args.no_traces))
    print(json.dumps(found, indent=1))
    memory = found["mib_at_each_tenth"]
    return not (
        found["streams_open_at_once"] == args.streams
        and found["requests"] == found["counted"] == found["traced"] + found["dropped"]
        and found["outcomes"].get("ok", 0) > 0.7 * found["requests"]
        and not (found["wrong"] or found["tracebacks"])
        and memory[-1] - max(memory[: len(memory) // 2]) <= MOST_GROWTH_MIB
    )


if __name__ == "__main__":
    sys.exit(main())
