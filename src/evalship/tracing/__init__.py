"""One trace for each request: masked, stored off the request path, and queried later."""

from evalship.tracing.redaction import redact
from evalship.tracing.tracer import Tracer, dropped

__all__ = ["Tracer", "dropped", "redact"]
