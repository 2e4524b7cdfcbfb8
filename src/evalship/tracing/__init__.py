"""One trace for each request: masked, stored off the request path, and erased when it expires.

A `Tracer` records. It copies a request's text (`text`), masks it (`masker`, by the rules in
`redaction`, `digits` and `details`) and writes it (`store`, `pieces`, `spool`, `otlp`). `retention`
erases. To read traces, import `queries`, which an app that only records never loads.
"""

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
