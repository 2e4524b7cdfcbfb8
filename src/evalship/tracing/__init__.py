"""One trace for each request: masked, stored off the request path, and found by `queries`."""

from evalship.tracing.masker import Masker
from evalship.tracing.redaction import redact
from evalship.tracing.text import ATTACHMENT, CUT, WITHHELD, Text, snapshot
from evalship.tracing.tracer import Tracer, dropped

__all__ = [
    "ATTACHMENT",
    "CUT",
    "WITHHELD",
    "Masker",
    "Text",
    "Tracer",
    "dropped",
    "redact",
    "snapshot",
]
