"""The figures behind `evalship failures`: totals for a period, and what changed since the last."""

import random
import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import chain
from operator import attrgetter
from typing import Any, Literal, NamedTuple

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from evalship.core.intervals import wilson
from evalship.core.outcomes import Outcome
from evalship.production import incidents
from evalship.production.incidents import Failover, ServedModelChange, ToolFailures, most_first
from evalship.reports.advice import advice
from evalship.reports.causes import Cause, Failed, find_causes
from evalship.reports.text import input_text
from evalship.tracing.candidates import FailedCandidate, failed_candidates
from evalship.tracing.queries import FORMAT, Filter, Trace, get_trace, get_traces, select
from evalship.tracing.reloads import FailedReload, failed_reloads

By = Literal["model", "route", "suite", "user", "key", "version", "hour", "day"]

SECONDS = {"hour": 3600, "day": 86400}  # The length of a slice of time.

# Fewer requests than this say little about a 95th percentile or a mean cost.
_MIN_REQUESTS = 40
_SAMPLE = 5_000  # Timings, of which a percentile is nearly always within `_MARGIN` of its place.
_MARGIN = 125
_MOST_READ = 300  # Of the failures, to find their causes.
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


class FigureChange(Struct):
    """A figure that moved by more than chance would explain."""

    name: str  # A figure such as "latency_p95", or an outcome, in which case it is that one's rate.
    before: float
    now: float


class FailureSummary(TraceTotals, kw_only=True):
    """The totals of a period, with its slices and changes. This is also the JSON report."""

    format: int = FORMAT
    since: float | None
    until: float
    filters: list[str]  # What narrows the requests, in words.
    only_outcomes: tuple[str, ...]  # If there are any, no others count as failures.
    dropped: int  # Traces that could not be saved, and so are in no figure here.
    store_down_until: float | None  # The last time that the store took traces again.
    failovers: list[Failover]  # The most requests first.
    served_model_changes: list[ServedModelChange]  # The latest first.
    failed_reloads: list[FailedReload]
    failed_candidates: list[FailedCandidate]
    stopped_candidates: list[incidents.StoppedCandidate]  # The latest first.
    latest: dict[Outcome, Trace]  # The latest example of each kind of failure.
    causes: list[Cause] = []  # The largest first.
    causes_among: int = 0  # The failures that were read for them: all, or a sample.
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


def summarise(chosen: Filter, by: By | None = None) -> FailureSummary:
    """Add up the chosen traces: `summarise(Filter(since=time.time() - 3600), by="model")`.

    `chosen.outcomes` narrows what counts as a failure. Other requests still count as requests.
    """
    until = time.time() if chosen.until is None else min(chosen.until, time.time())
    every = replace(chosen, outcomes=())
    groups = _groups(chosen, by)
    if any(group.sums.judged_right or group.sums.judged_wrong for group in groups):
        _add_samples(groups, every, by)
    now = _totals(whole := _joined(groups))
    before = earliest = None
    if chosen.since is not None:
        earliest = 2 * chosen.since - until
        found = _groups(replace(chosen, since=earliest, until=chosen.since), None)
        before = _totals(found[0]) if found and found[0].latencies else None
    failed = sorted(zip(whole.failed_ids, whole.failures, strict=True))
    latest = {kind: id for id, kind in failed}
    has_either = whole.sums.with_tools or now.failed_over
    tools, failovers = incidents.tools_and_failovers(every) if has_either else ([], [])
    dropped, store_down_until = incidents.drops(chosen, until)
    examples = {kind: get_trace(latest[kind]) for kind in now.outcomes}
    read = [id for id, _ in random.Random(0).sample(failed, min(len(failed), _MOST_READ))]
    traces = get_traces(sorted(read, reverse=True))
    return FailureSummary(
        **msgspec.structs.asdict(now),
        since=chosen.since,
        until=until,
        filters=_filters(chosen),
        only_outcomes=chosen.outcomes,
        dropped=dropped,
        store_down_until=store_down_until,
        failovers=failovers,
        served_model_changes=incidents.served_model_changes(every, earliest) if groups else [],
        failed_reloads=failed_reloads(chosen.since or 0, until),
        failed_candidates=failed_candidates(chosen.since or 0, until, chosen.suite),
        stopped_candidates=incidents.stopped_candidates(chosen, until),
        latest=examples,
        causes=find_causes(map(_failed, traces), partial(next_step, examples)),
        causes_among=len(read),
        tools=tools,
        by=by,
        slices=_slices(groups, by) if by else [],
        before=before,
        changes=list(_changes(before, now)) if before and now.requests else [],
    )


def next_step(latest: dict[Outcome, Trace], outcome: Outcome) -> str:
    """What to do about one kind of failure in production."""
    if outcome == "wrong_answer":  # These were flagged by someone, and have no `expect` yet.
        return "turn them into cases with evalship promote, and evalship run finds their causes"
    if outcome == "crashed":  # Production has no target or check.
        return "find the step that raised with evalship traces ID"
    return advice(outcome, latest[outcome].max_tokens if outcome in latest else None)


def _failed(trace: Trace) -> Failed:
    # A guard that is not enforced may have objected too, but did not fail the request.
    verdicts = [one for one in (*trace.guards, *trace.judges) if one.outcome == trace.outcome]
    texts = "" if trace.input is None else input_text(trace.input), trace.output
    return Failed(trace.request_id, trace.outcome, trace.reason, verdicts, trace.steps, *texts)


def slices_of(chosen: Filter, by: By) -> list[TraceTotals]:
    """Only the slices of a summary, without judges' estimates."""
    return _slices(_groups(chosen, by), by)


def _slices(groups: list[_Group], by: By) -> list[TraceTotals]:
    slices = [_totals(group, _label(group.key, by)) for group in groups]
    slices.sort(key=lambda part: part.key or "")
    if by not in SECONDS:
        slices.sort(key=lambda part: (-part.failures, -part.requests))
    return slices


def _filters(chosen: Filter) -> list[str]:
    given = {"suite": chosen.suite, "model": chosen.model, "route": chosen.route}
    names = (f"{name} {value}" for name, value in given.items() if value is not None)
    # An id may be personal data, and a report gets passed around.
    people = (f"one {it}" for it in ("user", "session") if getattr(chosen, it) is not None)
    return [*["evals"] * chosen.evals, *names, *people]


def _slicer(by: By | None) -> str:
    if by in SECONDS:
        return f"CAST(floor(started) AS BIGINT) / {SECONDS[by]}"
    return f'"{by}"' if by else "0"


def _groups(chosen: Filter, by: By | None) -> list[_Group]:
    where, values = replace(chosen, outcomes=()).sql()
    failed = "outcome != 'ok'"
    if chosen.outcomes:
        failed += f" AND outcome IN ({','.join('?' * len(chosen.outcomes))})"
    rows = select(
        f"""SELECT {_slicer(by)}, group_concat(latency), group_concat(first_word),
            group_concat(outcome || ',' || id) FILTER (WHERE {failed}),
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
    if not chosen.evals and select("SELECT 1 FROM traces WHERE trial IS NOT NULL LIMIT 1", []):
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
        return time.strftime("%Y-%m-%dT%H:00Z", time.gmtime(key * SECONDS[by]))
    return None if key is None else str(key)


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
        "failover_rate": totals.failed_over / totals.requests,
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
