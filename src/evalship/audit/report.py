"""How a judge did against people's labels. The viewer shows the same title, rows and notes."""

from collections.abc import Sequence

from msgspec.structs import asdict

from evalship.core.intervals import Interval
from evalship.core.jsontext import Json
from evalship.evals.judges.agreement import Agreement
from evalship.evals.judges.labels import Label
from evalship.reports.jsonfile import FORMAT
from evalship.reports.judges import kappa
from evalship.reports.numbers import count, interval, percent
from evalship.reports.report import Sentence
from evalship.reports.text import and_more, input_text, line, paint, table

_SHOWN = 5  # How many disagreements of each kind are listed, without --all.
_WEAK_KAPPA = 0.6


def audit_report(score: Agreement, labels: Sequence[Label], *, everything: bool) -> list[str]:
    """The lines to print for one judge: its disagreements, then its figures."""
    lines = []
    disputed = _disputed(score, labels)
    for grade, heading in (("FAIL", "False passes"), ("PASS", "False fails")):
        group = [label for label in disputed if label.label == grade]
        if group:
            lines.append(paint(f"{heading}: labelled {grade}, but the judge disagrees", "red"))
        for label in group if everything else group[:_SHOWN]:
            lines += _disagreement(label)
        if not everything and len(group) > _SHOWN:
            lines += [*and_more(len(group) - _SHOWN, ": --all lists them"), ""]
    title, rows = paint(agreement_title(score), "bold"), table(agreement_rows(score), "<>")
    return [*lines, title, *rows, *map(str, agreement_notes(score, labels))]


def audit_json(scores: Sequence[Agreement], labels: Sequence[Label]) -> Json:
    judges = [{**asdict(score), "disagreements": _disputed(score, labels)} for score in scores]
    return {"format": FORMAT, "judges": judges}


def agreement_title(score: Agreement) -> str:
    return f'Judge "{line(score.name)}" against {count(score.labelled, "label")}'


def agreement_rows(score: Agreement) -> list[list[str]]:
    low, high = score.kappa_interval
    return [
        ["", "", "95% interval", ""],
        ["agreement", percent(score.agreement), interval(score.agreement_interval), ""],
        ["Cohen's κ", kappa(score.kappa), f"{kappa(low)} to {kappa(high)}", ""],
        [
            "false passes",
            *_rate(score.false_pass_rate, score.false_pass_interval),
            f"{score.false_pass:,} of the {score.false_pass + score.true_fail:,} labelled FAIL",
        ],
        [
            "false fails",
            *_rate(score.false_fail_rate, score.false_fail_interval),
            f"{score.false_fail:,} of the {score.false_fail + score.true_pass:,} labelled PASS",
        ],
    ]


def agreement_notes(score: Agreement, labels: Sequence[Label]) -> list[Sentence]:
    lines = []
    if score.unreadable:
        lines.append(
            f"{count(score.unreadable, 'verdict')} could not be read, which counts as FAIL."
        )
    if any(label.drawn for label in labels if label.judge == score.name):
        lines.append("Rates are weighted: the judge's passes and fails were sampled apart.")
    if score.kappa is not None and score.kappa < _WEAK_KAPPA:
        lines.append("That is weak. Narrow the question, or give the judge a stronger model.")
    return [Sentence(text) for text in lines]


def _disputed(score: Agreement, labels: Sequence[Label]) -> list[Label]:
    return [label for label in labels if label.judge == score.name and label.disputed]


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
