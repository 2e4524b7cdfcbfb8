"""Spans that an app posts become traces, and join the requests that it makes."""

import base64
import gzip
import json
import os
import subprocess
import sys
import threading
import time

import pytest
from opentelemetry.proto.trace.v1.trace_pb2 import TracesData

from evalship.gateway import intake
from evalship.tracing.queries import traced_suites
from scripted import chat
from spanned import TRACE, export, model_span, said, span
from traced import disk, failures, traces

__all__ = ["disk", "failures", "traces"]

JSON = {"Content-Type": "application/json"}
PROTOBUF = {"Content-Type": "application/x-protobuf"}
PARENT = {"traceparent": f"00-{TRACE}-00f067aa0ba902b7-01"}
COST = 1000 * 0.15e-6 + 100 * 0.6e-6


def kinds(trace):
    return [step["kind"] for step in trace["steps"]]


def post(door, *spans, headers=()):
    answer = door.post("/v1/traces", export(*spans), JSON | dict(headers))
    assert (answer.status, answer.raw) == (200, b"{}")


@pytest.fixture
def whole(traces):
    """Every trace, with all of its steps."""
    return lambda *filters: [traces(one["request_id"])[0] for one in traces(*filters)]


def recent(path):
    """A captured request, moved in time so that it has not expired."""
    if path.suffix == ".json":
        request = json.loads(path.read_bytes())
        spans = [s for r in request["resourceSpans"] for c in r["scopeSpans"] for s in c["spans"]]
        shift = time.time_ns() - max(int(one["endTimeUnixNano"]) for one in spans)
        for one in spans:
            for name in ("startTimeUnixNano", "endTimeUnixNano"):
                one[name] = str(int(one[name]) + shift)
        return json.dumps(request).encode(), JSON
    request = TracesData.FromString(path.read_bytes())
    spans = [s for r in request.resource_spans for c in r.scope_spans for s in c.spans]
    shift = time.time_ns() - max(one.end_time_unix_nano for one in spans)
    for one in spans:
        one.start_time_unix_nano += shift
        one.end_time_unix_nano += shift
    return request.SerializeToString(), PROTOBUF


@pytest.mark.parametrize(
    "name",
    [
        *("genai.pb", "genai-no-text.pb", "pydantic-ai.pb", "openinference.pb"),
        *("openai-agents.pb", "langfuse.pb", "vercel.json", "vercel-legacy.json"),
    ],
)
def test_each_emitters_run_is_one_trace(gateway, data, whole, name):
    assert gateway().post("/v1/traces", *recent(data / "otlp" / name)).status == 200

    [trace] = whole()
    models = [step for step in trace["steps"] if step["kind"] == "model"]
    tools = [step for step in trace["steps"] if step["kind"] == "tool"]
    assert trace["outcome"] == "ok"
    assert [(one["usage"]["input_tokens"], one["usage"]["output_tokens"]) for one in models] == [
        (5, 3),
        (5, 3),
    ]
    if "no-text" in name:
        assert tools == []
    else:
        assert [(one["name"], one["input"], one["output"]) for one in tools] == [
            ("weather", {"city": "Oslo"}, "sunny")
        ]
        assert models[0]["input"] == [{"role": "user", "content": "Weather in Oslo?"}]
        assert models[1]["output"]["content"] == "It is sunny."


def test_langfuse_posts_gzip_to_its_own_path_with_its_secret_key(
    gateway, data, traces, monkeypatch
):
    monkeypatch.setenv("EVALSHIP_KEY_SHOP", "sk-of-the-shop")
    door, (body, headers) = gateway(), recent(data / "otlp/langfuse.pb")

    def send(secret):
        login = "Basic " + base64.b64encode(f"pk:{secret}".encode()).decode()
        sent = headers | {"Content-Encoding": "gzip", "Authorization": login}
        return door.post("/api/public/otel/v1/traces", gzip.compress(body), sent).status

    assert (send("sk-of-another"), traces()) == (401, [])
    assert send("sk-of-the-shop") == 200
    assert [(one["session"], one["key"]) for one in traces()] == [("s1", "shop")]


def test_bodies_are_read_one_at_a_time_even_if_their_senders_hang_up(gateway, monkeypatch):
    began, may_end, readers = threading.Event(), threading.Event(), []

    def slowly(body, kind):
        readers.append(body)
        began.set(), may_end.wait(10)
        return []

    monkeypatch.setattr(intake, "read_body", slowly)
    door = gateway()
    impatient = door.begin("POST", "/v1/traces", b"{}", JSON)
    assert began.wait(10)
    impatient.close()
    waiting = door.begin("POST", "/v1/traces", b"{}", JSON)
    assert door.ask().status == 200  # By now the gateway has seen both.
    at_once = len(readers)
    may_end.set()
    assert (at_once, waiting.getresponse().status, len(readers)) == (1, 200, 2)


def test_a_chunked_body_is_read(gateway, traces):
    body = json.dumps(export(model_span())).encode()
    assert gateway().post("/v1/traces", iter([body[:100], body[100:]]), JSON).status == 200
    assert [one["cost_usd"] for one in traces()] == [pytest.approx(COST)]


def test_late_repeated_and_orphaned_spans_make_one_trace(gateway, whole, failures):
    door, root = gateway(), span("agent", {"user.id": "u-17"}, error="it gave up")
    first, second = model_span(parent=root), model_span("And Bergen?", "Wet.", parent=root)
    post(door, second)
    assert [(one["outcome"], kinds(one)) for one in whole()] == [("ok", ["model"])]
    post(door, first, second)
    post(door, root, first)

    [trace] = whole()
    assert [step["id"] for step in trace["steps"]] == [s["spanId"] for s in (root, first, second)]
    assert (trace["outcome"], trace["user"]) == ("crashed", "u-17")
    assert trace["cost_usd"] == pytest.approx(2 * COST)
    assert failures().json["requests"] == 1


def test_spans_are_masked_by_every_suites_rules(gateway, whole, disk, monkeypatch):
    monkeypatch.setenv("EVALSHIP_API_KEYS", "gateway-secret-1")
    door = gateway(agent="target: {python: agent.py:run}\ntrace: {redact: ['ORD-\\d+']}")
    question = "I am pat@example.org, about ORD-771, with gateway-secret-1"
    failed = span("lookup", {"gen_ai.tool.name": "lookup"}, error="no pat@example.org")
    asked = model_span(question, more={"user.id": "pat@example.org"})
    post(door, asked, failed, headers={"x-api-key": "gateway-secret-1"})

    assert "I am [email]" in json.dumps(whole())
    for private in (b"pat@example.org", b"ORD-771", b"gateway-secret-1"):
        assert private not in disk()


@pytest.mark.parametrize(
    ("body", "headers", "status", "cause"),
    [
        (b"not protobuf", PROTOBUF, 400, "not an OTLP request in protobuf"),
        (b"\x10\x01", PROTOBUF, 400, "not an OTLP request in protobuf"),
        (b'{"resourceSpans": [', JSON, 400, "not an OTLP request in JSON"),
        (b'{"resourceLogs": []}', JSON, 400, 'no "resourceSpans"'),
        (b'{"resourceSpans": 3}', JSON, 400, "$.resourceSpans"),
        (b'{"x":' + b"[" * 100_000, JSON, 400, "not an OTLP request in JSON"),
        (export(model_span(), span("a", traceId="abcd")), JSON, 400, "2 bytes"),
        (export(span("a", spanId="")), JSON, 400, "no span id"),
        (b"\x1f\x8b broken", PROTOBUF, 400, "not valid gzip"),
        (b"broken", PROTOBUF | {"Content-Encoding": "gzip"}, 400, ""),
        (lambda: gzip.compress(bytes(33 * 2**20), 1), {"Content-Encoding": "gzip"}, 413, "32 MiB"),
        (lambda: gzip.compress(bytes(33 * 2**20), 1), PROTOBUF, 413, "32 MiB"),
        (lambda: export(*[{"traceId": TRACE, "spanId": TRACE[:16]}] * 50_001), JSON, 413, "50,000"),
        (lambda: export(span("a", {"input.value": [[]] * 1_000_000})), JSON, 413, "JSON objects"),
    ],
    ids=range(14),
)
def test_a_bad_body_is_refused_whole(gateway, traces, body, headers, status, cause):
    answer = gateway().post("/v1/traces", body() if callable(body) else body, headers)
    assert answer.status == status
    assert cause in answer.error["message"]
    assert traces() == []


def test_text_that_javascript_cut_inside_an_emoji_is_kept(gateway, whole):
    post(gateway(), span("agent", {"input.value": "Sun \U0001f31e \\ud83d \ud83c"}))
    assert whole()[0]["steps"][0]["input"] == "Sun \U0001f31e \\ud83d ?"


def test_without_the_extra_protobuf_is_refused_with_the_remedy(gateway, traces, monkeypatch):
    monkeypatch.setitem(sys.modules, "opentelemetry.proto.trace.v1.trace_pb2", None)
    door = gateway()
    answer = door.post("/v1/traces", b"\n\x00", PROTOBUF)
    assert answer.status == 501
    assert "pip install" in answer.error["message"] and "[otel]" in answer.error["message"]
    post(door, model_span())
    assert len(traces()) == 1


def test_requests_with_one_trace_id_are_one_trace(gateway, whole):
    door = gateway()
    ids = [door.ask(text, headers=PARENT)["request-id"] for text in ("one", "two")]
    door.ask("alone", headers={"traceparent": f"00-{'0' * 32}-00f067aa0ba902b7-01"})
    door.ask("alone too", headers={"traceparent": "nonsense"})

    found = [[step["id"] for step in trace["steps"]] for trace in whole()]
    assert [len(steps) for steps in found] == [1, 1, 2]
    assert found[2] == ids


def test_one_trace_id_is_never_shared_across_keys_or_users(gateway, whole, monkeypatch):
    monkeypatch.setenv("EVALSHIP_KEY_BILLING", "key-of-billing")
    monkeypatch.setenv("EVALSHIP_API_KEYS", "a-key-with-no-name,another-with-none")
    door = gateway()
    for key, user in [
        *[("key-of-billing", "ann"), ("key-of-billing", "bob"), ("key-of-billing", "ann")],
        *[("a-key-with-no-name", "ann"), ("another-with-none", "ann")],
    ]:
        door.ask(headers=PARENT | {"x-api-key": key}, user=user)
    post(door, model_span(more={"user.id": "bob"}), headers={"x-api-key": "another-with-none"})

    found = whole()
    named = [(one["user"], len(one["steps"])) for one in found if one["key"] == "billing"]
    assert sorted(named) == [("ann", 2), ("bob", 1)]
    assert len(found) == 5


@pytest.mark.parametrize("model", ["gpt-4o-mini", "support"])
@pytest.mark.parametrize("with_traceparent", [True, False])
def test_a_call_seen_here_and_as_a_span_counts_once(
    gateway, server, whole, failures, model, with_traceparent
):
    door = gateway(allow=["*"], support="model: openai:gpt-4o-mini")
    server.reply = chat("It is sunny.", usage={"prompt_tokens": 1000, "completion_tokens": 100})
    root = span("agent")
    began = span("the call")["startTimeUnixNano"]
    answer = door.ask("Weather in Oslo?", model, PARENT if with_traceparent else {})
    reply = {"gen_ai.response.id": answer.json["id"]}
    post(door, root, model_span(more=reply, parent=root, startTimeUnixNano=began))

    [trace] = whole()
    assert kinds(trace) == ["app", "model"]
    assert trace["steps"][1]["id"] == answer["request-id"]
    assert trace["cost_usd"] == pytest.approx(COST)
    assert failures().json["requests"] == 1
    assert door.post("/v1/flag", {"request_id": answer["request-id"]}).status == 200


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("chat/completions", {"messages": [{"role": "user", "content": "hi"}], "user": "u-17"}),
        ("responses", {"input": "hi", "safety_identifier": "u-17"}),
        (
            "messages",
            {"messages": [{"role": "user", "content": "hi"}], "metadata": {"user_id": "u-17"}},
        ),
    ],
)
def test_a_trace_says_who_asked(gateway, traces, path, body):
    door = gateway(support="model: openai:m")
    assert (
        door.post(f"/v1/{path}", body | {"model": "support"}, {"X-Session-Id": "s"}).status == 200
    )
    assert [(one["user"], one["session"]) for one in traces()] == [("u-17", "s")]


def test_metrics_show_a_keys_name(gateway, monkeypatch):
    monkeypatch.setenv("EVALSHIP_KEY_BILLING", "the-old-key, the-new-key")
    door = gateway()
    statuses = [door.ask(headers={"x-api-key": f"the-{age}-key"}).status for age in ("old", "new")]
    assert (statuses, door.ask().status) == ([200, 200], 401)
    metrics = door.get("/metrics", {"x-api-key": "the-new-key"}).raw.decode()
    assert 'evalship_calls_total{suite="",model="openai:m",key="billing"} 2' in metrics


@pytest.mark.parametrize(
    ("value", "message"), [("", "holds no key"), ("the-same-key", "same key as EVALSHIP_KEY_A")]
)
def test_a_named_key_must_be_set_and_its_own(cli, monkeypatch, value, message):
    monkeypatch.setenv("EVALSHIP_KEY_A", "the-same-key")
    monkeypatch.setenv("EVALSHIP_KEY_B", value)
    ran = cli("serve", "--port", "0")
    assert ran.code == 2 and message in ran.err


AGENT = """
import evalship

@evalship.step(kind="tool")
def weather(city):
    raise ValueError("no such city")

with evalship.step("support", user="u-17"):
    evalship.Client("openai:gpt-4o-mini").ask("Weather in Oslo?")
    try:
        weather("Oslo")
    except ValueError:
        pass
"""


@pytest.mark.parametrize("home", [".evalship", "elsewhere"])
def test_our_own_export_counts_once(gateway, whole, home):
    variables = {"OTEL_EXPORTER_OTLP_ENDPOINT": gateway().origin, "EVALSHIP_HOME": home}
    subprocess.run(
        [sys.executable, "-c", AGENT], env=os.environ | variables, check=True, timeout=60
    )

    [trace] = whole()
    root, call, tool = trace["steps"]
    assert [(step["kind"], step["name"], step["outcome"]) for step in trace["steps"]] == [
        ("app", "support", "ok"),
        ("model", "openai:gpt-4o-mini", "ok"),
        ("tool", "weather", "crashed"),
    ]
    assert call["parent"] == tool["parent"] == root["id"]
    assert (trace["user"], trace["cost_usd"]) == ("u-17", pytest.approx(10 * 0.15e-6 + 2 * 0.6e-6))


def asked_through(door, server, question, answer, **fields):
    """Makes a request, and returns a span around it that does not have the reply's id."""
    server.reply = chat(answer, usage={"prompt_tokens": 1000, "completion_tokens": 100})
    began = str(time.time_ns())
    door.ask(question, **fields)
    times = {"startTimeUnixNano": began, "endTimeUnixNano": str(time.time_ns())}
    return model_span(question, answer, trace=os.urandom(16).hex(), **times)


@pytest.mark.parametrize("text", ["all", "failures", "none"])
def test_a_span_without_the_replys_id_is_still_its_request(gateway, server, traces, text):
    door = gateway(support=f"model: openai:gpt-4o-mini\ntrace: {{text: {text}}}")
    post(door, asked_through(door, server, "Oslo?", "Sunny.", model="support"))
    [trace] = traces()
    assert (kinds(trace), trace["cost_usd"]) == (["model"], pytest.approx(COST))
    assert trace["trace_id"] and trace["suite"] == "support"


def test_a_span_takes_no_request_but_its_own(gateway, server, whole):
    door = gateway()
    oslo = asked_through(door, server, "Oslo?", "Sunny.")
    asked_through(door, server, "Bergen?", "Sunny.")
    asked_through(door, server, "Rome?", "Sunny.", user="bob")
    times = {name: oslo[name] for name in ["startTimeUnixNano"]}
    times["endTimeUnixNano"] = str(time.time_ns())
    others = [
        model_span(*said, trace=os.urandom(16).hex(), **times)
        for said in [
            ("Bergen?", "Wet."),
            ("Rome?", "Sunny.", {"user.id": "ann"}),
            ("Bergen?", "Sunny.", {"gen_ai.usage.input_tokens": 999}),
            ("Bergen?", "Sunny.", {"gen_ai.response.id": "from-elsewhere"}),
        ]
    ]
    post(door, *others, oslo)

    found = whole()
    assert len(found) == 7
    assert [
        one["input"] or one["messages"] for one in found if one["trace_id"] and one["attempts"]
    ] == [[{"role": "user", "content": "Oslo?"}]]


def test_a_span_is_the_user_of_its_nearest_ancestor(gateway, traces):
    door, root = gateway(), span("nightly job")
    ann, bob = (span("task", {"user.id": name}, root) for name in ("ann", "bob"))
    early = [model_span("Ann's", parent=ann), ann, model_span("Bob's", parent=bob), bob, root]
    post(door, *early)
    post(door, early[2], model_span("Bob's late one", parent=bob))

    def asked(user):
        [trace] = traces("--user", user)
        return [step["input"][0]["content"] for step in trace["steps"] if step["kind"] == "model"]

    assert (asked("ann"), asked("bob")) == (["Ann's"], ["Bob's", "Bob's late one"])
    assert len(traces()) == 2


@pytest.mark.parametrize("model", ["support", "openai:m"])
def test_a_tool_seen_only_in_requests_is_counted(gateway, server, traces, failures, model):
    door = gateway(allow=["*"], support="model: openai:m")
    function = {"name": "refund", "arguments": "{}"}
    messages = [{"role": "user", "content": "Refund it."}]

    def ask():
        body = {"model": model, "max_tokens": 9, "messages": messages}
        return door.post("/v1/messages", body, PARENT).json["content"]

    for id, failed in (("c1", True), ("c2", False)):
        call = {"id": id, "type": "function", "function": function}
        server.script(chat(None, "tool_calls", tool_calls=[call]))
        result = {"type": "tool_result", "tool_use_id": id, "content": "no", "is_error": failed}
        messages += [{"role": "assistant", "content": ask()}, {"role": "user", "content": [result]}]
    assert ask() == ask()  # A retry carries the same result again.

    [trace] = traces()
    assert [one["outcome"] for one in trace["steps"] if one["kind"] == "tool"] == ["crashed", "ok"]
    [tool] = failures().json["tools"]
    assert (tool["name"], tool["calls"], tool["failures"]) == ("refund", 2, 1)
    assert tool["reason"] == "Error: no"
    assert "is_error" not in json.dumps(server.calls[-1].body)


def test_a_cookie_is_masked(gateway, traces):
    post(gateway(), span("fetch", {"input.value": {"Cookie": "sid=abc", "dish": "a cookie: oat"}}))
    assert traces()[0]["steps"][0]["input"] == {"Cookie": "[secret]", "dish": "a cookie: oat"}


def test_a_cached_reply_that_is_also_a_span_counts_once(gateway, server, traces):
    door = gateway(support="model: openai:gpt-4o-mini")
    post(door, *[asked_through(door, server, "Oslo?", "Sunny.", model="support") for _ in "12"])
    assert [(one["cache"], one["cost_usd"]) for one in traces()] == [
        ("hit", 0),
        ("miss", pytest.approx(COST)),
    ]


def test_a_conversation_in_spans_is_promoted_up_to_a_turn(gateway, traces, cli, write):
    door, root = gateway(), span("agent")
    turns = [said("system", "Be kind."), said("user", "Hi"), said("assistant", "Hello")]
    asked = {"gen_ai.input.messages": [*turns, said("user", "Refund A-2")]}
    call = model_span(answer="I have refunded.", more=asked, parent=root)
    post(door, root, call)
    write("a.eval.yaml", "target: {python: app.py:answer}\ncases: cases.jsonl\nchecks: [contains]")
    cases = write("cases.jsonl", "")
    assert len(traces()) == 1

    for turn in (["--turn", 1], []):
        assert (
            cli("promote", call["spanId"], "--to", "a.eval.yaml", "--expect", "x", *turn).code == 0
        )
    first, last = (json.loads(line)["input"] for line in cases.read_text().splitlines())
    assert (first, [one["content"] for one in last]) == ("Hi", ["Hi", "Hello", "Refund A-2"])


def test_spans_show_that_the_served_model_changed(engine, gateway, traces, failures):
    door, names = gateway(), ["gpt-4o-mini-1", "gpt-4o-mini-2", "ann@example.org"]
    for number, name in enumerate(names, 1):
        post(door, model_span(more={"gen_ai.response.model": name}, trace=f"{number:032x}"))
        time.sleep(0.002)  # Ids sort by the millisecond.

    assert [one["served_model"] for one in traces()] == [None, names[1], names[0]]
    [change] = failures().json["served_model_changes"]
    assert [change["before"], change["now"]] == names[:2]


def test_each_traced_suite_is_listed_once(engine, gateway, traces):
    door = gateway()
    assert traced_suites() == []
    for number, service in enumerate(["shop", "", "Zoo", "shop", "é", "shop2"], 1):
        door.post("/v1/traces", export(model_span(trace=f"{number:032x}"), service=service), JSON)

    assert len(traces()) == 6
    assert traced_suites() == ["Zoo", "shop", "shop2", "é"]
