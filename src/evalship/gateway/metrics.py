"""Prometheus metrics, counted in memory that all workers share, so that any of them can answer."""

import mmap
import threading
import time
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator, Mapping
from itertools import accumulate, pairwise

import msgspec

from evalship import tracing
from evalship.core.outcomes import UNANSWERED
from evalship.core.reply import Reply, Verdict
from evalship.core.secrets import scrub
from evalship.rollout.candidate import Candidate
from evalship.rollout.split import Split

_Series = tuple[str, ...]  # A name, then the values of its labels.

_BOUNDS = (0.005, 0.025, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120)
_BUCKETS = len(_BOUNDS) + 1

# A row is the counts of one series: these, then two histograms that each end with their sum.
_REQUESTS, _CALLS, _INPUT, _OUTPUT, _COST, _UNPRICED, _LATENCY = range(7)
_FIRST_WORD = _LATENCY + _BUCKETS + 1
_WIDTH = _FIRST_WORD + _BUCKETS + 1
# Before the rows come the number of rows in use, and the figures that have no labels.
_USED, _OPEN, _DROPPED, _WAITING, _STORE_DOWN, _RELOAD_FAILED_AT, _HEAD = range(7)

_ROWS = 4096
_SPARE_ROWS = 128  # Reserved for the series labelled "other", used when the rest are full.
_LABEL_BYTES = 512
_ERROR_BYTES = 1024
_MOST_SERVED_MODELS = 16  # For each model. A provider could name another in every reply.

# Counters of one number each, with their labels.
_EVENTS = {
    "refused_total": ("Requests refused before any model was asked.", "code"),
    "failovers_total": ("Requests that left a model that was down.", "suite model alias outcome"),
    "skips_total": ("Failovers in which the model was not even called.", "suite model alias"),
    "served_model_total": ("Replies, by the model they name.", "suite model alias served_model"),
    "flags_total": ("Replies that were flagged as wrong.", "suite"),
    "verdicts_total": ("Verdicts of sampled judges.", "suite judge outcome"),
    "candidate_skips_total": ("Requests that a candidate had to skip.", "suite reason"),
}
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
        self._reload_error = mmap.mmap(-1, _ERROR_BYTES)
        self._starts: dict[_Series, int] = {}
        self._served_models: dict[_Series, set[str]] = defaultdict(set)
        self._dropped = tracing.dropped()
        self._adding = threading.RLock()  # Sampled judges are counted on another thread.

    def resume(self) -> None:
        """Start counting for this process, from where a worker that died left off."""
        tracing.Tracer.on_unseen_call = self.unseen_call
        Split.on_skip = self.skipped
        tracing.Tracer.on_verdicts = self.judged
        self._starts = dict(self.series())
        self.numbers[_OPEN] = self.numbers[_RELOAD_FAILED_AT] = 0

    def opened(self, change: int) -> None:
        self.numbers[_OPEN] += change

    def read_store(self) -> None:
        """Copy the state of this process's trace store to where the other workers can see it."""
        before, self._dropped = self._dropped, tracing.dropped()
        self.numbers[_DROPPED] += self._dropped - before
        self.numbers[_WAITING] = tracing.waiting()
        self.numbers[_STORE_DOWN] = tracing.store_is_down()

    def reloaded(self, error: str | None) -> None:
        """Note that this process has read the suites again, or why it could not."""
        text = scrub(error or "").encode(errors="replace")
        self._reload_error[:] = text[:_ERROR_BYTES].ljust(_ERROR_BYTES)
        self.numbers[_RELOAD_FAILED_AT] = 0 if error is None else time.time()

    def failed_reload(self) -> tuple[float, str | None]:
        """When this process's last reload failed and why, or else 0 and None."""
        if not (failed_at := self.numbers[_RELOAD_FAILED_AT]):
            return 0, None
        return failed_at, self._reload_error[:].decode(errors="ignore").rstrip()

    def count(self, *series: str, by: int = 1) -> None:
        """Add to one of `_EVENTS`, given its name and then the values of its labels."""
        self.numbers[self._starts.get(series) or self._start(series)] += by

    def served(self, suite: str, model: str, key: str, reply: Reply) -> None:
        alias = reply.alias or ""
        series = ("served", suite, model, reply.outcome, reply.cache, key, alias)
        numbers, row = self.numbers, self._starts.get(series) or self._start(series)
        numbers[row + _REQUESTS] += 1
        numbers[row + _LATENCY + bisect_left(_BOUNDS, reply.latency)] += 1
        numbers[row + _LATENCY + _BUCKETS] += reply.latency
        if reply.first_word is not None:
            numbers[row + _FIRST_WORD + bisect_left(_BOUNDS, reply.first_word)] += 1
            numbers[row + _FIRST_WORD + _BUCKETS] += reply.first_word
        self._spend(row, reply)
        if reply.fallback:
            self._count_failovers(suite, reply)
        # A cached reply names the model that wrote it long ago.
        if (name := reply.served_model) and not reply.attempts[-1].cached:
            if not (row := self._starts.get(("served_model_total", suite, model, alias, name), 0)):
                name = self._admit_served_model((suite, model, alias), name)
                row = self._start(("served_model_total", suite, model, alias, name))
            numbers[row] += 1

    def _count_failovers(self, suite: str, reply: Reply) -> None:
        for one, after in pairwise(reply.attempts):
            is_last = one.skipped or (one.model, one.alias) != (after.model, after.alias)
            if is_last and (one.outcome in UNANSWERED or one.status in (404, 410)):
                labels = (suite, one.model, one.alias or "")
                self.count("failovers_total", *labels, one.outcome)
                self.count("skips_total", *labels, by=one.skipped)

    def _admit_served_model(self, model: _Series, name: str) -> str:
        """The label for a name that a provider chose."""
        if len(self._starts) >= _ROWS - _SPARE_ROWS:
            return "other"
        names, name = self._served_models[model], scrub(name)[:100]
        if len(names) < _MOST_SERVED_MODELS and name.isprintable():
            names.add(name)
        return name if name in names else "other"

    def judged(self, suite: str, verdicts: list[Verdict]) -> None:
        with self._adding:
            for verdict in verdicts:
                self.count("verdicts_total", suite, verdict.name, verdict.outcome)

    def skipped(self, suite: str, reason: str) -> None:
        with self._adding:
            self.count("candidate_skips_total", suite, reason)

    def unseen_call(self, suite: str, reply: Reply) -> None:
        """Count what a sampled judge, a cache's verifier or a shadow spent. It is no request."""
        with self._adding:
            self._spend(self._start(("unseen", suite, reply.model, reply.alias or "")), reply)

    def _spend(self, row: int, reply: Reply) -> None:
        numbers = self.numbers
        for attempt in reply.attempts:
            if attempt.cached or attempt.skipped:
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
        other = _overflow(series)
        if series != other and (used >= _ROWS - _SPARE_ROWS or len(label) > _LABEL_BYTES):
            return self._start(other)
        self._labels[used * _LABEL_BYTES : (used + 1) * _LABEL_BYTES] = label.ljust(_LABEL_BYTES)
        self.numbers[_USED] = used + 1  # Last, so that no reader sees a row without its label.
        return self._starts.setdefault(series, _HEAD + used * _WIDTH)

    def series(self) -> Iterator[tuple[_Series, int]]:
        for row in range(int(self.numbers[_USED])):
            label = self._labels[row * _LABEL_BYTES : (row + 1) * _LABEL_BYTES]
            yield tuple(msgspec.json.decode(label)), _HEAD + row * _WIDTH


def _overflow(series: _Series) -> _Series:
    """The series that counts for one that gets no row. There are few enough for the spare rows."""
    match series:
        case "refused_total", _:
            return series
        case "served", _, _, outcome, cache, *_:
            return ("served", "other", "other", outcome, cache, "", "")
    return (series[0], *["other"] * (len(series) - 1))


def exposition(workers: list[WorkerMetrics], candidates: Mapping[str, Candidate]) -> str:
    """All workers' counts together, in Prometheus's text format."""
    rows: dict[str, dict[str, list[float]]] = defaultdict(dict)

    def add(table: str, row: list[float], **labels: str) -> None:
        key = ",".join(
            f'{name}="{_escaped(value)}"'
            for name, value in labels.items()
            if value or name not in ("key", "alias")
        )
        before = rows[table].get(key, [0.0] * _WIDTH)
        rows[table][key] = [a + b for a, b in zip(before, row, strict=True)]

    for worker in workers:
        for series, start in worker.series():
            row = list(worker.numbers[start : start + _WIDTH])
            match series:
                case "served", suite, model, outcome, cache, key, alias:
                    labels, named = {"suite": suite, "model": model}, {"key": key, "alias": alias}
                    add("requests", row, **labels, outcome=outcome, cache=cache, **named)
                    add("models", row, **labels, alias=alias)
                    add("spend", row, **labels, **named)
                case "unseen", suite, model, alias:
                    add("spend", row, suite=suite, model=model, alias=alias)
                case event, *values:
                    add(event, row, **dict(zip(_EVENTS[event][1].split(), values, strict=True)))

    lines: list[str] = []

    def family(name: str, kind: str, about: str) -> str:
        lines.extend((f"# HELP evalship_{name} {about}", f"# TYPE evalship_{name} {kind}"))
        return f"evalship_{name}"

    def counter(name: str, about: str, table: str, column: int) -> None:
        name = family(name, "counter", about)
        lines.extend(f"{name}{{{key}}} {row[column]:.15g}" for key, row in rows[table].items())

    counter("requests_total", "Requests, by how they ended.", "requests", _REQUESTS)
    for name, (about, _) in _EVENTS.items():
        counter(name, about, name, _REQUESTS)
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
        ("traces_waiting", "gauge", "Traces that have yet to reach a shared store.", _WAITING),
    ):
        total = sum(worker.numbers[column] for worker in workers)
        name = family(name, kind, about)
        lines.append(f"{name} {total:.15g}")
    for name, about, column in (
        ("trace_store_down", "1 if any worker's last write of traces failed.", _STORE_DOWN),
        ("reload_failed", "1 if the last reload failed.", _RELOAD_FAILED_AT),
    ):
        name = family(name, "gauge", about)
        lines.append(f"{name} {any(worker.numbers[column] for worker in workers):d}")
    for name, about, state in (
        ("candidate_stopped", "1 if a suite's candidate was stopped as worse.", "is_stopped"),
        ("candidate_failed", "1 if a suite's candidate cannot be loaded.", "error"),
    ):
        name = family(name, "gauge", about)
        for suite, it in candidates.items():
            lines.append(f'{name}{{suite="{_escaped(suite)}"}} {bool(getattr(it, state)):d}')
    return "\n".join(lines) + "\n"


def _escaped(value: str) -> str:
    return value.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n")
