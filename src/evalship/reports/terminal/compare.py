"""A comparison, in a terminal and as JSON."""

from evalship.core.jsontext import Json
from evalship.evals import SuiteResult
from evalship.evals.compare import Change, Comparison
from evalship.reports.numbers import count, points
from evalship.reports.summary import got, note_lines
from evalship.reports.terminal.run import full_cost, runs_table
from evalship.reports.text import and_more, columns, detail, harmless, input_text, line, paint

_SHOWN = 4


def verdict_line(comparison: Comparison) -> str:
    if comparison.verdict == "unmeasured":
        return "Could not measure: a run is partial, or no case was answered on both sides."
    counts = f"{len(comparison.fixed):,} fixed, {len(comparison.broke):,} broke"
    meaning = {
        "better": "B is better than A, by more than noise",
        "worse": "B is worse than A, by more than noise",
        "same": "Noise could explain the difference",
    }[comparison.verdict]
    if not comparison.fixed and not comparison.broke:
        meaning = "A and B pass the same cases"
    return f"{meaning}: {counts}, p = {comparison.p:.3g}."


def detail_lines(comparison: Comparison) -> list[str]:
    low, high = (points(bound).split()[0] for bound in comparison.interval)
    lines = [
        f"B − A = {points(comparison.difference)} (95% interval {low} to {high}) "
        f"on {count(comparison.paired, 'case')}."
    ]
    left_out = {
        "unanswered on a side": comparison.unanswered,
        "only in A": comparison.only_a,
        "only in B": comparison.only_b,
    }
    if reasons := [f"{number:,} {why}" for why, number in left_out.items() if number]:
        lines.append(f"Not compared: {', '.join(reasons)}.")
    a, b = note_lines(comparison.a), note_lines(comparison.b)
    lines += [note if note in b else f"A: {note}" for note in a]
    return lines + [f"B: {note}" for note in b if note not in a]


def counts_label(change: Change) -> str:
    """As in "passed 2/5 → 4/5". Blank if each side ran the case once."""
    if change.a[1] == change.b[1] == 1:
        return ""
    return "passed {}/{} → {}/{}".format(*change.a, *change.b)


def change_lines(change: Change, width: int | None = None) -> list[str]:
    old, new = change.before, change.after
    rows = [("expected", new.expect)] if new.expect is not None else []
    rows += [("A", got(old)), ("B", got(new)), ("why", new.reason or old.reason)]
    title = line(input_text(new.input), width or columns() - 30)
    return [
        f"  {title}  {paint(f'[{line(new.id, 24)}]', 'dim')} {counts_label(change)}".rstrip(),
        *(detail(name, value, width) for name, value in rows),
    ]


def compare_report(comparison: Comparison, *, everything: bool = False) -> list[str]:
    lines, width = [], 2000 if everything else None
    for title, changes in (("Broke in B", comparison.broke), ("Fixed in B", comparison.fixed)):
        if changes:
            shown = changes if everything else changes[:_SHOWN]
            lines.append(paint(f"{title} ({len(changes):,})", "bold"))
            lines += [row for one in shown for row in change_lines(one, width)]
            lines += [*and_more(len(changes) - len(shown), ": --all"), ""]
    sides = zip(("   ", "A  ", "B  "), runs_table([comparison.a, comparison.b]), strict=True)
    colour = {"better": "green", "worse": "red"}.get(comparison.verdict, "bold")
    return [
        *lines,
        *map("".join, sides),
        "",
        paint(verdict_line(comparison), colour),
        *map(harmless, detail_lines(comparison)),
    ]


def comparison_json(comparison: Comparison) -> Json:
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
