"""One trace for each run or lone request: masked, stored off the request path, and later erased.

A `Tracer` records. It copies the facts (`rows`) and text (`text`, `chunks`) of a request or a step.
Its `policy` masks them (`identity`, and `masker` by the rules in `redaction`, `digits` and
`details`), and it writes them in a `batch`, to a shared store through the `outbox`
(`store`, `pieces`, `spool`, `otlp`). `registry` knows all the tracers of a process, and `joined`
makes one from several. `trees` joins steps into traces, and `open_trace` holds those of
`evalship.step` until then. `marks` adds `flags` and verdicts to a stored trace, and `retention`
erases it. To read a `trace` or `search` for one, import `queries`, which an app that only records
never loads.
"""

from evalship.tracing.chunks import chunk_mark, chunk_marks
from evalship.tracing.joined import strictest
from evalship.tracing.masker import Masker
from evalship.tracing.open_trace import begin_step
from evalship.tracing.redaction import redact
from evalship.tracing.registry import dropped, store_is_down, waiting
from evalship.tracing.store import url_in_environment
from evalship.tracing.text import ATTACHMENT, CUT, WITHHELD, Arguments, Text, snapshot
from evalship.tracing.tracer import Tracer, may_export

__all__ = [
    "ATTACHMENT",
    "CUT",
    "WITHHELD",
    "Arguments",
    "Masker",
    "Text",
    "Tracer",
    "begin_step",
    "chunk_mark",
    "chunk_marks",
    "dropped",
    "may_export",
    "redact",
    "snapshot",
    "store_is_down",
    "strictest",
    "url_in_environment",
    "waiting",
]
