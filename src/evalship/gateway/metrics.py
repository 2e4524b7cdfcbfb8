"""Prometheus metrics, counted in memory that all workers share, so that any of them can answer."""

import mmap
import threading
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator
from itertools import accumulate

import msgspec

from evalship.core.reply import Reply
from evalship.tracing import Tracer

_Series = tuple[str, ...]  # A name, then the values of its labels.

_BOUNDS = (0.005, 0.025, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120)
_BUCKETS = len(_BOUNDS) + 1

# A row is the counts of one series: these, then two histograms that each end with their sum.
_REQUESTS, _CALLS, _INPUT, _OUTPUT, _COST, _UNPRICED, _LATENCY = range(7)
_FIRST_WORD = _LATENCY + _BUCKETS + 1
_WIDTH = _FIRST_WORD + _BUCKETS + 1
# Before the rows come the number of rows in use, of open requests and of dropped traces.
_USED, _OPEN, _DROPPED, _HEAD = range(4)

_ROWS = 4096
_SPARE_ROWS = 128  # Reserved for the series labelled "other", used when the rest are full.
_LABEL_BYTES = 512

_COUNTERS = {
    "calls_total": ("Calls to models, with retries and escalations.", _CALLS),
    "input_tokens_total": ("Tokens sent to models.", _INPUT),
    "output_tokens_total": ("Tokens that models wrote.", _OUTPUT),
    "cost_usd_total": ("What the calls with a known price cost.", _COST),
    "unpriced_calls_total": ("Calls whose cost is unknown.", _UNPRICED),
}
_HISTOGRAMS = {
    "request_seconds": ("Time to the end of a reply.", _LATENCY),
    "first_word_seconds": ("Time to the first word of a stream.", _FIRST_WORD),
}


class WorkerMetrics:
    """One worker's counts. Only that worker writes them, and they survive if it dies."""

    def __init__(self) -> None:
        self.numbers = memoryview(mmap.mmap(-1, 8 * (_HEAD + _ROWS * _WIDTH))).cast("d")
        self._labels = mmap.mmap(-1, _ROWS * _LABEL_BYTES)
        self._starts: dict[_Series, int] = {}
        self._adding = threading.RLock()  # Sampled judges are counted on another thread.

    def resume(self) -> None:
        """Start counting for this process, from where a worker that died left off."""
        Tracer.on_judge_call = self.judge_called
        self._starts = dict(self.series())
        self.numbers[_OPEN] = 0

    def opened(self, change: int) -> None:
        self.numbers[_OPEN] += change

    def dropped(self, traces: int) -> None:
        self.numbers[_DROPPED] += traces

    def refused(self, code: str) -> None:
        self.numbers[self._start(("refused", code)) + _REQUESTS] += 1

    def served(self, suite: str, model: str, key: str, reply: Reply) -> None:
        series = ("served", suite, model, reply.outcome, reply.cache, key)
        numbers, row = self.numbers, self._starts.get(series) or self._start(series)
        numbers[row + _REQUESTS] += 1
        numbers[row + _LATENCY + bisect_left(_BOUNDS, reply.latency)] += 1
        numbers[row + _LATENCY + _BUCKETS] += reply.latency
        if reply.first_word is not None:
            numbers[row + _FIRST_WORD + bisect_left(_BOUNDS, reply.first_word)] += 1
            numbers[row + _FIRST_WORD + _BUCKETS] += reply.first_word
        self._spend(row, reply)

    def judge_called(self, suite: str, reply: Reply) -> None:
        """Count what a sampled judge or a cache's verifier spent. It is not a request."""
        with self._adding:
            self._spend(self._start(("judge", suite, reply.model)), reply)

    def _spend(self, row: int, reply: Reply) -> None:
        numbers = self.numbers
        for attempt in reply.attempts:
            if attempt.cached:
                continue
            numbers[row + _CALLS] += 1
            if attempt.usage:
                numbers[row + _INPUT] += attempt.usage.input_tokens
                numbers[row + _OUTPUT] += attempt.usage.output_tokens
            if attempt.cost_usd is None:
                numbers[row + _UNPRICED] += 1
            else:
                numbers[row + _COST] += attempt.cost_usd

    def _start(self, series: _Series) -> int:
        """Where a series' row starts in `numbers`. A new series gets a row."""
        with self._adding:
            return self._starts.get(series) or self._add(series)

    def _add(self, series: _Series) -> int:
        used, label = len(self._starts), msgspec.json.encode(series)
        other = series if series[0] == "refused" else (series[0], "other", "other", *series[3:5])
        if series != other and (used >= _ROWS - _SPARE_ROWS or len(label) > _LABEL_BYTES):
            return self._start(other)
        self._labels[used * _LABEL_BYTES : (used + 1) * _LABEL_BYTES] = label.ljust(_LABEL_BYTES)
        self.numbers[_USED] = used + 1  # Last, so that no reader sees a row without its label.
        return self._starts.setdefault(series, _HEAD + used * _WIDTH)

    def series(self) -> Iterator[tuple[_Series, int]]:
        for row in range(int(self.numbers[_USED])):
            label = self._labels[row * _LABEL_BYTES : (row + 1) * _LABEL_BYTES]
            yield tuple(msgspec.json.decode(label)), _HEAD + row * _WIDTH


def exposition(workers: list[WorkerMetrics]) -> str:
    """All workers' counts together, in Prometheus's text format."""
    rows: dict[str, dict[str, list[float]]] = defaultdict(dict)

    def add(table: str, row: list[float], **labels: str) -> None:
        key = ",".join(f'{name}="{_escaped(value)}"' for name, value in labels.items())
        before = rows[table].get(key, [0.0] * _WIDTH)
        rows[table][key] = [a + b for a, b in zip(before, row, strict=True)]

    for worker in workers:
        for series, start in worker.series():
            row = list(worker.numbers[start : start + _WIDTH])
            match series:
                case "served", suite, model, outcome, cache, *named:
                    labels = {"suite": suite, "model": model}
                    key = {"key": named[0]} if any(named) else {}
                    add("requests", row, **labels, outcome=outcome, cache=cache, **key)
                    add("models", row, **labels)
                    add("spend", row, **labels, **key)
                case "judge", suite, model:
                    add("spend", row, suite=suite, model=model)
                case "refused", code:
                    add("refused", row, code=code)

    lines: list[str] = []

    def family(name: str, kind: str, about: str) -> str:
        lines.extend((f"# HELP evalship_{name} {about}", f"# TYPE evalship_{name} {kind}"))
        return f"evalship_{name}"

    def counter(name: str, about: str, table: str, column: int) -> None:
        name = family(name, "counter", about)
        lines.extend(f"{name}{{{key}}} {row[column]:.15g}" for key, row in rows[table].items())

    counter("requests_total", "Requests, by how they ended.", "requests", _REQUESTS)
    counter("refused_total", "Requests refused before any model was asked.", "refused", _REQUESTS)
    for name, (about, column) in _COUNTERS.items():
        counter(name, about, "spend", column)
    for name, (about, first) in _HISTOGRAMS.items():
        name = family(name, "histogram", about)
        for model, row in rows["models"].items():
            counts = list(accumulate(row[first : first + _BUCKETS]))
            for bound, count in zip((*_BOUNDS, "+Inf"), counts, strict=True):
                lines.append(f'{name}_bucket{{{model},le="{bound}"}} {count:.15g}')
            lines.append(f"{name}_sum{{{model}}} {row[first + _BUCKETS]:.15g}")
            lines.append(f"{name}_count{{{model}}} {counts[-1]:.15g}")
    for name, kind, about, column in (
        ("open_requests", "gauge", "Requests in progress.", _OPEN),
        ("traces_dropped_total", "counter", "Traces that could not be saved.", _DROPPED),
    ):
        total = sum(worker.numbers[column] for worker in workers)
        name = family(name, kind, about)
        lines.append(f"{name} {total:.15g}")
    return "\n".join(lines) + "\n"


def _escaped(value: str) -> str:
    return value.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n")
