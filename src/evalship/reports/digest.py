"""What every report of a run says, in plain text, and the groupings behind it."""

from collections import Counter
from collections.abc import Iterable
from contextlib import suppress

from evalship.checks import normalise
from evalship.core.jsontext import as_text, parse_json
from evalship.core.outcomes import Outcome
from evalship.evals.result import CaseResult, SuiteResult, Summary
from evalship.reports.advice import advice
from evalship.reports.numbers import count, duration, interval, money, percent

OTHER = "(no label)"


def score_line(run: Summary) -> str:
    unit = "runs of cases" if run.repeats > 1 else "cases"
    text = f"{run.passed:,} of {run.total:,} {unit} passed: {percent(run.score)}"
    if not run.complete:
        return f"{text} so far, with {run.total - run.finished:,} not run"
    text += f" (95% interval {interval(run.interval)})"
    errors = run.unanswered - run.fallbacks
    return text + (f", with {errors:,} unanswered" if errors else "")


def share_lines(run: Summary) -> list[str]:
    return [
        f"{percent(share, 0)} {outcome}: {advice(outcome, run.max_tokens)}"
        for outcome, share in run.failure_shares.items()
    ]


def cost_line(run: Summary) -> str:
    parts = []
    if run.calls or run.cached:
        parts.append(count(run.calls, "call") + (f", {run.cached:,} cached" if run.cached else ""))
        known = f" (at least {money(run.known_cost_usd)})" if run.known_cost_usd else ""
        parts.append(f"cost {money(run.cost_usd)}{known if run.cost_usd is None else ''}")
    if run.latency_p50 is not None:
        parts.append(f"latency p50 {duration(run.latency_p50)}, p95 {duration(run.latency_p95)}")
    return " · ".join([*parts, f"took {duration(run.seconds)}"])


def note_lines(result: SuiteResult) -> list[str]:
    """What a reader must know before believing the score."""
    notes = list(result.notes)
    if result.fallbacks:
        fell = count(result.fallbacks, "case")
        notes.append(f"{fell} went to another model, because the provider of the first failed.")
    if result.trust:
        from evalship.reports.judges import trust_lines

        notes += trust_lines(result)
    return notes


def got(case: CaseResult) -> str:
    """What came back, tool calls included."""
    calls = [call.get("function") or {} for call in case.tool_calls]
    called = [f"{call.get('name')}({call.get('arguments') or ''})" for call in calls]
    return " ".join([case.output, *called] if case.output else called)


def by_outcome(cases: Iterable[CaseResult], most: int | None) -> dict[Outcome, list[CaseResult]]:
    """The first failures of each outcome, with critical cases before them and no repeats."""
    groups: dict[Outcome, dict[str, CaseResult]] = {}
    for case in cases:
        if not case.passed:
            group = groups.setdefault(case.outcome, {})
            if most is None or len(group) < most or case.critical:
                group.setdefault(case.id, case)
    return {
        outcome: sorted(group.values(), key=lambda case: not case.critical)[:most]
        for outcome, group in groups.items()
    }


def confusions(result: SuiteResult) -> Counter[tuple[str, str]]:
    """How often each label was expected and each given, right answers included.

    Empty unless the answers are labels: those of `one_of`, or a few that `expect` repeats.
    """
    pairs: Counter[tuple[str, str]] = Counter()
    for case in result.cases:
        if case.output is not None and isinstance(case.expect, str | int):
            expected = as_text(case.expect)
            pairs[expected[:200], expected[:200] if case.passed else case.output[:1000]] += 1
    labels = {normalise(label): label for label in result.labels or (pair[0] for pair in pairs)}
    if not result.labels and not 1 < len(labels) <= pairs.total() / result.repeats / 4:
        return Counter()
    tidy: Counter[tuple[str, str]] = Counter()
    for (expected, given), number in pairs.items():
        if normalise(expected) in labels:
            tidy[labels[normalise(expected)], _label_in(given, labels)] += number
    return tidy


def _label_in(output: str, labels: dict[str, str]) -> str:
    """The label that an output is, or that just one field of its JSON is."""
    values = [output]
    with suppress(ValueError, AttributeError):
        values += map(as_text, parse_json(output).values())
    found = {labels[text] for text in map(normalise, values) if text in labels}
    return found.pop() if len(found) == 1 else OTHER


def pass_counts(result: SuiteResult) -> dict[str, int]:
    """For each case, how many of its repeats passed."""
    passes: dict[str, int] = {}
    for case in result.cases:
        passes[case.id] = passes.get(case.id, 0) + case.passed
    return passes
