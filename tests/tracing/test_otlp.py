import json
import subprocess
import sys

import pytest
from opentelemetry import trace
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.sdk.trace import TracerProvider

import evalship
from evalship.core.runtime import flush_all
from scripted import Response, Server, error


@pytest.fixture
def collector(project, monkeypatch):
    collector = Server()
    collector.reply = Response([b""], headers={"content-type": "application/x-protobuf"})
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", collector.origin)
    yield collector
    flush_all()
    collector.close()


def received(collector):
    flush_all()
    return [
        span
        for call in collector.calls
        for resource in ExportTraceServiceRequest.FromString(call.body).resource_spans
        for scope in resource.scope_spans
        for span in scope.spans
    ]


def attributes(span):
    return {it.key: getattr(it.value, it.value.WhichOneof("value")) for it in span.attributes}


def test_a_request_is_a_child_of_the_apps_span_and_carries_no_text(
    server, collector, client, monkeypatch
):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_HEADERS", "x-team=search")
    server.script(error(503, "no word on parcels"), "soon")
    app, provider = client(["openai:down", "openai:small"]), trace.get_tracer_provider()
    with TracerProvider().get_tracer("app").start_as_current_span("checkout") as parent:
        reply = app.ask("where is my parcel?")

    [span] = received(collector)
    assert int.from_bytes(span.parent_span_id) == parent.get_span_context().span_id
    assert int.from_bytes(span.trace_id) == parent.get_span_context().trace_id
    assert (span.name, span.kind, len(span.events)) == ("chat small", span.SPAN_KIND_CLIENT, 2)
    expected = {
        "gen_ai.operation.name": "chat",
        "gen_ai.provider.name": "openai",
        "gen_ai.request.model": "small",
        "gen_ai.usage.input_tokens": 10,
        "evalship.request_id": reply.request_id,
        "evalship.cache": "off",
    }
    assert expected.items() <= attributes(span).items()
    [call] = collector.calls
    assert (call.path, call.headers["x-team"]) == ("/v1/traces", "search")
    assert b"parcel" not in call.body and b"soon" not in call.body
    assert trace.get_tracer_provider() is provider


def test_a_provider_goes_by_its_name_in_the_conventions(server, collector, client, monkeypatch):
    monkeypatch.setenv("BEDROCK_BASE_URL", server.url)
    client("bedrock:small").ask("hello")
    assert attributes(*received(collector))["gen_ai.provider.name"] == "aws.bedrock"


def test_text_that_is_asked_for_is_masked(server, collector, client, fail, monkeypatch):
    monkeypatch.setenv("OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT", "SPAN_ONLY")
    server.script(error(400))
    fail(client(), "I am pat@example.org")

    [span] = received(collector)
    assert span.status.code == span.status.STATUS_CODE_ERROR
    assert attributes(span)["error.type"] == "bad_request"
    assert json.loads(attributes(span)["gen_ai.input.messages"]) == [
        {"role": "user", "parts": [{"type": "text", "content": "I am [email]"}]}
    ]


def test_no_chunk_text_or_persons_name_is_exported(collector, monkeypatch):
    monkeypatch.setenv("OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT", "SPAN_ONLY")

    @evalship.step(kind="retrieval")
    def search(query):
        return [{"id": "d1", "text": "Refunds take five days."}]

    @evalship.step(kind="tool")
    def look_up(query):
        return search(query)[0]["text"]

    with evalship.step("chat", user="Pat Smith", session="s-3"):
        look_up("refunds")

    _, tool, root = map(attributes, received(collector))
    assert tool["gen_ai.tool.call.result"] == "[chunk d1]"
    assert json.loads(tool["gen_ai.tool.call.arguments"]) == {"query": "refunds"}
    assert (root.get("user.id"), root["gen_ai.conversation.id"]) == (None, "s-3")


@pytest.mark.parametrize(("name", "value"), [("SDK_DISABLED", "true"), ("TRACES_EXPORTER", "none")])
def test_the_standard_switches_turn_export_off(collector, client, monkeypatch, name, value):
    monkeypatch.setenv(f"OTEL_{name}", value)
    client().ask("hello")
    assert received(collector) == []


def test_a_refusing_collector_costs_no_local_trace(collector, client, traces, caplog):
    collector.reply = error(401)
    client().ask("hello")

    assert len(traces()) == 1
    assert "OTLP spans are not being saved" in caplog.text


def test_a_script_that_exits_at_once_exports_its_span(server, collector):
    script = "import evalship; evalship.Client('openai:small').ask('hello')"
    subprocess.run([sys.executable, "-c", script], check=True, timeout=60)
    assert [span.name for span in received(collector)] == ["chat small"]
