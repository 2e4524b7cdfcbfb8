"""A gate's verdict in words, for a reader who has never seen the docs."""

import re
import shlex
from collections.abc import Iterator, Sequence
from typing import Any

from evalship.core.outcomes import UNANSWERED
from evalship.evals import MOST_CASES_NAMED, Edit, GateResult, Loss, Rule, Spend, SuiteResult
from evalship.gating import command_line
from evalship.reports.advice import advice
from evalship.reports.numbers import count, duration, money, percent, points
from evalship.reports.report import Headline, Sentence, Tone
from evalship.reports.text import input_text, line, more, opening

MOST_NAMES = 20
_MOST_GROUPS = 2
_MOST_REASONS = 5
_TONES: dict[str, Tone] = {"pass": "good", "regression": "bad", "unmeasured": "warn"}


# The headline


def headline(gate: GateResult) -> Headline:
    """The balance and the verdict, then the counts: "Better overall, and the gate passes: …"."""
    counts = ", ".join(_counts(gate))
    if gate.skipped:
        text = "Skipped: none of this suite's files has changed"
    elif gate.verdict == "pass":
        text = f"{_verdict(gate)}: {counts or 'nothing broke'}"
    else:
        text = f"{_verdict(gate)}: {counts}" if counts else _verdict(gate)
    return Headline(text, _TONES[gate.verdict], text)


def _verdict(gate: GateResult) -> str:
    # "Level" would mislead where there is no gain to weigh, or beside a graver finding.
    is_even = gate.credited and not (gate.score_fell or gate.critical)
    if gate.verdict == "unmeasured" or (gate.balance == "level" and not is_even):
        return gate.verdict.capitalize()
    passes = gate.verdict == "pass"
    link = "and" if passes == (gate.balance != "worse") else "but"
    return f"{gate.balance.capitalize()} overall, {link} the gate {'passes' if passes else 'fails'}"


def _counts(gate: GateResult) -> list[str]:
    numbers = {
        "critical failed": len(gate.critical),
        "broke": len(gate.broke),
        "given up": len(worse(gate)),
        "drifted": len(gate.drifted),
        "fixed": gate.credited,
        "flaky": len(gate.flaky),
        "unanswered": len(gate.unanswered),
        "failed by a changed judge": len(gate.rejudged),
    }
    if gate.balance == "better":
        numbers = {"fixed": 0} | numbers
    parts = [f"{number:,} {name}" for name, number in numbers.items() if number]
    if gate.score_fell and not gate.broke:
        parts.insert(0, "the score fell")
    parts += [f"{rule} rose" for rule in ("cost", "latency") if rule in gate.failed_rules]
    if gate.failing:
        kinds = {"added": gate.added, "edited": gate.edited}
        which = " or ".join(name for name, ids in kinds.items() if {*ids} & {*gate.failing})
        parts.insert(
            0 if gate.verdict == "pass" else len(parts),
            count(len(gate.failing), f"{which} case fails", f"{which} cases fail"),
        )
    return parts


def worse(gate: GateResult) -> list[Loss]:
    """The cases that the baseline has given up, and that are still in the suite as they were."""
    return [loss for loss in gate.given_up or () if loss.kind == "worse"]


# What stands right under it


def explanation(result: SuiteResult) -> list[str]:
    """What happened and whose doing it was, and then what has changed."""
    gate = result.gate
    if result.stopped == "model_not_found":
        return ["A model is missing or retired, so the run stopped."]
    if result.stopped in ("model_unused", "edit_unused"):
        return ["The app did not use what was to be tested, so the run says nothing about it."]
    if gate is None or not result.complete:
        left = result.total - result.finished
        where = f"with {count(left, 'case')} not run" if left else "during its reruns"
        return [f"The run stopped {where}, and a partial run never passes."]
    found = _unmeasured(result, gate) if gate.verdict == "unmeasured" else _findings(gate)
    findings, recorded = [*found, *_weighing(gate), *_changes(gate)], list(_recorded(gate))
    ordered = recorded + findings if gate.verdict == "pass" else findings + recorded
    return [*ordered, *_weakenings(gate)]


def _findings(gate: GateResult) -> Iterator[str]:
    if gate.critical:
        yield f"{count(len(gate.critical), 'critical case')} failed, and may never do so."
        if both := len({*gate.critical} & {*gate.drifted}):
            yield f"The provider is the likely cause for {both:,}, which the old version fails too."
    yield from _breaks(gate)
    if drifted := [failure for failure in gate.failures if failure.kind == "drifted"]:
        names = some_cases([one.id for one in drifted], {one.id: one.input for one in drifted})
        them = "it" if len(drifted) == 1 else "them"
        yield f"The provider broke {count(len(drifted), 'case')}: {names}"
        yield f"The old version fails {them} today too, so that is not your change's doing."
    if score := _score_finding(gate):
        yield score
    for rule, spend in _spending(gate):
        if rule in gate.failed_rules:
            yield f"{spend}."
    if gate.control and gate.control.why and (gate.failed_rules or gate.broke):
        # There is nothing to excuse if the old version passes every case that broke.
        serious = [one for one in gate.failures if one.kind in ("critical", "broke")]
        if not serious or not all(one.passes_at_base for one in serious):
            yield gate.control.why


def _breaks(gate: GateResult) -> Iterator[str]:
    broke = {*gate.broke}
    blamed = sum(one.passes_at_base for one in gate.failures if one.id in broke)
    if blamed:
        them = "it" if blamed == 1 else "them"
        yield f"Your change broke {count(blamed, 'case')}: the old version passes {them} today."
    if rest := len(broke) - blamed:
        cases = count(rest, "more case" if blamed else "case")
        often = "" if gate.unconfirmed else " again and again"
        yield f"{cases} passed in the baseline, but failed{often} today."
    if broke and gate.max_broke:
        yield f"The suite allows {count(gate.max_broke, 'case')} to break (max_broke)."


def _score_finding(gate: GateResult) -> str:
    rounds = gate.rounds
    if rounds and ("drop" in gate.failed_rules or gate.score < gate.floor):
        other = "the old version today" if gate.control and gate.control.ran else "the baseline"
        verdict = (
            "The score fell" if gate.score_fell else "The score is low, but not by this change"
        )
        return (
            f"{verdict}: {percent(rounds.new)} against {percent(rounds.old)} for {other}, "
            f"in {count(rounds.rounds, 'run')} of {count(rounds.cases, 'case')}."
        )
    if "floor" in gate.failed_rules and gate.drifted and "broke" in gate.failed_rules:
        return ""  # The score mixes the change's breaks with the provider's.
    if "floor" in gate.failed_rules:
        usual = "the suite allows" if gate.written_tolerance else "it varies by itself"
        fall = f"from {percent(gate.baseline)} to {percent(gate.score)}"
        return f"The score fell {fall}, which is more than {usual}."
    if "flips" in gate.failed_rules and (flips := gate.flips):
        return (
            f"{count(flips.down, 'case')} that always passed failed, and {flips.up:,} went the "
            "other way. That is too many to be luck."
        )
    return ""


def _unmeasured(result: SuiteResult, gate: GateResult) -> Iterator[str]:
    if gate.unmatched:
        yield (
            "This baseline is in format 1, which cannot tell an edited case from an edited note, "
            f"so {count(len(gate.unmatched), 'failing case')} may have passed in it."
        )
    if "control" in gate.undecided_rules:
        yield "The old version fails most cases today too, so this run proves nothing."
        yield "Check the provider and its settings."
    if "cost" in gate.undecided_rules:
        yield f"The cost is gated but unknown. {cost_remedy(result)}"
    if {*gate.undecided_rules} - {"cost", "control"}:
        if gate.unanswered:
            yield "Unanswered cases decide the verdict, so this run proves nothing."
            for outcome, number in result.outcomes.items():
                if outcome in UNANSWERED:
                    yield f"{number:,} {outcome}: {advice(outcome)}"
        if gate.changed_judges:
            yield "Verdicts of a changed judge cannot be compared with the baseline's."


def cost_remedy(result: SuiteResult) -> str:
    if any(case.partial_cost_usd is not None for case in result.cases):
        return "Make all of the target's calls through evalship.Client, or do not gate cost."
    return 'Give each model a "price" under "models", or do not gate cost.'


def _weighing(gate: GateResult) -> Iterator[str]:
    """Why the balance is not what the counts of fixes and breaks suggest."""
    if not (gate.fixed or gate.gained):
        return
    for group in gate.worse_groups[:_MOST_GROUPS]:
        which = "tagged" if group.kind == "tag" else "that expect"
        counts = f"{group.broke:,} broke, {group.fixed:,} fixed"
        yield f'The cases {which} "{line(group.name, 40)}" got worse: {counts}.'
    if passing := len(gate.fixed_at_base):
        yield f"Not counted as a gain: {passing:,} fixed, which the old version passes today too."


def _changes(gate: GateResult) -> Iterator[str]:
    """What differs from the baseline, apart from the cases."""
    changed = [*(f"the {part}" for part in gate.changed), *edits("check", gate.changed_checks)]
    changed += edits("judge", gate.changed_judges)
    if changed and not (changed == ["the prompt"] and gate.prompts):  # Its diff says that.
        yield f"Changed since the baseline: {', '.join(changed)}."
    for model, names in gate.served_models.items():
        old, new = (line(name, 60) for name in names)
        yield f"The provider has changed the model behind {line(model, 60)}, from {old} to {new}."
    if gate.changed_judges:
        yield "A changed judge moves scores by itself: that is no change in the feature."
    elif gate.changed_checks and (gate.broke or gate.fixed or gate.failed_rules):
        yield "The checks have changed, so a case may have moved while its output did not."
    elif not gate.changed and not gate.prompts and {*gate.failed_rules} - {"critical"}:
        yield (
            "The suite is unchanged. The baseline does not cover the app's code, or the prompts "
            "and other files that it reads."
            if gate.has_target
            else "The suite's prompt, params, model names and checks are unchanged."
        )


def _recorded(gate: GateResult) -> Iterator[str]:
    """What a change has recorded in its baseline, for a gate with `--base`."""
    if gate.base_score is not None and (gate.gained or worse(gate)):
        yield f"Against {base(gate)}, this change {trade(gate)}."
    for reason in gate.reasons[-_MOST_REASONS:]:
        yield f"Reason given: {line(reason, 300)}"


def trade(gate: GateResult) -> str:
    """As in "gains 117 cases and gives up 1: the score goes from 1.2% to 47.6%"."""
    scores = f"from {percent(gate.base_score or 0)} to {percent(gate.baseline)}"
    gained, lost = len(gate.gained), len(worse(gate))
    moves = f"gains {count(gained, 'case')}" if gained else f"gives up {count(lost, 'case')}"
    moves += f" and gives up {lost:,}" if gained and lost else ""
    return f"{moves}: the score goes {scores}"


def _weakenings(gate: GateResult) -> Iterator[str]:
    """How a change has made the gate itself easier to pass, for a gate with `--base`."""
    lists = {
        "Suites removed": [line(path, 100) for path in gate.removed_suites],
        "Critical cases removed or unmarked": [
            named(id, gate.inputs.get(id), 40) for id in gate.removed_critical
        ],
        "Gate settings loosened": gate.loosened,
    }
    for title, names in lists.items():
        if names:
            rest = f", and {len(names) - MOST_NAMES:,} more" if names[MOST_NAMES:] else ""
            yield f"{title} since {base(gate)}: {', '.join(names[:MOST_NAMES])}{rest}"


# What to do next


def next_steps(result: SuiteResult) -> list[Sentence]:
    gate, record = result.gate, command(result, "baseline")
    if gate is None or (gate.verdict == "unmeasured" and not (gate.rejudged or gate.unmatched)):
        again = command(result, "gate") + (_base_option(gate) if gate else "")
        return [Sentence("Once that is put right", command=again)]
    update = update_command(result, gate)
    has_changed = gate.changed or gate.changed_checks or gate.changed_judges
    if gate.verdict == "pass":
        kinds = {"fixed": gate.fixed, "added": gate.added, "edited": gate.edited}
        which = " and ".join(name for name, ids in kinds.items() if ids).capitalize()
        if gate.needs_update:
            unprotected = f"{which} cases are unprotected. " if which else ""
            return [Sentence(f"{unprotected}Before serving this version", command=update)]
        if which:
            return [Sentence(f"{which} cases are unprotected until", command=update)]
        if gate.removed or has_changed or gate.served_models:
            return [Sentence("To bring the baseline up to date", command=update)]
        return []
    if gate.is_trade:
        return [Sentence("To record the gain and the loss, so that it passes", command=update)]
    steps = []
    if ids := [one.id for one in gate.failures if one.kind not in ("flaky", "drifted")]:
        only = " ".join(f"--only={shlex.quote(id)}" for id in ids[:MOST_CASES_NAMED])
        steps.append(
            Sentence("To try a fix", command=f"{command(result, 'run')} --no-cache {only}")
        )
    may_be_noise = {*gate.failed_rules} <= {"floor", "flips"} and len(gate.flaky) >= len(gate.broke)
    if gate.failed_rules and may_be_noise and not has_changed and not gate.written_tolerance:
        pool = f"{record} --add --accept"
        steps.append(Sentence("If the provider only varies between days", command=pool))
    if gate.failed_rules != ["critical"]:  # A critical case must pass whatever the baseline says.
        steps.append(Sentence("To accept it (`--reason` says why)", command=f"{update} --accept"))
    return steps


def update_command(result: SuiteResult, gate: GateResult) -> str:
    # On another machine, only the old version can tell it which failures are the provider's.
    is_bad_day = gate.drifted or gate.is_excused or "control" in gate.undecided_rules
    return f"{command(result, 'baseline')} --update{_base_option(gate) if is_bad_day else ''}"


def _base_option(gate: GateResult) -> str:
    return f" --base={shlex.quote(gate.base)}" if gate.base else ""


def command(result: SuiteResult, name: str) -> str:
    return command_line(name, result.path or result.name, result.chosen)


# The small print, after the cases


def figures(gate: GateResult) -> Iterator[Sentence]:
    if gate.compared:
        total = gate.compared + len(gate.added) + len(gate.edited)
        part = f"{gate.compared:,} of " if gate.compared < total else ""
        earlier = (
            [] if gate.base_score is None else [f"{base(gate)} had {percent(gate.base_score)}"]
        )
        if not earlier or percent(gate.base_score or 0) != percent(gate.baseline):
            earlier.append(f"the baseline has {percent(gate.baseline)}")
        excuse = " The provider's breaks do not count." if gate.is_excused else ""
        yield Sentence(
            f"Score {percent(gate.score)} on {part}{count(total, 'case')}; "
            f"{', '.join(earlier)}, and {floor(gate)}.{excuse}"
        )
    for rule, spend in _spending(gate):
        if rule not in gate.failed_rules:
            yield Sentence(spend, is_minor=True)


def floor(gate: GateResult) -> str:
    return f"under {percent(gate.floor)} is too low" if gate.floor else "no score is too low"


def _spending(gate: GateResult) -> Iterator[tuple[Rule, str]]:
    def text(what: str, spend: Spend, unit: Any) -> str:
        limits = f"baseline {unit(spend.baseline)}, limit {unit(spend.allowed)}"
        return f"{what} of a case {unit(spend.now)}; {limits}"

    if gate.cost:
        yield "cost", text("Mean cost", gate.cost, money)
    if gate.latency:
        yield "latency", text("Median latency", gate.latency, duration)


def notes(gate: GateResult) -> Iterator[str]:
    if gate.control and gate.control.why and not (gate.failed_rules or gate.broke):
        yield gate.control.why
    if gate.written_tolerance:
        yield "The suite has a written tolerance, so no case was rerun to tell broken from flaky."
    if gate.verdict == "pass":  # Only a pass raises the question of what the gate might miss.
        yield reach(gate)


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


def other_cases(gate: GateResult) -> Iterator[str]:
    """The cases that are named, but not shown."""
    lists = {
        "Fixed": gate.fixed,
        "Gained": gate.gained,
        "Unanswered": gate.unanswered,
        "Added, so not compared": gate.added,
        "Edited, so not compared": gate.edited,
        "Removed": gate.removed,
    }
    for title, ids in lists.items():
        if ids:
            yield f"{title} ({len(ids):,}): {some_cases(ids, gate.inputs)}"


# Names and counts


def losses(given_up: Sequence[Loss], most: int | None) -> list[Sentence]:
    lines = [f"{named(loss.id, loss.input, 60)} {loss_counts(loss)}" for loss in given_up[:most]]
    return [Sentence(text) for text in [*lines, more(len(given_up) - len(lines))] if text]


def loss_counts(loss: Loss) -> str:
    return passes("edited," if loss.kind == "edited" else loss.check, loss.before, loss.now)


def passes(what: str | None, before: tuple[int, int] | None, now: tuple[int, int] | None) -> str:
    """As in "passed 5/5 → 0/6", after the name of a check if the counts are that check's."""
    was = f"{before[0]}/{before[1]} → " if before else ""
    return f"{what or ''} passed {was}{f'{now[0]}/{now[1]}' if now else 'removed'}".lstrip()


def some_cases(ids: Sequence[str], inputs: dict[str, Any]) -> str:
    names = ", ".join(named(id, inputs.get(id), 24) for id in ids[:MOST_CASES_NAMED])
    return f"{names}, …" if len(ids) > MOST_CASES_NAMED else names


def named(id: str, input: Any, width: int) -> str:
    text = input_text(input)
    return (
        f"{opening(text, width)} [{line(id, 40)}]" if text and text != id else f"[{line(id, 40)}]"
    )


def edits(noun: str, found: dict[str, Edit]) -> list[str]:
    return [f'{noun} "{line(name, 40)}" ({edit})' for name, edit in found.items()]


def base(gate: GateResult) -> str:
    """The ref of `--base`. CI gives a whole hash, which is shortened as git would."""
    return line(re.sub(r"^([0-9a-f]{7})[0-9a-f]{33,}$", r"\1", gate.base or ""), 60)
