"""The queries that add up a period's traces: as a whole, in slices, and hour by hour."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import chain
from operator import attrgetter
from typing import Any, NamedTuple

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from evalship.core.intervals import wilson
from evalship.core.outcomes import Outcome
from evalship.production.filters import By
from evalship.production.incidents import most_first
from evalship.reports.numbers import utc
from evalship.tracing.queries import Filter, select

SECONDS = {"hour": 3600, "day": 86400}  # The length of a slice of time.

_SAMPLE = 5_000  # Timings, of which a percentile is nearly always within `_MARGIN` of its place.
_MARGIN = 125


class JudgeEstimate(Struct):
    """The share of replies that judges would fail, in the suites whose replies they sampled."""

    rate: float
    low: float  # `low` and `high` are its 95% interval.
    high: float
    replies: int
    suites: list[str]


class TraceTotals(Struct, kw_only=True):
    """Figures for a set of requests. Rates are fractions of all requests; `shares`, of failures."""

    key: str | None = None  # For a slice: what its requests share, or when it starts.
    requests: int
    failures: int
    failure_rate: float
    shares: dict[Outcome, float]
    outcomes: dict[Outcome, int]
    latency_p50: float | None
    latency_p95: float | None
    first_word_p50: float | None  # Only streamed requests have one.
    first_word_p95: float | None
    cost_usd: float | None  # Includes sampled judges and shadows. None if any call has no price.
    known_cost_usd: float  # The cost of the calls that do have a price.
    judge_cost_usd: float | None
    shadow_cost_usd: float | None  # With the judges of their replies.
    cache_rate: float
    escalation_rate: float
    failed_over: int  # Requests that went on to another model, since one could not be reached.
    flagged: int
    good: int  # Replies that were given a thumbs-up.
    judged: int  # Replies that sampled judges gave a verdict on.
    judged_wrong: int
    judge_errors: int
    estimate: JudgeEstimate | None


class TraceTally(NamedTuple):
    totals: TraceTotals
    slices: list[TraceTotals]
    failed: list[tuple[str, Outcome]]  # Each failure's id and outcome, oldest first.
    has_tools: bool


class _Sample(Struct):
    """How many replies a suite gave, and sums of the sampling weights of the judged ones."""

    suite: str
    replies: int
    weight: float
    wrong: float
    squares: float


class _Sums(NamedTuple):
    cost: float = 0
    priced: int = 0
    cached: int = 0
    escalated: int = 0
    judge_cost: float = 0
    judge_unpriced: int = 0
    failed_over: int = 0
    with_tools: int = 0
    flagged: int = 0
    good: int = 0
    judged_right: int = 0
    judged_wrong: int = 0
    judge_errors: int = 0
    shadow_cost: float = 0
    shadow_unpriced: int = 0


class _Group(Struct, gc=False):
    """One row of the query. It lists every timing, since SQLite cannot compute percentiles.

    PostgreSQL can, but sorts no faster than we do, and could not add up its slices' timings.
    """

    key: Any
    latencies: list[int]
    first_words: list[int]
    failures: list[Outcome]
    failed_ids: list[str]
    sums: _Sums
    samples: Sequence[_Sample] = ()


def add_up(chosen: Filter, by: By | None) -> TraceTally:
    """`chosen.outcomes` narrows what counts as a failure. Other requests still count."""
    groups = _groups(chosen, by)
    if any(group.sums.judged_right or group.sums.judged_wrong for group in groups):
        _add_samples(groups, replace(chosen, outcomes=()), by)
    whole = _joined(groups)
    failed = sorted(zip(whole.failed_ids, whole.failures, strict=True))
    slices = _slices(groups, by) if by else []
    return TraceTally(_totals(whole), slices, failed, bool(whole.sums.with_tools))


def totals_of(chosen: Filter) -> TraceTotals | None:
    """Without the judges' estimate. None if there are no requests."""
    found = _groups(chosen, None)
    return _totals(found[0]) if found and found[0].latencies else None


def hourly_outcomes(chosen: Filter) -> dict[int, Counter[Outcome]]:
    """By the Unix time of each hour, how its requests ended. Any that did not fail count as ok."""
    where, values = replace(chosen, outcomes=()).sql()
    # Counting lists takes less time than the sort behind a GROUP BY.
    query = f"""SELECT group_concat(at),
            group_concat(at || ',' || outcome) FILTER (WHERE {_failed(chosen)})
        FROM (SELECT {_slicer("hour")} AS at, outcome FROM traces WHERE {where}) AS it"""
    hours: dict[int, Counter[Outcome]] = {}
    for every, failures in select(query, [*chosen.outcomes, *values]):
        hours = {at: Counter({"ok": n}) for at, n in Counter(_numbers(every)).items()}
        pairs = failures.split(",") if failures else []
        for at, outcome in zip(map(int, pairs[::2]), pairs[1::2], strict=True):
            hours[at]["ok"] -= 1
            hours[at][outcome] += 1
    return {at * SECONDS["hour"]: hours[at] for at in sorted(hours)}


def _failed(chosen: Filter) -> str:
    """The condition for a failure. Its parameters are `chosen.outcomes`."""
    only = f" AND outcome IN ({','.join('?' * len(chosen.outcomes))})"
    return "outcome != 'ok'" + only * bool(chosen.outcomes)


def _slices(groups: list[_Group], by: By) -> list[TraceTotals]:
    slices = [_totals(group, _label(group.key, by)) for group in groups]
    slices.sort(key=lambda part: part.key or "")
    if by not in SECONDS:
        slices.sort(key=lambda part: (-part.failures, -part.requests))
    return slices


def _slicer(by: By | None) -> str:
    if by in SECONDS:
        return f"CAST(floor(started) AS BIGINT) / {SECONDS[by]}"
    return f'"{by}"' if by else "0"


def _groups(chosen: Filter, by: By | None) -> list[_Group]:
    where, values = replace(chosen, outcomes=()).sql()
    rows = select(
        f"""SELECT {_slicer(by)}, group_concat(latency), group_concat(first_word),
            group_concat(outcome || ',' || id) FILTER (WHERE {_failed(chosen)}),
            group_concat(flagged), group_concat(judged),
            coalesce(sum(cost), 0.0), count(cost),
            count(*) FILTER (WHERE cache IN ('hit', 'semantic')), sum(escalated),
            coalesce(sum(judge_cost), 0.0), coalesce(sum(judge_unpriced), 0),
            count(failovers), count(tools)
        FROM traces WHERE {where} {"GROUP BY 1" if by else ""}""",
        [*chosen.outcomes, *values],
    )
    groups = []
    for key, latencies, first_words, failures, flagged, judged, *sums in rows:
        if latencies is not None:
            pairs = failures.split(",") if failures else []
            sums += map(_numbers(flagged).count, (1, 0))
            sums += map(_numbers(judged).count, (1, 0, -1))
            timings = _numbers(latencies), _numbers(first_words)
            groups.append(_Group(key, *timings, pairs[::2], pairs[1::2], _Sums(*sums)))
    # The index of trials spares a store that has had none the second pass.
    any_trial = "SELECT 1 FROM traces WHERE trial IS NOT NULL ORDER BY trial LIMIT 1"
    if not chosen.evals and select(any_trial, []):
        _add_shadows(groups, chosen, by)
    return groups


def _add_shadows(groups: list[_Group], chosen: Filter, by: By | None) -> None:
    """A shadow's spend counts, but its calls are not requests."""
    where, values = replace(chosen, outcomes=(), shadows=True).sql()
    rows = select(
        f"""SELECT {_slicer(by)}, count(*), coalesce(sum(cost), 0) + coalesce(sum(judge_cost), 0),
            count(*) - count(cost) + coalesce(sum(judge_unpriced), 0)
        FROM traces WHERE {where} {"GROUP BY 1" if by else ""}""",
        values,
    )
    by_key = {group.key: group for group in groups}
    for key, calls, cost, unpriced in rows:
        if calls:
            if (group := by_key.get(key)) is None:
                groups.append(group := _Group(key, [], [], [], [], _Sums()))
            group.sums = group.sums._replace(shadow_cost=cost, shadow_unpriced=unpriced)


def _joined(groups: list[_Group]) -> _Group:
    if len(groups) == 1:
        return groups[0]

    def all_of(name: str) -> list[Any]:
        return list(chain.from_iterable(map(attrgetter(name), groups)))

    timings = all_of("latencies"), all_of("first_words")
    sums = _Sums(*map(sum, zip(*(group.sums for group in groups), strict=True)))
    return _Group(None, *timings, all_of("failures"), all_of("failed_ids"), sums, all_of("samples"))


def _add_samples(groups: list[_Group], chosen: Filter, by: By | None) -> None:
    where, values = chosen.sql()
    weight = "coalesce(weight, 1)"  # Traces of format 1 have none.
    rows = select(
        f"""SELECT {_slicer(by)}, suite, count(*), sum({weight}) FILTER (WHERE judged >= 0),
            sum({weight}) FILTER (WHERE judged = 0),
            sum({weight} * {weight}) FILTER (WHERE judged >= 0)
        FROM traces WHERE {where} AND (outcome IN ('ok', 'wrong_answer') OR judged IS NOT NULL)
        GROUP BY 1, 2""",
        values,
    )
    samples = defaultdict(list)
    for key, suite, replies, weights, wrong, squares in rows:
        samples[key].append(_Sample(suite, replies, weights or 0, wrong or 0, squares or 0))
    for group in groups:
        group.samples = samples[group.key]


def _estimate(parts: Sequence[_Sample]) -> JudgeEstimate | None:
    """Weight each suite by its number of replies, since suites are sampled at different rates."""
    if not any(part.weight for part in parts):
        return None
    suites: dict[str, _Sample] = {}
    for part in parts:
        whole = suites.setdefault(part.suite, _Sample(part.suite, 0, 0, 0, 0))
        whole.replies += part.replies
        whole.weight += part.weight
        whole.wrong += part.wrong
        whole.squares += part.squares
    samples = [suites[name] for name in sorted(suites) if suites[name].weight]
    replies = sum(one.replies for one in samples)
    rate = sum(one.replies * (one.wrong / one.weight) for one in samples) / replies
    # Kish's effective sample size: a sample with unequal weights is worth fewer replies.
    size = replies**2 / sum(one.squares * (one.replies / one.weight) ** 2 for one in samples)
    rate, low, high = map(_rounded, (rate, *wilson(rate * size, size)))
    return JudgeEstimate(rate, low, high, replies, [one.suite for one in samples])


def _numbers(listed: str | None) -> list[int]:
    return msgspec.json.decode(f"[{listed}]") if listed else []


def _rounded(number: float) -> float:
    """The last digits of a sum depend on the order in which an engine adds."""
    return float(f"{number:.10g}") if number else 0.0


def _totals(group: _Group, key: str | None = None) -> TraceTotals:
    latencies, first_words, sums = group.latencies, group.first_words, group.sums
    outcomes = most_first(Counter(group.failures)) if group.failures else {}
    requests, failures = len(latencies), len(group.failures)
    cost = _rounded(sums.cost + sums.judge_cost + sums.shadow_cost)
    is_priced = sums.priced == requests and not (sums.judge_unpriced or sums.shadow_unpriced)
    return TraceTotals(
        key=key,
        requests=requests,
        failures=failures,
        failure_rate=failures / max(1, requests),
        shares={outcome: count / failures for outcome, count in outcomes.items()},
        outcomes=outcomes,
        latency_p50=_percentile(latencies, 0.5),
        latency_p95=_percentile(latencies, 0.95),
        first_word_p50=_percentile(first_words, 0.5),
        first_word_p95=_percentile(first_words, 0.95),
        cost_usd=cost if is_priced else None,
        known_cost_usd=cost,
        judge_cost_usd=None if sums.judge_unpriced else _rounded(sums.judge_cost),
        shadow_cost_usd=None if sums.shadow_unpriced else _rounded(sums.shadow_cost),
        cache_rate=sums.cached / max(1, requests),
        escalation_rate=sums.escalated / max(1, requests),
        failed_over=sums.failed_over,
        flagged=sums.flagged,
        good=sums.good,
        judged=sums.judged_right + sums.judged_wrong,
        judged_wrong=sums.judged_wrong,
        judge_errors=sums.judge_errors,
        estimate=_estimate(group.samples),
    )


def _percentile(microseconds: list[int], share: float) -> float | None:
    """It is exact. A long list is not sorted whole, but only where a sample says to look."""
    rank = int(share * len(microseconds))
    if (step := len(microseconds) // _SAMPLE) > 2:
        sample, at = sorted(microseconds[::step]), rank // step
        low, high = sample[at - _MARGIN], sample[at + _MARGIN]
        above = [one for one in microseconds if one >= low]
        near = sorted([one for one in above if one <= high])
        if 0 <= (place := rank - len(microseconds) + len(above)) < len(near):
            return near[place] / 1e6
    microseconds.sort()
    return microseconds[rank] / 1e6 if microseconds else None


def _label(key: Any, by: By) -> str | None:
    if by in SECONDS:
        return utc(key * SECONDS[by], "%Y-%m-%dT%H:00Z")
    return None if key is None else str(key)
