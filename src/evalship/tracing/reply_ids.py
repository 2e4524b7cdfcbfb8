"""Mapping the id in a reply's body back to its request, for flags and for spans.

A suite's reply carries the request's own id. A reply that passes through the gateway keeps its
provider's, which the caller may need there, so that one is saved with the traces.
"""

import re
import time
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Sequence

from evalship.core.settings import TraceSettings
from evalship.core.steps import new_id
from evalship.tracing.engine import AMONG, Connection, TraceStore, json_list
from evalship.tracing.store import TraceRow, polling

_OWN = re.compile(r"(?:chatcmpl-|resp_|msg_)?([0-9a-f]{24})")
# Some providers' ids are short enough to repeat, so another key's requests come last.
_LATEST = """SELECT request_id FROM reply_ids LEFT JOIN traces ON id = request_id WHERE reply_id = ?
    ORDER BY CASE WHEN "key" != ? THEN 1 ELSE 0 END, request_id DESC LIMIT 1"""
_BETWEEN = f"""SELECT reply_id, request_id FROM reply_ids WHERE request_id BETWEEN ? AND ?
    AND reply_id {AMONG} ORDER BY request_id"""
_EXPIRE = """DELETE FROM reply_ids WHERE request_id IN
    (SELECT request_id FROM reply_ids WHERE request_id < ? ORDER BY request_id LIMIT ?)"""
_KEEP_SECONDS = TraceSettings().keep * 86400
_LONGEST_REQUEST_SECONDS = 600
_CLOCK_SKEW_SECONDS = 2.0  # Between an app and the gateway.
_LONGEST = 500


def is_storable(id: str) -> bool:
    return len(id) <= _LONGEST and id.isprintable()


def without_prefix(id: str) -> str:
    """The request's id in that of a suite's reply. Any other id is returned as it is."""
    return own[1] if (own := _OWN.fullmatch(id)) else id


def save(db: Connection, ids: Sequence[tuple[str, str]]) -> None:
    """Those whose traces are gone go too, or they would fill a file that has a size limit."""
    if not ids:
        return
    [oldest] = db.execute("SELECT started FROM traces ORDER BY id LIMIT 1").fetchone() or [0]
    since = max(time.time() - _KEEP_SECONDS, oldest - _LONGEST_REQUEST_SECONDS)
    db.execute(_EXPIRE, (new_id(since), 1000 + len(ids)))
    db.insert("reply_ids", "request_id, reply_id", ids, "ON CONFLICT DO NOTHING")


def request_id(store: TraceStore, id: str, key: str | None) -> str:
    """The latest request that an id from a header or a body stands for, or else the id."""
    own = _OWN.fullmatch(id)
    if (own and own[1] == id) or not is_storable(id):
        return id
    for _ in polling():
        # The provider may be another gateway, whose ids look like this one's.
        with store as db:
            if found := db.execute(_LATEST, (id, key)).fetchone():
                return str(found[0])
        if own:
            return own[1]
    return id


def find_requests(db: Connection, spans: list[TraceRow]) -> None:
    """Set `request` on each model span that was a call to a gateway of this store."""
    calls = [span for span in spans if span.call_id and is_storable(span.call_id)]
    if not calls:
        return
    calls.sort(key=lambda call: call.started)
    first = new_id(max(calls[0].started - _CLOCK_SKEW_SECONDS, 0))
    last = new_id(max(call.ended for call in calls) + _CLOCK_SKEW_SECONDS)
    wanted = json_list([str(call.call_id) for call in calls])
    requests = defaultdict[str | None, list[str]](list)
    for reply_id, request in db.execute(_BETWEEN, (first, last, wanted)):
        requests[reply_id].append(request)
    for call in calls:
        # Cached replies share an id, so take the first request that began during the span.
        if ids := requests[call.call_id]:
            at = bisect_left(ids, new_id(call.started - 0.001))
            call.request = ids.pop(min(at, len(ids) - 1))
        # A provider's id may look like ours, but would not begin with the time of the call.
        elif (own := _OWN.fullmatch(call.call_id or "")) and (
            new_id(call.started - 3600) < own[1] < new_id(call.ended + 3600)
        ):
            call.request = own[1]
