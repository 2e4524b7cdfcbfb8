"""The Report of a gate."""

import shlex
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

from msgspec.structs import replace

from evalship.core.outcomes import UNANSWERED
from evalship.evals import (
    MOST_CASES_NAMED,
    CaseResult,
    Edit,
    Failure,
    GateResult,
    Kind,
    Loss,
    Rule,
    Spend,
    SuiteResult,
)
from evalship.gating import command_line, tally
from evalship.reports.advice import advice
from evalship.reports.builders.run import case_entry, more, run_report
from evalship.reports.numbers import count, duration, money, percent, points
from evalship.reports.report import (
    CaseEntry,
    Example,
    Headline,
    Report,
    Section,
    Sentence,
    Status,
    TextTable,
    Tone,
)
from evalship.reports.text import input_text, line

_MOST_CASES = 4  # With the rest of the report, they fill about a screen.
_MOST_NAMES = 20
_TONES: dict[str, Tone] = {"pass": "good", "regression": "bad", "unmeasured": "warn"}
_TITLES: dict[Kind, str] = {
    "critical": "Critical cases that failed",
    "broke": "Broke",
    "drifted": "Drifted: the old version fails these today too",
    "rejudged": "Failed only by a judge that has changed",
    "failing": "Added or edited, and failing",
    "flaky": "Flaky: failed, then passed",
}


def gate_report(result: SuiteResult) -> Report:
    report = replace(
        run_report(result),
        kind="gate",
        reasons=list(map(Sentence, reasons(result))),
        next_steps=_next_steps(result),
    )
    if (gate := result.gate) is None:  # It was interrupted before it had a verdict.
        headline = replace(report.headline, tone="warn")
        return replace(report, headline=headline, sections=lambda everything: ())
    return replace(
        report,
        headline=_headline(gate),
        figures=list(_figures(gate)),
        changes=list(map(Sentence, _changes(gate))),
        history=_history(gate, _MOST_NAMES),
        notes=list(map(Sentence, _notes(gate))),
        sections=partial(_sections, gate),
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
            headline = _headline(gate)
            names = line(result.name, 30), line(result.model, 40)
            scores = percent(gate.score), percent(gate.baseline)
            rows.append([*names, *scores, Sentence(headline.text, headline.tone)])
    return TextTable(rows, "<<>>", ["suite", "model", "score", "baseline", "verdict"])


# The verdict, and why


def _headline(gate: GateResult) -> Headline:
    """The verdict, then the counts: "Regression: 3 broke, 4 fixed"."""
    counts = {
        "critical failed": gate.critical,
        "broke": gate.broke,
        "fixed": gate.fixed,
        "flaky": gate.flaky,
        "unanswered": gate.unanswered,
        "failed by a changed judge": gate.rejudged,
    }
    parts = [f"{len(ids):,} {name}" for name, ids in counts.items() if ids]
    if gate.failing:
        kinds = {"added": gate.added, "edited": gate.edited}
        which = " or ".join(name for name, ids in kinds.items() if {*ids} & {*gate.failing})
        parts.insert(
            0 if gate.verdict == "pass" else len(parts),
            count(len(gate.failing), f"{which} case fails", f"{which} cases fail"),
        )
    text = gate.verdict.capitalize() + (f": {', '.join(parts)}" if parts else "")
    return Headline(text, _TONES[gate.verdict], text)


def _figures(gate: GateResult) -> Iterator[Sentence]:
    if gate.compared:
        yield Sentence(_score(gate))
    for name, spend in ("cost", gate.cost), ("latency", gate.latency):
        if spend and name not in gate.failed_rules:
            yield Sentence(_spend(name, spend), is_minor=True)


def _score(gate: GateResult) -> str:
    source = "as written" if gate.written_tolerance else f"from {count(gate.runs, 'run')}"
    days = f" on {gate.days} days" if gate.days > 1 and not gate.written_tolerance else ""
    total = gate.compared + len(gate.added) + len(gate.edited)
    part = f"{gate.compared:,} of " if gate.compared < total else ""
    return (
        f"Score {percent(gate.score)} on {part}{count(total, 'case')}; "
        f"baseline {percent(gate.baseline)}, floor {percent(gate.floor)} "
        f"(tolerance {points(gate.tolerance)}, {source}{days})"
    )


def _spend(name: str, spend: Spend) -> str:
    text, what = (money, "Mean cost") if name == "cost" else (duration, "Median latency")
    limits = f"baseline {text(spend.baseline)}, limit {text(spend.allowed)}"
    return f"{what} of a case {text(spend.now)}; {limits}"


def reasons(result: SuiteResult) -> list[str]:
    """Why the gate did not pass: a sentence for each rule."""
    gate = result.gate
    if result.stopped == "model_not_found":
        return ["A model is missing or retired, so the run stopped."]
    if gate is None or not result.complete:
        left = result.total - result.finished
        where = f"with {count(left, 'case')} not run" if left else "during its reruns"
        return [f"The run stopped {where}, and a partial run never passes."]
    # A score below the floor implies that many cases flipped, so that rule is not repeated.
    implied = {"flips"} if "floor" in gate.failed_rules else set()
    lines = [_reason(gate, rule) for rule in gate.failed_rules if rule not in implied]
    if gate.verdict != "unmeasured":
        return lines
    if gate.unmatched:
        return [
            "This baseline is in format 1, which cannot tell an edited case from an edited note, "
            f"so {count(len(gate.unmatched), 'failing case')} may have passed in it."
        ]
    if "cost" in gate.undecided_rules:
        lines.append(f"The cost is gated but unknown. {cost_remedy(result)}")
    if gate.undecided_rules != ["cost"]:
        if gate.unanswered:
            lines.append("Unanswered cases decide the verdict, so this run proves nothing.")
            errors = [item for item in result.outcomes.items() if item[0] in UNANSWERED]
            lines += [f"{number:,} {outcome}: {advice(outcome)}" for outcome, number in errors]
        if gate.changed_judges:
            lines.append("Verdicts of a changed judge cannot be compared with the baseline's.")
    return lines


def _reason(gate: GateResult, rule: Rule) -> str:
    if rule == "broke":
        before = [failure.before for failure in gate.failures if failure.kind == "broke"]
        steady = "steady " if all(tally(counts).steady for counts in before if counts) else ""
        confirmed = count(len(gate.broke) - len(gate.unconfirmed), f"{steady}case")
        allowed = f" (max_broke allows {gate.max_broke})" if gate.max_broke else ""
        return f"{confirmed} failed too often for noise to explain{allowed}."
    if rule == "critical":
        return "A critical case must pass every run."
    if rule == "flips" and (flips := gate.flips):
        return (
            f"{count(flips.down, 'steady case')} flipped down and {flips.up:,} up; "
            f"noise explains a net {flips.allowed:,} at most."
        )
    if rule == "cost" and gate.cost:
        return f"{_spend('cost', gate.cost)}."
    if rule == "latency" and gate.latency:
        return f"{_spend('latency', gate.latency)}."
    return f"The score fell by {points(gate.baseline - gate.score)}, to below the floor."


def cost_remedy(result: SuiteResult) -> str:
    if any(case.partial_cost_usd is not None for case in result.cases):
        return "Make all of the target's calls through evalship.Client, or do not gate cost."
    return 'Give each model a "price" under "models", or do not gate cost.'


def _notes(gate: GateResult) -> list[str]:
    """Caveats to show with the verdict."""
    notes = []
    if gate.written_tolerance:
        notes.append(
            "The suite has a written tolerance, which turns off the rules for confirmed breaks "
            "and too many flips: no case was rerun to tell broken from flaky."
        )
    if gate.changed_judges:
        notes.append("A changed judge moves scores by itself: that is no change in the feature.")
    elif gate.changed_checks and (gate.broke or gate.fixed or gate.failed_rules):
        notes.append("The checks have changed, so a case may have moved while its output did not.")
    elif gate.failed_rules and not gate.changed and (gate.broke or not gate.critical):
        notes.append(
            "The suite is unchanged. The baseline does not cover the app's code, or the prompts "
            "and other files that it reads."
            if gate.has_target
            else "The suite's prompt, params, model names and checks are unchanged."
        )
    # Only a pass raises the question of what the gate might have missed.
    return [*notes, reach(gate)] if gate.verdict == "pass" else notes


def reach(gate: GateResult) -> str:
    """How small a regression this suite can detect."""
    catches = []
    if gate.protected > gate.max_broke:
        cases = f"any {gate.max_broke + 1 if gate.max_broke else 'one'} of {gate.protected:,}"
        one = gate.protected == 1
        catches.append("a break in its steady case" if one else f"a break in {cases} steady cases")
    if gate.detectable is not None:
        catches.append(f"a general drop of {points(gate.detectable)} or more (4 times in 5)")
    if not catches:
        return "This suite has too few passing cases for its score to detect a drop."
    return f"This suite can detect {', and '.join(catches)}."


# What has changed


def _changes(gate: GateResult) -> list[str]:
    """The other differences from the baseline: cases, checks, judges and settings."""
    cases = {
        "Fixed": gate.fixed,
        "Unanswered": gate.unanswered,
        "Added, so not compared": gate.added,
        "Edited, so not compared": gate.edited,
        "Removed": gate.removed,
    }
    lines = [
        f"{title} ({len(ids):,}): {_some_cases(ids, gate.inputs)}"
        for title, ids in cases.items()
        if ids
    ]
    changed = [*(f"the {part}" for part in gate.changed), *_edits("check", gate.changed_checks)]
    if changed := changed + _edits("judge", gate.changed_judges):
        lines.append(f"Changed since the baseline: {', '.join(changed)}.")
    return lines + _weakenings(gate)


def _weakenings(gate: GateResult) -> list[str]:
    """How a change has made the gate itself easier to pass, for a gate with `--base`."""
    critical = (_named(id, gate.inputs.get(id), 40) for id in gate.removed_critical)
    lists = {
        "Suites removed": [line(path, 100) for path in gate.removed_suites],
        "Critical cases removed or unmarked": list(critical),
        "Gate settings loosened": gate.loosened,
    }
    return [
        f"{title} since {gate.base}: {', '.join(names[:_MOST_NAMES])}"
        + (f", and {len(names) - _MOST_NAMES:,} more" if names[_MOST_NAMES:] else "")
        for title, names in lists.items()
        if names
    ]


def _history(gate: GateResult, most: int | None) -> Section | None:
    """The cases and checks that got worse or left the baseline file since the `--base` commit."""
    if not gate.base:
        return None
    if gate.given_up is None:
        return Section(f"{gate.base} has no baseline for this suite.", [])
    lost = [count(len(gate.given_up), "case")] if gate.given_up else []
    lost += _edits("check", gate.checks_given_up)
    title = f"Since {gate.base}, the baseline itself gave up {', '.join(lost) or 'nothing'}."
    return Section(title, losses(gate.given_up, most))


def losses(given_up: Sequence[Loss], most: int | None) -> list[Sentence]:
    lines = []
    for loss in given_up[:most]:
        now = _fraction(loss.now) if loss.now else "removed"
        what = "edited, " if loss.kind == "edited" else f"{loss.check} " if loss.check else ""
        lines.append(
            f"{_named(loss.id, loss.input, 60)} {what}passed {_fraction(loss.before)} → {now}"
        )
    return [Sentence(text) for text in [*lines, more(len(given_up) - len(lines))] if text]


# What to do next


def _next_steps(result: SuiteResult) -> list[Sentence]:
    gate, record = result.gate, command(result, "baseline")
    if gate is None or (gate.verdict == "unmeasured" and not (gate.rejudged or gate.unmatched)):
        return [Sentence("Once that is put right", command=command(result, "gate"))]
    has_changed = gate.changed or gate.changed_checks or gate.changed_judges
    if gate.verdict == "pass":
        kinds = {"fixed": gate.fixed, "added": gate.added, "edited": gate.edited}
        if which := " and ".join(name for name, ids in kinds.items() if ids).capitalize():
            return [Sentence(f"{which} cases are unprotected until", command=f"{record} --update")]
        if gate.removed or has_changed:
            return [Sentence("To bring the baseline up to date", command=f"{record} --update")]
        return []
    steps = []
    if ids := [failure.id for failure in gate.failures if failure.kind != "flaky"]:
        only = " ".join(f"--only={shlex.quote(id)}" for id in ids[:3])
        rerun = f"{command(result, 'run')} --no-cache {only}"
        steps.append(Sentence("To try a fix", command=rerun))
    may_be_noise = {*gate.failed_rules} <= {"floor", "flips"} and len(gate.flaky) >= len(gate.broke)
    if gate.failed_rules and may_be_noise and not has_changed and not gate.written_tolerance:
        pool = f"{record} --add --accept"
        steps.append(Sentence("If the provider only varies between days", command=pool))
    if gate.failed_rules != ["critical"]:  # A critical case must pass whatever the baseline says.
        steps.append(Sentence("To accept this result", command=f"{record} --accept"))
    if gate.fixed:
        steps.append(Sentence("Fixed cases are unprotected until `baseline --update` or --accept."))
    return steps


def command(result: SuiteResult, name: str) -> str:
    return command_line(name, result.path or result.name, result.chosen)


# Cases


def _sections(gate: GateResult, everything: bool) -> Iterator[Section]:
    room = _MOST_CASES
    for kind, title in _TITLES.items():
        failures = [failure for failure in gate.failures if failure.kind == kind]
        if not failures:
            continue
        most = room
        if kind == "flaky":  # Beside a real break, a flaky case is a distraction.
            most = 2 if room == _MOST_CASES else 0
        shown = failures if everything else failures[:most]
        room -= len(shown)
        examples = [Example(_as_case(one), line(_counts(one), 60)) for one in shown]
        section = Section(f"{title} ({len(failures):,})", examples)
        if rest := [failure.id for failure in failures[len(shown) :]]:
            names = f"{_some_cases(rest, {})} (--all shows them)"
            section.more = more(len(rest), f": {names}") if shown else names
        yield section
    if history := _history(gate, None if everything else _MOST_CASES):
        yield history
    if changes := _changes(gate):
        yield Section("", list(map(Sentence, changes)))


def _entries(result: SuiteResult, gate: GateResult) -> Iterator[CaseEntry]:
    """Only a case that counts against the verdict fails. A known failure is excused."""
    failures, fixed = {failure.id: failure for failure in gate.failures}, set(gate.fixed)
    uncompared = dict.fromkeys(gate.added, "added") | dict.fromkeys(gate.edited, "edited")
    for case in result.cases:
        if failure := failures.get(case.id):
            yield _failure_entry(case, failure, gate)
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


def _failure_entry(first: CaseResult, failure: Failure, gate: GateResult) -> CaseEntry:
    if first.passed or first.reason != failure.reason:  # It was a rerun that failed.
        case = replace(_as_case(failure), tags=first.tags, where=first.where)
    else:
        case = replace(first, critical=False)  # The label says so already.
    is_serious, counts = failure.kind in ("critical", "broke"), _counts(failure)
    return CaseEntry(
        case,
        "failed" if is_serious and gate.verdict == "regression" else "excused",
        label=f"{failure.kind}, {counts}",
        kind=failure.kind,
        tone="bad" if is_serious else "warn",
        note=counts,
        seconds=first.latency,
    )


def _as_case(failure: Failure) -> CaseResult:
    """A failure in the shape that reports of runs show. It may be from a rerun."""
    return CaseResult(
        id=failure.id,
        input=failure.input,
        expect=failure.expect,
        output=failure.output,
        tool_calls=failure.tool_calls,
        passed=False,
        outcome=failure.outcome,
        reason=failure.reason,
    )


def _counts(failure: Failure) -> str:
    """As in "passed 5/5 → 0/6", after the check's name if the counts are a check's."""
    before = f"{_fraction(failure.before)} → " if failure.before else ""
    check = f"{failure.counted} " if failure.counted else ""
    return f"{check}passed {before}{_fraction(failure.now)}"


def _fraction(counts: tuple[int, int]) -> str:
    return f"{counts[0]}/{counts[1]}"


def _some_cases(ids: Sequence[str], inputs: dict[str, Any]) -> str:
    named = ", ".join(_named(id, inputs.get(id), 24) for id in ids[:MOST_CASES_NAMED])
    return f"{named}, …" if len(ids) > MOST_CASES_NAMED else named


def _named(id: str, input: Any, width: int) -> str:
    text = input_text(input)
    return f"{line(text, width)} [{line(id, 40)}]" if text and text != id else f"[{line(id, 40)}]"


def _edits(noun: str, edits: dict[str, Edit]) -> list[str]:
    return [f'{noun} "{line(name, 40)}" ({edit})' for name, edit in edits.items()]
