"""Export over OTLP with the GenAI conventions, when the standard variables ask for it.

The provider here is our own and is never made global, so the app's tracing is left as it is.
"""

import os
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from hashlib import sha256
from typing import Any

import msgspec
from msgspec import Struct

from evalship import __version__
from evalship.core.errors import EvalshipError, UsageError, require, warn
from evalship.core.jsontext import Json, as_text, encode
from evalship.core.messages import parse_arguments, text_of, without_nulls
from evalship.core.reply import Attempt, Reply
from evalship.core.request import Request
from evalship.core.runtime import Batches
from evalship.core.scope import Scope
from evalship.core.secrets import scrub
from evalship.core.steps import Step
from evalship.tracing.chunks import chunk_ids
from evalship.tracing.identity import is_personal
from evalship.tracing.masker import Masker
from evalship.tracing.open_trace import open_traces
from evalship.tracing.text import LONGEST, Snapshot, Text, max_tokens_of, step_snapshot

_PROVIDERS = {
    "azure": "azure.ai.openai",
    "bedrock": "aws.bedrock",
    "gemini": "gcp.gemini",
    "mistral": "mistral_ai",
}
_OPERATIONS = {"model": "chat", "tool": "execute_tool", "retrieval": "retrieval"}
_SPANS_A_CALL = 512
_SPAN_BYTES = 2000


def exporter_for(suite: str, masker: Masker, store_id: Callable[[], str]) -> "_Exporter | None":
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
    return _Exporter(suite, masker, store_id)


def _variable(name: str) -> str:
    return os.environ.get(f"OTEL_{name}", "").strip().lower()


@cache
def _warn(why: str) -> None:
    warn(f"traces are not being exported: {why}")


class _QueuedSpan(Struct):
    """A step that waits to become a span. It holds no text but `text`, which is not masked yet."""

    step: Step
    trace_id: int
    parent_id: int  # 0 for a root.
    outer: Any  # The span of the caller or the app that it is inside of, which decides sampling.
    attributes: Json
    attempts: list[Attempt]
    text: Snapshot | None


class _Exporter:
    """Sends spans from a queue of its own, so that a slow collector cannot delay local traces."""

    def __init__(self, suite: str, masker: Masker, store_id: Callable[[], str]) -> None:
        from opentelemetry.sdk.trace import SpanProcessor, TracerProvider
        from opentelemetry.sdk.trace.id_generator import IdGenerator
        from opentelemetry.trace import get_current_span
        from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

        self._suite = suite
        self._masker = masker
        self._store_id = store_id
        self._current_span = get_current_span
        self._extract = TraceContextTextMapPropagator().extract
        capture = _variable("INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT")
        self._with_text = capture in ("span_only", "span_and_event")
        ended: list[Any] = []

        class Collect(SpanProcessor):
            def on_end(self, span: Any) -> None:
                ended.append(span)

        # A step ends after its children, so they must be able to work out its span's id.
        class GivenIds(IdGenerator):
            queued: _QueuedSpan

            def generate_span_id(self) -> int:
                return _hashed(self.queued.step.id, 8)

            def generate_trace_id(self) -> int:
                return self.queued.trace_id

        self._ids = GivenIds()
        provider = TracerProvider(shutdown_on_exit=False, id_generator=self._ids)
        provider.add_span_processor(Collect())
        self._ended = ended
        self._sampler = provider.sampler
        self._tracer = provider.get_tracer("evalship", __version__)
        self._senders: dict[int, Any] = {}
        self._sender()
        self._batches = Batches("OTLP spans", self._send)

    def add(self, request: Request, reply: Reply, text: Snapshot | None) -> None:
        """Queue a request's span. Call it in its context, which holds the app's current span."""
        attributes = _of_request(request, reply)
        self._queue(reply, request.scope, attributes, list(reply.attempts), text)

    def add_step(self, step: Step, scope: Scope, keeps_text: bool) -> None:
        """Queue the span of an `evalship.step` that has ended, given the scope that it began in."""
        text = None
        if keeps_text and self._with_text and step.kind == "tool":
            values = Step("", 0.0, "tool", input={"arguments": step.input, "result": step.output})
            trace = open_traces.get(scope.trace or "")
            text = step_snapshot(values, trace.marks if trace else {})
        self._queue(step, scope, _of_step(step), [], text)

    def _queue(
        self,
        step: Step,
        scope: Scope,
        attributes: Json,
        attempts: list[Attempt],
        text: Snapshot | None,
    ) -> None:
        outer, parent = self._current_span(), scope.step if scope.trace else None
        if parent and parent.is_span:  # A gateway's caller, whose header is the step's input.
            outer, parent = self._current_span(self._extract({"traceparent": parent.input})), None
        elif parent and (getattr(outer, "start_time", None) or 0) / 1e9 > parent.started:
            parent = None  # The app began a span inside our step, so that one is nearer.
        context, trace = outer.get_span_context(), scope.trace or step.id
        trace_id = context.trace_id or (int(trace, 16) if len(trace) == 32 else _hashed(trace, 16))
        attributes |= {
            "error.type": None if step.outcome == "ok" else step.outcome,
            "user.id": scope.user,
            "gen_ai.conversation.id": scope.session,
            "evalship.parent_id": parent and parent.id,
            "evalship.suite": self._suite or None,
            "evalship.source": scope.source,
            "evalship.outcome": step.outcome,
        }
        text = text if self._with_text else None
        bare = Step(step.id, step.started, step.kind, step.name, latency=step.latency)
        parent_id = _hashed(parent.id, 8) if parent else context.span_id
        queued = _QueuedSpan(bare, trace_id, parent_id, context, attributes, attempts, text)
        self._batches.add(queued, _SPAN_BYTES + len(text or b""))

    def _sender(self) -> Any:
        from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter

        # A forked child must not share its parent's connections.
        if os.getpid() not in self._senders:
            self._senders[os.getpid()] = OTLPSpanExporter()
        return self._senders[os.getpid()]

    def _send(self, spans: list[_QueuedSpan]) -> None:
        from opentelemetry.sdk.trace.export import SpanExportResult

        # By this id, a gateway on the same trace store knows that it has these steps already.
        store_id = None
        with suppress(EvalshipError):
            store_id = self._store_id()
        for start in range(0, len(spans), _SPANS_A_CALL):
            self._ended.clear()
            for span in spans[start : start + _SPANS_A_CALL]:
                span.attributes["evalship.store_id"] = store_id
                self._make_span(span)
            if self._ended and self._sender().export(self._ended) != SpanExportResult.SUCCESS:
                raise ConnectionError("the collector did not take them.")

    def _parent_context(self, span: _QueuedSpan) -> Any:
        from opentelemetry import trace
        from opentelemetry.context import Context
        from opentelemetry.sdk.trace.sampling import Decision

        if not span.parent_id:
            return Context()
        flags = span.outer.trace_flags
        if not span.outer.is_valid:  # Decide as the sampler will for the outermost step.
            decision = self._sampler.should_sample(Context(), span.trace_id, "").decision
            flags = trace.TraceFlags(int(decision is Decision.RECORD_AND_SAMPLE))
        outer = span.outer
        parent = trace.SpanContext(
            span.trace_id, span.parent_id, outer.is_remote, flags, outer.trace_state
        )
        return trace.set_span_in_context(trace.NonRecordingSpan(parent))

    def _make_span(self, span: _QueuedSpan) -> None:
        from opentelemetry import trace

        step, attributes = span.step, without_nulls(**span.attributes)
        for name in ("user.id", "gen_ai.conversation.id"):
            if name in attributes and is_personal(attributes[name], self._masker):
                del attributes[name]  # It is personal data, such as an e-mail address.
        if span.text:
            text = msgspec.json.decode(self._masker.snapshot(span.text), type=Text)
            attributes |= _tool_text(text) if step.kind == "tool" else _chat_text(text, attributes)
        name = attributes.get("gen_ai.request.model") or self._masker.text(step.name)
        if step.kind == "tool":
            attributes["gen_ai.tool.name"] = name
        self._ids.queued = span
        made = self._tracer.start_span(
            f"{attributes.get('gen_ai.operation.name', '')} {name}".strip(),
            self._parent_context(span),
            trace.SpanKind.CLIENT if step.kind == "model" else trace.SpanKind.INTERNAL,
            attributes,
            start_time=int(step.started * 1e9),
        )
        for attempt in span.attempts:
            facts = {
                "evalship.model": scrub(attempt.model),
                "evalship.alias": attempt.alias,
                "evalship.skipped": attempt.skipped or None,
                "evalship.outcome": attempt.outcome,
                "evalship.latency": attempt.latency,
                "http.response.status_code": attempt.status,
            }
            made.add_event(
                "attempt", without_nulls(**facts), int((step.started + attempt.start) * 1e9)
            )
        if "error.type" in attributes:
            made.set_status(trace.StatusCode.ERROR, attributes["error.type"])
        made.end(int(step.ended * 1e9))


def _hashed(id: str, size: int) -> int:
    """An id of OpenTelemetry's for one of ours. Samplers need all of its bits to be random."""
    return int.from_bytes(sha256(id.encode()).digest()[-size:])


def _of_step(step: Step) -> Json:
    chunks = step.output if step.kind == "retrieval" else None
    return {
        "gen_ai.operation.name": _OPERATIONS.get(step.kind),
        "gen_ai.request.model": scrub(step.name) if step.kind == "model" else None,
        "evalship.step_id": step.id,
        "evalship.chunk_ids": chunk_ids(chunks) if chunks else None,
    }


def _of_request(request: Request, reply: Reply) -> Json:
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
        "evalship.request_id": reply.request_id,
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
    return attributes


def _tool_text(text: Text) -> Json:
    values = text.input.items() if isinstance(text.input, dict) else ()
    return {
        f"gen_ai.tool.call.{name}": as_text(value)[:LONGEST]
        for name, value in values
        if value is not None
    }


def _chat_text(text: Text, attributes: Json) -> Json:
    answer = {"role": "assistant", "content": text.output, "tool_calls": text.tool_calls}
    reason = attributes.get("gen_ai.response.finish_reasons", ["error"])[0]
    return {
        "gen_ai.input.messages": encode(list(map(_message, text.messages))).decode(),
        "gen_ai.output.messages": encode([_message(answer) | {"finish_reason": reason}]).decode(),
    }


def _message(message: Json) -> Json:
    text = text_of(message.get("content"))
    parts: list[Json] = [{"type": "text", "content": text}] if text else []
    if message.get("role") == "tool":
        id = message.get("tool_call_id")
        parts = [{"type": "tool_call_response", "id": id, "response": text}]
    for call in message.get("tool_calls") or ():
        part = {"type": "tool_call", "id": call.get("id"), **call.get("function", {})}
        with suppress(LookupError, ValueError):  # Arguments that are not JSON stay text.
            part["arguments"] = parse_arguments(call)
        parts.append(part)
    return {"role": message.get("role"), "parts": parts}
