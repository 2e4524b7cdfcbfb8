"""Mapping the id in a reply's body back to its request, for `/v1/flag`.

A suite's reply carries the request's own id. A reply that passes through keeps its provider's,
which the caller may need there, so that one is saved beside the traces for every worker to find.
"""

import re
import time

import msgspec
from msgspec import Struct

from evalship.core.runtime import Batches
from evalship.core.settings import TraceSettings
from evalship.core.steps import new_id
from evalship.core.store import Store, home, insert_rows

_OWN = re.compile(r"(?:chatcmpl-|resp_|msg_)?([0-9a-f]{24})")
# Request ids sort by time, so inserts are appends. Flags are rare, so reply_id has no index.
_FORMAT_1 = ("CREATE TABLE ids (request_id TEXT PRIMARY KEY, reply_id TEXT) WITHOUT ROWID",)
_LATEST = "SELECT request_id FROM ids WHERE reply_id = ? ORDER BY request_id DESC LIMIT 1"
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

    def _write(self, rows: list[tuple[str, str]]) -> None:
        oldest = new_id(time.time() - self._keep_seconds)
        with self._store as db:
            db.execute("BEGIN IMMEDIATE")
            insert_rows(db, "INSERT OR IGNORE INTO ids", rows)
            db.execute("DELETE FROM ids WHERE request_id < ?", (oldest,))
            db.execute("COMMIT")
