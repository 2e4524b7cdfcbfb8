"""Production's failures, in a terminal: the shares first, each with what to do about it."""

from collections.abc import Callable

from evalship.core.outcomes import Outcome
from evalship.production.summary import Change, Failures, Totals
from evalship.reports.advice import advice
from evalship.reports.numbers import count, duration, interval, money, percent
from evalship.reports.text import and_more, headed_table, line, paint, table

_SLICES = 48


def failures_report(found: Failures, period: str) -> list[str]:
    lines = []
    if found.failures:
        lines += [paint(f"Of {count(found.failures, 'failure')} {period}", "bold")]
        lines += [*_shares(found), ""]
    if found.requests:
        verdict = paint(verdict_line(found, period), "bold" if found.failures else "green")
        lines += [verdict, *table(figures(found))]
    if found.before and found.requests:
        rows = [[name, old, "→", new] for name, old, new in map(change_row, found.changes)]
        lines += ["", paint(change_title(found, found.before), "bold"), *table(rows, "<><>")]
    if found.slices:
        lines += ["", *_slices(found)]
    if found.dropped:
        lines += ["", paint(dropped_line(found), "yellow")]
    return lines


def verdict_line(found: Failures, period: str) -> str:
    ending = f"({percent(found.failure_rate)})" if found.failures else period
    return f"{found.failures:,} of {count(found.requests, 'request')} failed {ending}."


def change_title(found: Failures, before: Totals) -> str:
    since = f"since the period before ({count(before.requests, 'request')})"
    return f"Changed {since}" if found.changes else f"No clear change {since}."


def dropped_line(found: Failures) -> str:
    return f"{count(found.dropped, 'trace')} could not be saved, and no figure counts them."


def action(found: Failures, outcome: Outcome) -> str:
    """What to do about one way of failing, in production."""
    if outcome == "wrong_answer":  # There is no `expect` to correct: someone flagged these.
        return "turn them into cases with evalship promote, then improve the prompt or the model"
    return advice(outcome, found.latest[outcome].max_tokens)


def figures(totals: Totals) -> list[list[str]]:
    """A name and a value for each figure that these requests have."""
    rows = [["latency", f"p50 {duration(totals.latency_p50)}, p95 {duration(totals.latency_p95)}"]]
    if totals.first_word_p50 is not None:
        waits = f"p50 {duration(totals.first_word_p50)}, p95 {duration(totals.first_word_p95)}"
        rows.append(["first word", waits])
    rows += [
        ["cost", _cost(totals) + _judges_part(totals)],
        ["cached", percent(totals.cache_rate)],
        ["escalated", percent(totals.escalation_rate)],
    ]
    if totals.flagged:
        rows.append(["flagged", f"{totals.flagged:,}"])
    if totals.judged:
        sample = f"{totals.judged_wrong:,} of {totals.judged:,} sampled replies failed"
        # Only a sample is judged, so the failure rate holds few of the wrong answers.
        if found := totals.estimate:
            replies = f"the {found.replies:,} in {line(', '.join(found.suites), 60)}"
            sample += f", so probably {interval((found.low, found.high))} of {replies} would"
        rows.append(["judges", sample])
        rows.append(
            ["", "not audited on these replies: `evalship audit` scores a judge on its suite"]
        )
    if totals.judge_errors:
        rows.append(["not judged", f"{totals.judge_errors:,}: {advice('judge_error')}"])
    return rows


def change_row(change: Change) -> list[str]:
    """A change's name, its value before and its value now."""
    name = change.name
    if name.endswith(("_p50", "_p95", "_rate", "_request")):
        name = name.replace("_", " ")
    show: Callable[[float], str] = percent
    if name.endswith(("p50", "p95", "request")):
        show = money if name.startswith("cost") else duration
    return [name, show(change.before), show(change.now)]


def _cost(totals: Totals) -> str:
    if totals.cost_usd is None and totals.known_cost_usd:
        return f"over {money(totals.known_cost_usd)}"
    return money(totals.cost_usd)


def _judges_part(totals: Totals) -> str:
    if totals.judge_cost_usd is None:
        return " (a judge's model has no price)"
    return f", of which judges {money(totals.judge_cost_usd)}" if totals.judge_cost_usd else ""


def _shares(found: Failures) -> list[str]:
    lines = []
    for outcome, share in found.shares.items():
        latest = found.latest[outcome]
        lines += [
            f"  {percent(share, 0):>4} {outcome}: {action(found, outcome)}",
            paint(f"       {line(f'latest: {latest.request_id}  {latest.reason}')}", "dim"),
        ]
    return lines


def slice_rows(found: Failures) -> list[list[str]]:
    """A header, and then the latest or the worst slices."""
    shown = found.slices[-_SLICES:] if found.by in ("hour", "day") else found.slices[:_SLICES]
    rows = [[str(found.by), "requests", "failed", "p50", "p95", "cost", "cached", "failures"]]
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


def _slices(found: Failures) -> list[str]:
    head, *body = headed_table(slice_rows(found), "<>>>>>>")
    return [head, *body, *and_more(len(found.slices) - len(body), ", which --json lists")]
