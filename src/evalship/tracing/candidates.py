"""Candidates that could not be loaded, kept in the trace store for `failures`."""

import time

import msgspec
from msgspec import Struct

from evalship.core.jsontext import encode
from evalship.core.secrets import scrub
from evalship.tracing.queries import select
from evalship.tracing.tracer import Tracer

_NAME = "candidate error"  # In the table `state`.
_LONGEST_ERROR = 1_000


class FailedCandidate(Struct):
    suite: str
    time: float  # When a process last served the suite without it.
    error: str  # Empty once it has been loaded.


def record_candidate(tracer: Tracer, error: str) -> None:
    """Note why a suite's candidate cannot be loaded, or with "" that it has been."""
    text = scrub(error)[:_LONGEST_ERROR].encode(errors="replace").decode()
    tracer.set_state(_NAME, encode(FailedCandidate(tracer.suite, time.time(), text)).decode())


def failed_candidates(since: float, until: float, suite: str | None) -> list[FailedCandidate]:
    rows = select("SELECT value FROM state WHERE name = ? ORDER BY suite", [_NAME])
    found = (msgspec.json.decode(value, type=FailedCandidate) for (value,) in rows)
    failed = (it for it in found if it.error and suite in (None, it.suite))
    return [it for it in failed if since <= it.time <= until]
