"""The Report of a comparison of run B with run A."""

from collections.abc import Callable, Iterator
from functools import cache, partial

from evalship.core.jsontext import Json
from evalship.evals import CaseResult, SuiteResult
from evalship.evals.compare import Change, Comparison
from evalship.reports.builders.run import case_entry, full_cost, more, runs_table, warnings
from evalship.reports.numbers import count, points, points_figure
from evalship.reports.report import (
    CaseEntry,
    Example,
    Headline,
    Report,
    Section,
    Sentence,
    Tone,
    status_of,
)

_MOST_CASES = 4
_VERDICTS: dict[str, tuple[str, Tone]] = {
    "better": ("B is better than A, by more than noise", "good"),
    "worse": ("B is worse than A, by more than noise", "bad"),
    "same": ("Noise could explain the difference", "even"),
}


def comparison_report(comparison: Comparison) -> Report:
    """A case that broke fails the JUnit and Markdown reports, but not the command."""
    code = 3 if comparison.verdict == "unmeasured" else 0
    return Report(
        kind="comparison",
        run=comparison.b,
        before=comparison.a,
        exit_code=code,
        status=status_of(code or bool(comparison.broke)),
        headline=_headline(comparison),
        figures=list(map(Sentence, _figures(comparison))),
        warnings=list(map(Sentence, _warnings(comparison))),
        table=runs_table([comparison.a, comparison.b]),
        sections=partial(_sections, comparison),
        entries=partial(_entries, comparison),
        pairs=partial(
            _pairs, comparison, cache(lambda: {case.id: case for case in comparison.a.cases})
        ),
        data=partial(_data, comparison),
    )


def _headline(comparison: Comparison) -> Headline:
    if (verdict := comparison.verdict) == "unmeasured":
        title, why = "Could not measure", "run is partial, or no case was answered on both sides."
        return Headline(f"{title}: a {why}", "warn", title, f"A {why}")
    title, tone = _VERDICTS[verdict]
    if not comparison.fixed and not comparison.broke:
        title = "A and B pass the same cases"
    detail = f"{len(comparison.fixed):,} fixed, {len(comparison.broke):,} broke"
    detail += f", p = {comparison.p:.3g}."
    return Headline(f"{title}: {detail}", tone, title, detail)


def _figures(comparison: Comparison) -> Iterator[str]:
    low, high = map(points_figure, comparison.interval)
    yield (
        f"B − A = {points(comparison.difference)} (95% interval {low} to {high}) "
        f"on {count(comparison.paired, 'case')}."
    )
    left_out = {
        "unanswered on a side": comparison.unanswered,
        "only in A": comparison.only_a,
        "only in B": comparison.only_b,
    }
    if reasons := [f"{number:,} {why}" for why, number in left_out.items() if number]:
        yield f"Not compared: {', '.join(reasons)}."


def _warnings(comparison: Comparison) -> Iterator[str]:
    a, b = warnings(comparison.a), warnings(comparison.b)
    yield from (text if text in b else f"A: {text}" for text in a)
    yield from (f"B: {text}" for text in b if text not in a)


def _counts(change: Change) -> str:
    """As in "passed 2/5 → 4/5". Blank if each side ran the case once."""
    if change.a[1] == change.b[1] == 1:
        return ""
    return "passed {}/{} → {}/{}".format(*change.a, *change.b)


def _sections(comparison: Comparison, everything: bool) -> Iterator[Section]:
    for title, changes in ("Broke in B", comparison.broke), ("Fixed in B", comparison.fixed):
        if shown := changes[: None if everything else _MOST_CASES]:
            examples = [Example(one.after, _counts(one), one.before) for one in shown]
            hidden = more(len(changes) - len(shown), ": --all")
            yield Section(f"{title} ({len(changes):,})", examples, hidden)


def _entries(comparison: Comparison) -> Iterator[CaseEntry]:
    broke = {change.after.id: _counts(change) for change in comparison.broke}
    for case in comparison.b.cases:
        if case.id in broke and not case.passed:
            label = ", ".join(filter(None, ["broke in B", broke[case.id]]))
            yield CaseEntry(case, "failed", label, "broke", "bad")
        else:
            yield _unbroken(case)


def _pairs(
    comparison: Comparison, read_a: Callable[[], dict[str, CaseResult]]
) -> Iterator[CaseEntry]:
    for one in comparison.broke:
        yield CaseEntry(one.after, "failed", "broke in B", "broke", "bad", _counts(one), one.before)
    for one in comparison.fixed:
        yield CaseEntry(
            one.after, "passed", "fixed in B", "fixed", "good", _counts(one), one.before
        )
    seen = {change.after.id for change in comparison.broke + comparison.fixed}
    earlier = read_a()
    for case in comparison.b.cases:
        if case.id not in seen:
            seen.add(case.id)
            entry = _unbroken(case)
            entry.before = earlier.get(case.id)
            yield entry


def _unbroken(case: CaseResult) -> CaseEntry:
    return case_entry(case, "passed" if case.passed else "excused", "did not break in B", "muted")


def _data(comparison: Comparison) -> Json:
    return {
        "a": _side(comparison.a),
        "b": _side(comparison.b),
        "verdict": comparison.verdict,
        "p": comparison.p,
        "difference": comparison.difference,
        "interval": comparison.interval,
        "paired": comparison.paired,
        "unanswered": comparison.unanswered,
        "fixed": [change.after.id for change in comparison.fixed],
        "broke": [change.after.id for change in comparison.broke],
        "counts": {
            change.after.id: {"a": change.a, "b": change.b}
            for change in comparison.fixed + comparison.broke
        },
    }


def _side(run: SuiteResult) -> Json:
    names = ("name", "model", "total", "passed", "score", "latency_p50", "latency_p95")
    return {name: getattr(run, name) for name in names} | {"cost_usd": full_cost(run)}
