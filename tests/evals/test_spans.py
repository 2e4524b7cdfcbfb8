"""Spans as a case's steps: from a function, a server and a program. Cost, --model and sessions."""

import json
import subprocess
import sys
import threading
import urllib.error
import urllib.request

import pytest

import evalship
from evalship.evals.targets import local_spans, receiver
from scripted import as_json

PRICED = {"m": {"id": "openai:m", "price": {"input": 1000, "output": 0}}}
REFUNDS = [{"actions": None, "tools": ["refund"]}]


def orders(count):
    expect = lambda n: [{"name": "refund", "arguments": {"order": str(n)}}]  # noqa: E731
    return [{"input": str(n), "expect": expect(n)} for n in range(count)]


def tool_facts(order):
    return {
        "gen_ai.operation.name": "execute_tool",
        "gen_ai.tool.name": "refund",
        "gen_ai.tool.call.arguments": json.dumps({"order": order}),
        "gen_ai.tool.call.result": "paid back",
    }


def outcomes(suite):
    return [case["outcome"] for case in suite["cases"]]


def tools(case):
    return [step["input"] for step in case["steps"] if step["kind"] == "tool"]


@pytest.fixture
def run(write, cli):
    def run(target, cases, *options, **keys):
        suite = write("a.eval.yaml", {"target": target, "cases": cases, **keys})
        return cli("run", suite, "--json", "-", *options)

    return run


# In this process

TRACED = f"""
import atexit, json, threading

everyone, once = threading.Barrier(16), threading.Lock()
made = []

def set_up(is_global=True, sampler=None):
    from opentelemetry import trace
    from opentelemetry.sdk.trace import TracerProvider, export, sampling
    from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

    with once:
        if not made:
            made.append(TracerProvider(sampler and getattr(sampling, sampler)))
            kept = InMemorySpanExporter()
            made[0].add_span_processor(export.SimpleSpanProcessor(kept))
            if is_global:
                trace.set_tracer_provider(made[0])
            roots = lambda: [span.name for span in kept.get_finished_spans() if not span.parent]
            atexit.register(lambda: open("exported", "w").write(" ".join(roots())))
    return made[0]

def work(order, provider=None):
    from opentelemetry import trace

    tracer = trace.get_tracer("shop", tracer_provider=provider)
    facts = {tool_facts("")} | {{"gen_ai.tool.call.arguments": json.dumps({{"order": order}})}}
    with tracer.start_as_current_span("agent"):
        everyone.wait(30)
        tracer.start_span("refund", attributes=facts).end()
    return "Done."
"""


@pytest.mark.parametrize(
    ("source", "exported"),
    [
        ("f = work", None),
        ("set_up()\nf = work", 16),
        ("def f(order):\n    set_up()\n    return work(order)", 16),
        ("def f(order):\n    return work(order, set_up(is_global=False))", 16),
        ("set_up(sampler='DEFAULT_OFF')\nf = work", 0),
    ],
)
def test_a_functions_spans_are_its_cases_steps_and_its_own_tracing_is_unchanged(
    write, project, source, exported
):
    write("app.py", TRACED + source)
    keys = {"target": {"python": "app.py:f"}, "cases": orders(16), "checks": REFUNDS}
    command = [sys.executable, "-m", "evalship", "run", write("a.eval.yaml", keys), "--json", "-"]
    done = subprocess.run(command, capture_output=True, timeout=120, text=True)
    cases = json.loads(done.stdout)["suites"][0]["cases"]
    assert [tools(case) for case in cases] == [[{"order": str(n)}] for n in range(16)]
    assert done.returncode == 0
    if exported is not None:
        assert (project / "exported").read_text().split() == ["agent"] * exported


@pytest.fixture
def tracer():
    from opentelemetry.sdk.trace import TracerProvider

    return TracerProvider(shutdown_on_exit=False).get_tracer("shop")


def test_a_run_with_a_span_that_never_ends_is_unanswered(tracer, monkeypatch):
    monkeypatch.setattr(local_spans, "_WAIT_SECONDS", 0.05)

    def app(order):
        tracer.start_span("agent")
        tracer.start_span("refund", attributes=tool_facts(order)).end()
        return "Done."

    (case,) = evalship.evaluate(app, orders(1), REFUNDS).cases
    assert (case.outcome, case.answered) == ("no_steps", False)
    assert '"agent" never ended' in case.reason


def test_a_judge_of_the_run_passes_no_run_that_was_seen_in_part(tracer, server, monkeypatch):
    monkeypatch.setattr(local_spans, "_WAIT_SECONDS", 0.05)
    server.reply = "PASS"

    def app(order):
        tracer.start_span("agent")
        tracer.start_span("refund", attributes=tool_facts(order)).end()
        return "Done."

    judges = [{"name": "honest", "question": "truthful", "model": "openai:j"}]
    (case,) = evalship.evaluate(app, orders(1), judges=judges).cases
    assert case.outcome == "no_steps"


@pytest.mark.parametrize(("recovers", "answered"), [(False, False), (True, True)])
def test_an_outage_in_a_models_span_is_one_though_the_app_hides_it(tracer, recovers, answered):
    facts = {"gen_ai.operation.name": "chat", "gen_ai.request.model": "m"}

    def app(text):
        tracer.start_span("chat", attributes=facts | {"error.type": "429"}).end()
        if recovers:
            tracer.start_span("chat", attributes=facts).end()
        return "Sorry."

    assert evalship.evaluate(app, [{"input": "a", "expect": "b"}]).cases[0].answered == answered


def test_a_marked_tool_that_has_a_span_too_is_one_call(tracer):
    @evalship.step(kind="tool")
    def refund(order):
        return "done"

    def app(order):
        with tracer.start_as_current_span("refund", attributes=tool_facts(order)):
            return refund(order)

    assert evalship.evaluate(app, orders(2), REFUNDS).passed == 2


# Cost


@pytest.fixture
def spender(server, tracer):
    """Makes an app that spends $0.01 in each of the ways named, and may state its cost."""
    import openai

    sdk = openai.OpenAI(api_key="x")
    client = evalship.Client(PRICED["m"], cache="off")
    facts = {"gen_ai.operation.name": "chat", "gen_ai.request.model": "m"}
    facts |= {"gen_ai.usage.input_tokens": 10, "gen_ai.usage.output_tokens": 2}

    def untraced():
        sdk.chat.completions.create(model="m", messages=[])

    ways = {
        "client": lambda: client.ask("hi"),
        "untraced": untraced,
        "span": tracer.start_as_current_span("chat", attributes=facts)(untraced),
        "client in a span": tracer.start_as_current_span("chat", attributes=facts)(
            lambda: client.ask("hi")
        ),
        "untraced in a tool": evalship.step(kind="tool")(untraced),
        "lookup": lambda: urllib.request.urlopen(f"{server.origin}/orders", b"{}").close(),
    }
    server.reply = lambda call: as_json({}) if call.path == "/orders" else "ok"

    def make(names, stated=None):
        def app(text):
            for name in names:
                ways[name]()
            return evalship.Output("ok", cost_usd=stated)

        return app

    return make


@pytest.mark.parametrize(
    ("ways", "stated", "cost", "at_least"),
    [
        (["span", "span"], None, 0.02, None),
        (["span", "lookup"], None, 0.01, None),
        (["client in a span"], None, 0.01, None),
        (["client", "span"], None, 0.02, None),
        (["client", "span"], 0.02, 0.02, None),
        (["client", "untraced"], 0.03, 0.03, None),
        (["client", "untraced"], 0.004, 0.014, None),
        (["untraced"], 0.004, 0.004, None),
        (["span", "untraced"], None, None, 0.01),
        (["client", "untraced in a tool"], None, None, 0.01),
    ],
)
def test_each_call_is_paid_for_once(spender, ways, stated, cost, at_least):
    cases = [{"input": "a", "expect": "ok"}]
    (case,) = evalship.evaluate(spender(ways, stated), cases, models=PRICED).cases
    assert (case.cost_usd, case.partial_cost_usd) == pytest.approx((cost, at_least))


def test_a_stated_cost_stops_a_run_and_is_the_next_dry_runs_estimate(write, run):
    write("app.py", "import evalship\ndef f(x): return evalship.Output(x, cost_usd=0.25)")
    target, cases = {"python": "app.py:f"}, [{"input": x, "expect": x} for x in "abcdefgh"]
    assert run(target, cases, "--dry-run").suite["cost_usd"] is None
    stopped = run(target, cases, "--max-cost", 1)
    assert (stopped.code, stopped.suite["finished"], stopped.suite["cost_usd"]) == (3, 4, 1)
    run(target, cases, "--limit", 2)
    assert run(target, cases, "--dry-run").suite["cost_usd"] == 2


def test_a_limit_is_not_pretended_for_a_history_of_unknown_cost(write, run):
    history = "[{'role': 'assistant', 'content': x}]"
    write("app.py", f"import evalship\ndef f(x): return evalship.Output(x, messages={history})")
    ran = run({"python": "app.py:f"}, [{"input": x, "expect": x} for x in "ab"], "--max-cost", 1)
    assert ran.code == 3
    assert "does not say what its calls cost" in ran.suite["notes"][0]


# From a server


def export(url, trace, *spans):
    """Sends spans, each given as its id, its parent's id and its attributes."""
    rows = [
        {
            "traceId": trace,
            "spanId": id * 16,
            "parentSpanId": (parent * 16)[:16],
            "name": "work",
            "startTimeUnixNano": "1",
            "endTimeUnixNano": "2",
            "attributes": [{"key": k, "value": {"stringValue": v}} for k, v in facts.items()],
        }
        for id, parent, facts in spans
    ]
    body = json.dumps({"resourceSpans": [{"scopeSpans": [{"spans": rows}]}]}).encode()
    request = urllib.request.Request(url, body, {"content-type": "application/json"})
    urllib.request.urlopen(request).close()


def traced_server(server, batches, url=None):
    """An app that answers first. `batches(order, parent)` are sent after that, in turn."""

    def reply(call):
        _, trace, parent, _ = call.headers["traceparent"].split("-")

        def send():
            for batch in batches(call.body["input"], parent):
                export(url or call.headers["x-evalship-otlp-endpoint"], trace, *batch)

        threading.Timer(0.1, send).start()
        return as_json("Done.")

    server.reply = reply
    return {"url": server.origin}


def tool_then_root(order, parent):
    return [[("b", "a", tool_facts(order))]] * 2 + [[("a", parent, {"output.value": "Done."})]]


def test_a_servers_late_and_repeated_spans_reach_their_own_case(run, server):
    suite = run({"http": traced_server(server, tool_then_root)}, orders(16), checks=REFUNDS).suite
    assert [tools(case) for case in suite["cases"]] == [[{"order": str(n)}] for n in range(16)]
    assert suite["passed"] == 16


def test_a_server_may_export_to_a_port_of_its_choice(run, server, free_port):
    port = free_port()
    http = traced_server(server, tool_then_root, f"http://127.0.0.1:{port}/v1/traces")
    assert run({"http": http | {"otlp_port": port}}, orders(2), checks=REFUNDS).code == 0
    taken = int(server.origin.rpartition(":")[2])
    ran = run({"http": http | {"otlp_port": taken}}, orders(2), checks=REFUNDS)
    assert (ran.code, f"on port {taken}" in ran.err) == (3, True)


@pytest.mark.parametrize("batches", [lambda *ids: tool_then_root(*ids)[:1], lambda *ids: []])
def test_no_run_check_passes_on_spans_that_were_cut_short(run, server, monkeypatch, batches):
    monkeypatch.setattr(receiver, "WAIT_SECONDS", 1)
    ran = run({"http": traced_server(server, batches)}, orders(1), checks=REFUNDS)
    assert (ran.code, outcomes(ran.suite)) == (3, ["no_steps"])


def test_a_batch_that_cannot_be_read_is_refused_and_its_case_unanswered(run, server):
    def reply(call):
        with pytest.raises(urllib.error.HTTPError, match="400"):
            urllib.request.urlopen(call.headers["x-evalship-otlp-endpoint"], b"{broken")
        return as_json("Done.")

    server.reply = reply
    (case,) = run({"http": {"url": server.origin}}, orders(1), checks=REFUNDS).suite["cases"]
    assert case["outcome"] == "no_steps"
    assert "a batch of spans was refused" in case["reason"]


@pytest.mark.parametrize("judge", [{"name": "truthful"}, {"name": "true", "question": "truthful"}])
def test_a_judge_of_the_run_waits_for_a_servers_spans(run, server, judge):
    http = traced_server(server, tool_then_root)
    app = server.reply
    server.reply = lambda call: "PASS" if call.path.startswith("/v1") else app(call)
    ran = run({"http": http}, orders(1), judges=[judge | {"model": "openai:j"}])
    assert outcomes(ran.suite) == ["ok"]
    assert "paid back" in server.calls[-1].text


def test_nothing_waits_for_spans_that_no_check_needs(run, server, monkeypatch):
    monkeypatch.setattr(receiver, "WAIT_SECONDS", 3600)
    calls = [{"name": "refund", "arguments": {"order": "0"}}]
    server.reply = as_json({"text": "Done [1].", "calls": calls})
    http = {"url": server.origin, "output": "text", "tool_calls": "calls"}
    cases = [orders(1)[0] | {"context": ["A note."]}]
    assert run({"http": http}, cases, checks=[*REFUNDS, "tool_calls", "citations"]).code == 0


CALL = {"type": "tool_use", "id": "1", "name": "refund", "input": {"order": "0"}}
REPORT = {
    "messages": [
        {"role": "assistant", "content": [CALL]},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": "ok"}]},
    ],
    "state": {"refunded": ["0"]},
    "cost_usd": 0.5,
}


@pytest.mark.parametrize("kind", ["http", "command"])
def test_a_server_or_program_can_report_its_history_state_and_cost(write, run, server, kind):
    server.reply = as_json({"text": "Done.", **REPORT})
    write("report.json", REPORT)
    target = {
        "http": {"url": server.origin, "output": "text", **{name: name for name in REPORT}},
        "command": ["sh", "-c", 'cp report.json "$EVALSHIP_OUTPUT"; echo Done.'],
    }
    checks = [*REFUNDS, {"state": REPORT["state"]}]
    (case,) = run({kind: target[kind]}, orders(1), checks=checks).suite["cases"]
    assert (case["outcome"], case["output"], case["cost_usd"]) == ("ok", "Done.", 0.5)


@pytest.mark.parametrize(("context", "outcome"), [(["Paid in 5 days."], "ok"), ([], "ungrounded")])
def test_a_judge_reads_the_context_that_a_program_reports(write, run, server, context, outcome):
    server.reply = lambda call: "PASS" if "Paid in 5 days." in call.text else "FAIL"
    write("report.json", {"context": context})
    command = ["sh", "-c", 'cp report.json "$EVALSHIP_OUTPUT"; echo Soon.']
    judges = [{"name": "faithful", "model": "openai:j"}]
    assert outcomes(run({"command": command}, [{"input": "When?"}], judges=judges).suite) == [
        outcome
    ]


# From a program

EXPORTS = f"""
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.trace import TracerProvider, export

provider = TracerProvider()
provider.add_span_processor(export.BatchSpanProcessor(OTLPSpanExporter()))
facts = {tool_facts("")} | {{"gen_ai.tool.call.arguments": '{{"order": "%s"}}' % input()}}
provider.get_tracer("shop").start_span("refund", attributes=facts).end()
"""
MARKED = f"""
import evalship

@evalship.step(kind="tool")
def refund(order):
    return evalship.Client({PRICED["m"]}).ask(order).text

print(refund(input()))
"""


def test_a_programs_spans_are_its_steps_and_still_reach_its_collector(
    write, run, server, monkeypatch
):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", server.origin)
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_HEADERS", "x-team=shop")
    server.reply = as_json({})
    write("app.py", EXPORTS)
    assert run({"command": [sys.executable, "app.py"]}, orders(2), checks=REFUNDS).code == 0
    sent = [(call.path, call.headers["x-team"], b"refund" in call.body) for call in server.calls]
    assert sent == [("/v1/traces", "shop", True)] * 2


def test_a_programs_client_and_steps_count_and_follow_the_model(write, run, server):
    write("app.py", MARKED)
    models = {"big": {"id": "openai:big", "price": {"input": 2000, "output": 0}}}
    target = {"command": [sys.executable, "app.py"]}
    ran = run(target, orders(1), "--model", "big", checks=REFUNDS, models=models)
    (case,) = ran.suite["cases"]
    assert (ran.code, case["cost_usd"], server.calls[0].body["model"]) == (0, 0.02, "big")
    app, tool, model = case["steps"]
    assert (tool["parent"], model["parent"]) == (app["id"], tool["id"])


@pytest.mark.real
def test_a_programs_and_a_servers_spans_reach_a_clusters_workers(write, server):
    write("app.py", EXPORTS)
    targets = {
        "command": [sys.executable, "app.py"],
        "http": traced_server(server, tool_then_root),
    }
    for kind, target in targets.items():
        write(
            f"{kind}.eval.yaml", {"target": {kind: target}, "cases": orders(4), "checks": REFUNDS}
        )
    command = [sys.executable, "-m", "evalship", "run", "--ray", "local", "--json", "-"]
    command += [f"{kind}.eval.yaml" for kind in targets]
    suites = json.loads(subprocess.check_output(command, timeout=300))["suites"]
    assert [suite["passed"] for suite in suites] == [4, 4]


# --model and sessions


def test_a_function_gets_the_model_that_was_chosen(write, run, server):
    app = """
        import evalship
        client = evalship.Client("openai:own")
        def named(text, model="own"): return model
        def through_client(text): return client.ask(text).text
    """
    write("app.py", app)
    server.reply = lambda call: call.body["model"]

    def answer(function, *options, **fields):
        cases = [{"input": "a", "expect": "a", **fields}]
        return run({"python": f"app.py:{function}"}, cases, *options).suite["cases"][0]["output"]

    assert answer("named") == answer("through_client") == "own"
    assert answer("named", "--model", "openai:big") == "openai:big"
    assert answer("through_client", "--model", "openai:big") == "big"
    assert answer("named", model="Model T") == "Model T"


@pytest.mark.parametrize(
    ("target", "fields", "code"),
    [
        ({"python": "app.py:f"}, {}, 3),
        ({"command": ["cat"]}, {}, 3),
        ({"python": "app.py:named"}, {"model": "Model T"}, 2),
        ({"recorded": "output"}, {"output": "a"}, 2),
        ({"http": {}}, {}, 2),
    ],
)
def test_a_model_that_reaches_nothing_is_never_a_pass(write, run, server, target, fields, code):
    write("app.py", "def f(text): return text\ndef named(text, model): return text")
    target = {"http": {"url": server.origin}} if "http" in target else target
    ran = run(target, [{"input": "a", "expect": "a", **fields}], "--model", "openai:big")
    assert ran.code == code
    assert "--model" in ran.out + ran.err


@pytest.mark.parametrize("kind", ["python", "command", "http"])
def test_each_case_has_a_session_of_its_own(write, run, server, kind):
    write("app.py", "def f(text, session): return session")
    server.reply = lambda call: as_json(call.body == call.headers["x-session-id"] and call.body)
    target = {
        "python": "app.py:f",
        "command": ["sh", "-c", "echo $EVALSHIP_SESSION"],
        "http": {"url": server.origin, "body": "{{ session }}"},
    }
    cases = [{"input": "a"}, {"input": "b"}]
    suite = run({kind: target[kind]}, cases, checks=[{"regex": "^[0-9a-f-]{16,}$"}]).suite
    assert suite["passed"] == len({case["output"] for case in suite["cases"]}) == 2


def test_a_cases_own_session_and_a_parameters_own_kind_of_session_are_kept():
    cases = [{"input": "a", "session": "morning", "expect": "morning"}]
    assert evalship.evaluate(lambda text, session: session, cases).passed == 1
    assert evalship.evaluate(lambda text, session=7: session, [{"input": "a", "expect": 7}]).passed
