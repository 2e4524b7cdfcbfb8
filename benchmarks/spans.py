"""Spans taken in and stored by the gateway, beside a floor. Linux only.

The floor parses each request and writes its spans to SQLite as they came, unread and unmasked.
Each run is an agent's eight spans in the OpenInference dialect, and a request holds 50 runs.
"""

import json
import os
import sqlite3
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median
from urllib.request import Request, urlopen

from aiohttp import web
from opentelemetry.proto.trace.v1.trace_pb2 import TracesData
from speed import EVALSHIP, PROMPTS, new, row, serving

RUNS, REQUESTS, ROUNDS = 50, 20, 5
SPANS = 8
CALL = {"id": "c1", "function.name": "weather", "function.arguments": '{"city":"Oslo"}'}
CALLING = {"role": "assistant"} | {f"tool_calls.0.tool_call.{k}": v for k, v in CALL.items()}
RESULT = {"role": "tool", "content": "sunny", "tool_call_id": "c1"}


def model_call(messages, answer):
    attributes = {"llm.system": "openai", "llm.model_name": "gpt-6-luna"}
    attributes |= {"llm.token_count.prompt": 50, "llm.token_count.completion": 9}
    for side, listed in (("input", messages), ("output", [answer])):
        attributes[f"{side}.value"] = json.dumps(listed)
        for at, message in enumerate(listed):
            attributes |= {f"llm.{side}_messages.{at}.message.{k}": v for k, v in message.items()}
    return attributes


def add_run(spans, system):
    trace, began = os.urandom(16), time.time_ns() - 10**9

    def add(name, kind, parent, attributes=()):
        start = began + len(spans) * 1000
        span = spans.add(trace_id=trace, span_id=os.urandom(8), parent_span_id=parent, name=name)
        span.start_time_unix_nano, span.end_time_unix_nano = start, start + 900
        for key, value in {"openinference.span.kind": kind, **dict(attributes)}.items():
            field = "int_value" if isinstance(value, int) else "string_value"
            span.attributes.add(key=key, value={field: value})
        return span.span_id

    asked = [{"role": "system", "content": system}, {"role": "user", "content": new("Weather?")}]
    agent = add("agent", "AGENT", add("task", "CHAIN", add("workflow", "AGENT", b"")))
    first = add("turn", "CHAIN", agent)
    add("generation", "LLM", first, model_call(asked, CALLING))
    add("weather", "TOOL", first, {"input.value": '{"city":"Oslo"}', "output.value": "sunny"})
    answer = model_call([*asked, CALLING, RESULT], {"role": "assistant", "content": new("Sunny.")})
    add("generation", "LLM", add("turn", "CHAIN", agent), answer)


def body(system):
    request = TracesData()
    spans = request.resource_spans.add().scope_spans.add().spans
    for _ in range(RUNS):
        add_run(spans, system)
    return request.SerializeToString()


def floor(port):
    db = sqlite3.connect("floor.db")
    db.executescript("PRAGMA journal_mode = WAL; CREATE TABLE spans (trace, id, span)")

    async def take(request):
        sources = TracesData.FromString(await request.read()).resource_spans
        spans = (span for one in sources for scope in one.scope_spans for span in scope.spans)
        with db:
            rows = ((span.trace_id, span.span_id, span.SerializeToString()) for span in spans)
            db.executemany("INSERT INTO spans VALUES (?, ?, ?)", rows)
        return web.Response()

    app = web.Application(client_max_size=2**25)
    app.router.add_post("/v1/traces", take)
    web.run_app(app, host="127.0.0.1", port=port, access_log=None)


def cpu_seconds(process):
    fields = Path(f"/proc/{process.pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def cpu_a_span(server, bodies):
    process, port = server
    began = cpu_seconds(process)
    for data in bodies:
        headers = {"Content-Type": "application/x-protobuf"}
        urlopen(Request(f"http://127.0.0.1:{port}/v1/traces", data, headers)).close()
    used = None
    while used != (used := cpu_seconds(process)):  # Until the writes in the background are done.
        time.sleep(0.7)
    return (used - began) / (len(bodies) * RUNS * SPANS)


def measure(job, system):
    with (
        serving(*EVALSHIP, "serve", "--port", None) as ours,
        serving(sys.executable, __file__, None) as least,
    ):
        rounds = []
        for _ in range(ROUNDS):
            bodies = [body(system) for _ in range(REQUESTS)]
            rounds.append((cpu_a_span(ours, bodies), cpu_a_span(least, bodies)))
        status = Path(f"/proc/{ours[0].pid}/status").read_text()
        peak = int(status.partition("VmHWM:")[2].split()[0]) / 1024
    found = subprocess.run([*EVALSHIP, "failures", "--json", "-"], capture_output=True).stdout
    assert json.loads(found)["requests"] == ROUNDS * REQUESTS * RUNS, "traces were dropped"
    row(job, *map(median, zip(*rounds, strict=True)), "µs", peak)


def main():
    print("| CPU a span | evalship | floor | ratio | peak memory |\n|---|---|---|---|---|")
    for size in ("small", "20 kB"):
        with tempfile.TemporaryDirectory() as folder:
            os.chdir(folder)
            os.environ["EVALSHIP_HOME"] = f"{folder}/.evalship"
            measure(f"{size} system prompt", PROMPTS[size])


if __name__ == "__main__":
    floor(int(sys.argv[1])) if sys.argv[1:] else main()
