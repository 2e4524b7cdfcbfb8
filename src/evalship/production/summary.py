"""What a period of traces adds up to, and how it differs from the period before."""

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

_SECONDS = {"hour": 3600, "day": 86400}
# Fewer requests than this say little about a 95th percentile or a mean cost.
_ENOUGH = 40
_NOTABLE_RATIO = 1.25


class Estimate(Struct):
    """The share of replies that judges would fail, in the suites whose replies they sampled."""

    rate: float
    low: float  # Of the 95% interval.
    high: float
    replies: int
    suites: list[str]


class Totals(Struct, kw_only=True):
    """Some requests, added up. Rates are of requests, and `shares` are of failures."""

    key: str | None = None  # The model, route, suite, or start of the hour or day, of a slice.
    requests: int
    failures: int
    failure_rate: float
    shares: dict[Outcome, float]
    outcomes: dict[Outcome, int]
    latency_p50: float | None
    latency_p95: float | None
    first_word_p50: float | None  # Of streams.
    first_word_p95: float | None
    cost_usd: float | None  # With that of sampled judges.
    known_cost_usd: float  # The part that has a price, when the whole is unknown.
    judge_cost_usd: float | None
    cache_rate: float
    escalation_rate: float
    flagged: int
    judged: int  # Replies that sampled judges gave a verdict on.
    judged_wrong: int
    judge_errors: int
    estimate: Estimate | None


class Change(Struct):
    """A figure that has moved by more than chance. An outcome's figure is its rate."""

    name: str
    before: float
    now: float


class Failures(Totals, kw_only=True):
    format: int = FORMAT
    since: float | None
    until: float
    dropped: int  # Traces that could not be saved, and so are in no figure here.
    latest: dict[Outcome, Trace]  # An example of each failure.
    by: By | None
    slices: list[Totals]
    before: Totals | None  # The equally long period that ends at `since`, if it has traces.
    changes: list[Change]


class _Sample(Struct):
    """One suite's replies, and sums of the weights of those that were judged."""

    suite: str
    replies: int
    weight: float
    wrong: float
    squares: float


class _Group(Struct):
    """One row of the query. SQLite has no percentile, so it hands over each timing."""

    key: Any
    latencies: list[int]
    first_words: list[int]
    failures: list[Outcome]
    failed_ids: list[str]
    sums: list[float]
    samples: list[_Sample] = []


def summarise(chosen: Filter, by: By | None = None) -> Failures:
    """Everything that `evalship failures` shows, from one pass over the traces.

    `chosen.outcomes` narrows what counts as a failure, and leaves the other requests in.
    """
    until = chosen.until or time.time()
    groups = _groups(chosen, by)
    now = _totals(groups)
    before = None
    if chosen.since is not None:
        earlier = replace(chosen, since=2 * chosen.since - until, until=chosen.since)
        before = _totals(found) if (found := _groups(earlier, None)) else None
    slices = [_totals([group], _label(group.key, by)) for group in groups] if by else []
    if by not in _SECONDS:
        slices.sort(key=lambda part: (-part.failures, -part.requests))
    lasts = [dict(zip(group.failures, group.failed_ids, strict=True)) for group in groups]
    return Failures(
        **msgspec.structs.asdict(now),
        since=chosen.since,
        until=until,
        dropped=_dropped(chosen, until),
        latest={kind: get_trace(max(ids.get(kind, "") for ids in lasts)) for kind in now.outcomes},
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
    slicer = f"CAST(started AS INTEGER) / {_SECONDS[by]}" if by in _SECONDS else by or "NULL"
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


def _estimate(groups: Sequence[_Group]) -> Estimate | None:
    """Each suite counts by its number of replies, however many of them were judged."""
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
    # Kish's effective sample size: unequal weights say less than their number would.
    size = replies**2 / sum(one.squares * (one.replies / one.weight) ** 2 for one in samples)
    return Estimate(rate, *wilson(rate * size, size), replies, sorted(one.suite for one in samples))


def _numbers(listed: str | None) -> list[int]:
    return sorted(msgspec.json.decode(f"[{listed or ''}]"))


def _totals(groups: Sequence[_Group], key: str | None = None) -> Totals:
    latencies = sorted(chain.from_iterable(group.latencies for group in groups))
    first_words = sorted(chain.from_iterable(group.first_words for group in groups))
    outcomes = Counter(chain.from_iterable(group.failures for group in groups))
    sums = [sum(group.sums[at] for group in groups) for at in range(10)]
    cost, priced, cached, escalated, flagged, judge_cost, judge_unpriced = sums[:7]
    judged_right, judged_wrong, judge_errors = sums[7:]
    requests, failures = len(latencies), outcomes.total()
    return Totals(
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
    if by in _SECONDS:
        return time.strftime("%Y-%m-%dT%H:00Z", time.gmtime(key * _SECONDS[by]))
    return str(key)


def _dropped(chosen: Filter, until: float) -> int:
    query = "SELECT count FROM drops WHERE time BETWEEN ? AND ? AND suite = coalesce(?, suite)"
    return sum(row[0] for row in select(query, [chosen.since or 0, until, chosen.suite]))


def _changes(before: Totals, now: Totals) -> Iterator[Change]:
    old, new = _rates(before), _rates(now)
    for name in new | old:
        a, b = old.get(name, 0.0), new.get(name, 0.0)
        low_a, high_a = wilson(a * before.requests, before.requests)
        low_b, high_b = wilson(b * now.requests, now.requests)
        # With many requests any difference is more than chance, so it must be sizeable too.
        if (high_a < low_b or high_b < low_a) and _is_notable(a, b):
            yield Change(name, a, b)
    if min(before.requests, now.requests) >= _ENOUGH:
        old, new = _amounts(before), _amounts(now)
        for name in new:
            if name in old and _is_notable(old[name], new[name]):
                yield Change(name, old[name], new[name])


def _rates(totals: Totals) -> dict[str, float]:
    return {
        "failure_rate": totals.failure_rate,
        **{outcome: count / totals.requests for outcome, count in totals.outcomes.items()},
        "cache_rate": totals.cache_rate,
        "escalation_rate": totals.escalation_rate,
    }


def _amounts(totals: Totals) -> dict[str, float]:
    amounts = {
        "latency_p50": totals.latency_p50,
        "latency_p95": totals.latency_p95,
        "first_word_p95": totals.first_word_p95,
        "cost_per_request": totals.cost_usd and totals.cost_usd / totals.requests,
    }
    return {name: amount for name, amount in amounts.items() if amount is not None}


def _is_notable(a: float, b: float) -> bool:
    return max(a, b) > _NOTABLE_RATIO * min(a, b)
