"""What a tracer has gathered and masked in a moment, and the one transaction that stores it."""

import time
from collections.abc import Sequence

from msgspec import Struct, field

from evalship.core.jsontext import encode
from evalship.core.outcomes import UNANSWERED, Outcome, first
from evalship.core.reply import Verdict
from evalship.core.steps import new_id
from evalship.tracing import marks, reply_ids, trees
from evalship.tracing.engine import AMONG, Connection, TraceStore, json_list
from evalship.tracing.identity import apply_key
from evalship.tracing.store import Stored, annotate, save_state, writing

_REMEMBERED_SECONDS = 30 * 86400  # How long a batch may wait on disk and still not count twice.


class Judged(Struct):
    id: str
    verdicts: list[Verdict]
    text: str | None
    sample: tuple[float, ...]  # The weight, judge_cost and judge_unpriced of those verdicts.


class Batch(Struct):
    suite: str = ""
    stored: list[Stored] = []
    judged: list[Judged] = []
    cancelled: list[str] = []  # The ids of good replies that never reached their callers.
    reply_ids: list[tuple[str, str]] = []  # A request's id, and its provider's id of the reply.
    rejected: list[bytes] = []  # The cache's receipts for replies that must not be served again.
    spooled: set[str] = set()  # The trace ids of steps that went to the spool instead.
    dropped: int | None = None  # 0 records an outage in which nothing was lost.
    id: str = field(default_factory=lambda: new_id(time.time()))
    made: float = field(default_factory=time.time)
    state: dict[str, str] = {}  # New values in the table `state`, by name.

    def __bool__(self) -> bool:
        lists = self.stored, self.judged, self.cancelled, self.reply_ids, self.rejected, self.state
        return any(lists) or self.dropped is not None


def write(store: TraceStore, batches: Sequence[Batch], settled: Sequence[str] = ()) -> set[str]:
    """Store each batch, unless it is there already. Returns the trace ids that they touch.

    A commit over a network may succeed and still raise, so a shared store notes each batch's id.
    It forgets the `settled` ones, which will never be sent again.
    """
    traces = {row.trace for batch in batches for row, _ in batch.stored}
    is_lone = traces <= {""} and not any(batch.judged or batch.cancelled for batch in batches)
    traces.update(*(batch.spooled for batch in batches))
    batches = list(filter(None, batches))
    with writing(store, lone=is_lone) as db:
        if not batches:  # It shows that the store takes writes.
            return traces
        if store.is_shared:
            batches = _unwritten(db, batches, settled)
        stored = [one for batch in batches for one in batch.stored]
        apply_key(store, (row for row, _ in stored))
        reply_ids.save(db, [ids for batch in batches for ids in batch.reply_ids])
        reply_ids.find_requests(db, [row for row, _ in stored if row.trace and row.is_model_span])
        trees.insert_traces(db, stored)
        for batch in batches:
            traces.update(_save_verdicts(db, one) for one in batch.judged)
            for request_id in batch.cancelled:
                trees.cancel(db, request_id)
            if batch.dropped is not None:
                drop = (batch.made, batch.suite, batch.dropped)
                db.execute("INSERT INTO drops VALUES (?, ?, ?)", drop)
            for receipt in batch.rejected:
                db.execute("INSERT INTO rejections VALUES (?, ?)", (new_id(time.time()), receipt))
            save_state(db, batch.suite, batch.state)
    return traces


def _unwritten(db: Connection, batches: Sequence[Batch], settled: Sequence[str]) -> list[Batch]:
    if settled:
        db.execute(f"DELETE FROM batches WHERE id {AMONG}", (json_list(settled),))
    else:  # Once for each writer, whose own last ids will stay behind too.
        oldest = new_id(time.time() - _REMEMBERED_SECONDS)
        db.execute("DELETE FROM batches WHERE id < ?", (oldest,))
        db.execute("DELETE FROM rejections WHERE id < ?", (oldest,))
    rows = ",".join(["(?)"] * len(batches))
    note = f"INSERT INTO batches VALUES {rows} ON CONFLICT DO NOTHING RETURNING id"
    new = {id for (id,) in db.execute(note, [batch.id for batch in batches])}
    return [batch for batch in batches if batch.id in new]


def outcome_of(verdicts: list[Verdict]) -> Outcome:
    # A judge that could not be reached or read says nothing about the reply.
    return first(it.outcome for it in verdicts if not it.passed and it.outcome not in UNANSWERED)


def _save_verdicts(db: Connection, one: Judged) -> str:
    """Returns the trace id, if the request is one step of a trace."""
    if not (found := marks.find(db, one.id)):
        return ""
    outcome = outcome_of(one.verdicts)
    judged = 0 if outcome != "ok" else 1 if all(it.passed for it in one.verdicts) else -1
    text = None if found.trace_id else one.text
    annotate(db, found.id, failed=outcome != "ok", text=text, judges=encode(one.verdicts).decode())
    marks.add_verdict(db, found.id, judged, outcome, *one.sample)
    return found.trace_id or ""
