"""What people say of a reply, added to its trace by any process that shares the store."""

import re
import time
from collections.abc import Callable

from evalship.core.errors import UsageError
from evalship.core.jsontext import encode
from evalship.core.linking import link
from evalship.core.steps import new_id
from evalship.tracing import marks, spool, trees
from evalship.tracing.engine import Connection, TraceStore
from evalship.tracing.policy import TracePolicy
from evalship.tracing.store import annotate, polling, read_detail, writing

_UNDO = b"\0"  # After a receipt, it says that the reply may be cached again.
_ANY_ID = "(?:[0-9a-f]{8}){2,4}"  # Of a span, a request or a trace.


class Flags:
    """`release` stores the text that is held in memory for those traces that have failed."""

    def __init__(
        self, store: TraceStore, policy: TracePolicy, release: Callable[[set[str]], None]
    ) -> None:
        self._store = store
        self._policy = policy
        self._release = release

    def add(self, request_id: str, note: str | None = "", good: bool = False) -> list[bytes]:
        """Mark a trace as a wrong answer, which keeps its text, or else as a good one.

        It takes the id of the trace, or of any call to a model in it. It returns the receipts that
        the cache must act on.
        """
        if not isinstance(good, bool):  # A form's "false" would count as true.
            raise UsageError(f"`good` must be True or False, not {repr(good)[:40]}.")
        found = self._wait_for(request_id)
        note = self._policy.note(str(note or ""))
        held = None if found.trace_id or good else self._policy.held.get(found.id)
        text = self._policy.masker.snapshot(held[0].text) if held and held[0].text else None
        with writing(self._store) as db:
            id = (marks.find(db, request_id) or found).id  # It may have joined a trace meanwhile.
            query = "SELECT flagged, judged, detail FROM traces WHERE id = ?"
            if not (row := db.execute(query, (id,)).fetchone()):
                raise _unknown(request_id)
            flagged, judged, detail = row
            is_reversed = flagged == int(good)  # Then the earlier note no longer applies.
            said = encode(note).decode() if note or is_reversed else None
            annotate(db, id, failed=not good, text=text, note=said)
            receipts = trees.receipts(db, id)
            if good:
                _add_thumbs_up(db, id, judged, detail)
                # A reply that a judge has failed stays out of the cache.
                receipts = [it + _UNDO for it in receipts if is_reversed and judged != 0]
            else:
                marks.add_flag(db, id)
            if self._store.is_shared:
                _tell_replicas(db, receipts)
        self._release({found.trace_id or ""})
        return receipts

    def suite_of(self, request_id: str) -> str:
        """The name of the suite that served a request, whichever tracer recorded it."""
        return self._wait_for(request_id).suite

    def _wait_for(self, request_id: str) -> marks.Found:
        if isinstance(request_id, str) and re.fullmatch(_ANY_ID, request_id):
            for _ in polling():
                spool.drain(self._store)
                with self._store as db:
                    if found := marks.find(db, request_id):
                        return found
        raise _unknown(request_id)


def _unknown(request_id: object) -> UsageError:
    return UsageError(
        f"no trace has the id {str(request_id)[:40]!r}. Pass a reply's `request_id`, "
        "to a process that shares its trace store."
    )


def _add_thumbs_up(db: Connection, id: str, judged: int | None, detail: bytes) -> None:
    """If it was flagged, it gets back the outcome that it would have without the flag."""
    if steps := link(map(trees.as_step, trees.steps_in(db, id))):
        own = trees.deciding_step(steps).outcome
    else:
        attempts = read_detail(detail).attempts
        own = attempts[-1].outcome if attempts else "ok"
    db.execute(
        """UPDATE traces SET flagged = 0, outcome = CASE
            WHEN flagged = 1 AND outcome = 'wrong_answer' THEN ? ELSE outcome END WHERE id = ?""",
        ("judge_failed" if own == "ok" and judged == 0 else own, id),
    )


def _tell_replicas(db: Connection, receipts: list[bytes]) -> None:
    """Only the last word on a reply is kept, since replicas' clocks cannot order them."""
    for receipt in receipts:
        opposite = receipt[:-1] if is_undo(receipt) else receipt + _UNDO
        db.execute("DELETE FROM rejections WHERE receipt = ?", (opposite,))
        db.execute("INSERT INTO rejections VALUES (?, ?)", (new_id(time.time()), receipt))


def is_undo(receipt: bytes) -> bool:
    return len(receipt) % 2 == 1  # A receipt by itself has an even length.
