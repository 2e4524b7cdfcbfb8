"""Reading a trial's requests from the trace store, a page at a time."""

from contextlib import suppress
from itertools import groupby
from typing import Any

import msgspec

from evalship.core.outcomes import UNANSWERED
from evalship.core.steps import id_prefix, time_of
from evalship.rollout.evidence import Answer, Evidence, Terms
from evalship.rollout.trial import Trial
from evalship.tracing.engine import AMONG, Connection, TraceStore, json_list
from evalship.tracing.store import TraceRow, read_detail

PAGE = 2_000
_COLUMNS = """id, side, outcome, coalesce("user", session), digest, cache, cost, latency, judged,
    flagged, CASE WHEN flagged = 1 OR judged = 0 THEN detail END, pair, trace_id"""
_OUTAGE_ERRORS = 8  # In a row. Fewer at an outage's edge could not stop a candidate.
_OUTAGE_SLACK = 1.0  # Seconds.
_CACHED = ("hit", "semantic")
_FACTS = msgspec.json.Decoder(TraceRow)


class Reader:
    """One pass over the requests since a time. Each page takes the store's lock only briefly."""

    def __init__(self, store: TraceStore, trial: Trial, terms: Terms, since: float) -> None:
        self.evidence = Evidence(trial.shadow, terms)
        self.pages = 0
        self._store, self._trial, self._id = store, trial, trial.id
        self._after = id_prefix(since)
        self._outages: tuple[list[tuple[float, float]], ...] = [], []  # Each side's, from and to.
        self._flagged: set[str] | None = set() if trial.shadow else None

    def read_page(self) -> bool:
        """Add the next requests to the evidence. Returns whether there may be more."""
        return self._read("id") == PAGE

    def read_latest(self) -> None:
        """Add only the latest page of requests, and only their own flags."""
        self._flagged = set()
        self._read("id DESC")

    def _read(self, order: str) -> int:
        evidence = self.evidence
        with self._store as db:
            db.execute("BEGIN")
            if self._store.is_shared:
                # PostgreSQL takes a new trial for a small one, and would sort all of it each time.
                db.execute("SET LOCAL enable_sort = off")
            query = f"""SELECT {_COLUMNS} FROM traces WHERE trial = ? AND id > ?
                ORDER BY {order} LIMIT {PAGE}"""
            rows = sorted(db.execute(query, [self._id, self._after]).fetchall())
            if rows and self._flagged is None:
                # Written so that the index of flags serves it, and not that of trials.
                query = """SELECT coalesce("user", session) FROM traces
                    WHERE flagged = 1 AND trial || '' = ? AND id >= ?"""
                self._flagged = {it for (it,) in db.execute(query, [self._id, rows[0][0]]) if it}
            pairs = self._pairs(db, rows) if self._trial.shadow else {}
            db.execute("COMMIT")
        answers, size = [*map(self._answer, rows)], len(rows)
        # An outage may begin at the end of a page, so that part waits to be read with the next.
        if self._trial.shadow and self._find_outages(answers) and (order, size) == ("id", PAGE):
            del rows[PAGE - PAGE // 4 :]
        for answer, (*_, pair, run) in zip(answers, rows, strict=False):
            if not self._trial.shadow:
                evidence.count(answer)
                evidence.add(answer)
            # A shadow is compared with one call, and not with the run that made it.
            elif answer.side or answer.cached or not run:
                evidence.count(answer)
                if pair in pairs:
                    present, is_step = pairs[pair]
                    if is_step:
                        evidence.count(present)
                    if self._is_in_outage(present) or self._is_in_outage(answer):
                        evidence.ignored["outage"] += 1
                    else:
                        evidence.add(present, answer)
        self._after = rows[-1][0] if rows else self._after
        self.pages += 1
        return size

    def _find_outages(self, answers: list[Answer]) -> bool:
        """Note when each side had only errors. Returns whether there was any error."""
        for side, outages in enumerate(self._outages):
            del outages[:-1]
            own = (it for it in answers if it.side == side and not it.cached)
            for is_error, group in groupby(own, lambda it: it.outcome in UNANSWERED):
                if is_error and len(calls := [*group]) >= _OUTAGE_ERRORS:
                    starts, ends = zip(*map(_span, calls), strict=True)
                    outages.append((min(starts) - _OUTAGE_SLACK, max(ends) + _OUTAGE_SLACK))
        return any(it.outcome in UNANSWERED for it in answers)

    def _is_in_outage(self, answer: Answer) -> bool:
        """Whether this is an error from a time when the other side had only errors.

        A shadow comes after its pair, so it alone meets the start of an outage, and misses the end.
        """
        if answer.outcome not in UNANSWERED:
            return False
        start, end = _span(answer)
        return any(start <= to and end >= since for since, to in self._outages[1 - answer.side])

    def _pairs(self, db: Connection, rows: list[Any]) -> dict[str, tuple[Answer, bool]]:
        """The present replies that these shadows followed, and whether each is a step of a run."""
        wanted = {row[-2] for row in rows if row[-2]}
        lone = [row for row in rows if row[0] in wanted and not row[-1]]
        if rest := wanted.difference(row[0] for row in lone):
            query = f"SELECT {_COLUMNS} FROM traces WHERE id {AMONG} AND trace_id IS NULL"
            lone += db.execute(query, [json_list(rest)]).fetchall()
        pairs = {row[0]: (self._answer(row), False) for row in lone}
        if rest := wanted - pairs.keys():
            query = f"""SELECT trace, facts, (SELECT judged FROM traces WHERE traces.id = trace)
                FROM steps WHERE kind = 'model' AND id {AMONG}"""
            for run, facts, judged in db.execute(query, [json_list(rest)]).fetchall():
                with suppress(ValueError):
                    step = _FACTS.decode(facts)
                    unit, cached = step.user or step.session or run, step.cache in _CACHED
                    spent = step.cost, step.latency / 1e6
                    answer = Answer(step.id, 0, step.outcome, unit, None, cached, *spent, judged)
                    pairs[step.id] = answer, True
        return pairs

    def _answer(self, row: Any) -> Answer:
        id, side, outcome, unit, digest, cache, cost, latency, judged, flagged, detail, _, _ = row
        if detail is not None and outcome in ("wrong_answer", "judge_failed"):
            outcome = "ok"  # Unless a guard had failed it before the flag or the verdict came.
            with suppress(ValueError, IndexError):
                outcome = read_detail(detail).attempts[-1].outcome
        is_flagged = flagged == 1
        return Answer(
            id,
            side or 0,
            outcome,
            unit,
            digest,
            cache in _CACHED,
            cost,
            latency / 1e6,
            judged,
            is_flagged,
            is_flagged or unit in (self._flagged or ()),
        )


def _span(answer: Answer) -> tuple[float, float]:
    start = time_of(answer.id)
    return start, start + answer.latency
