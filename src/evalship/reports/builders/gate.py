"""The Report of a gate: which of its sentences and cases go where. `gate_wording` has the words."""

from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from typing import Any

from msgspec.structs import replace

from evalship.evals import CaseResult, Failure, GateResult, Loss, SuiteResult
from evalship.reports.builders import gate_wording as words
from evalship.reports.builders.run import case_entry, causes_of, run_data, run_report
from evalship.reports.causes import Causes
from evalship.reports.numbers import count, percent
from evalship.reports.report import (
    CaseEntry,
    Diff,
    Example,
    Report,
    Section,
    Sentence,
    Status,
    TextTable,
)
from evalship.reports.text import line, more

_MOST_CASES = 5  # With the rest of the report, they fill about a screen.
_MOST_OF_A_KIND = 3
_SIDES = "old", "new"
_TITLES = {
    "critical": "Critical cases that failed",
    "broke": "Broke",
    "given-up": "Given up in the baseline",
    "drifted": "Drifted: the old version fails too",
    "rejudged": "Failed only by a judge that has changed",
    "failing": "Added or edited, and failing",
    "flaky": "Flaky: failed, then passed",
}


def gate_report(result: SuiteResult) -> Report:
    causes = cache(partial(_causes, result))
    report = replace(
        run_report(result),
        kind="gate",
        causes=causes,
        data=partial(run_data, result, causes),
        verdict_first=True,
        reasons=list(map(Sentence, words.explanation(result))),
        next_steps=words.next_steps(result),
        sections=lambda everything: (),
    )
    if (gate := result.gate) is None:  # It was interrupted before it had a verdict.
        return replace(report, headline=replace(report.headline, tone="warn"))
    if gate.skipped:
        return replace(report, headline=words.headline(gate), cost=[])
    return replace(
        report,
        headline=words.headline(gate),
        figures=list(words.figures(gate)),
        changes=list(map(Sentence, words.other_cases(gate))),
        diffs=_diffs(gate),
        history=_history(gate, words.MOST_NAMES),
        notes=list(map(Sentence, words.notes(gate))),
        sections=partial(_sections, gate, causes),
        entries=partial(_entries, result, gate),
    )


def stored_report(result: SuiteResult) -> Report:
    """For a run that was read from the store, which may or may not have been a gate."""
    return gate_report(result) if result.gate else run_report(result)


def gates_table(results: Sequence[SuiteResult]) -> TextTable:
    """Several suites or models, a row each."""
    rows: list[list[str | Sentence]] = []
    for result in results:
        if gate := result.gate:
            headline = words.headline(gate)
            names = line(result.name, 30), line(result.model, 40)
            scores = ("–" if gate.skipped else percent(one) for one in (gate.score, gate.baseline))
            rows.append([*names, *scores, Sentence(headline.text, headline.tone)])
    return TextTable(rows, "<<>>", ["suite", "model", "score", "baseline", "verdict"])


def _causes(result: SuiteResult) -> Causes:
    """Of what broke. A check that failed in the baseline too is no cause of that."""
    cases = []
    for one in result.gate.failures if result.gate else ():
        if result.gate and one.kind in ("critical", "broke"):
            cases.append(case := _failed(one, result.gate).case)
            if one.counted:
                case.checks = [verdict for verdict in case.checks if verdict.name in one.checks]
    causes = causes_of(result, cases)
    causes.title = f"Causes of the {causes.total:,} that broke"
    return causes


def _diffs(gate: GateResult) -> list[Diff]:
    return [Diff(f"The prompt, since {words.base(gate)}", *gate.prompts)] if gate.prompts else []


def _history(gate: GateResult, most: int | None) -> Section | None:
    """What left the baseline file since the `--base` commit. Cases that got worse are entries."""
    if not gate.base:
        return None
    if gate.given_up is None:
        return Section(f"{words.base(gate)} has no baseline for this suite.", [])
    gone = [loss for loss in gate.given_up if loss.kind != "worse"]
    lost = [count(len(gone), "edited or removed case")] if gone else []
    if not (lost := lost + words.edits("check", gate.checks_given_up)):
        return None
    title = f"Since {words.base(gate)}, the baseline itself gave up {', '.join(lost)}."
    return Section(title, words.losses(gone, most))


def _sections(
    gate: GateResult, causes: Callable[[], Causes], everything: bool
) -> Iterator[Section]:
    room, findings = _MOST_CASES, _findings(gate)
    for kind, title in _TITLES.items():
        entries = [entry for entry in findings.values() if entry.kind == kind]
        if not entries:
            continue
        most = min(room, _MOST_OF_A_KIND)
        if kind == "broke" and causes().found:  # Each cause has given an example.
            explained = {id for one in causes().found for id in one.cases}
            entries.sort(key=lambda entry: entry.case.id in explained)
            most = min(room, 1)
        if kind == "flaky":  # Beside a real break, a flaky case is a distraction.
            most = 2 if room == _MOST_CASES else 0
        shown = entries if everything else entries[:most]
        room -= len(shown)
        examples = [Example(one.case, line(one.note, 60), one.before, _SIDES) for one in shown]
        section = Section(f"{title} ({len(entries):,})", examples)
        if rest := {entry.case.id: entry.case.input for entry in entries[len(shown) :]}:
            names = f"{words.some_cases(list(rest), rest)} (--all shows them)"
            section.more = more(len(rest), f": {names}") if shown else names
        yield section
    for diff in _diffs(gate):
        yield Section("", [diff])
    if history := _history(gate, None if everything else _MOST_CASES):
        yield history
    if others := list(map(Sentence, words.other_cases(gate))):
        yield Section("", others)


def _entries(result: SuiteResult, gate: GateResult) -> Iterator[CaseEntry]:
    """Only a case that counts against the verdict fails. A known failure is excused."""
    findings, fixed = _findings(gate), {*gate.fixed, *gate.gained}
    uncompared = dict.fromkeys(gate.added, "added") | dict.fromkeys(gate.edited, "edited")
    for case in result.cases:
        if found := findings.get(case.id):
            is_first_run = (case.output, case.reason) == (found.case.output, found.case.reason)
            shown = case if is_first_run else replace(found.case, tags=case.tags, where=case.where)
            # The label says whether it is critical.
            yield replace(found, case=replace(shown, critical=False), seconds=case.latency)
            continue
        status: Status = "passed" if case.passed else "excused"
        if not case.answered:
            status = "error" if gate.verdict == "unmeasured" else "excused"
        label = "no regression" if case.answered else "unanswered"
        entry = case_entry(case, status, label, "muted")
        if case.id in fixed:
            entry.kind, entry.tone = "fixed", "good"
        else:
            entry.note = uncompared.get(case.id, label if entry.tone == "muted" else "")
        yield entry


def _findings(gate: GateResult) -> dict[str, CaseEntry]:
    """The cases that the gate has something to say about, by id."""
    found = {loss.id: _given_up(loss) for loss in words.worse(gate)}
    for failure in sorted(gate.failures, key=lambda one: not one.passes_at_base):
        if failure.kind != "flaky" or failure.id not in found:
            found[failure.id] = _failed(failure, gate)
    return found


def _failed(failure: Failure, gate: GateResult) -> CaseEntry:
    case = CaseResult(
        id=failure.id,
        input=failure.input,
        expect=failure.expect,
        output=failure.output,
        passed=False,
        outcome=failure.outcome,
        reason=failure.reason,
        checks=failure.verdicts,
        context=failure.context,
        tool_calls=failure.tool_calls,
        vars=failure.vars,
        steps=failure.steps,
        latency=failure.latency,
        cost_usd=failure.cost_usd,
    )
    is_serious = failure.kind in ("critical", "broke")
    counts = words.passes(failure.counted, failure.before, failure.now)
    return CaseEntry(
        case,
        "failed" if is_serious and gate.verdict == "regression" else "excused",
        label=f"{failure.kind}, {counts}",
        kind=failure.kind,
        tone="bad" if is_serious else "warn",
        note=counts,
        before=_old(
            case, failure.old_output, tool_calls=failure.old_tool_calls, steps=failure.old_steps
        ),
        sides=_SIDES,
    )


def _given_up(loss: Loss) -> CaseEntry:
    case = CaseResult(
        id=loss.id,
        input=loss.input,
        expect=loss.expect,
        output=loss.output,
        passed=False,
        outcome="wrong_answer",
        reason=loss.reason or "it did not fail this time",
    )
    counts, before = words.loss_counts(loss), _old(case, loss.old_output)
    label = f"given up, {counts}"
    return CaseEntry(case, "excused", label, "given-up", "warn", counts, before, sides=_SIDES)


def _old(case: CaseResult, output: str | None, **run: Any) -> CaseResult | None:
    """What the old version answered, if it was asked. Its verdicts are not shown."""
    if output is None:
        return None
    return replace(case, output=output, passed=True, checks=[], latency=0.0, cost_usd=None, **run)
