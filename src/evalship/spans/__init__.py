"""Reading OpenTelemetry spans as steps.

`decoding` takes spans out of an OTLP body or from the SDK, `dialects` knows what each emitter
calls its attributes, `messages` turns their many shapes of message into Chat JSON, and `costs`
reads their tokens. Sending spans is in tracing/otlp.py.
"""

from evalship.spans.decoding import MAX_BODY_BYTES, BodyRefused, read_body, read_span
from evalship.spans.dialects import Span

__all__ = ["MAX_BODY_BYTES", "BodyRefused", "Span", "read_body", "read_span"]
