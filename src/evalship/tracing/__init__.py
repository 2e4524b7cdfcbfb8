"""One trace for each request: masked, stored off the request path, and queried later.

Writing: the `tracer` copies a request's `text`, the `masker` applies `redaction` (numbers are in
`digits`), and it goes to the `store`, under `retention`, and to `otlp`. A child process
saves it in the `spool` first.
Reading: `queries` finds traces, and `summary` adds them up.
"""

from evalship.tracing.redaction import redact
from evalship.tracing.tracer import Tracer, dropped

__all__ = ["Tracer", "dropped", "redact"]
