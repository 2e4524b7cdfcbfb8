"""Finding a stored trace by any of its ids, and marking it with a flag or a judge's verdict."""

from collections.abc import Collection
from typing import NamedTuple, TypeVar

from evalship.core.errors import UsageError
from evalship.core.outcomes import Outcome
from evalship.tracing.engine import AMONG, Connection, json_list
from evalship.tracing.store import move_text

T = TypeVar("T")

# A condition on `traces`, which takes an id three times.
NAMED = """id IN (SELECT ? UNION SELECT id FROM traces WHERE trace_id = ?
    UNION SELECT trace FROM steps WHERE kind = 'model' AND id = ?)"""


class Found(NamedTuple):
    id: str  # Of its row in `traces`.
    suite: str
    trace_id: str | None  # None for a lone request.


def find(db: Connection, id: str) -> Found | None:
    """The trace that has this id or this trace id, or a call to a model with this id."""
    rows = db.execute(f"SELECT id, suite, trace_id FROM traces WHERE {NAMED} LIMIT 2", [id] * 3)
    return only([Found(*row) for row in rows], id)


def only(found: list[T], id: str) -> T | None:
    if len(found) > 1:
        raise UsageError(
            f'several traces match the id "{id[:40]}". Give all of the id that `evalship traces` '
            "lists, or a reply's `request_id`."
        )
    return found[0] if found else None


def add_flag(db: Connection, id: str) -> None:
    db.execute(
        """UPDATE traces SET flagged = 1, outcome = CASE
            WHEN outcome = 'ok' OR outcome LIKE 'judge%' THEN 'wrong_answer' ELSE outcome END
        WHERE id = ?""",
        (id,),
    )
    keep_texts(db, [id])


def add_verdict(db: Connection, id: str, judged: int, outcome: Outcome, *sample: float) -> None:
    """`sample` is the weight, judge_cost and judge_unpriced. One failed call fails a trace."""
    db.execute(
        """UPDATE traces SET judged = CASE WHEN judged = 0 THEN 0 ELSE ? END,
            outcome = CASE WHEN outcome = 'ok' THEN ? ELSE outcome END, weight = ?,
            judge_cost = coalesce(judge_cost, 0) + ?,
            judge_unpriced = coalesce(judge_unpriced, 0) + ?
        WHERE id = ?""",
        (judged, outcome, *sample, id),
    )
    keep_texts(db, [id])


def keep_texts(db: Connection, traces: Collection[str]) -> None:
    """Keep the text of all steps as long as their trace, in those of these traces that failed."""
    query = f"""SELECT trace, id, shelf, expires FROM steps WHERE shelf != expires
        AND trace IN (SELECT id FROM traces WHERE outcome != 'ok' AND id {AMONG})"""
    for trace, id, shelf, expires in db.execute(query, [json_list(traces)]).fetchall():
        move_text(db, f"{trace}/{id}", shelf, expires)
        db.execute("UPDATE steps SET shelf = expires WHERE trace = ? AND id = ?", (trace, id))


def failed_steps(db: Connection, traces: Collection[str]) -> set[tuple[str, str]]:
    """The trace id and step id of each step of a failed trace, among those with these trace ids."""
    query = f"""SELECT trace_id, steps.id FROM traces JOIN steps ON trace = traces.id
        WHERE outcome != 'ok' AND trace_id {AMONG}"""
    return set(db.execute(query, [json_list(traces)]))
