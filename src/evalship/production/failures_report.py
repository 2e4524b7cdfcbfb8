"""The report of `evalship failures` in a terminal. The HTML page uses its public parts."""

from collections.abc import Callable, Iterator
from heapq import nlargest
from typing import NamedTuple

from evalship.core.outcomes import Outcome
from evalship.production.changes import FigureChange
from evalship.production.incidents import MOST_TOOLS, Failover, ToolFailures
from evalship.production.summary import FailureSummary, next_step
from evalship.production.totals import SECONDS, TraceTotals
from evalship.reports.causes import Causes
from evalship.reports.numbers import count, duration, interval, money, percent, spend, utc
from evalship.reports.terminal import causes_lines
from evalship.reports.text import and_more, headed_table, line, more, paint, table

TOOLS_TITLE = "Tools that failed, even where the run went on"
ALERTS_TITLE = "Needs attention"
_MAX_SLICES = 48
_MAX_ALERTS = 5  # Of each kind.
# How to write each figure that can change. Any other name is an outcome, whose figure is a rate.
_FIGURES: dict[str, tuple[str, Callable[[float], str]]] = {
    "failure_rate": ("failure rate", percent),
    "cache_rate": ("cache rate", percent),
    "escalation_rate": ("escalation rate", percent),
    "failover_rate": ("failover rate", percent),
    "latency_p50": ("latency p50", duration),
    "latency_p95": ("latency p95", duration),
    "first_word_p95": ("first word p95", duration),
    "cost_per_request": ("cost per request", money),
}


class Alert(NamedTuple):
    text: str
    detail: str = ""
    trace: str = ""  # The id of one that shows it.


def failures_report(summary: FailureSummary, period: str) -> list[str]:
    """The lines to print. `period` is a phrase such as "in the last 7d"."""
    lines, found = causes_lines(causes(summary)), list(alerts(summary))
    if summary.failures:
        lines += [paint(f"Of {count(summary.failures, 'failure')} {period}", "bold")]
        lines += [*_shares(summary), ""]
    if summary.requests:
        colour = "green" if mood(summary) == "good" else "bold"
        lines += [paint(f"{headline(summary, period)}.", colour), *table(figures(summary))]
    if found:
        lines += ["", paint(ALERTS_TITLE, "bold")]
    for text, detail, trace in found:
        lines.append(paint(f"  {text}", "yellow"))
        if detail or trace:
            lines.append(paint(f"       {f'{detail} {trace}'.strip()}", "dim"))
    if summary.tools:
        lines += ["", paint(TOOLS_TITLE, "bold"), *_tools(summary)]
    if summary.before and summary.requests:
        rows = [[name, old, "→", new] for name, old, new in map(change_row, summary.changes)]
        title = change_title(summary, summary.before) + ("" if rows else ".")
        lines += ["", paint(title, "bold"), *table(rows, "<><>")]
    if summary.slices:
        lines += ["", *_slices(summary)]
    return lines


def causes(summary: FailureSummary) -> Causes:
    failures = count(summary.failures, "failure")
    if summary.causes_among < summary.failures:
        failures = f"a random sample of {summary.causes_among:,} of the {failures}"
    return Causes(f"Causes of {failures}", summary.causes, summary.causes_among)


def headline(summary: FailureSummary, period: str) -> str:
    text = f"{summary.failures:,} of {count(summary.requests, 'request')} failed"
    if summary.only_outcomes:
        text += f" with {' or '.join(summary.only_outcomes)}"
    text += f" ({percent(summary.failure_rate)})" if summary.failures else f" {period}"
    text += only(summary)
    if summary.failed_over:
        text += f", {'and' if summary.failures else 'but'} {summary.failed_over:,} failed over"
    return text


def only(summary: FailureSummary) -> str:
    """The filters, to follow a phrase about requests."""
    return f" for {line(' and '.join(summary.filters), 200)}" if summary.filters else ""


def mood(summary: FailureSummary) -> str:
    """It is good only if nothing at all is known to be wrong."""
    if summary.failures:
        return "bad"
    if summary.only_outcomes or any(alerts(summary)):
        return "warn"
    return "even" if summary.filters else "good"


def alerts(summary: FailureSummary) -> Iterator[Alert]:
    """What an operator should know of, although it may have failed no request."""
    failovers = [_failover(one, summary.requests) for one in summary.failovers]
    changes = [
        Alert(
            f"{line(one.model, 60)} is served by {line(one.now, 60)} since {utc(one.time)}, "
            f"and before by {line(one.before, 60)}.",
            "Run evalship gate to see whether it answers as well. First:",
            one.first,
        )
        for one in summary.served_model_changes
    ]
    reloads = [
        Alert(
            f"The gateway {line(one.gateway, 60)} could not reload at {utc(one.time)}, and kept "
            f"its old suites{f' until {utc(one.fixed)}' if one.fixed else ''}.",
            line(one.error, 300),
        )
        for one in summary.failed_reloads
    ]
    candidates = [
        Alert(
            f"{line(one.suite, 60)} serves without its candidate, which could not be loaded "
            f"(last seen at {utc(one.time)}).",
            line(one.error, 300),
        )
        for one in summary.failed_candidates
    ]
    stops = [
        Alert(
            f"The candidate {one.version} of {line(one.suite, 60)} was stopped at "
            f"{utc(one.time)}: {line(one.reason, 300)}.",
            "Run evalship rollout on the suite to see what it got wrong.",
        )
        for one in summary.stopped_candidates
    ]
    for kind in (stops, failovers, changes, reloads, candidates):
        yield from kind[:_MAX_ALERTS]
        if len(kind) > _MAX_ALERTS:
            yield Alert(more(len(kind) - _MAX_ALERTS, " like these, which --json lists"))
    if until := summary.store_down_until:
        if summary.dropped:
            lost = (
                f"{count(summary.dropped, 'trace')} could not be saved, and no figure counts them."
            )
            yield Alert(lost, f"The trace store was down or too slow, last at {utc(until)}.")
        else:
            yield Alert(f"The trace store was down until {utc(until)}. No trace was lost.")


def _failover(one: Failover, requests: int) -> Alert:
    causes = [f"{number:,} {outcome}" for outcome, number in one.outcomes.items()]
    causes += [f"{one.skipped:,} skipped"] * bool(one.skipped)
    ends = [f"{line(name, 60)} answered {number:,}" for name, number in one.answered_by.items()]
    if unanswered := one.requests - sum(one.answered_by.values()):
        ends.append(f"no model answered {unanswered:,}")
    return Alert(
        f"{line(one.model, 60)} failed over in {one.requests:,} of {count(requests, 'request')} "
        f"({', '.join(causes)}); {', '.join(ends)}.",
        f"Latest, at {utc(one.time)}:",
        one.latest,
    )


def change_title(summary: FailureSummary, before: TraceTotals) -> str:
    since = f"since the period before ({count(before.requests, 'request')})"
    return f"Changed {since}" if summary.changes else f"No clear change {since}"


def remedy(summary: FailureSummary, outcome: Outcome) -> str:
    """What to do about one kind of failure, unless a cause has said it."""
    return "" if causes(summary).explains(outcome) else next_step(summary.latest, outcome)


def figures(totals: TraceTotals) -> list[list[str]]:
    """A name and a value for each figure that these requests have."""
    rows = [["latency", f"p50 {duration(totals.latency_p50)}, p95 {duration(totals.latency_p95)}"]]
    if totals.first_word_p50 is not None:
        waits = f"p50 {duration(totals.first_word_p50)}, p95 {duration(totals.first_word_p95)}"
        rows.append(["first word", waits])
    rows += [
        ["cost", total_spend(totals) + _cost_parts(totals)],
        ["cached", percent(totals.cache_rate)],
        ["escalated", percent(totals.escalation_rate)],
    ]
    if totals.flagged:
        rows.append(["flagged", f"{totals.flagged:,}"])
    if totals.good:
        rows.append(["thumbs-up", f"{totals.good:,}"])
    if totals.judged:
        sample = f"{totals.judged_wrong:,} of {totals.judged:,} sampled replies failed"
        # Only a sample is judged, so the failure rate misses most of the wrong answers.
        if estimate := totals.estimate:
            replies = f"the {estimate.replies:,} in {line(', '.join(estimate.suites), 60)}"
            bounds = interval((estimate.low, estimate.high))
            sample += f", so probably {bounds} of {replies} would"
        rows.append(["judges", sample])
        rows.append(
            ["", "not audited on these replies: `evalship audit` scores a judge on its suite"]
        )
    if totals.judge_errors:
        rows.append(["not judged", f"{totals.judge_errors:,}: the judge was down or unclear"])
    return rows


def change_row(change: FigureChange) -> list[str]:
    """A change's name, its value before and its value now."""
    name, show = _FIGURES.get(change.name, (change.name, percent))
    return [name, show(change.before), show(change.now)]


def slice_table(summary: FailureSummary) -> tuple[list[list[str]], str]:
    """A header and the latest slices, or the worst and the costliest; and what is left out."""
    slices, half = summary.slices, _MAX_SLICES // 2
    if summary.by in SECONDS or len(slices) <= _MAX_SLICES:
        shown, which = slices[-_MAX_SLICES:], "the latest"
    else:
        costliest = nlargest(half, slices[half:], key=lambda part: part.known_cost_usd)
        shown = slices[:half] + costliest
        which = f"the {half} with the most failures, then the {half} that spent the most"
    heading = f"{summary.by} (UTC)" if summary.by in SECONDS else str(summary.by)
    rows = [[heading, "requests", "failed", "cost", "p50", "p95", "cached", "failures"]]
    rows += [
        [
            _slice_name(summary, part.key or "(none)"),
            f"{part.requests:,}",
            percent(part.failure_rate),
            total_spend(part),
            duration(part.latency_p50),
            duration(part.latency_p95),
            percent(part.cache_rate, 0),
            ", ".join(f"{percent(n, 0)} {name}" for name, n in list(part.shares.items())[:2]),
        ]
        for part in shown
    ]
    if len(shown) == len(slices):
        return rows, ""
    keys = {part.key for part in shown}
    rest = [part for part in slices if part.key not in keys]
    requests = count(sum(part.requests for part in rest), "request")
    failures = count(sum(part.failures for part in rest), "failure")
    cost = spend(sum(it.known_cost_usd for it in rest), all(it.cost_usd is not None for it in rest))
    return rows, (
        f"… and {len(rest):,} more ({requests}, {failures}, cost {cost}), which --json lists. "
        f"Above are {which}."
    )


def _slice_name(summary: FailureSummary, key: str) -> str:
    if summary.by not in SECONDS:
        return line(key, 40)
    return key[:10] if summary.by == "day" else f"{key[:10]} {key[11:16]}"


def total_spend(totals: TraceTotals) -> str:
    return spend(totals.known_cost_usd, totals.cost_usd is not None)


def _cost_parts(totals: TraceTotals) -> str:
    parts = {"judge": totals.judge_cost_usd, "shadow": totals.shadow_cost_usd}
    known = " and ".join(f"{name}s {money(cost)}" for name, cost in parts.items() if cost)
    unknown = (f" (a {name}'s model has no price)" for name, cost in parts.items() if cost is None)
    return (f", of which {known}" if known else "") + "".join(unknown)


def _shares(summary: FailureSummary) -> list[str]:
    """An outcome that a cause has explained needs only its share."""
    shares = {it: f"{percent(share, 0)} {it}" for it, share in summary.shares.items()}
    bare = [text for outcome, text in shares.items() if not remedy(summary, outcome)]
    lines = [f"  {', '.join(bare)}"] * bool(bare)
    for outcome, text in shares.items():
        if step := remedy(summary, outcome):
            latest = summary.latest[outcome]
            lines += [
                f"  {text}: {step}",
                paint(f"       {line(f'latest: {latest.request_id}  {latest.reason}')}", "dim"),
            ]
    return lines


def tool_rate(tool: ToolFailures) -> str:
    return (
        f"{tool.failures:,} of {count(tool.calls, 'call')} ({percent(tool.failures / tool.calls)})"
    )


def _tools(summary: FailureSummary) -> list[str]:
    lines = []
    for tool in summary.tools[:MOST_TOOLS]:
        lines += [
            f"  {line(tool.name, 60)}: {tool_rate(tool)}",
            paint(f"       {line(f'latest: {tool.latest}  {tool.reason}')}", "dim"),
        ]
    return [*lines, *and_more(len(summary.tools) - MOST_TOOLS, ", which --json lists")]


def _slices(summary: FailureSummary) -> list[str]:
    rows, cut = slice_table(summary)
    return [*headed_table(rows, "<>>>>>>"), *([paint(f"  {cut}", "dim")] if cut else [])]
