"""Agents on real frameworks, whose own exporters post to a running gateway."""

import json
import os
import subprocess
import sys
from itertools import count
from pathlib import Path

import pytest

from evals.test_agents import APPS, INSTRUMENT, REFUND
from scripted import as_json, chat
from traced import failures, traces

__all__ = ["failures", "traces"]
pytestmark = pytest.mark.real

MAIN = """
if __name__ == "__main__":
    import asyncio, inspect, os
    from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
    from opentelemetry.sdk.trace import TracerProvider, export

    provider = TracerProvider()
    provider.add_span_processor(export.SimpleSpanProcessor(OTLPSpanExporter(os.environ["SPANS"])))
    {instrument}

    async def main():
        for order in "567":
            if inspect.isawaitable(result := answer(order)):
                await result

    asyncio.run(main())
"""


@pytest.fixture
def refunding(server):
    """A model that calls `refund`, and then says that it worked."""
    numbers = count()

    def reply(call):
        function = {"name": "refund", "arguments": json.dumps({"order": call.text})}
        called = [{"id": "call_1", "type": "function", "function": function}]
        is_done = call.body["messages"][-1]["role"] == "tool"
        said = chat("I refunded it.") if is_done else chat(None, "tool_calls", tool_calls=called)
        return as_json(json.loads(said.parts[-1]) | {"id": f"chatcmpl-{next(numbers)}"})

    server.reply = reply


@pytest.mark.parametrize("framework", APPS)
@pytest.mark.parametrize("way", ["direct", "through"])
def test_each_run_is_one_trace(serve, refunding, write, traces, failures, framework, way):
    app = REFUND + APPS[framework] + MAIN.format(instrument=INSTRUMENT[framework])
    write("app.py", app)
    door = serve("--workers", "2")
    variables = {"SPANS": f"{door.url}/traces", "LANGSMITH_TRACING": "false", "OPENAI_API_KEY": "x"}
    if way == "through":
        variables["OPENAI_BASE_URL"] = door.url
    subprocess.run([sys.executable, "app.py"], env=os.environ | variables, check=True, timeout=120)
    door.stop()

    found = traces()
    assert [[s["kind"] for s in one["steps"] if s["kind"] != "app"] for one in found] == [
        ["model", "tool", "model"]
    ] * 3
    [tool] = failures().json["tools"]
    assert (tool["name"], tool["calls"], tool["failures"]) == ("refund", 3, 1)

    if way == "through":
        return

    suite = {"target": {"python": "app.py:answer"}, "cases": "cases.jsonl"}
    write("a.eval.yaml", suite | {"checks": [{"actions": None, "tools": ["refund"]}]})
    write("cases.jsonl", "")
    expect = json.dumps([{"name": "refund", "arguments": {"order": "7"}}])
    # It imports the app, whose settings of its framework must not outlast this test.
    promote = ["promote", tool["latest"], "--to", "a.eval.yaml", "--expect", expect]
    subprocess.run([sys.executable, "-m", "evalship", *promote], check=True, timeout=120)
    assert json.loads(Path("cases.jsonl").read_text())["input"] == "7"
    run = [sys.executable, "-m", "evalship", "run", "a.eval.yaml"]
    assert subprocess.run(run, env=os.environ | variables, timeout=120).returncode == 1
    write("app.py", app.replace('order == "7"', "False"))
    assert subprocess.run(run, env=os.environ | variables, timeout=120).returncode == 0
