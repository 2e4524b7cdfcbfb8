"""A run, in a terminal. The failures come first, so that the score is the last thing printed."""

import shlex
from collections.abc import Sequence
from typing import TYPE_CHECKING

from evalship.evals import CaseResult, SuiteResult
from evalship.reports import summary
from evalship.reports.groups import by_outcome, confusions, pass_counts, worst_first
from evalship.reports.numbers import count, duration, interval, money, percent
from evalship.reports.text import (
    and_more,
    columns,
    detail,
    harmless,
    headed_table,
    input_text,
    line,
    paint,
    table,
)

if TYPE_CHECKING:
    from evalship.evals import Estimate

_SHOWN = 6  # Failing cases in all, which with the rest fills about a screen.
_ROWS = 5


def run_report(result: SuiteResult, *, everything: bool = False) -> list[str]:
    lines = [heading(result), ""]
    if result.outcomes:
        lines += _failures(result, everything)
    if result.outcomes or everything:
        lines += _slices(result, everything)
    if result.repeats > 1:
        lines += _pass_rates(result, everything)
    if result.outcomes:
        lines.append(paint(f"Of {count(sum(result.outcomes.values()), 'failure')}", "bold"))
        lines += [*(f"  {share}" for share in summary.share_lines(result)), ""]
    good = result.exit_code == 0
    lines.append(paint(summary.score_line(result), "green" if good else "red"))
    lines.append(paint(summary.cost_line(result), "dim"))
    lines += [paint(harmless(note), "yellow") for note in summary.note_lines(result)]
    if not result.complete and result.path:
        lines.append("This run is partial. To finish it, repeat the command with --resume.")
    return lines


def heading(result: SuiteResult) -> str:
    parts = [result.model, *filter(None, [result.selection])]
    return paint(line(result.name), "bold") + paint(f"  {line('  '.join(parts))}", "dim")


def case_lines(case: CaseResult, *, width: int | None = None, mark: str = "") -> list[str]:
    """One failing case: its input, what was expected, what came back and why that is wrong."""
    marks = [f"[{line(case.id, 40)}]", "critical" if case.critical else "", mark]
    label = " ".join(filter(None, marks))
    room = width or max(30, columns() - len(label) - 6)
    lines = [f"  {paint('✗', 'red')} {line(input_text(case.input), room)}  {paint(label, 'dim')}"]
    if case.output is not None:
        if case.expect is not None:
            lines.append(detail("expected", case.expect, width))
        lines.append(detail("got", summary.got(case).strip() or "(nothing)", width))
    return [*lines, detail("why", case.reason, width or 2 * columns() - 14)]


def _failures(result: SuiteResult, everything: bool) -> list[str]:
    most = None if everything else max(1, _SHOWN // len(result.outcomes))
    groups = by_outcome(result.cases, most)
    lines, hidden = [], False
    for outcome in result.failure_shares:
        cases, total = groups[outcome], result.outcomes[outcome]
        if not everything and len({case.reason for case in cases}) == 1 and cases[0].output is None:
            cases = cases[:1]  # One error, many times over.
        lines.append(paint(f"{outcome} ({total:,})", "bold"))
        for case in cases:
            lines += case_lines(case, width=2000 if everything else None)
        if not everything and total > len(cases):
            lines += and_more(total - len(cases))
            hidden = True
        lines.append("")
    if hidden:
        command = f"evalship run {line(shlex.quote(result.path or ''), 500)} --failed --all"
        lines += [f"To see every failure: evalship view, or {command}", ""]
    pairs = confusions(result).most_common()
    rows = [[f"{n:,}×", f"{line(a, 40)} → {line(b, 40)}"] for (a, b), n in pairs if a != b]
    if rows and sum(result.outcomes.values()) > 1:
        shown = table(rows[: None if everything else _ROWS], ">")
        lines += [paint("Confusions (expected → got)", "bold"), *shown, ""]
    return lines


def _slices(result: SuiteResult, everything: bool) -> list[str]:
    rows = [
        [line(tag, 40), f"{part.passed:,}/{part.total:,}", percent(part.passed / part.total, 0)]
        for tag, part in worst_first(result.tags)
    ]
    return _section("By tag, worst first", rows, "<>>", everything)


def _pass_rates(result: SuiteResult, everything: bool) -> list[str]:
    passes = pass_counts(result)
    shaky = {case.id: case for case in result.cases if everything or not case.passed}
    rows = [
        [f"{passes[id]}/{result.repeats}", line(id, 40), line(input_text(case.input), 60)]
        for id, case in sorted(shaky.items(), key=lambda item: passes[item[0]])
    ]
    steady = sum(number == result.repeats for number in passes.values())
    title = f"Pass rates ({count(steady, 'case')} passed {result.repeats}/{result.repeats})"
    return _section(title, rows, ">", everything) or [paint(title, "bold"), ""]


def _section(title: str, rows: list[list[str]], align: str, everything: bool) -> list[str]:
    shown = rows if everything else rows[: 2 * _ROWS]
    more = and_more(len(rows) - len(shown))
    return [paint(title, "bold"), *table(shown, align), *more, ""] if rows else []


def full_cost(run: SuiteResult) -> float | None:
    """What the calls cost when they were made. Beside another run, a cached one is not free."""
    if run.uncached_cost_usd is None and not run.cached:  # Results in format 1 have only this.
        return run.cost_usd
    return run.uncached_cost_usd


def runs_table(results: Sequence[SuiteResult]) -> list[str]:
    """Several suites or models, a row each."""
    rows = [["suite", "model", "passed", "score", "95% interval", "cost", "p50", "p95"]]
    rows += [
        [
            line(result.name, 30),
            line(result.model, 50),
            f"{result.passed:,}/{result.total:,}",
            percent(result.score),
            interval(result.interval),
            money(full_cost(result)),
            duration(result.latency_p50),
            duration(result.latency_p95),
        ]
        for result in results
    ]
    return headed_table(rows, "<<>>>>>>")


def estimate_report(estimate: "Estimate") -> list[str]:
    judges = f" ({estimate.judge_calls:,} to judges)" if estimate.judge_calls else ""
    text = f"A run would make {count(estimate.calls, 'call')}{judges}"
    if estimate.input_tokens:
        text += f", of about {estimate.input_tokens:,} tokens in and {estimate.output_tokens:,} out"
    if estimate.cost_usd is None:
        cost = "for an unknown cost"
    else:
        cost = f"for about {money(estimate.cost_usd)}" if estimate.cost_usd else "at no cost"
    lines = [
        f"{paint(line(estimate.name), 'bold')} is valid. Nothing was called.",
        f"{text}, {cost}.",
    ]
    if estimate.input_tokens:
        lines.append(paint("Retries, escalation and a model's reasoning come on top.", "dim"))
    return lines + [
        paint(f"Before a real run: {harmless(key)}", "yellow") for key in estimate.missing
    ]
