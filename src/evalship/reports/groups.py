"""A run's cases, grouped: by outcome, by tag, by label and by id."""

from collections import Counter
from collections.abc import Iterable
from contextlib import suppress

from evalship.checks import normalise
from evalship.core.jsontext import as_text, parse_json
from evalship.core.outcomes import Outcome
from evalship.evals import CaseResult, Slice, SuiteResult

OTHER = "(no label)"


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


def worst_first(tags: dict[str, Slice]) -> list[tuple[str, Slice]]:
    return sorted(tags.items(), key=lambda item: item[1].passed / item[1].total)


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
