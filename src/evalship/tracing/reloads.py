"""Gateways' failed reloads, kept in the trace store so that `failures` can report them."""

import time
from contextlib import suppress

import msgspec
from msgspec import Struct

from evalship.core.jsontext import encode
from evalship.core.secrets import scrub
from evalship.core.store import StoreError
from evalship.tracing.queries import select
from evalship.tracing.store import open_store, writing

_PREFIX = "reload "  # Of a name in the table `state`. The rest is the gateway's.
_LONGEST_ERROR = 1_000


class FailedReload(Struct):
    """The last time that a gateway could not read its suites, and went on with the old ones."""

    gateway: str  # Its host and port.
    time: float
    error: str
    fixed: float | None = None  # When it next read them.


def record_reload(gateway: str, error: str | None) -> None:
    """Note that a gateway has read its suites, or why it could not. It waits for the store."""
    store, name = open_store(), _PREFIX + gateway
    if error is None and not store.exists():
        return
    with suppress(StoreError), writing(store) as db:
        query = "SELECT value FROM state WHERE suite = '' AND name = ?"
        if error is not None:
            text = scrub(error)[:_LONGEST_ERROR].encode(errors="replace").decode()
            failed = FailedReload(gateway, time.time(), text)
        elif row := db.execute(query, [name]).fetchone():
            failed = msgspec.json.decode(row[0], type=FailedReload)
            failed.fixed = failed.fixed or time.time()
        else:
            return
        db.execute(
            """INSERT INTO state VALUES ('', ?, ?)
            ON CONFLICT (suite, name) DO UPDATE SET value = excluded.value""",
            [name, encode(failed).decode()],
        )


def failed_reloads(since: float, until: float) -> list[FailedReload]:
    """Those of a period, the latest first."""
    rows = select("SELECT value FROM state WHERE suite = '' AND name LIKE ?", [f"{_PREFIX}%"])
    found = (msgspec.json.decode(value, type=FailedReload) for (value,) in rows)
    return sorted((it for it in found if since <= it.time <= until), key=lambda it: -it.time)
