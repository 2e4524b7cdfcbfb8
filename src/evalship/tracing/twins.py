"""Finding the lone request that a model's span stands for, where the span has no reply id.

An app may call through the gateway with no `traceparent`, and also send spans. Many emitters do not
record the reply's id, so the two records of a call are matched by their time, tokens and text.
"""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from contextlib import suppress

import msgspec

from evalship.core.jsontext import as_text
from evalship.core.messages import function_of, is_chat, text_of
from evalship.core.steps import id_prefix
from evalship.tracing.engine import Connection
from evalship.tracing.store import COLUMNS, Stored, TraceRow, read_detail, read_text, row_of
from evalship.tracing.text import Text

_SKEW_SECONDS = 1.0  # Between an app's clock and the gateway's.
_SLACK_MICROSECONDS = 5_000  # Some emitters round their times.
_LATEST_START_SECONDS = 10.0  # An SDK may wait for a connection before it sends.
_MOST_COMPARED = 64  # Requests on each side of a span's start.
_LONE = f"""SELECT {COLUMNS} FROM traces WHERE id >= ? AND id < ? AND trace_id IS NULL
    AND source != 'shadow' ORDER BY id LIMIT 50000"""
_ANY = "any"


class LoneRequests:
    """Those that began at about the time of any of these spans."""

    def __init__(self, db: Connection, steps: Sequence[Stored]) -> None:
        self._db = db
        self._by_tokens = defaultdict[Hashable, list[TraceRow]](list)
        self._taken: set[str] = set()
        spans = [row for row, _ in steps if row.is_model_span and not row.call_id]
        for period in _periods(spans):
            for row in map(row_of, db.execute(_LONE, period)):
                with suppress(ValueError):
                    attempts = read_detail(row.detail).attempts
                    row.usage = attempts[-1].usage if attempts else None
                self._by_tokens[_tokens(row)].append(row)
                self._by_tokens[_ANY].append(row)

    def take(self, span: TraceRow, text: str | None) -> str | None:
        """The id of the span's request, which no other span then gets."""
        if not self._by_tokens or span.call_id:
            return None
        fitting = [row for row in self._near(span) if _fits(row, span)]
        fitting.sort(key=lambda row: abs(row.started - span.started))
        said = fitting and _gist(text)
        for row in fitting:
            other = said and _gist(read_text(self._db, row.partition, row.id)[0])
            if other == said if other else (len(fitting) == 1 and row.usage and span.usage):
                self._taken.add(row.id)
                return row.id
        return None

    def _near(self, span: TraceRow) -> Iterator[TraceRow]:
        """Those that began nearest to a span, and are not known to have used other tokens."""
        first, last = _period(span)
        for tokens in (_tokens(span), None) if span.usage else (_ANY,):
            rows = self._by_tokens[tokens]
            at = bisect_left(rows, span.started, key=lambda row: row.started)
            near = rows[max(at - _MOST_COMPARED, 0) : at + _MOST_COMPARED]
            yield from (it for it in near if first <= it.id < last and it.id not in self._taken)


def _tokens(row: TraceRow) -> Hashable:
    return row.usage and (row.usage.input_tokens, row.usage.output_tokens)


def _period(span: TraceRow) -> tuple[str, str]:
    """The range of the ids that a span's request may have."""
    latest = span.started + min(span.latency / 1e6, _LATEST_START_SECONDS) + _SKEW_SECONDS
    return id_prefix(span.started - _SKEW_SECONDS), id_prefix(latest)


def _periods(spans: list[TraceRow]) -> Iterator[tuple[str, str]]:
    """Their periods in order, joined where they overlap."""
    first = last = ""
    for start, end in sorted(map(_period, spans)):
        if start > last:
            if first:
                yield first, last
            first = start
        last = max(last, end)
    if first:
        yield first, last


def _fits(request: TraceRow, span: TraceRow) -> bool:
    is_other = request.key != span.key or (request.user and span.user and request.user != span.user)
    return not is_other and request.latency <= span.latency + _SLACK_MICROSECONDS


def _gist(stored: str | None) -> Hashable:
    """What the user last said and what the model answered. None if that was not kept."""
    with suppress(ValueError, TypeError, AttributeError):
        text = msgspec.json.decode(stored or "", type=Text)
        chat = text.input if is_chat(text.input) else text.messages
        if asked := [text_of(one.get("content")) for one in chat if one.get("role") == "user"]:
            calls = tuple(as_text(function_of(call).get("name")) for call in text.tool_calls)
            return asked[-1].strip(), as_text(text.output).strip(), calls
    return None
