"""One trace for each run or lone request: masked, stored off the request path, and later erased.

A `Tracer` records. It copies the facts (`rows`) and text (`text`, `chunks`) of a request or a step,
masks them (`masker`, by the rules in `redaction`, `digits` and `details`; `identity`) and writes
them (`store`, `pieces`, `spool`, `otlp`). `trees` joins steps into traces, and `open_trace` holds
those of `evalship.step` until then. `retention` erases. To read traces, import `queries`, which an
app that only records never loads.
"""

from evalship.tracing.masker import Masker
from evalship.tracing.open_trace import begin_step
from evalship.tracing.redaction import redact
from evalship.tracing.text import ATTACHMENT, CUT, WITHHELD, Arguments, Text, snapshot
from evalship.tracing.tracer import Tracer, dropped, end_step, strictest

__all__ = [
    "ATTACHMENT",
    "CUT",
    "WITHHELD",
    "Arguments",
    "Masker",
    "Text",
    "Tracer",
    "begin_step",
    "dropped",
    "end_step",
    "redact",
    "snapshot",
    "strictest",
]
