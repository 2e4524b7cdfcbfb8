"""Distinct real requests of a period, spread over its time and its users."""

import re
from collections import Counter
from collections.abc import Iterator
from functools import reduce
from hashlib import sha256
from itertools import chain, pairwise, zip_longest

from msgspec import Struct

from evalship.cases import Case
from evalship.core.jsontext import Json, as_text, canonical, encode
from evalship.core.messages import text_of
from evalship.core.request import Chunk, Request
from evalship.core.steps import time_of
from evalship.production.no_match import IF_ELSEWHERE, traces_place
from evalship.production.promotion import PLACEHOLDER, masked_defaults, own_variables
from evalship.production.replay import request_input
from evalship.reports.numbers import utc
from evalship.suite import Suite
from evalship.tracing import ATTACHMENT, CUT, WITHHELD, Text
from evalship.tracing.engine import AMONG, json_list
from evalship.tracing.queries import (
    Filter,
    Trace,
    one_connection,
    requests_in,
    select,
    traced_suites,
)

MASKED = "masked text"
_SLICES = 24
_READ_FOR_EACH = 25  # Traces to read for each request that is wanted, and at least _FEWEST_READ.
_FEWEST_READ = 5_000
_PAGE = 100
# A trace is listed under the suite of its last call, so only its steps show the others.
# For an EXISTS, PostgreSQL would read every step in the store, whatever the period.
_OF_SUITE = """(suite = ? OR (trace_id IS NOT NULL AND (SELECT 1 FROM steps
    WHERE trace = traces.id AND steps.kind = 'model' AND instr(facts, ?) > 0 LIMIT 1) = 1))"""
_SPACING = re.compile(r"\s|\\[nrt]")  # In JSON.
_WHO = """coalesce("user", session, id)"""


class RealRequest(Struct):
    trace: Trace  # Of this request alone, with its answer.
    case: Case  # What it asked. The id is the request's.
    flaw: str  # Why `case` is not all that was sent, as in "missing chunks". Blank if it is.


def distinct_requests(
    suite: Suite, since: float, wanted: int, *others: Suite
) -> Iterator[RealRequest]:
    """A suite's production requests, each once, in an order of which any start is a fair sample.

    Take as many as you need: `islice(distinct_requests(suite, since, 50), 50)`. `wanted` only
    bounds how many traces are read. The same traces give the same order. `others` may have answered
    under its name, as a canary does, and their `vars` are then not taken for the caller's.
    """
    own = masked_defaults(suite)
    defaults = {other.version: [own, masked_defaults(other)] for other in others}
    seen: set[bytes] = set()
    questions: set[bytes] = set()
    later: list[RealRequest] = []  # A trace's other calls, and a question in another setting.
    for calls in _calls(suite.name, since, max(_FEWEST_READ, _READ_FOR_EACH * wanted)):
        is_first = True
        for trace in sorted(calls, key=lambda call: call.request_id[12:]):
            found = _real_request(suite, trace, defaults.get(trace.version or "", [own]))
            case = found.case
            whole = _key([case.input, case.vars, case.context, found.flaw])
            if case.given and whole in seen:
                continue
            seen.add(whole)
            question = _key(Request({}, case.input, case.vars).user_text)
            if found.flaw:
                yield found
            elif is_first and question not in questions:
                is_first = False
                questions.add(question)
                yield found
            elif len(later) < 2 * wanted:
                later.append(found)
    yield from later


def _calls(name: str, since: float, most: int) -> Iterator[list[Trace]]:
    """The requests of each of up to `most` traces."""
    with one_connection():
        ids = _spread(name, since, most)
        for start in range(0, len(ids), _PAGE):
            yield from requests_in(ids[start : start + _PAGE], name)


def why_none(suite: Suite, since: float, period: str) -> str:
    """Why a suite has no requests since then. `period` is as in "in the last 1d"."""
    place = traces_place()
    where, values = _condition(suite.name, None)
    latest = select(f"SELECT started FROM traces WHERE {where} ORDER BY id DESC LIMIT 1", values)
    if latest and latest[0][0] < since:
        when = utc(latest[0][0])
        return f'"{suite.name}" served nothing {period}. Its last request was at {when}.'
    if latest:
        return (
            f'the traces of "{suite.name}" {period} have only spans and steps. Just a request '
            "through Client or `evalship serve` keeps its input apart from its prompt."
        )
    where, values = Filter().sql()
    if not select(f"SELECT 1 FROM traces WHERE {where} LIMIT 1", values):
        return f"there are no production traces in {place}. {IF_ELSEWHERE}"
    others = ", ".join([name for name in traced_suites() if name != suite.name][:10])
    return (
        f'no production request in {place} went to "{suite.name}". Traces go by the name of the '
        "file that is served, so name that one first."
        + (f" There are traces of: {others}." if others else "")
    )


def _condition(
    name: str, since: float | None, until: float | None = None
) -> tuple[str, list[object]]:
    where, values = Filter(since=since, until=until).sql()
    return f"{where} AND {_OF_SUITE}", [*values, name, f",{encode(name).decode()},"]


def _spread(name: str, since: float, most: int) -> list[str]:
    """Traces' ids. Parts of the period take turns, and no user has two before all have one."""
    where, values = _condition(name, since)
    query = f"SELECT id FROM traces WHERE {where} ORDER BY id {{}} LIMIT 1"
    ends = [id for order in ("ASC", "DESC") for (id,) in select(query.format(order), values)]
    if not ends:
        return []
    first, last = time_of(ends[0]), time_of(ends[-1])
    edges = [first + (last - first) * at / _SLICES for at in range(1, _SLICES)]
    slices = [_draw(name, *span, most // 2) for span in pairwise([since, *edges, None])]
    taken: Counter[str] = Counter()
    ranked: list[tuple[int, int, str]] = []
    for id, who in filter(None, chain.from_iterable(zip_longest(*slices))):
        taken[who] += 1
        ranked.append((taken[who], len(ranked), id))
    return [id for *_, id in sorted(ranked)[:most]]


def _draw(name: str, since: float | None, until: float | None, most: int) -> list[tuple[str, str]]:
    """Traces at random, each with its user. An id ends in random digits, which give the order."""
    where, values = _condition(name, since, until)
    query = f"SELECT id, {_WHO} FROM traces WHERE {where} {{}} ORDER BY substr(id, 13) LIMIT {most}"
    rows = select(query.format(""), values)
    users = Counter(who for _, who in rows)
    if len(rows) == most and (busy := [who for who, n in users.items() if n > most // 20]):
        others = select(query.format(f"AND NOT ({_WHO} {AMONG})"), [*values, json_list(busy)])
        rows = others + [row for row in rows if row[1] in busy]
    return rows


def _key(value: object) -> bytes:
    """Equal for values that differ only in letter case or spacing."""
    return sha256(_SPACING.sub("", canonical(value).decode().casefold()).encode()).digest()


def _real_request(suite: Suite, trace: Trace, defaults: list[Text]) -> RealRequest:
    own = reduce(own_variables, [one.vars for one in defaults], trace.vars)
    case = Case(trace.request_id, request_input(suite, trace), vars=own, context=_chunks(trace))
    return RealRequest(trace, case, _flaw(suite, trace, case, defaults))


def _chunks(trace: Trace) -> tuple[Chunk, ...]:
    """A chunk that had no id is stored under its number, which the prompt then did not repeat."""
    sent = "".join(text_of(it.get("content")) for it in trace.messages) if trace.chunks else ""
    return tuple(
        Chunk(trace.chunks[id], None if id == str(at) and f"[{at}] ({at}) " not in sent else id)
        for at, id in enumerate(trace.chunk_ids, 1)
        if id in trace.chunks
    )


def _flaw(suite: Suite, trace: Trace, case: Case, defaults: list[Text]) -> str:
    parts: Json = {"input": case.input, "vars": case.vars, "context": case.context}
    text = as_text(parts)
    if not trace.has_text or case.input == WITHHELD:
        return "text that has expired or was not kept"
    if CUT in text:
        return "text that was cut"
    if f"[{ATTACHMENT}]" in text + as_text(trace.messages):
        return "attachments"
    marks = PLACEHOLDER.findall(text)
    if len(case.context) < len(trace.chunk_ids) or any(it.startswith("[chunk ") for it in marks):
        return "missing chunks"
    if trace.caller_params or (trace.tool_calls and "tools" not in suite.settings.params):
        return "a caller's own tools or params"
    # A user's own redaction function may have changed the text without leaving a placeholder.
    return MASKED if marks or (trace.masked and not any(one.masked for one in defaults)) else ""
