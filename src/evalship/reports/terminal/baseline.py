"""What `baseline` wrote, or why it wrote nothing."""

from evalship.gating import Recording
from evalship.reports import summary
from evalship.reports.advice import advice
from evalship.reports.groups import by_outcome
from evalship.reports.numbers import count, percent, points
from evalship.reports.terminal.gate import verdict_lines
from evalship.reports.terminal.run import case_lines, heading
from evalship.reports.text import harmless, line, paint
from evalship.reports.verdicts import command, cost_remedy, loss_lines, reach_line, reason_lines

_SHOWN = 4


def baseline_report(recording: Recording) -> list[str]:
    result = recording.result
    lines = [heading(result), ""]
    if result.gate is not None:
        lines += verdict_lines(result, result.gate)
    else:
        lines += _evidence(recording) if recording.refusal else _written(recording)
        lines += [paint(harmless(note), "yellow") for note in summary.note_lines(result)]
    lines.append(paint(summary.cost_line(result), "dim"))
    if recording.refusal:
        return [*lines, paint(harmless(f"Nothing was written. {_why(recording)}"), "red")]
    return [*lines, paint(f"Wrote {line(str(recording.path), 500)}. Commit it.", "green")]


def _written(recording: Recording) -> list[str]:
    assert recording.baseline is not None and recording.outlook is not None
    gate, lines = recording.outlook, []
    if recording.given_up:
        title = f"Given up, against the last baseline ({len(recording.given_up):,})"
        shown = [f"  {text}" for text in loss_lines(recording.given_up, _SHOWN)]
        lines += [paint(title, "bold"), *shown, ""]
    tallies = [case.passed for case in recording.baseline.cases.values()]
    always, flaky = sum(t.always for t in tallies), sum(t.flaky for t in tallies)
    runs = count(gate.runs, "run") + (f" on {gate.days} days" if gate.days > 1 else "")
    if recording.mode == "update":
        runs = f"{recording.measured:,} of them measured anew"
    lines += [
        f"{count(len(tallies), 'case')}, {runs}: {always:,} always passed, "
        f"{len(tallies) - always - flaky:,} always failed, {flaky:,} flaky",
        f"Baseline {percent(gate.baseline)}, floor {percent(gate.floor)} (tolerance "
        f"{points(gate.tolerance)}, {'as written' if gate.written_tolerance else 'measured'})",
        reach_line(gate),
    ]
    if ids := recording.failing_critical:
        warning = f"The gate will fail while a critical case does: {line(', '.join(ids), 80)}"
        lines.append(paint(warning, "yellow"))
    return lines


def _evidence(recording: Recording) -> list[str]:
    """A few of the cases behind a refusal."""
    cases = [case for case in recording.unanswered if not case.fallback]
    if recording.refusal == "zero":
        groups = by_outcome(recording.result.cases, _SHOWN)
        cases = [case for group in groups.values() for case in group]
    by_reason = {case.reason: case for case in reversed(cases[:100])}
    shown = [text for case in [*by_reason.values()][:_SHOWN] for text in case_lines(case)]
    return [*shown, ""] if shown else []


def _why(recording: Recording) -> str:
    result = recording.result
    again = command(result, "baseline")
    again += "" if recording.mode == "record" else f" --{recording.mode}"
    if recording.refusal == "unanswered":
        case = recording.unanswered[0]
        cause = f"{case.outcome}: {advice(case.outcome)}"
        cause = "a fallback model answered" if case.fallback else cause
        cases = count(len(recording.unanswered), "case")
        return f"{cases} stayed unanswered after another try ({cause}).\nThen: {again}"
    if recording.refusal == "unpriced":
        return f"The cost of some cases is unknown. {cost_remedy(result)}"
    if recording.refusal == "zero":
        return (
            f"With a score of zero, the gate protects nothing.\nIf that is meant: {again} --accept"
        )
    if recording.refusal == "gate":
        return f"The gate would not pass this result.\nTo take it on purpose: {again} --accept"
    return reason_lines(result)[0] if result.gate is None else f"Try again: {again}"
