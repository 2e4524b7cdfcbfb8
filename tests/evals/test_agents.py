"""Agents on real frameworks, with no line for evalship in them, 16 cases at once."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from scripted import chat

pytestmark = pytest.mark.real

REFUND = '''
def refund(order: str) -> str:
    """Refund an order."""
    if order == "7":
        raise ValueError("the bank is closed")
    return f"refunded {order}"
'''
APPS = {
    "openai-agents": """
import agents

agents.set_trace_processors([])
agents.set_default_openai_api("chat_completions")
agent = agents.Agent("support", model="m", tools=[agents.function_tool(refund)])

async def answer(text):
    return (await agents.Runner.run(agent, text)).final_output
""",
    "pydantic-ai": """
import pydantic_ai

def recovering(order: str) -> str:
    try:
        return refund(order)
    except ValueError as error:
        raise pydantic_ai.ModelRetry(str(error))

agent = pydantic_ai.Agent("openai-chat:m", tools=[pydantic_ai.Tool(recovering, name="refund")])

async def answer(text):
    return (await agent.run(text)).output
""",
    "langgraph": """
from langchain_openai import ChatOpenAI
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition

model = ChatOpenAI(model="m").bind_tools([refund])
graph = StateGraph(MessagesState)
graph.add_node("model", lambda state: {"messages": [model.invoke(state["messages"])]})
graph.add_node("tools", ToolNode([refund], handle_tool_errors=True))
graph.add_edge(START, "model").add_edge("tools", "model")
agent = graph.add_conditional_edges("model", tools_condition).compile()

def answer(text):
    return agent.invoke({"messages": [("user", text)]})["messages"][-1].content
""",
}
# The app sets up its own tracing only once its first case has begun.
OWN_TRACING = """
import atexit, functools, threading
from opentelemetry.sdk.trace import TracerProvider, export
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

@functools.cache
def set_up():
    provider, kept = TracerProvider(), InMemorySpanExporter()
    provider.add_span_processor(export.SimpleSpanProcessor(kept))
    names = lambda: [span.name for span in kept.get_finished_spans()]
    atexit.register(lambda: open("exported", "w").write(" ".join(names())))
    {instrument}

def traced(text, once=threading.Lock()):
    with once:
        set_up()
    return answer(text)
"""
INSTRUMENT = {
    "openai-agents": "from openinference.instrumentation.openai_agents import "
    "OpenAIAgentsInstrumentor as It; It().instrument(tracer_provider=provider)",
    "pydantic-ai": "pydantic_ai.Agent.instrument_all("
    "pydantic_ai.InstrumentationSettings(tracer_provider=provider))",
    "langgraph": "from openinference.instrumentation.langchain import "
    "LangChainInstrumentor as It; It().instrument(tracer_provider=provider)",
}


@pytest.fixture
def run(write, server, monkeypatch):
    """Runs a target on a model that calls `refund`, and then says that it worked."""

    def reply(call):
        if call.body["messages"][-1]["role"] == "tool":
            return chat("I have refunded it.")
        function = {"name": "refund", "arguments": json.dumps({"order": call.text})}
        called = {"id": "call_1", "type": "function", "function": function}
        return chat(None, "tool_calls", delay=0.3, tool_calls=[called])

    server.reply = reply
    monkeypatch.setenv("OPENAI_API_KEY", "unused")
    monkeypatch.setenv("LANGSMITH_TRACING", "false")

    def run(target, *options, **more):
        cases = [
            {"input": str(n), "expect": [{"name": "refund", "arguments": {"order": str(n)}}]}
            for n in range(16)
        ]
        keys = {
            "target": target,
            "cases": cases,
            "checks": [{"actions": None, "tools": ["refund"]}, {"max_steps": 3}],
            "models": {
                name: {"id": f"openai:{name}", "price": {"input": 1000, "output": 0}}
                for name in ("m", "scripted")  # LangChain's spans name the model that answered.
            },
            **more,
        }
        command = [sys.executable, "-m", "evalship", "run", write("a.eval.yaml", keys), *options]
        done = subprocess.run([*command, "--json", "-"], stdout=subprocess.PIPE, timeout=300)
        return json.loads(done.stdout)["suites"][0]

    return run


def assert_each_case_has_its_own_run(suite):
    for n, case in enumerate(suite["cases"]):
        steps = [step for step in case["steps"] if step["kind"] != "app"]
        assert [step["kind"] for step in steps] == ["model", "tool", "model"]
        tool = steps[1]
        assert (tool["name"], tool["input"]) == ("refund", {"order": str(n)})
        assert (case["output"], case["calls"]) == ("I have refunded it.", 2)
        assert case["cost_usd"] == pytest.approx(0.02)
        if n == 7:
            assert (case["outcome"], tool["outcome"]) == ("wrong_answer", "crashed")
            assert "the bank is closed" in tool["reason"]
            assert case["wrong_step"] == tool["id"]
        else:
            assert (case["outcome"], tool["output"]) == ("ok", f"refunded {n}")


@pytest.mark.parametrize("framework", APPS)
def test_an_agent_with_no_tracing_shows_its_whole_run(write, run, server, framework):
    write("app.py", REFUND + APPS[framework])
    assert_each_case_has_its_own_run(run({"python": "app.py:answer"}))
    assert server.most_at_once > 1


@pytest.mark.parametrize("framework", APPS)
def test_an_agents_own_tracing_goes_on(write, run, project, framework):
    tracing = OWN_TRACING.format(instrument=INSTRUMENT[framework])
    write("app.py", REFUND + APPS[framework] + tracing)
    assert_each_case_has_its_own_run(run({"python": "app.py:traced"}))
    assert (project / "exported").read_text().split().count("refund") == 16


def test_a_model_call_that_the_app_traces_apart_from_its_framework_counts_once(write, run):
    own = """
from opentelemetry import trace
import openai.resources.chat.completions as sdk

def create(*args, plain=sdk.AsyncCompletions.create, **kwargs):
    async def traced():
        with trace.get_tracer("shop").start_as_current_span("chat") as span:
            reply = await plain(*args, **kwargs)
            span.set_attribute("openinference.span.kind", "LLM")
            span.set_attribute("input.value", json.dumps(kwargs, default=str))
            span.set_attribute("output.value", reply.model_dump_json())
            span.set_attribute("llm.token_count.prompt", 10)
            return reply
    return traced()

sdk.AsyncCompletions.create = create
"""
    write("app.py", f"import json\n{REFUND}{APPS['openai-agents']}{own}")
    assert_each_case_has_its_own_run(run({"python": "app.py:answer"}))


def test_an_agent_whose_tracing_is_off_is_unanswered_and_told_why(write, run, monkeypatch, capfd):
    monkeypatch.setenv("OPENAI_AGENTS_DISABLE_TRACING", "1")
    write("app.py", REFUND + APPS["openai-agents"])
    assert run({"python": "app.py:answer"})["outcomes"] == {"no_steps": 16}
    assert capfd.readouterr().err.count("Leave the Agents SDK's tracing on") == 1


def test_an_agent_that_is_imported_late_shows_its_run_on_ray(write, run):
    write("agent.py", REFUND + APPS["langgraph"])
    write("app.py", "def answer(text):\n    import agent\n    return agent.answer(text)")
    assert_each_case_has_its_own_run(run({"python": "app.py:answer"}, "--ray", "local"))


def test_a_node_app_shows_its_run_over_http(run, program, free_port):
    port = free_port()
    command = [program("node"), Path(__file__).parents[1] / "gateway/agent-app.js"]
    env = {**os.environ, "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{port}"}
    with subprocess.Popen(command, env=env, stdout=subprocess.PIPE) as app:
        try:
            url = f"http://127.0.0.1:{int(app.stdout.readline())}"
            assert_each_case_has_its_own_run(run({"http": {"url": url, "otlp_port": port}}))
        finally:
            app.kill()


UNFINISHED = """
import asyncio, contextlib
import agents, evalship

agents.set_trace_processors([])
agents.set_default_openai_api("chat_completions")

async def answer(text, how):
    async def refund(order: str):
        await asyncio.sleep("slow" in how)

    is_asked = how not in ("slow", "plain")
    tool = agents.function_tool(refund, timeout=0.5, needs_approval=is_asked)
    agent = agents.Agent("support", model="m", tools=[tool])
    with agents.trace("all") if "trace" in how else contextlib.nullcontext():
        result = await agents.Runner.run(agent, text)
        if is_asked and how != "wait":
            state = result.to_state()
            getattr(state, how.split()[0])(result.interruptions[0])
            result = await agents.Runner.run(agent, state)
    return evalship.Output("Done.", messages=result.to_input_list() if "history" in how else None)
"""


def test_a_tool_that_timed_out_or_was_not_approved_did_not_succeed(write, run):
    right = {"plain": "ok", "slow": "wrong_answer", "wait": "wrong_answer", "approve": "no_steps"}
    for seen in ("trace", "history", "trace history"):
        right |= {f"approve {seen}": "ok", f"reject {seen}": "wrong_answer"}
    write("app.py", UNFINISHED)
    cases = [{"id": how, "input": "1", "how": how, "expect": ["refund"]} for how in right]
    suite = run({"python": "app.py:answer"}, cases=cases, checks=["actions"])
    assert {case["id"]: case["outcome"] for case in suite["cases"]} == right


PAUSES = {
    "pydantic-ai": """
import pydantic_ai

def refund(order: str):
    raise pydantic_ai.ApprovalRequired

kinds = [str, pydantic_ai.DeferredToolRequests]
agent = pydantic_ai.Agent("openai-chat:m", tools=[refund], output_type=kinds)

async def answer(text):
    return await agent.run(text) and "Done."
""",
    "langgraph": """
from langgraph.types import interrupt

def refund(order: str):
    "Refund an order."
    interrupt("May I?")
"""
    + APPS["langgraph"],
}


@pytest.mark.parametrize("framework", PAUSES)
def test_a_tool_that_waits_for_approval_has_no_result(write, run, framework):
    write("app.py", PAUSES[framework])
    suite = run({"python": "app.py:answer"}, "--limit", "1")
    assert suite["cases"][0]["reason"] == "actions: refund has no result"
