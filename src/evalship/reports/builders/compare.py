"""The Report of a comparison of run B with run A."""

from collections.abc import Callable, Iterator
from functools import cache, partial

from evalship.core.jsontext import Json
from evalship.evals import CaseResult, SuiteResult
from evalship.evals.compare import Change, Comparison, Traffic
from evalship.evals.history import partial_label
from evalship.reports.builders.run import case_entry, full_cost, runs_table, warnings
from evalship.reports.numbers import count, points, points_figure
from evalship.reports.report import (
    CaseEntry,
    Example,
    Headline,
    Report,
    Section,
    Sentence,
    TextTable,
    Tone,
    status_of,
)
from evalship.reports.text import line, more

_MOST_CASES = 4
_VERDICTS: dict[str, tuple[str, Tone]] = {
    "better": ("B is better than A, by more than noise", "good"),
    "worse": ("B is worse than A, by more than noise", "bad"),
    "same": ("Noise could explain the difference", "even"),
    "ungraded": ("Nothing graded the answers", "warn"),
}
_REMEDIES = {
    "masked text": "--include-masked replays masked text as it is stored.",
    "missing chunks": "With `trace: {chunks: true}`, later traces keep their chunks.",
    "text that has expired or was not kept": "`trace.text` and `trace.keep_text` say what is kept.",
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
        table=_table(comparison),
        sections=partial(_sections, comparison),
        entries=partial(_entries, comparison),
        pairs=partial(
            _pairs, comparison, cache(lambda: {case.id: case for case in comparison.a.cases})
        ),
        data=partial(_data, comparison),
    )


def traffic_lines(traffic: Traffic) -> list[str]:
    """Which requests are replayed, and what grades them."""
    masked = f", {traffic.masked:,} of them with masked text" if traffic.masked else ""
    lines = [f"{count(traffic.requests, 'distinct real request')} {traffic.period}{masked}."]
    if traffic.graded_by:
        lines.append(f"Both are graded by A's guards and judges: {', '.join(traffic.graded_by)}.")
    else:
        lines.append(
            "There is nothing to grade by: A has no guard, and no judge that can do without "
            "`expect`. Only answers, errors, cost and latency are compared."
        )
    return lines + left_out_lines(traffic)


def left_out_lines(traffic: Traffic) -> list[str]:
    if not (left_out := traffic.left_out):
        return []
    reasons = ", ".join(f"{number:,} with {what}" for what, number in left_out.most_common())
    remedies = [_REMEDIES.get(what) for what in left_out] + [traffic.misfit]
    requests = count(left_out.total(), "request")
    return [
        f"Left out {requests} that could not be replayed faithfully: {reasons}.",
        *filter(None, remedies),
    ]


def _table(comparison: Comparison) -> TextTable:
    table = runs_table([comparison.a, comparison.b])
    if comparison.is_graded:
        labels = partial_label(comparison.a), partial_label(comparison.b)
        table.rows = [
            [*row[:3], "partial", "–", *row[5:]] if label and len({*labels}) > 1 else row
            for row, label in zip(table.rows, labels, strict=True)
        ]
        return table
    # A score of 100% would say that the answers are right.
    header, *rows = ([*row[:2], *row[5:]] for row in (table.header, *table.rows))
    return TextTable(rows, "<<>>>", list(map(str, header)))


def _headline(comparison: Comparison) -> Headline:
    if (verdict := comparison.verdict) == "unmeasured":
        title, why = "Could not measure", "run is partial, or no case was answered on both sides."
        return Headline(f"{title}: a {why}", "warn", title, f"A {why}")
    title, tone = _VERDICTS[verdict]
    if verdict == "ungraded":
        detail = f"{_differing(comparison):,} of {comparison.paired:,} changed."
        return Headline(f"{title}: {detail}", tone, title, detail)
    if not comparison.fixed and not comparison.broke:
        title = f"A and B pass the same {'requests' if comparison.traffic else 'cases'}"
    detail = f"{len(comparison.fixed):,} fixed, {len(comparison.broke):,} broke"
    detail += f", p = {comparison.p:.3g}."
    return Headline(f"{title}: {detail}", tone, title, detail)


def _differing(comparison: Comparison) -> int:
    return len(comparison.changed()) + len(comparison.fixed) + len(comparison.broke)


def _figures(comparison: Comparison) -> Iterator[str]:
    low, high = map(points_figure, comparison.interval)
    traffic = comparison.traffic
    if comparison.is_graded:
        yield (
            f"B − A = {points(comparison.difference)} (95% interval {low} to {high}) "
            f"on {count(comparison.paired, 'request' if traffic else 'case')}."
        )
    if traffic:
        if comparison.verdict != "ungraded":
            yield f"{_differing(comparison):,} of {count(comparison.paired, 'answer')} changed."
        yield from traffic_lines(traffic)
    left_out = {
        "unanswered on a side": comparison.unanswered,
        "only in A": comparison.only_a,
        "only in B": comparison.only_b,
    }
    if reasons := [f"{number:,} {why}" for why, number in left_out.items() if number]:
        yield f"Not compared: {', '.join(reasons)}."


def _warnings(comparison: Comparison) -> Iterator[str]:
    for side, run in ("A", comparison.a), ("B", comparison.b):
        if label := partial_label(run):
            yield f"{side} is {line(label, 200)}. Only the cases that both have are compared."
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
    if changed := comparison.changed():
        pairs = changed[: None if everything else _MOST_CASES]
        examples = [Example(new, before=old) for old, new in pairs]
        hidden = more(len(changed) - len(pairs), ": --all")
        yield Section(f"Changed in B ({len(changed):,})", examples, hidden)


def _entries(comparison: Comparison) -> Iterator[CaseEntry]:
    broke = {change.after.id: _counts(change) for change in comparison.broke}
    # Real requests are in no file, so a report shows what A answered too.
    before = {case.id: case for case in comparison.a.cases} if comparison.traffic else {}
    changed = {new.id: _changed(old, new) for old, new in comparison.changed()}
    for case in comparison.b.cases:
        if case.id in broke and not case.passed:
            label = ", ".join(filter(None, ["broke in B", broke[case.id]]))
            yield CaseEntry(case, "failed", label, "broke", "bad", before=before.get(case.id))
        else:
            yield changed.get(case.id) or _unbroken(case)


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
    for old, new in comparison.changed():
        seen.add(new.id)
        yield _changed(old, new)
    earlier = read_a()
    for case in comparison.b.cases:
        if case.id not in seen:
            seen.add(case.id)
            entry = _unbroken(case)
            entry.before = earlier.get(comparison.ids_in_a.get(case.id, ""))
            entry.note = "" if entry.before else "only in B"
            yield entry


def _unbroken(case: CaseResult) -> CaseEntry:
    return case_entry(case, "passed" if case.passed else "excused", "did not break in B", "muted")


def _changed(old: CaseResult, new: CaseResult) -> CaseEntry:
    return CaseEntry(new, _unbroken(new).status, "changed in B", "changed", "warn", before=old)


def _data(comparison: Comparison) -> Json:
    data = {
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
    if traffic := comparison.traffic:
        names = ("requests", "masked", "left_out", "graded_by")
        data["traces"] = {name: getattr(traffic, name) for name in names}
        data["changed"] = [new.id for _, new in comparison.changed()]
    return data


def _side(run: SuiteResult) -> Json:
    names = ("name", "model", "total", "passed", "score", "latency_p50", "latency_p95")
    return {name: getattr(run, name) for name in names} | {"cost_usd": full_cost(run)}
