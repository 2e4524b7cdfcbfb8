"""The Report of a baseline: what was written, or why nothing was."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from evalship.evals import SuiteResult
from evalship.gating import Recording
from evalship.reports.advice import advice
from evalship.reports.builders import gate_wording as words
from evalship.reports.builders.gate import gate_report
from evalship.reports.builders.run import by_outcome, run_data, run_report
from evalship.reports.causes import Causes
from evalship.reports.numbers import count, local_time, percent
from evalship.reports.report import Example, Headline, Report, Section, Sentence, status_of
from evalship.reports.text import line

_MOST_CASES = 4


def baseline_report(recording: Recording) -> Report:
    result = recording.result
    if result.gate:
        report = gate_report(result)
    else:
        report = replace(run_report(result), sections=lambda everything: _sections(recording))
        report.causes = Causes  # A baseline records failures, and does not judge them.
        report.headline = Headline("", "plain", "")  # A score alone says nothing of the baseline.
    if recording.refusal:
        report.next_steps = [Sentence(f"Nothing was written. {_refusal(recording)}", "bad")]
    else:
        report.headline, report.figures = _written(recording)
        then = "That resolves its conflict: git add it." if recording.merged else "Commit it."
        report.next_steps = [Sentence(f"Wrote {line(str(recording.path), 500)}. {then}", "good")]
    if recording.reused:
        when = local_time(recording.reused.started, "%H:%M")
        reused = Sentence(f"Reused the runs of the gate at {when}.", "muted")
        report.cost = [reused, *report.cost] if result.calls else [reused]
    return replace(
        report,
        kind="baseline",
        exit_code=recording.exit_code,
        status=status_of(recording.exit_code),
        data=partial(
            run_data, replace(result, gate=result.gate or recording.outlook), report.causes
        ),
    )


def interrupted_report(path: Path, result: SuiteResult) -> Report:
    text = f"Interrupted. {line(str(path), 500)} was not written."
    return Report(
        kind="baseline",
        run=result,
        exit_code=130,
        status="error",
        headline=Headline(text, "plain", text),
        sections=lambda everything: (),
        entries=tuple,
        data=partial(run_data, result),
    )


def _written(recording: Recording) -> tuple[Headline, list[Sentence]]:
    assert recording.baseline is not None and recording.outlook is not None
    gate = recording.outlook
    tallies = [case.passed for case in recording.baseline.cases.values()]
    always, flaky = sum(t.always for t in tallies), sum(t.flaky for t in tallies)
    runs = count(gate.runs, "run") + (f" on {gate.days} days" if gate.days > 1 else "")
    if recording.mode == "update":
        runs = f"{recording.measured:,} of them measured anew"
    text = (
        f"{count(len(tallies), 'case')}, {runs}: {always:,} always passed, "
        f"{len(tallies) - always - flaky:,} always failed, {flaky:,} flaky"
    )
    figures = [
        Sentence(f"Score {percent(gate.baseline)}. For the gate, {words.floor(gate)}."),
        Sentence(words.reach(gate)),
    ]
    if gate.gained or words.worse(gate):
        is_plain = gate.balance == "level" and not gate.gained  # "Level" would excuse a loss.
        balance = "" if is_plain else f"{gate.balance.capitalize()} overall. "
        figures.insert(0, Sentence(f"{balance}It {words.trade(gate)}."))
    if gate.drifted:
        names = words.some_cases(gate.drifted, gate.inputs)
        figures.append(Sentence(f"Cases that the provider broke keep their old record: {names}"))
    if ids := recording.baseline.failing_critical:
        warning = f"The gate will fail while a critical case does: {line(', '.join(ids), 80)}"
        figures.append(Sentence(warning, "warn"))
    return Headline(text, "plain", text), figures


def _sections(recording: Recording) -> Iterator[Section]:
    """What a new baseline gave up, or a few of the cases behind a refusal."""
    if (gate := recording.outlook) and gate.given_up:
        title = f"Given up, against the last baseline ({len(gate.given_up):,})"
        # Every case that got worse is named. Edited and removed ones come after them.
        yield Section(title, words.losses(gate.given_up, len(words.worse(gate)) + _MOST_CASES))
    cases = [case for case in recording.unanswered if not case.fallback]
    if recording.refusal == "zero":
        groups = by_outcome(recording.result.cases, _MOST_CASES)
        cases = [case for group in groups.values() for case in group]
    if by_reason := {case.reason: case for case in reversed(cases[:100])}:
        yield Section("", [Example(case) for case in by_reason.values()][:_MOST_CASES])


def _refusal(recording: Recording) -> str:
    result = recording.result
    again = words.command(result, "baseline")
    again += "" if recording.mode == "record" else f" --{recording.mode}"
    if result.gate and recording.mode == "update":
        again = words.update_command(result, result.gate)
    if recording.refusal == "unanswered":
        case = recording.unanswered[0]
        cause = f"{case.outcome}: {advice(case.outcome)}"
        cause = "a fallback model answered" if case.fallback else cause
        cases = count(len(recording.unanswered), "case")
        return f"{cases} stayed unanswered after another try ({cause}).\nThen: {again}"
    if recording.refusal == "unpriced":
        return f"The cost of some cases is unknown. {words.cost_remedy(result)}"
    if recording.refusal == "zero":
        return (
            f"With a score of zero, the gate protects nothing.\nIf that is meant: {again} --accept"
        )
    if recording.refusal == "gate":
        return f"The gate would not pass this result.\nTo take it on purpose: {again} --accept"
    return words.explanation(result)[0] if result.gate is None else f"Try again: {again}"
