"""An audit on a terminal: an output to grade, and how a judge did."""

from collections.abc import Sequence
from textwrap import wrap

from evalship.evals.judges.agreement import Agreement, Interval
from evalship.evals.judges.labels import Label
from evalship.reports.judges import kappa
from evalship.reports.numbers import count, interval, percent
from evalship.reports.text import and_more, columns, harmless, input_text, line, paint, table

_SHOWN = 5  # Disagreements of each kind.
_WEAK_KAPPA = 0.6


def card(title: str, question: str, evidence: dict[str, str]) -> list[str]:
    """All of the evidence, uncut: a grade is only as good as what its giver saw."""
    lines = ["", paint(f"── {line(title)} ".ljust(columns() - 1, "─"), "dim")]
    for heading, text in evidence.items():
        lines += [paint(heading.capitalize(), "bold"), *_indented(text or "(blank)")]
    return [*lines, "", paint(harmless(question), "bold")]


def _indented(text: str) -> list[str]:
    rows = harmless(text).split("\n")
    return [f"  {part}" for row in rows for part in wrap(row, columns() - 3) or [""]]


def audit_report(found: Agreement, labels: Sequence[Label], *, everything: bool) -> list[str]:
    lines = []
    disputed = [label for label in labels if label.judge == found.name and label.disputed]
    for grade, heading in (("FAIL", "False passes"), ("PASS", "False fails")):
        group = [label for label in disputed if label.label == grade]
        if group:
            lines.append(paint(f"{heading}: labelled {grade}, but the judge disagrees", "red"))
        for label in group if everything else group[:_SHOWN]:
            lines += _disagreement(label)
        if not everything and len(group) > _SHOWN:
            lines += [*and_more(len(group) - _SHOWN, ": --all lists them"), ""]
    title, rows = paint(agreement_title(found), "bold"), table(agreement_rows(found), "<>")
    return [*lines, title, *rows, *agreement_notes(found, labels)]


def agreement_title(found: Agreement) -> str:
    return f'Judge "{line(found.name)}" against {count(found.labelled, "label")}'


def agreement_rows(found: Agreement) -> list[list[str]]:
    low, high = found.kappa_interval
    return [
        ["", "", "95% interval", ""],
        ["agreement", percent(found.agreement), interval(found.agreement_interval), ""],
        ["Cohen's κ", kappa(found.kappa), f"{kappa(low)} to {kappa(high)}", ""],
        [
            "false passes",
            *_rate(found.false_pass_rate, found.false_pass_interval),
            f"{found.false_pass:,} of the {found.false_pass + found.true_fail:,} labelled FAIL",
        ],
        [
            "false fails",
            *_rate(found.false_fail_rate, found.false_fail_interval),
            f"{found.false_fail:,} of the {found.false_fail + found.true_pass:,} labelled PASS",
        ],
    ]


def agreement_notes(found: Agreement, labels: Sequence[Label]) -> list[str]:
    lines = []
    if found.unreadable:
        lines.append(
            f"{count(found.unreadable, 'verdict')} could not be read, which counts as FAIL."
        )
    if any(label.drawn for label in labels if label.judge == found.name):
        lines.append("Rates are weighted: the judge's passes and fails were sampled apart.")
    if found.kappa is not None and found.kappa < _WEAK_KAPPA:
        lines.append("That is weak. Narrow the question, or give the judge a stronger model.")
    return lines


def _rate(rate: float | None, bounds: Interval) -> list[str]:
    return ["–", ""] if rate is None else [percent(rate), interval(bounds)]


def _disagreement(label: Label) -> list[str]:
    parts = {
        "case": label.id,
        "input": input_text(label.input),
        "expected": label.expect,
        "output": label.output,
        "judge": label.reason,
    }
    rows = [[paint(name, "dim"), text] for name, value in parts.items() if (text := line(value))]
    return [*table(rows), ""]
