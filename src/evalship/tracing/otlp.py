"""Export over OTLP with the GenAI conventions, when the standard variables ask for it.

The provider here is our own and is never made global, so the app's tracing is left as it is.
"""

import os
from functools import cache
from typing import Any

import msgspec
from msgspec import Struct

from evalship import __version__
from evalship.core.errors import UsageError, require, warn
from evalship.core.jsontext import Json, encode
from evalship.core.messages import text_of
from evalship.core.reply import Attempt, Reply
from evalship.core.request import Request
from evalship.core.runtime import Batches
from evalship.core.secrets import scrub
from evalship.tracing.masker import Masker
from evalship.tracing.text import Text, chunk_ids, max_tokens_of

_PROVIDERS = {
    "azure": "azure.ai.openai",
    "bedrock": "aws.bedrock",
    "gemini": "gcp.gemini",
    "mistral": "mistral_ai",
}
_SPANS_A_CALL = 512
_SPAN_BYTES = 2000


def exporter_for(suite: str, masker: Masker) -> "_Exporter | None":
    """None if the variables turn the export off, or ask for one that cannot be made."""
    names = [name.strip() for name in (_variable("TRACES_EXPORTER") or "otlp").split(",")]
    if _variable("SDK_DISABLED") == "true" or "otlp" not in names:
        return None
    protocol = _variable("EXPORTER_OTLP_TRACES_PROTOCOL") or _variable("EXPORTER_OTLP_PROTOCOL")
    # The variables may be meant for the rest of the app, so they never stop a request.
    if protocol == "grpc":
        _warn("only http/protobuf is supported. Set OTEL_EXPORTER_OTLP_TRACES_PROTOCOL to it.")
        return None
    try:
        require("opentelemetry.exporter.otlp.proto.http.trace_exporter", "otel")
    except UsageError as error:
        _warn(str(error))
        return None
    return _Exporter(suite, masker)


def _variable(name: str) -> str:
    return os.environ.get(f"OTEL_{name}", "").strip().lower()


@cache
def _warn(why: str) -> None:
    warn(f"traces are not being exported: {why}")


class _Span(Struct):
    parent: Any
    started: float
    latency: float
    attributes: Json
    attempts: list[Attempt]
    text: bytes | None


class _Exporter:
    """Sends spans from a queue of its own, so that a slow collector cannot delay local traces."""

    def __init__(self, suite: str, masker: Masker) -> None:
        from opentelemetry.sdk.trace import SpanProcessor, TracerProvider
        from opentelemetry.trace import get_current_span

        self._suite = suite
        self._masker = masker
        self._current_span = get_current_span
        capture = _variable("INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT")
        self._with_text = capture in ("span_only", "span_and_event")
        ended: list[Any] = []

        class Collect(SpanProcessor):
            def on_end(self, span: Any) -> None:
                ended.append(span)

        provider = TracerProvider(shutdown_on_exit=False)
        provider.add_span_processor(Collect())
        self._ended = ended
        self._tracer = provider.get_tracer("evalship", __version__)
        self._senders: dict[int, Any] = {}
        self._sender()
        self._batches = Batches("OTLP spans", self._send)

    def add(self, request: Request, reply: Reply, text: bytes | None) -> None:
        """Queue a span. Call it in the request's context, which holds the app's current span."""
        text = text if self._with_text else None
        parent = self._current_span().get_span_context()
        attributes = _attributes(request, reply) | {"evalship.suite": self._suite}
        span = _Span(parent, reply.started, reply.latency, attributes, list(reply.attempts), text)
        self._batches.add(span, _SPAN_BYTES + len(text or b""))

    def _sender(self) -> Any:
        from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter

        # A forked child must not share its parent's connections.
        if os.getpid() not in self._senders:
            self._senders[os.getpid()] = OTLPSpanExporter()
        return self._senders[os.getpid()]

    def _send(self, spans: list[_Span]) -> None:
        from opentelemetry.sdk.trace.export import SpanExportResult

        for start in range(0, len(spans), _SPANS_A_CALL):
            self._ended.clear()
            for span in spans[start : start + _SPANS_A_CALL]:
                self._make_span(span)
            if self._ended and self._sender().export(self._ended) != SpanExportResult.SUCCESS:
                raise ConnectionError("the collector did not take them.")

    def _make_span(self, span: _Span) -> None:
        from opentelemetry import trace

        attributes = span.attributes
        if span.text:
            text = msgspec.json.decode(self._masker.snapshot(span.text), type=Text)
            answer = {"role": "assistant", "content": text.output, "tool_calls": text.tool_calls}
            reason = attributes.get("gen_ai.response.finish_reasons", ["error"])[0]
            attributes |= {
                "gen_ai.input.messages": encode(list(map(_message, text.messages))).decode(),
                "gen_ai.output.messages": encode(
                    [_message(answer) | {"finish_reason": reason}]
                ).decode(),
            }
        made = self._tracer.start_span(
            f"{attributes['gen_ai.operation.name']} {attributes['gen_ai.request.model']}",
            trace.set_span_in_context(trace.NonRecordingSpan(span.parent)),
            trace.SpanKind.CLIENT,
            attributes,
            start_time=int(span.started * 1e9),
        )
        for attempt in span.attempts:
            facts = {
                "evalship.model": scrub(attempt.model),
                "evalship.outcome": attempt.outcome,
                "evalship.latency": attempt.latency,
                "http.response.status_code": attempt.status,
            }
            made.add_event(
                "attempt", _without_none(facts), int((span.started + attempt.start) * 1e9)
            )
        if "error.type" in attributes:
            made.set_status(trace.StatusCode.ERROR, attributes["error.type"])
        made.end(int((span.started + span.latency) * 1e9))


def _attributes(request: Request, reply: Reply) -> Json:
    provider, _, model = scrub(reply.model).partition(":")
    last = reply.attempts[-1] if reply.attempts else Attempt(reply.model, reply.outcome)
    embeds = request.native is not None and request.native.wire == "embeddings"
    attributes = {
        "gen_ai.operation.name": "embeddings" if embeds else "chat",
        "gen_ai.provider.name": _PROVIDERS.get(provider, provider),
        "gen_ai.request.model": model,
        "gen_ai.request.temperature": last.temperature,
        "gen_ai.request.max_tokens": max_tokens_of(request),
        "gen_ai.request.seed": request.body.get("seed"),
        "gen_ai.response.model": last.served_model,
        "gen_ai.response.finish_reasons": last.finish_reason and [last.finish_reason],
        "gen_ai.response.time_to_first_chunk": reply.first_word,
        "error.type": None if reply.outcome == "ok" else reply.outcome,
        "evalship.request_id": reply.request_id,
        "evalship.source": request.scope.source,
        "evalship.outcome": reply.outcome,
        "evalship.route": reply.route,
        "evalship.cache": reply.cache,
        "evalship.cost_usd": reply.cost_usd,
        "evalship.chunk_ids": chunk_ids(request.context) or None,
    }
    # Collectors price these tokens, so a cache hit has none and every attempt counts.
    used = [one.usage for one in reply.attempts if one.usage and not one.cached]
    if used:
        attributes |= {
            "gen_ai.usage.input_tokens": sum(one.input_tokens for one in used),
            "gen_ai.usage.output_tokens": sum(one.output_tokens for one in used),
            "gen_ai.usage.cache_read.input_tokens": sum(one.cached_tokens for one in used),
            "gen_ai.usage.cache_write.input_tokens": sum(one.cache_write_tokens for one in used),
            "gen_ai.usage.reasoning.output_tokens": sum(one.reasoning_tokens for one in used),
        }
    return _without_none(attributes)


def _without_none(attributes: Json) -> Json:
    return {name: value for name, value in attributes.items() if value is not None}


def _message(message: Json) -> Json:
    text = text_of(message.get("content"))
    parts: list[Json] = [{"type": "text", "content": text}] if text else []
    for call in message.get("tool_calls") or ():
        parts.append({"type": "tool_call", "id": call.get("id"), **call.get("function", {})})
    return {"role": message.get("role"), "parts": parts}
