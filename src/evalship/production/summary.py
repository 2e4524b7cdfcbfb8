"""The figures behind `evalship failures`: totals for a period, and what changed since the last."""

import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any, Literal

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from evalship.core.intervals import wilson
from evalship.core.outcomes import Outcome
from evalship.tracing.queries import FORMAT, Filter, Trace, get_trace, select

By = Literal["model", "route", "suite", "hour", "day"]

SECONDS = {"hour": 3600, "day": 86400}  # The length of a slice of time.
MOST_TOOLS = 10  # That a report shows, each with its latest error.

# Fewer requests than this say little about a 95th percentile or a mean cost.
_MIN_REQUESTS = 40
_NOTABLE_RATIO = 1.25  # A figure that moves by a smaller factor is not reported as a change.


class JudgeEstimate(Struct):
    """The share of replies that judges would fail, in the suites whose replies they sampled."""

    rate: float
    low: float  # `low` and `high` are its 95% interval.
    high: float
    replies: int
    suites: list[str]


class TraceTotals(Struct, kw_only=True):
    """Figures for a set of requests. Rates are fractions of all requests; `shares`, of failures."""

    key: str | None = None  # For a slice: its model, route or suite, or when it starts.
    requests: int
    failures: int
    failure_rate: float
    shares: dict[Outcome, float]
    outcomes: dict[Outcome, int]
    latency_p50: float | None
    latency_p95: float | None
    first_word_p50: float | None  # Only streamed requests have one.
    first_word_p95: float | None
    cost_usd: float | None  # Includes sampled judges. None if any call has no price.
    known_cost_usd: float  # The cost of the calls that do have a price.
    judge_cost_usd: float | None
    cache_rate: float
    escalation_rate: float
    flagged: int
    judged: int  # Replies that sampled judges gave a verdict on.
    judged_wrong: int
    judge_errors: int
    estimate: JudgeEstimate | None


class FigureChange(Struct):
    """A figure that moved by more than chance would explain."""

    name: str  # A figure such as "latency_p95", or an outcome, in which case it is that one's rate.
    before: float
    now: float


class ToolFailures(Struct):
    """A tool that raised or reported an error, whether or not its traces failed."""

    name: str
    calls: int  # Those that were seen as steps of their own.
    failures: int
    latest: str  # The id of the last trace in which it failed.
    reason: str = ""  # Its error there.


class FailureSummary(TraceTotals, kw_only=True):
    """The totals of a period, with its slices and changes. This is also the JSON report."""

    format: int = FORMAT
    since: float | None
    until: float
    dropped: int  # Traces that could not be saved, and so are in no figure here.
    latest: dict[Outcome, Trace]  # The latest example of each kind of failure.
    tools: list[ToolFailures]  # The most failures first.
    by: By | None
    slices: list[TraceTotals]
    before: TraceTotals | None  # The equally long period that ends at `since`, if it has traces.
    changes: list[FigureChange]


class _Sample(Struct):
    """How many replies a suite gave, and sums of the sampling weights of the judged ones."""

    suite: str
    replies: int
    weight: float
    wrong: float
    squares: float


class _Group(Struct):
    """One row of the query. SQLite cannot compute percentiles, so the row lists every timing."""

    key: Any
    latencies: list[int]
    first_words: list[int]
    failures: list[Outcome]
    failed_ids: list[str]
    sums: list[float]
    samples: list[_Sample] = []


def summarise(chosen: Filter, by: By | None = None) -> FailureSummary:
    """Add up the chosen traces: `summarise(Filter(since=time.time() - 3600), by="model")`.

    `chosen.outcomes` narrows what counts as a failure. Other requests still count as requests.
    """
    until = chosen.until or time.time()
    groups = _groups(chosen, by)
    now = _totals(groups)
    before = None
    if chosen.since is not None:
        earlier = replace(chosen, since=2 * chosen.since - until, until=chosen.since)
        before = _totals(found) if (found := _groups(earlier, None)) else None
    slices = [_totals([group], _label(group.key, by)) for group in groups] if by else []
    if by not in SECONDS:
        slices.sort(key=lambda part: (-part.failures, -part.requests))
    lasts = [dict(zip(group.failures, group.failed_ids, strict=True)) for group in groups]
    return FailureSummary(
        **msgspec.structs.asdict(now),
        since=chosen.since,
        until=until,
        dropped=_dropped(chosen, until),
        latest={kind: get_trace(max(ids.get(kind, "") for ids in lasts)) for kind in now.outcomes},
        tools=_failing_tools(chosen),
        by=by,
        slices=slices,
        before=before,
        changes=list(_changes(before, now)) if before and now.requests else [],
    )


def _groups(chosen: Filter, by: By | None) -> list[_Group]:
    where, values = replace(chosen, outcomes=()).sql()
    failed = "outcome != 'ok'"
    if chosen.outcomes:
        failed += f" AND outcome IN ({','.join('?' * len(chosen.outcomes))})"
    slicer = f"CAST(started AS INTEGER) / {SECONDS[by]}" if by in SECONDS else by or "NULL"
    rows = select(
        f"""SELECT {slicer}, group_concat(latency), group_concat(first_word),
            group_concat(outcome || ',' || id) FILTER (WHERE {failed}),
            total(cost), count(cost), total(cache IN ('hit', 'semantic')), total(escalated),
            count(flagged), total(judge_cost), total(judge_unpriced), group_concat(judged)
        FROM traces WHERE {where} {"GROUP BY 1" if by else ""}""",
        [*chosen.outcomes, *values],
    )
    groups = []
    for key, latencies, first_words, failures, *sums, judged in rows:
        if latencies is not None:
            pairs = failures.split(",") if failures else []
            sums += map(_numbers(judged).count, (1, 0, -1))
            timings = _numbers(latencies), _numbers(first_words)
            groups.append(_Group(key, *timings, pairs[::2], pairs[1::2], sums))
    if any(judged for *_, judged in rows):
        samples = _samples(slicer, where, values)
        for group in groups:
            group.samples = samples[group.key]
    return groups


def _failing_tools(chosen: Filter) -> list[ToolFailures]:
    where, values = replace(chosen, outcomes=()).sql()
    # The first test spares a store of lone requests a second scan.
    query = f"""SELECT tools, count(*), max(id) FROM traces
        WHERE EXISTS (SELECT 1 FROM steps) AND {where} AND tools IS NOT NULL GROUP BY tools"""
    tools: dict[str, ToolFailures] = {}
    for listed, traces, latest in select(query, values):
        for name, failed, calls in msgspec.json.decode(listed):
            tool = tools.setdefault(name, ToolFailures(name, 0, 0, ""))
            tool.calls += calls * traces
            if failed:
                tool.failures, tool.latest = (
                    tool.failures + calls * traces,
                    max(tool.latest, latest),
                )
    failing = [tool for tool in tools.values() if tool.failures]
    failing.sort(key=lambda tool: (-tool.failures, tool.name))
    for tool in failing[:MOST_TOOLS]:
        steps = (it for it in get_trace(tool.latest).steps if it.outcome == "crashed")
        tool.reason = next((it.reason for it in steps if it.name == tool.name), "")
    return failing


def _samples(slicer: str, where: str, values: list[object]) -> defaultdict[Any, list[_Sample]]:
    weight = "iif(judged >= 0, ifnull(weight, 1), 0)"  # Traces of format 1 have none.
    rows = select(
        f"""SELECT {slicer}, suite, count(*), total({weight}), total({weight} * (judged = 0)),
            total({weight} * {weight})
        FROM traces WHERE {where} AND (outcome IN ('ok', 'wrong_answer') OR judged IS NOT NULL)
        GROUP BY 1, 2""",
        values,
    )
    samples = defaultdict(list)
    for key, *sample in rows:
        samples[key].append(_Sample(*sample))
    return samples


def _estimate(groups: Sequence[_Group]) -> JudgeEstimate | None:
    """Weight each suite by its number of replies, since suites are sampled at different rates."""
    suites: dict[str, _Sample] = {}
    for part in chain.from_iterable(group.samples for group in groups):
        whole = suites.setdefault(part.suite, _Sample(part.suite, 0, 0, 0, 0))
        whole.replies += part.replies
        whole.weight += part.weight
        whole.wrong += part.wrong
        whole.squares += part.squares
    samples = [sample for sample in suites.values() if sample.weight]
    if not samples:
        return None
    replies = sum(one.replies for one in samples)
    rate = sum(one.replies * (one.wrong / one.weight) for one in samples) / replies
    # Kish's effective sample size: a sample with unequal weights is worth fewer replies.
    size = replies**2 / sum(one.squares * (one.replies / one.weight) ** 2 for one in samples)
    return JudgeEstimate(
        rate, *wilson(rate * size, size), replies, sorted(one.suite for one in samples)
    )


def _numbers(listed: str | None) -> list[int]:
    return sorted(msgspec.json.decode(f"[{listed or ''}]"))


def _totals(groups: Sequence[_Group], key: str | None = None) -> TraceTotals:
    latencies = sorted(chain.from_iterable(group.latencies for group in groups))
    first_words = sorted(chain.from_iterable(group.first_words for group in groups))
    outcomes = Counter(chain.from_iterable(group.failures for group in groups))
    sums = [sum(group.sums[at] for group in groups) for at in range(10)]
    cost, priced, cached, escalated, flagged, judge_cost, judge_unpriced = sums[:7]
    judged_right, judged_wrong, judge_errors = sums[7:]
    requests, failures = len(latencies), outcomes.total()
    return TraceTotals(
        key=key,
        requests=requests,
        failures=failures,
        failure_rate=failures / max(1, requests),
        shares={outcome: count / failures for outcome, count in outcomes.most_common()},
        outcomes=dict(outcomes.most_common()),
        latency_p50=_percentile(latencies, 0.5),
        latency_p95=_percentile(latencies, 0.95),
        first_word_p50=_percentile(first_words, 0.5),
        first_word_p95=_percentile(first_words, 0.95),
        cost_usd=cost + judge_cost if priced == requests and not judge_unpriced else None,
        known_cost_usd=cost + judge_cost,
        judge_cost_usd=None if judge_unpriced else judge_cost,
        cache_rate=cached / max(1, requests),
        escalation_rate=escalated / max(1, requests),
        flagged=int(flagged),
        judged=int(judged_right + judged_wrong),
        judged_wrong=int(judged_wrong),
        judge_errors=int(judge_errors),
        estimate=_estimate(groups),
    )


def _percentile(microseconds: list[int], share: float) -> float | None:
    return microseconds[int(share * len(microseconds))] / 1e6 if microseconds else None


def _label(key: Any, by: By) -> str:
    if by in SECONDS:
        return time.strftime("%Y-%m-%dT%H:00Z", time.gmtime(key * SECONDS[by]))
    return str(key)


def _dropped(chosen: Filter, until: float) -> int:
    query = "SELECT count FROM drops WHERE time BETWEEN ? AND ? AND suite = coalesce(?, suite)"
    return sum(row[0] for row in select(query, [chosen.since or 0, until, chosen.suite]))


def _changes(before: TraceTotals, now: TraceTotals) -> Iterator[FigureChange]:
    old, new = _rates(before), _rates(now)
    for name in new | old:
        a, b = old.get(name, 0.0), new.get(name, 0.0)
        low_a, high_a = wilson(a * before.requests, before.requests)
        low_b, high_b = wilson(b * now.requests, now.requests)
        # With many requests any difference is more than chance, so it must be sizeable too.
        if (high_a < low_b or high_b < low_a) and _is_notable(a, b):
            yield FigureChange(name, a, b)
    if min(before.requests, now.requests) >= _MIN_REQUESTS:
        old, new = _amounts(before), _amounts(now)
        for name in new:
            if name in old and _is_notable(old[name], new[name]):
                yield FigureChange(name, old[name], new[name])


def _rates(totals: TraceTotals) -> dict[str, float]:
    return {
        "failure_rate": totals.failure_rate,
        **{outcome: count / totals.requests for outcome, count in totals.outcomes.items()},
        "cache_rate": totals.cache_rate,
        "escalation_rate": totals.escalation_rate,
    }


def _amounts(totals: TraceTotals) -> dict[str, float]:
    amounts = {
        "latency_p50": totals.latency_p50,
        "latency_p95": totals.latency_p95,
        "first_word_p95": totals.first_word_p95,
        "cost_per_request": totals.cost_usd and totals.cost_usd / totals.requests,
    }
    return {name: amount for name, amount in amounts.items() if amount is not None}


def _is_notable(a: float, b: float) -> bool:
    return max(a, b) > _NOTABLE_RATIO * min(a, b)
