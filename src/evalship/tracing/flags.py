"""What people say of a reply, added to its trace by any process that shares the store."""

import re
import time
from collections.abc import Callable

from evalship.core.errors import UsageError
from evalship.core.jsontext import encode
from evalship.core.runtime import flush_all
from evalship.tracing import spool, trees
from evalship.tracing.policy import TracePolicy
from evalship.tracing.store import TraceStore, annotate, writing

_SIBLING_SECONDS = 2.0  # How long another process may take to write a trace that it has queued.
_ANY_ID = "(?:[0-9a-f]{8}){2,4}"  # Of a span, a request or a trace.


class Flags:
    """`release` stores the text that is held in memory for those traces that have failed."""

    def __init__(
        self, store: TraceStore, policy: TracePolicy, release: Callable[[set[str]], None]
    ) -> None:
        self._store = store
        self._policy = policy
        self._release = release

    def add(self, request_id: str, note: str | None = "") -> list[bytes]:
        """Mark a trace as a wrong answer, which keeps its text. Returns its cache receipts.

        It takes the id of the trace, or of any call to a model in it.
        """
        found = self._wait_for(request_id)
        note = self._policy.note(str(note or ""))
        held = None if found.trace_id else self._policy.held.get(found.id)
        text = self._policy.masker.snapshot(held[0].text) if held and held[0].text else None
        with writing(self._store) as db:
            id = (trees.find(db, request_id) or found).id  # It may have joined a trace meanwhile.
            annotate(db, id, failed=True, text=text, note=encode(note).decode() if note else None)
            trees.add_flag(db, id)
            receipts = trees.receipts(db, id)
        self._release({found.trace_id or ""})
        return receipts

    def suite_of(self, request_id: str) -> str:
        """The name of the suite that served a request, whichever tracer recorded it."""
        return self._wait_for(request_id).suite

    def _wait_for(self, request_id: str) -> trees.Found:
        flush_all("traces")
        deadline = time.monotonic() + _SIBLING_SECONDS
        while isinstance(request_id, str) and re.fullmatch(_ANY_ID, request_id):
            spool.drain(self._store)
            with self._store as db:
                if found := trees.find(db, request_id):
                    return found
            if time.monotonic() > deadline:
                break
            time.sleep(0.05)
        raise UsageError(
            f"no trace has the id {str(request_id)[:40]!r}. Pass a reply's `request_id`, "
            "on the machine that served it."
        )
