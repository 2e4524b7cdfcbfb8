"""A gate, in a terminal."""

from collections.abc import Sequence

from evalship.evals import GateResult, SuiteResult
from evalship.reports import summary, verdicts
from evalship.reports.numbers import percent
from evalship.reports.terminal.run import case_lines, heading
from evalship.reports.text import harmless, headed_table, line, paint

_COLOURS = {"pass": "green", "regression": "red", "unmeasured": "yellow"}
_SHOWN = 4  # Failures in full, which with the rest fills about a screen.


def gate_report(result: SuiteResult, *, everything: bool = False) -> list[str]:
    """The failures come first, so that the verdict and the next command are printed last."""
    lines = [heading(result), ""]
    if result.gate is not None:
        lines += verdict_lines(result, result.gate, everything)
    else:
        lines += [paint(summary.score_line(result), "yellow"), *verdicts.reason_lines(result)]
    lines.append(paint(summary.cost_line(result), "dim"))
    return lines + [harmless(text) for text in verdicts.next_lines(result)]


def verdict_lines(result: SuiteResult, gate: GateResult, everything: bool = False) -> list[str]:
    """From the failing cases to the verdict and its notes, for a terminal."""
    lines = _failures(gate, everything)
    if gate.base:
        given_up = verdicts.loss_lines(gate.given_up or [], None if everything else _SHOWN)
        lines += [
            paint(line(verdicts.base_line(gate), 200), "bold"),
            *(f"  {t}" for t in given_up),
            "",
        ]
    if changes := verdicts.change_lines(gate):
        lines += [*map(harmless, changes), ""]
    lines.append(paint(verdicts.headline(gate), _COLOURS[gate.verdict]))
    lines += [f"  {harmless(reason)}" for reason in verdicts.reason_lines(result)]
    if gate.compared:
        lines.append(verdicts.score_line(gate))
    for name, spend in ("cost", gate.cost), ("latency", gate.latency):
        if spend and name not in gate.failed_rules:
            lines.append(verdicts.spend_line(name, spend))
    lines += [harmless(note) for note in verdicts.note_lines(gate)]
    return lines + [paint(harmless(note), "yellow") for note in summary.note_lines(result)]


def _failures(gate: GateResult, everything: bool) -> list[str]:
    lines, room = [], _SHOWN
    for kind, title in verdicts.TITLES.items():
        failures = [failure for failure in gate.failures if failure.kind == kind]
        if not failures:
            continue
        lines.append(paint(f"{title} ({len(failures):,})", "bold"))
        most = room
        if kind == "flaky":  # Beside a real break, a flaky case is a distraction.
            most = 2 if room == _SHOWN else 0
        shown = failures if everything else failures[:most]
        for failure in shown:
            mark = line(verdicts.failure_label(failure), 60)
            lines += case_lines(
                verdicts.as_case(failure), width=2000 if everything else None, mark=mark
            )
        room -= len(shown)
        if rest := [failure.id for failure in failures[len(shown) :]]:
            more = f"… and {len(rest):,} more: " if shown else ""
            lines.append(
                paint(f"  {more}{verdicts.some_cases(rest, {})} (--all shows them)", "dim")
            )
        lines.append("")
    return lines


def gates_table(results: Sequence[SuiteResult]) -> list[str]:
    """Several suites or models, a row each."""
    rows = [["suite", "model", "score", "baseline", "verdict"]]
    for result in results:
        if gate := result.gate:
            verdict = paint(verdicts.headline(gate), _COLOURS[gate.verdict])
            names = [line(result.name, 30), line(result.model, 40)]
            rows.append([*names, percent(gate.score), percent(gate.baseline), verdict])
    return headed_table(rows, "<<>>")
