"""Reports in a terminal. A run's cases come first, so that its score stays on the screen."""

from itertools import islice

from evalship.evals import Estimate
from evalship.reports.causes import MOST_CAUSES, Causes
from evalship.reports.numbers import count, money
from evalship.reports.report import (
    HIDDEN_FAILURE,
    Diff,
    Example,
    Report,
    Section,
    Sentence,
    TextTable,
    Tone,
)
from evalship.reports.text import harmless, headed_table, line, more, paint, table
from evalship.reports.timeline import Timeline

_STYLES = {"good": "green", "bad": "red", "warn": "yellow", "even": "bold", "muted": "dim"}
_FULL_WIDTH = 2000  # Of a value, under --all.
_MOST_STEPS = 300  # Of one trace.
_MOST_HIDDEN = 2  # Cases that passed although a tool failed.


def report_lines(report: Report, *, everything: bool = False) -> list[str]:
    lines = []
    if report.subtitle:
        name = paint(line(report.run.name), "bold")
        lines += [name + paint(f"  {line(report.subtitle)}", "dim"), ""]
    verdict = [_paint(report.headline.text, report.headline.tone)] if report.headline.text else []
    verdict += [f"  {_text(reason)}" for reason in report.reasons]
    steps = list(map(_text, report.next_steps))
    if report.verdict_first:
        lines += [*verdict, *steps, ""]
        verdict, steps = [], []
    lines += causes_lines(report.causes(), everything=everything)
    sections = [*report.sections(everything)]
    # What matters most is nearest to the verdict.
    at = len(sections) if report.verdict_first else 0
    sections[at:at] = _hidden_failures(report, everything)
    for section in sections:
        lines += _section(section, _FULL_WIDTH if everything else None)
    if report.table:
        sides = zip(("   ", "A  ", "B  "), table_lines(report.table), strict=True)
        lines += [*map("".join, sides), ""]
    closing = [*report.warnings, *report.cost]
    if report.kind == "run":
        closing = [*report.cost, *report.warnings]
    return [*lines, *verdict, *map(_text, [*report.figures, *report.notes, *closing]), *steps]


def causes_lines(causes: Causes, *, everything: bool = False) -> list[str]:
    rows = [Sentence(*row) for row in causes.rows(None if everything else MOST_CAUSES)]
    return _section(Section(causes.title, rows), None) if rows else []


def table_lines(block: TextTable) -> list[str]:
    """A table with a header is set at the margin, and any other is indented."""
    rows = [list(map(_text, row)) for row in block.rows]
    if block.header:
        return headed_table([block.header, *rows], block.align)
    return table(rows, block.align)


def timeline_lines(block: Timeline) -> list[str]:
    """A run by itself, as `traces ID` shows it."""
    return [paint(block.summary, "bold"), *block.lines(_MOST_STEPS, _FULL_WIDTH, _paint)]


def estimate_lines(estimate: Estimate, doubts: list[str]) -> list[str]:
    """What `--dry-run` prints for one suite."""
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
    if estimate.from_last_run:
        lines.append(paint("The target's calls and cost are those of its last whole run.", "dim"))
    warnings = [*doubts, *(f"Before a real run: {key}" for key in estimate.missing)]
    return lines + [paint(harmless(text), "yellow") for text in warnings]


def _hidden_failures(report: Report, everything: bool) -> list[Section]:
    entries = report.hidden_failures()
    shown = [Example(one.case) for one in islice(entries, None if everything else _MOST_HIDDEN)]
    rest = sum(1 for _ in entries)
    title = f"{HIDDEN_FAILURE.capitalize()} ({len(shown) + rest:,})"
    return [Section(title, shown, more(rest, ": --all"))] if shown else []


def _section(section: Section, width: int | None) -> list[str]:
    lines = [paint(line(section.title, 200), "bold")] if section.title else []
    for block in section.blocks:
        if isinstance(block, Example):
            lines += [f"  {row}" for row in block.lines(width, _paint, everything=bool(width))]
        elif isinstance(block, Diff):
            lines += [paint(line(block.title, 200), "bold")] if block.title else []
            lines += [f"  {_text(row)}" for row in block.rows()]
        elif isinstance(block, TextTable):
            lines += table_lines(block)
        else:
            lines.append(("  " if section.title else "") + _text(block))
    if section.more:
        lines.append(paint(f"  {section.more}", "dim"))
    return [*lines, ""]


def _text(value: str | Sentence) -> str:
    return value if isinstance(value, str) else _paint(harmless(str(value)), value.tone)


def _paint(text: str, tone: Tone) -> str:
    return text if tone == "plain" else paint(text, _STYLES[tone])
