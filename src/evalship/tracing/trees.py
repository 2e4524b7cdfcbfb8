"""Storing traces that have several steps, which may come late, twice, or from other processes.

Each step is a row of `steps`. Whenever a trace gets new steps, its one row in `traces` is worked
out again from all of them, so the order in which they come does not matter.
"""

import time
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from contextlib import suppress
from itertools import chain
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from evalship.core.jsontext import encode
from evalship.core.linking import link
from evalship.core.reply import total_cost
from evalship.core.steps import Step, new_id
from evalship.tracing.chunks import ChunkFingerprint, SearchTooLong, without_chunks
from evalship.tracing.engine import AMONG, Connection, json_list
from evalship.tracing.marks import add_flag, add_verdict, find, keep_texts
from evalship.tracing.store import (
    COLUMNS,
    NO_DETAIL,
    Stored,
    TraceRow,
    annotate,
    column_values,
    insert_lone,
    insert_texts,
    read_detail,
    read_text,
    rewrite_text,
    row_of,
)
from evalship.tracing.text import CUT, blank
from evalship.tracing.twins import LoneRequests

MOST_STEPS = 1_000
_MOST_SHARING = 100  # Of the traces that share a trace id, only this many take further steps.
_MOST_CHARACTERS = 64_000_000  # Of all a trace's texts, before their shared pieces are taken out.
_ROWS = msgspec.json.Decoder(list[TraceRow])

_SUMMARY = f"{COLUMNS}, kind, trace_id, tools"
_RENEWED = [it for it in _SUMMARY.replace(",", "").split() if it not in ("id", "outcome", "shelf")]
# A flag or a judge's verdict still counts when more steps come.
_RENEW_SUMMARY = f"""ON CONFLICT (id) DO UPDATE SET
    {", ".join(f"{name} = excluded.{name}" for name in _RENEWED)},
    outcome = CASE WHEN excluded.outcome != 'ok' THEN excluded.outcome
        WHEN traces.flagged = 1 THEN 'wrong_answer'
        WHEN traces.judged = 0 THEN 'judge_failed' ELSE 'ok' END"""
_RENEW_STEP = "ON CONFLICT (trace, id) DO UPDATE SET shelf = excluded.shelf, facts = excluded.facts"


def insert_traces(db: Connection, stored: Sequence[Stored]) -> None:
    """Store lone requests and steps, each with its masked text. A repeat changes nothing."""
    insert_lone(db, [one for one in stored if not one[0].trace])  # First: a span may stand for one.
    if steps := [one for one in stored if one[0].trace]:
        insert_lone(db, _insert_steps(db, steps))


class _Feedback(NamedTuple):
    """What people and judges had said of a lone request, before it joined a trace."""

    flagged: int | None
    note: str | None
    judges: str | None
    judged: int | None
    sample: list[float]


class _Tree:
    """One trace: the steps that are stored, and those that are about to be."""

    def __init__(self, id: str, first: TraceRow) -> None:
        self.id, self.first, self.user = id, first, first.user
        self.rows: dict[str, TraceRow] = {}
        self.new: dict[str, str | None] = {}  # The text of each new step.
        self.size = 0
        self.adopted: list[TraceRow] = []
        self.feedback: list[_Feedback] = []

    def put(self, row: TraceRow) -> None:
        row.stored_in, self.rows[row.id] = self.id, row
        self.user = self.user or row.user
        self.size += row.size

    def add(self, row: TraceRow, text: str | None) -> bool:
        """False if the trace has no room for the step. There is always room for a root."""
        if old := self.rows.get(row.id):
            # Our own record of a request beats its span, and text that was held back may follow.
            if (row.is_request, bool(text)) <= (old.is_request, bool(old.size)):
                return True
            row = row if row.is_request else replace(row, cost=old.cost)
        elif len(self.rows) >= MOST_STEPS + (row.parent is None):
            return False
        if text and self.size > _MOST_CHARACTERS and row.parent is not None:
            text = blank(CUT).decode()
        self.new[row.id] = text
        self.put(replace(row, size=len(text or "")))
        return True


def _insert_steps(db: Connection, steps: list[Stored]) -> list[Stored]:
    """Returns the requests that found their trace full, to be stored as traces of their own."""
    trees = _stored_trees(db, {row.trace for row, _ in steps})
    lone, surplus = LoneRequests(db, steps), []
    for row, text in steps:
        tree = _tree_for(row, trees[row.trace])
        if row.is_model_span and row.id not in tree.rows:
            if not row.request:
                if twin := lone.take(row, text):
                    _adopt(db, tree, replace(row, request=twin))
            elif row.request not in tree.rows and not _adopt(db, tree, row):
                row = replace(row, cost=0.0)
        if not tree.add(row, text) and row.is_request:
            surplus.append((row, text))
    if changed := [tree for tree in chain.from_iterable(trees.values()) if tree.new]:
        _save(db, changed)
    return surplus


def _adopt(db: Connection, tree: _Tree, span: TraceRow) -> bool:
    """Move the lone request that a span stands for into the span's trace."""
    query = f"""SELECT {COLUMNS}, flagged, judged, weight, judge_cost, judge_unpriced
        FROM traces WHERE id = ? AND trace_id IS NULL"""
    if not (found := db.execute(query, (span.request,)).fetchone()):
        return False
    row = replace(row_of(found), parent=span.id, trace=span.trace, is_request=True)
    is_other = row.key != span.key or (row.user and tree.user and row.user != tree.user)
    if is_other or row.source != span.source or len(tree.rows) >= MOST_STEPS - 1:
        return False
    text, note, judges = read_text(db, row.partition, row.id)
    flagged, judged, *sample = found[-5:]
    attempts = read_detail(row.detail).attempts
    if attempts:
        row.outcome = attempts[-1].outcome if flagged or judged == 0 else row.outcome
        row.usage = attempts[-1].usage
    tree.add(row, text)
    if flagged is not None or judges:
        tree.feedback.append(_Feedback(flagged, note, judges, judged, sample))
    tree.adopted.append(row)
    db.execute("DELETE FROM traces WHERE id = ?", (row.id,))
    return True


def _stored_trees(db: Connection, traces: Collection[str]) -> defaultdict[str, list[_Tree]]:
    chosen = f"""IN (SELECT id FROM (
        SELECT id, row_number() OVER (PARTITION BY trace_id ORDER BY id DESC) AS place
        FROM traces WHERE trace_id {AMONG}) AS it WHERE place <= {_MOST_SHARING})"""
    return _trees(_steps(db, chosen, json_list(traces)))


def _trees(steps: list[TraceRow]) -> defaultdict[str, list[_Tree]]:
    """By trace id, oldest first."""
    trees: defaultdict[str, list[_Tree]] = defaultdict(list)
    by_id: dict[str, _Tree] = {}
    for row in steps:
        if row.stored_in not in by_id:
            by_id[row.stored_in] = _Tree(row.stored_in, row)
            trees[row.trace].append(by_id[row.stored_in])
        by_id[row.stored_in].put(row)
    return trees


def _tree_for(row: TraceRow, trees: list[_Tree]) -> _Tree:
    """Callers choose their own trace ids, so one id never joins two keys or two users."""
    if row.is_ours:
        trees += [] if trees else [_Tree(row.trace, row)]
        return trees[0]
    latest = trees[-_MOST_SHARING:]
    near = [it for it in latest if (it.first.key, it.first.source) == (row.key, row.source)]
    for id in () if row.user or len(near) < 2 else (row.id, row.parent):
        if holder := next((it for it in near if id in it.rows), None):
            return holder
    if same := next((it for it in near if it.user == row.user), None):
        return same
    # Often only some spans of a run say whose it is.
    if len(near) == 1 and not (near[0].user and row.user):
        return near[0]
    trees.append(_Tree(row.id if row.is_request else new_id(min(row.started, time.time())), row))
    return trees[-1]


def _save(db: Connection, trees: list[_Tree]) -> None:
    summaries, rows, texts = [], [], []
    for tree in trees:
        summary, *more = _summary(tree)
        summaries.append((*column_values(summary), *more))
        _remove_chunks(db, tree)
        for id, text in tree.new.items():
            row = tree.rows[id]
            shelf = row.partition if summary.outcome == "ok" else row.expires
            rows.append((tree.id, id, row.kind, shelf, row.expires, encode(row).decode()))
            texts.append((f"{tree.id}/{id}", text, shelf, row.expires))
    db.insert("traces", _SUMMARY, summaries, _RENEW_SUMMARY)
    db.insert("steps", "trace, id, kind, shelf, expires, facts", rows, _RENEW_STEP)
    insert_texts(db, texts)
    for tree in trees:
        for flagged, note, judges, judged, sample in tree.feedback:
            annotate(db, tree.id, failed=bool(flagged) or judged == 0, note=note, judges=judges)
            if judged is not None:
                add_verdict(db, tree.id, judged, "ok" if judged else "judge_failed", *sample)
            if flagged:
                add_flag(db, tree.id)
            elif flagged == 0:
                query = "UPDATE traces SET flagged = coalesce(flagged, 0) WHERE id = ?"
                db.execute(query, (tree.id,))
    keep_texts(db, [tree.id for tree in trees])


def _summary(tree: _Tree) -> tuple[TraceRow, str | None, str, str | None]:
    """A trace's row, and its `kind`, `trace_id` and `tools`."""
    steps = link(map(as_step, tree.rows.values()))
    rows = [tree.rows[step.id] for step in steps]
    calls = [row for row in rows if row.kind == "model"]
    deciding = deciding_step(steps)
    last = tree.rows[(last_call(steps) or deciding).id]
    started = min(row.started for row in rows)
    is_cut = len(tree.rows) >= MOST_STEPS and not last.is_ours
    named = max([*reversed(calls), *rows], key=lambda it: (bool(it.suite), it.is_request))
    tried = next((row for row in reversed(rows) if row.trial), last)
    summary = replace(
        last,
        id=tree.id,
        started=started,
        outcome=deciding.outcome,
        latency=int((max(step.ended for step in steps) - started) * 1e6),
        cost=None if is_cut else total_cost(step.cost_usd for step in steps),
        cache=next((row.cache for row in calls if row.cache in ("miss", "off")), last.cache),
        escalated=max(row.escalated for row in rows),
        suite=named.suite,
        version=named.version,
        trial=tried.trial,
        side=tried.side,
        digest=tried.digest,
        model=last.model if calls else "",
        expires=min(row.expires for row in rows),
        partition=min(row.partition for row in rows),
        detail=NO_DETAIL,
        failovers="".join(row.failovers or "" for row in rows) or None,
        user=tree.user,
        session=next((row.session for row in tree.rows.values() if row.session), None),
    )
    # An app may send us the spans of all its requests, most of which have no model in them.
    matters = last.is_ours or any(row.kind != "app" or row.has_content for row in rows)
    tools = Counter((row.model, row.outcome == "crashed") for row in rows if row.kind == "tool")
    # A tool that has no step of its own is seen only in the requests that carry its results.
    seen = {name for name, _ in tools}
    results = {one for row in tree.rows.values() for one in row.results if one.tool not in seen}
    tools.update((one.tool, one.failed) for one in results)
    used = encode(sorted((*tool, count) for tool, count in tools.items())).decode()
    return summary, deciding.kind if matters else None, last.trace, used if tools else None


def as_step(row: TraceRow) -> Step:
    """A stored step without its text."""
    return Step(
        row.id,
        row.started,
        row.kind,
        row.model,
        row.parent,
        outcome=row.outcome,
        latency=row.latency / 1e6,
        cost_usd=row.cost,
        usage=row.usage,
        call_id=row.call_id,
    )


def deciding_step(steps: Sequence[Step]) -> Step:
    """The step whose outcome is the trace's: its root, or its last call if no root came."""
    roots = [step for step in steps if step.parent is None and step.kind != "model"]
    apps = [step for step in roots if step.kind == "app"]
    if not apps and (call := last_call(steps)) and not _is_inside(call, roots, steps):
        return call
    return max(apps or roots or steps, key=lambda step: step.ended)


def _is_inside(step: Step, roots: list[Step], steps: Sequence[Step]) -> bool:
    parents = {it.id: it.parent for it in steps}
    id = step.id
    while parent := parents.pop(id, None):  # Spans' parents may form a circle.
        id = parent
    return any(root.id == id for root in roots)


def last_call(steps: Sequence[Step]) -> Step | None:
    """The last model step, other than one that a request's own guard or cache made."""
    calls = {step.id: step for step in steps if step.kind == "model"}
    return next((step for step in reversed(calls.values()) if step.parent not in calls), None)


def _remove_chunks(db: Connection, tree: _Tree) -> None:
    """Take all the trace's chunks out of its new texts, and its new chunks out of the old ones."""
    old = [row for row in tree.rows.values() if row.id not in tree.new]
    known = dict.fromkeys(one for row in old for one in row.fingerprints)
    new = {one: None for id in tree.new for one in tree.rows[id].fingerprints if one not in known}
    if not (known or new):
        return
    for id, text in tree.new.items():
        tree.new[id] = text and _cleared(text.encode(), known | new).decode()
    for row in tree.adopted:  # Its text as a lone request is still there.
        rewrite_text(db, row.partition, row.id, lambda text: _cleared(text, known | new))
    for row in old if new else ():
        for partition in {row.partition, row.expires} if row.size else ():
            rewrite_text(db, partition, f"{tree.id}/{row.id}", lambda text: _cleared(text, new))


def _cleared(text: bytes, chunks: Collection[ChunkFingerprint]) -> bytes:
    with suppress(SearchTooLong):
        return without_chunks(text, chunks)
    return blank(CUT)


def cancel(db: Connection, request_id: str) -> None:
    """Note that a good reply never reached its caller."""
    found = find(db, request_id)
    if found and found.trace_id:
        [[tree]] = _trees(steps_in(db, found.id)).values()
        row = tree.rows[request_id] = replace(tree.rows[request_id], outcome="cancelled")
        query = "UPDATE steps SET facts = ? WHERE trace = ? AND id = ?"
        db.execute(query, (encode(row).decode(), tree.id, request_id))
        _save(db, [tree])
    elif found:
        query = "UPDATE traces SET outcome = 'cancelled' WHERE id = ? AND outcome = 'ok'"
        db.execute(query, (request_id,))


def receipts(db: Connection, id: str) -> list[bytes]:
    """What the cache needs to reject each reply of a trace."""
    [(own,)] = db.execute("SELECT detail FROM traces WHERE id = ?", (id,))
    details = [own, *(row.detail for row in steps_in(db, id))]
    return list(filter(None, (read_detail(it).receipt for it in details)))


def steps_in(db: Connection, id: str) -> list[TraceRow]:
    return _steps(db, "= ?", id)


def _steps(db: Connection, chosen: str, value: str) -> list[TraceRow]:
    # As one row, since fetching each row gives up the GIL to the thread that serves requests.
    [(facts,)] = db.execute(f"SELECT group_concat(facts) FROM steps WHERE trace {chosen}", [value])
    return sorted(_ROWS.decode(f"[{facts or ''}]"), key=lambda row: (row.stored_in, row.id))
