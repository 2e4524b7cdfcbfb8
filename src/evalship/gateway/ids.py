"""Mapping the id in a reply's body back to its request, for `/v1/flag` and for spans.

A suite's reply carries the request's own id. A reply that passes through keeps its provider's,
which the caller may need there, so that one is saved beside the traces for every worker to find.
"""

import re
import time
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable

import msgspec
from msgspec import Struct

from evalship.core.runtime import Batches
from evalship.core.settings import TraceSettings
from evalship.core.steps import Step, new_id
from evalship.core.store import Store, home, insert_rows

_OWN = re.compile(r"(?:chatcmpl-|resp_|msg_)?([0-9a-f]{24})")
# Request ids sort by time, so inserts are appends. Flags are rare, so reply_id has no index.
_FORMAT_1 = ("CREATE TABLE ids (request_id TEXT PRIMARY KEY, reply_id TEXT) WITHOUT ROWID",)
_LATEST = "SELECT request_id FROM ids WHERE reply_id = ? ORDER BY request_id DESC LIMIT 1"
_BETWEEN = """SELECT reply_id, request_id FROM ids WHERE request_id BETWEEN ? AND ?
    AND reply_id IN (SELECT value FROM json_each(?)) ORDER BY request_id"""
_CLOCK_SKEW_SECONDS = 2.0  # Between an app and the gateway.
_OTHER_WORKER_SECONDS = 2.0  # How long another worker may take to write an id that it has queued.
_ROW_BYTES = 200


class _WithId(Struct):
    id: str = ""
    # The first event of a Messages or Responses stream has the reply inside it.
    message: "_WithId | None" = None
    response: "_WithId | None" = None


_decode = msgspec.json.Decoder(_WithId).decode


def id_in(raw: bytes) -> str:
    """The reply's id in a provider's body or event, or "" if it has none."""
    try:
        named = _decode(raw[raw.find(b"{") :])
    except (ValueError, RecursionError):
        return ""
    return (named.message or named.response or named).id


def with_id(raw: bytes, old: str, new: str) -> bytes:
    """A provider's body or event with another id, and every other byte as it was."""
    field = b'"id":"%b"' if b'"id":"' in raw else b'"id": "%b"'
    return raw.replace(field % old.encode(), field % new.encode(), 1)


class ProviderIds:
    """The providers' ids of the replies that passed through, kept for as long as their traces."""

    def __init__(self) -> None:
        self._store = Store(home() / "reply-ids.db", [_FORMAT_1], remedy="Delete it.")
        self._batches = Batches("reply ids", self._write)
        self._keep_seconds = TraceSettings().keep * 86400

    def add(self, request_id: str, reply_id: str) -> None:
        self._batches.add((request_id, reply_id), _ROW_BYTES + len(reply_id))

    def request_id(self, id: str) -> str:
        """The latest request that an id from a header or a body stands for, or else the id."""
        own = _OWN.fullmatch(id)
        if own and own[1] == id:
            return id
        self._batches.flush()
        deadline = time.monotonic() + _OTHER_WORKER_SECONDS
        while True:
            # The provider may be another gateway, whose ids look like this one's.
            with self._store as db:
                if row := db.execute(_LATEST, (id,)).fetchone():
                    return str(row[0])
            if own or time.monotonic() > deadline:
                return own[1] if own else id
            time.sleep(0.2)

    def requests_of(self, steps: Iterable[Step]) -> dict[str, str]:
        """For each model span that was a call to this gateway, its id and the request's."""
        calls = [step for step in steps if step.kind == "model" and step.is_span and step.call_id]
        if not calls:
            return {}
        self._batches.flush()
        first = new_id(max(min(call.started for call in calls) - _CLOCK_SKEW_SECONDS, 0))
        last = new_id(max(call.ended for call in calls) + _CLOCK_SKEW_SECONDS)
        wanted = msgspec.json.encode([call.call_id for call in calls]).decode()
        requests = defaultdict[str | None, list[str]](list)
        with self._store as db:
            for reply_id, request_id in db.execute(_BETWEEN, (first, last, wanted)):
                requests[reply_id].append(request_id)
        found = {}
        for call in sorted(calls, key=lambda call: call.started):
            # Cached replies share an id, so take the first request that began during the span.
            ids = requests[call.call_id]
            if ids:
                at = bisect_left(ids, new_id(call.started - 0.001))
                found[call.id] = ids.pop(min(at, len(ids) - 1))
            # A provider's id may look like ours, but would not begin with the time of the call.
            elif (own := _OWN.fullmatch(call.call_id or "")) and (
                new_id(call.started - 3600) < own[1] < new_id(call.ended + 3600)
            ):
                found[call.id] = own[1]
        return found

    def _write(self, rows: list[tuple[str, str]]) -> None:
        oldest = new_id(time.time() - self._keep_seconds)
        with self._store as db:
            db.execute("BEGIN IMMEDIATE")
            insert_rows(db, "INSERT OR IGNORE INTO ids", rows)
            db.execute("DELETE FROM ids WHERE request_id < ?", (oldest,))
            db.execute("COMMIT")
