"""Reading a suite's requests one by one, whether each was lone or a step of a larger trace."""

from evalship.tracing.engine import AMONG, listed
from evalship.tracing.queries import _SELECT, _Page, _reading, _run, _trace
from evalship.tracing.store import open_store
from evalship.tracing.trace import Trace, read_step, read_trace


def requests_in(ids: list[str], suite: str) -> list[list[Trace]]:
    """For each of these traces, the requests that went through a suite, each as a lone trace."""
    found: dict[str, list[Trace]] = {id: [] for id in ids}
    with _reading(open_store()) as db:
        if not (db and (rows := _run(db, f"{_SELECT} WHERE id {AMONG}", [listed(ids)]))):
            return []
        for values, parts in map(_Page(db, rows).read, rows):
            if not parts[1:] and (lone := _trace(values, parts)).suite == suite:
                found[values[0]].append(lone)
            for facts, text in parts[1:]:
                step = read_step(facts, None)
                if step and step.row.is_request and step.row.suite == suite:
                    found[values[0]].append(read_trace(step.row, text, []))
    return list(found.values())
