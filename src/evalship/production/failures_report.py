"""The report of `evalship failures` in a terminal. The HTML page uses its public parts."""

from collections.abc import Callable

from evalship.core.outcomes import Outcome
from evalship.production.summary import (
    MOST_TOOLS,
    FailureSummary,
    FigureChange,
    ToolFailures,
    TraceTotals,
)
from evalship.reports.advice import advice
from evalship.reports.numbers import count, duration, interval, money, percent
from evalship.reports.text import and_more, headed_table, line, paint, table

TOOLS_TITLE = "Tools that failed, even where the run went on"
_MAX_SLICES = 48
# How to write each figure that can change. Any other name is an outcome, whose figure is a rate.
_FIGURES: dict[str, tuple[str, Callable[[float], str]]] = {
    "failure_rate": ("failure rate", percent),
    "cache_rate": ("cache rate", percent),
    "escalation_rate": ("escalation rate", percent),
    "latency_p50": ("latency p50", duration),
    "latency_p95": ("latency p95", duration),
    "first_word_p95": ("first word p95", duration),
    "cost_per_request": ("cost per request", money),
}


def failures_report(summary: FailureSummary, period: str) -> list[str]:
    """The lines to print. `period` is a phrase such as "in the last 7d"."""
    lines = []
    if summary.failures:
        lines += [paint(f"Of {count(summary.failures, 'failure')} {period}", "bold")]
        lines += [*_shares(summary), ""]
    if summary.requests:
        verdict = paint(f"{headline(summary, period)}.", "bold" if summary.failures else "green")
        lines += [verdict, *table(figures(summary))]
    if summary.tools:
        lines += ["", paint(TOOLS_TITLE, "bold"), *_tools(summary)]
    if summary.before and summary.requests:
        rows = [[name, old, "→", new] for name, old, new in map(change_row, summary.changes)]
        title = change_title(summary, summary.before) + ("" if rows else ".")
        lines += ["", paint(title, "bold"), *table(rows, "<><>")]
    if summary.slices:
        lines += ["", *_slices(summary)]
    if summary.dropped:
        lines += ["", paint(dropped_line(summary), "yellow")]
    return lines


def headline(summary: FailureSummary, period: str) -> str:
    ending = f"({percent(summary.failure_rate)})" if summary.failures else period
    return f"{summary.failures:,} of {count(summary.requests, 'request')} failed {ending}"


def change_title(summary: FailureSummary, before: TraceTotals) -> str:
    since = f"since the period before ({count(before.requests, 'request')})"
    return f"Changed {since}" if summary.changes else f"No clear change {since}"


def dropped_line(summary: FailureSummary) -> str:
    return f"{count(summary.dropped, 'trace')} could not be saved, and no figure counts them."


def remedy(summary: FailureSummary, outcome: Outcome) -> str:
    """What to do about one kind of failure in production."""
    if outcome == "wrong_answer":  # These were flagged by someone, and have no `expect` to correct.
        return "turn them into cases with evalship promote, then improve the prompt or the model"
    if outcome == "crashed":  # Production has no target or check.
        return "find the step that raised with evalship traces ID"
    return advice(outcome, summary.latest[outcome].max_tokens)


def figures(totals: TraceTotals) -> list[list[str]]:
    """A name and a value for each figure that these requests have."""
    rows = [["latency", f"p50 {duration(totals.latency_p50)}, p95 {duration(totals.latency_p95)}"]]
    if totals.first_word_p50 is not None:
        waits = f"p50 {duration(totals.first_word_p50)}, p95 {duration(totals.first_word_p95)}"
        rows.append(["first word", waits])
    rows += [
        ["cost", _cost(totals) + _judge_cost(totals)],
        ["cached", percent(totals.cache_rate)],
        ["escalated", percent(totals.escalation_rate)],
    ]
    if totals.flagged:
        rows.append(["flagged", f"{totals.flagged:,}"])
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
        rows.append(["not judged", f"{totals.judge_errors:,}: {advice('judge_error')}"])
    return rows


def change_row(change: FigureChange) -> list[str]:
    """A change's name, its value before and its value now."""
    name, show = _FIGURES.get(change.name, (change.name, percent))
    return [name, show(change.before), show(change.now)]


def slice_rows(summary: FailureSummary) -> list[list[str]]:
    """A header, and then the latest or the worst slices."""
    shown = (
        summary.slices[-_MAX_SLICES:]
        if summary.by in ("hour", "day")
        else summary.slices[:_MAX_SLICES]
    )
    rows = [[str(summary.by), "requests", "failed", "p50", "p95", "cost", "cached", "failures"]]
    rows += [
        [
            line(part.key or "(none)", 40),
            f"{part.requests:,}",
            percent(part.failure_rate),
            duration(part.latency_p50),
            duration(part.latency_p95),
            _cost(part),
            percent(part.cache_rate, 0),
            ", ".join(f"{percent(n, 0)} {name}" for name, n in list(part.shares.items())[:2]),
        ]
        for part in shown
    ]
    return rows


def _cost(totals: TraceTotals) -> str:
    if totals.cost_usd is None and totals.known_cost_usd:
        return f"over {money(totals.known_cost_usd)}"
    return money(totals.cost_usd)


def _judge_cost(totals: TraceTotals) -> str:
    if totals.judge_cost_usd is None:
        return " (a judge's model has no price)"
    return f", of which judges {money(totals.judge_cost_usd)}" if totals.judge_cost_usd else ""


def _shares(summary: FailureSummary) -> list[str]:
    lines = []
    for outcome, share in summary.shares.items():
        latest = summary.latest[outcome]
        lines += [
            f"  {percent(share, 0):>4} {outcome}: {remedy(summary, outcome)}",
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
    head, *body = headed_table(slice_rows(summary), "<>>>>>>")
    return [head, *body, *and_more(len(summary.slices) - len(body), ", which --json lists")]
