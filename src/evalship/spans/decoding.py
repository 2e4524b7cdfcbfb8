"""Taking spans out of an OTLP request, in protobuf or JSON, or from the SDK in this process."""

import base64
import gzip
import io
import re
import zlib
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice
from typing import Annotated, Any

import msgspec
from msgspec import Struct

from evalship.core.errors import EvalshipError, require
from evalship.core.jsontext import Json
from evalship.spans.dialects import RawSpan, Span, interpret

MAX_BODY_BYTES = 32 * 2**20
_MAX_SPANS = 50_000
_MAX_OBJECTS = 1_000_000
_SMALLER = "Send smaller batches, for example with OTEL_BSP_MAX_EXPORT_BATCH_SIZE=64."
_ESCAPES = re.compile(rb"(?i)\\(?:\\|ud[89ab]..\\ud[c-f]..|(ud[89a-f]..))")
_Time = Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)]
_STATUS_CODES: dict[int | str, int] = {"STATUS_CODE_OK": 1, "STATUS_CODE_ERROR": 2}


class BodyRefused(EvalshipError):
    """A request's spans cannot be read. `status` is the HTTP status to answer with."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


def read_body(body: bytes | bytearray, content_type: str = "") -> list[Span]:
    """The spans in an OTLP export request, which may be gzipped."""
    if body.startswith(b"\x1f\x8b"):
        body = _unzip(body)
    if len(body) > MAX_BODY_BYTES:
        raise BodyRefused(413, f"the spans are over {MAX_BODY_BYTES >> 20} MiB. {_SMALLER}")
    # Small objects take 30 times their size once decoded, also those inside an attribute's text.
    if len(body) > _MAX_OBJECTS and body.count(b"{") + body.count(b"[") > _MAX_OBJECTS:
        raise BodyRefused(413, f"the spans hold over {_MAX_OBJECTS:,} JSON objects. {_SMALLER}")
    is_json = "json" in content_type.lower() or body.startswith(b"{")
    try:
        found = _from_json(body) if is_json else _from_protobuf(body)
        spans = list(map(interpret, islice(found, _MAX_SPANS + 1)))
    except (ValueError, RecursionError) as error:
        form = "JSON" if is_json else "protobuf"
        raise BodyRefused(400, f"the body is not an OTLP request in {form}: {error}") from None
    if len(spans) > _MAX_SPANS:
        raise BodyRefused(413, f"the request has over {_MAX_SPANS:,} spans. {_SMALLER}")
    return spans


def read_span(span: Any) -> Span:
    """A span that has ended in this process, given as the SDK's `ReadableSpan`."""
    return interpret(
        RawSpan(
            f"{span.context.trace_id:032x}",
            f"{span.context.span_id:016x}",
            f"{span.parent.span_id:016x}" if span.parent else None,
            span.name,
            span.start_time or 0,
            span.end_time or 0,
            _from_sdk(span.attributes),
            [(event.name, _from_sdk(event.attributes)) for event in span.events],
            span.status.status_code.value,
            span.status.description or "",
            span.resource.attributes.get("service.name"),
        )
    )


def _from_sdk(attributes: Any) -> Json:
    return {k: list(v) if type(v) is tuple else v for k, v in (attributes or {}).items()}


def _unzip(body: bytes | bytearray) -> bytes:
    try:
        return gzip.GzipFile(fileobj=io.BytesIO(body)).read(MAX_BODY_BYTES + 1)
    except (OSError, EOFError, zlib.error) as error:
        raise BodyRefused(400, f"the body is not valid gzip: {error}") from None


def _from_protobuf(body: bytes | bytearray) -> Iterator[RawSpan]:
    # An export request has the same fields as TracesData, whose module does not need gRPC's.
    traces = require("opentelemetry.proto.trace.v1.trace_pb2", "otel")
    from google.protobuf.message import DecodeError

    with suppress(DecodeError):
        request = traces.TracesData.FromString(body)
        if request.resource_spans or not body:  # Other bytes may pass for unknown fields.
            return _spans_in(request)
    raise ValueError("it cannot be parsed. Send JSON as application/json.")


def _from_json(body: bytes | bytearray) -> Iterator[RawSpan]:
    if b"\\ud" in body:  # JavaScript may cut a text in the middle of an emoji.
        body = _ESCAPES.sub(lambda escape: b"?" if escape[1] else escape[0], body)
    request = msgspec.json.decode(body, type=_JsonRequest, strict=False)
    if not request.resource_spans and msgspec.json.decode(body).keys() - {"resourceSpans"}:
        raise ValueError('it has no "resourceSpans".')
    return _spans_in(request)


def _spans_in(request: Any) -> Iterator[RawSpan]:
    for source in request.resource_spans:
        service = _attributes(source.resource.attributes).get("service.name")
        for scope in source.scope_spans:
            for span in scope.spans:
                trace, id = _hex(span.trace_id, 16), _hex(span.span_id, 8)
                if not (trace and id):
                    raise ValueError("a span has no trace id or no span id.")
                status = span.status or _JsonStatus()
                yield RawSpan(
                    trace,
                    id,
                    _hex(span.parent_span_id, 8),
                    span.name,
                    span.start_time_unix_nano,
                    span.end_time_unix_nano,
                    _attributes(span.attributes),
                    [(event.name, _attributes(event.attributes)) for event in span.events],
                    _STATUS_CODES.get(status.code, status.code),
                    status.message,
                    service,
                )


def _hex(id: bytes | str | None, size: int) -> str | None:
    """An id in hex, or None if it is empty or all zeros."""
    if isinstance(id, str):  # OTLP asks for hex, but protobuf's own JSON writer gives base64.
        id = base64.b64decode(id) if id.endswith("=") else bytes.fromhex(id)
    if id and len(id) != size:
        raise ValueError(f"an id has {len(id)} bytes where it should have {size}.")
    return id.hex() if id and any(id) else None


def _attributes(pairs: Iterable[Any]) -> Json:
    # Most values are text, and asking for it first saves a call.
    return {pair.key: pair.value.string_value or _value(pair.value) for pair in pairs}


def _value(value: Any) -> Any:
    match kind := value.WhichOneof("value"):
        case "array_value":
            return [_value(item) for item in value.array_value.values]
        case "kvlist_value":
            return _attributes(value.kvlist_value.values)
        case None | "bytes_value":
            return None
    return getattr(value, kind)


# OTLP's JSON, under protobuf's field names so that the code above reads both. Protobuf's own JSON
# parser cannot be used: it takes the hex ids for base64, and it is many times slower.


class _JsonRecord(Struct, rename="camel", frozen=True, gc=False):
    pass


class _JsonValue(_JsonRecord, frozen=True):
    string_value: str | None = None
    int_value: int | None = None
    double_value: float | None = None
    bool_value: bool | None = None
    array_value: "_JsonArray | None" = None
    kvlist_value: "_JsonMap | None" = None

    def WhichOneof(self, _: str) -> str | None:
        return next((n for n in self.__struct_fields__ if getattr(self, n) is not None), None)


class _JsonPair(_JsonRecord, frozen=True):
    key: str = ""
    value: _JsonValue = _JsonValue()


class _JsonArray(_JsonRecord, frozen=True):
    values: tuple[_JsonValue, ...] = ()


class _JsonMap(_JsonRecord, frozen=True):
    values: tuple[_JsonPair, ...] = ()


class _JsonEntity(_JsonRecord, frozen=True):
    """An event or a resource."""

    name: str = ""
    attributes: tuple[_JsonPair, ...] = ()


class _JsonStatus(_JsonRecord, frozen=True):
    code: int | str = 0
    message: str = ""


class _JsonSpan(_JsonEntity, frozen=True):
    trace_id: str = ""
    span_id: str = ""
    parent_span_id: str | None = None
    start_time_unix_nano: _Time = 0
    end_time_unix_nano: _Time = 0
    events: tuple[_JsonEntity, ...] = ()
    status: _JsonStatus | None = None


_SPAN = msgspec.json.Decoder(_JsonSpan, strict=False)


class _JsonScope(_JsonRecord, frozen=True):
    # Each is decoded as it is read, since all at once they would take twice the body's size.
    undecoded: tuple[msgspec.Raw, ...] = msgspec.field(default=(), name="spans")

    @property
    def spans(self) -> Iterator[_JsonSpan]:
        return map(_SPAN.decode, self.undecoded)


class _JsonSource(_JsonRecord, frozen=True):
    resource: _JsonEntity = _JsonEntity()
    scope_spans: tuple[_JsonScope, ...] = ()


class _JsonRequest(_JsonRecord, frozen=True):
    resource_spans: tuple[_JsonSource, ...] = ()
