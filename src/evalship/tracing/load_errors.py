"""Suites and candidates that production could not load, kept in the trace store for `failures`."""

import time
from contextlib import suppress

import msgspec
from msgspec import Struct

from evalship.core.jsontext import encode
from evalship.core.secrets import scrub
from evalship.core.store import StoreError
from evalship.tracing.queries import select
from evalship.tracing.store import open_store, read_state, save_state, writing
from evalship.tracing.tracer import Tracer

# Names in the table `state`. That of a reload ends with its gateway's.
_RELOAD, _CANDIDATE = "reload ", "candidate error"
_LONGEST_ERROR = 1_000


class FailedReload(Struct):
    """The last time that a gateway could not read its suites, and went on with the old ones."""

    gateway: str  # Its host and port.
    time: float
    error: str
    fixed: float | None = None  # When it next read them.


class FailedCandidate(Struct):
    suite: str
    time: float  # When a process last served the suite without it.
    error: str  # Empty once it has been loaded.


def record_reload(gateway: str, error: str | None) -> None:
    """Note that a gateway has read its suites, or why it could not. It waits for the store."""
    store, name = open_store(), _RELOAD + gateway
    if error is None and not store.exists():
        return
    with suppress(StoreError), writing(store) as db:
        if error is not None:
            failed = FailedReload(gateway, time.time(), _storable(error))
        elif earlier := read_state(db, name):
            failed = msgspec.json.decode(earlier, type=FailedReload)
            failed.fixed = failed.fixed or time.time()
        else:
            return
        save_state(db, "", {name: encode(failed).decode()})


def record_candidate(tracer: Tracer, error: str) -> None:
    """Note why a suite's candidate cannot be loaded, or with "" that it has been."""
    failed = FailedCandidate(tracer.suite, time.time(), _storable(error))
    tracer.set_state(_CANDIDATE, encode(failed).decode())


def _storable(error: str) -> str:
    return scrub(error)[:_LONGEST_ERROR].encode(errors="replace").decode()


def failed_reloads(since: float, until: float) -> list[FailedReload]:
    """Those of a period, the latest first."""
    rows = select("SELECT value FROM state WHERE suite = '' AND name LIKE ?", [f"{_RELOAD}%"])
    found = (msgspec.json.decode(value, type=FailedReload) for (value,) in rows)
    return sorted((it for it in found if since <= it.time <= until), key=lambda it: -it.time)


def failed_candidates(since: float, until: float, suite: str | None) -> list[FailedCandidate]:
    rows = select("SELECT value FROM state WHERE name = ? ORDER BY suite", [_CANDIDATE])
    found = (msgspec.json.decode(value, type=FailedCandidate) for (value,) in rows)
    failed = (it for it in found if it.error and suite in (None, it.suite))
    return [it for it in failed if since <= it.time <= until]
