"""What every report of a gate says, in plain text. It quotes users' inputs, so escape it."""

import shlex
from collections.abc import Sequence
from typing import Any

from evalship.core.outcomes import UNANSWERED
from evalship.evals import (
    NAMED,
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
from evalship.reports.numbers import count, duration, money, percent, points
from evalship.reports.text import input_text, line

TITLES: dict[Kind, str] = {
    "critical": "Critical cases that failed",
    "broke": "Broke",
    "rejudged": "Failed only by a judge that has changed",
    "failing": "Added or edited, and failing",
    "flaky": "Flaky: failed, then passed",
}


def headline(gate: GateResult) -> str:
    """The verdict, then the trade: "Regression: 3 broke, 4 fixed"."""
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
    word = {"pass": "Pass", "regression": "Regression", "unmeasured": "Unmeasured"}[gate.verdict]
    return f"{word}: {', '.join(parts)}" if parts else word


def score_line(gate: GateResult) -> str:
    source = "as written" if gate.written_tolerance else f"from {count(gate.runs, 'run')}"
    days = f" on {gate.days} days" if gate.days > 1 and not gate.written_tolerance else ""
    total = gate.compared + len(gate.added) + len(gate.edited)
    part = f"{gate.compared:,} of " if gate.compared < total else ""
    return (
        f"Score {percent(gate.score)} on {part}{count(total, 'case')}; "
        f"baseline {percent(gate.baseline)}, floor {percent(gate.floor)} "
        f"(tolerance {points(gate.tolerance)}, {source}{days})"
    )


def reason_lines(result: SuiteResult) -> list[str]:
    """Why the gate did not pass: a sentence for each rule."""
    gate = result.gate
    if result.stopped == "model_not_found":
        return ["A model is missing or retired, so the run stopped."]
    if gate is None or not result.complete:
        left = result.total - result.finished
        where = f"with {count(left, 'case')} not run" if left else "during its reruns"
        return [f"The run stopped {where}, and a partial run never passes."]
    # Below the floor, that too many cases flipped goes without saying.
    plain = {"flips"} if "floor" in gate.failed_rules else set()
    lines = [_reason(gate, rule) for rule in gate.failed_rules if rule not in plain]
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


def cost_remedy(result: SuiteResult) -> str:
    if any(case.partial_cost_usd is not None for case in result.cases):
        return "Make all of the target's calls through evalship.Client, or do not gate cost."
    return 'Give each model a "price" under "models", or do not gate cost.'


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
        return f"{spend_line('cost', gate.cost)}."
    if rule == "latency" and gate.latency:
        return f"{spend_line('latency', gate.latency)}."
    return f"The score fell by {points(gate.baseline - gate.score)}, to below the floor."


def spend_line(name: str, spend: Spend) -> str:
    text, what = (money, "Mean cost") if name == "cost" else (duration, "Median latency")
    limits = f"baseline {text(spend.baseline)}, limit {text(spend.allowed)}"
    return f"{what} of a case {text(spend.now)}; {limits}"


def failure_label(failure: Failure) -> str:
    """As in "passed 5/5 → 0/6", after the check's name if the counts are a check's."""
    before = f"{_fraction(failure.before)} → " if failure.before else ""
    check = f"{failure.counted} " if failure.counted else ""
    return f"{check}passed {before}{_fraction(failure.now)}"


def change_lines(gate: GateResult) -> list[str]:
    """What else is not as it was in the baseline."""
    cases = {
        "Fixed": gate.fixed,
        "Unanswered": gate.unanswered,
        "Added, so not compared": gate.added,
        "Edited, so not compared": gate.edited,
        "Removed": gate.removed,
    }
    lines = [
        f"{title} ({len(ids):,}): {some_cases(ids, gate.inputs)}"
        for title, ids in cases.items()
        if ids
    ]
    changed = [*(f"the {part}" for part in gate.changed), *_edits("check", gate.changed_checks)]
    if changed := changed + _edits("judge", gate.changed_judges):
        lines.append(f"Changed since the baseline: {', '.join(changed)}.")
    return lines + _weakened_lines(gate)


def loss_lines(losses: Sequence[Loss], most: int | None = None) -> list[str]:
    lines = []
    for loss in losses[:most]:
        now = _fraction(loss.now) if loss.now else "removed"
        what = "edited, " if loss.kind == "edited" else f"{loss.check} " if loss.check else ""
        lines.append(
            f"{_named(loss.id, loss.input, 60)} {what}passed {_fraction(loss.before)} → {now}"
        )
    if hidden := len(losses) - len(lines):
        lines.append(f"… and {hidden:,} more")
    return lines


def base_line(gate: GateResult) -> str:
    """The title of `gate.given_up`, for a gate with `--base`."""
    if gate.given_up is None:
        return f"{gate.base} has no baseline for this suite."
    lost = [count(len(gate.given_up), "case")] if gate.given_up else []
    lost += _edits("check", gate.checks_given_up)
    return f"Since {gate.base}, the baseline itself gave up {', '.join(lost) or 'nothing'}."


def _weakened_lines(gate: GateResult) -> list[str]:
    """How a change has made the gate itself easier to pass, for a gate with `--base`."""
    critical = (_named(id, gate.inputs.get(id), 40) for id in gate.removed_critical)
    lists = {
        "Suites removed": [line(path, 100) for path in gate.removed_suites],
        "Critical cases removed or unmarked": list(critical),
        "Gate settings loosened": gate.loosened,
    }
    return [
        f"{title} since {gate.base}: {', '.join(names[:20])}"
        + (f", and {len(names) - 20:,} more" if names[20:] else "")
        for title, names in lists.items()
        if names
    ]


def reach_line(gate: GateResult) -> str:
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


def note_lines(gate: GateResult) -> list[str]:
    """What a reader must know to read the verdict rightly."""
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
    return [*notes, reach_line(gate)] if gate.verdict == "pass" else notes


def command(result: SuiteResult, name: str) -> str:
    return command_line(name, result.path or result.name, result.chosen)


def next_lines(result: SuiteResult) -> list[str]:
    """What to type next."""
    gate, record = result.gate, command(result, "baseline")
    if gate is None or (gate.verdict == "unmeasured" and not (gate.rejudged or gate.unmatched)):
        return [f"Once that is put right: {command(result, 'gate')}"]
    if gate.verdict == "pass":
        if not (gate.fixed or gate.added or gate.edited):
            stale = gate.removed or gate.changed or gate.changed_checks or gate.changed_judges
            return [f"To bring the baseline up to date: {record} --update"] if stale else []
        kinds = {"fixed": gate.fixed, "added": gate.added, "edited": gate.edited}
        cases = " and ".join(name for name, ids in kinds.items() if ids).capitalize()
        return [f"{cases} cases are unprotected until: {record} --update"]
    lines = []
    if ids := [failure.id for failure in gate.failures if failure.kind != "flaky"]:
        only = " ".join(f"--only={shlex.quote(id)}" for id in ids[:3])
        lines.append(f"To try a fix: {command(result, 'run')} --no-cache {only}")
    unchanged = not (gate.changed or gate.changed_checks or gate.changed_judges)
    wobbled = {*gate.failed_rules} <= {"floor", "flips"} and len(gate.flaky) >= len(gate.broke)
    if gate.failed_rules and unchanged and wobbled and not gate.written_tolerance:
        lines.append(f"If the provider only varies between days: {record} --add --accept")
    if gate.failed_rules != ["critical"]:  # No baseline excuses a critical case.
        lines.append(f"To accept this result: {record} --accept")
    if gate.fixed:
        lines.append("Fixed cases are unprotected until `baseline --update` or --accept.")
    return lines


def as_case(failure: Failure) -> CaseResult:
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


def _fraction(counts: tuple[int, int]) -> str:
    return f"{counts[0]}/{counts[1]}"


def some_cases(ids: Sequence[str], inputs: dict[str, Any]) -> str:
    named = ", ".join(_named(id, inputs.get(id), 24) for id in ids[:NAMED])
    return f"{named}, …" if len(ids) > NAMED else named


def _named(id: str, input: Any, width: int) -> str:
    text = input_text(input)
    return f"{line(text, width)} [{line(id, 40)}]" if text and text != id else f"[{line(id, 40)}]"


def _edits(noun: str, edits: dict[str, Edit]) -> list[str]:
    return [f'{noun} "{line(name, 40)}" ({edit})' for name, edit in edits.items()]
