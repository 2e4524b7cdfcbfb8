"""Where outputs to label come from: a run, or a file of labels made elsewhere."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from heapq import nsmallest
from pathlib import Path

from evalship.checks import normalise
from evalship.checks.values import shown
from evalship.core.errors import UsageError
from evalship.core.jsontext import as_text
from evalship.evals.audit.labels import FORMAT, Drawn, Grade, Label
from evalship.evals.judges.judge import Judge
from evalship.evals.result import SuiteResult
from evalship.suite.cases import read_cases
from evalship.suite.cases.columns import FIELDS, plain
from evalship.suite.suite import Suite

_GRADES: dict[str, Grade] = {
    **dict.fromkeys(("pass", "yes", "true", "1"), "PASS"),
    **dict.fromkeys(("fail", "no", "false", "0"), "FAIL"),
}


def draw(judge: Judge, run: SuiteResult, labelled: Sequence[Label], wanted: int) -> list[Label]:
    """Outputs to label, so that passes and fails end up as even as the run allows.

    A judge's fails are often rare, and a plain sample would say next to nothing about them.
    The order is that of a hash, so it tells nothing and is the same after a pause.
    """
    sizes = Counter(_side(label) for label in _judged(judge, run))
    known = {label.key for label in labelled}
    pools = {}
    for side in sizes:
        unseen = (x for x in _judged(judge, run) if _side(x) == side and _is_new(x, known))
        pools[side] = nsmallest(wanted, unseen, key=lambda label: label.key)
    have = Counter(label.drawn.among for label in labelled if label.drawn)
    queue: list[Label] = []
    while len(queue) < wanted and any(pools.values()):
        side = min((side for side in pools if pools[side]), key=have.__getitem__)
        have[side] += 1
        queue.append(pools[side].pop(0))
        queue[-1].drawn = Drawn(side, sizes[side] / sizes.total())
    # By the key's other end, since in a small pool the first few keys are larger.
    return sorted(queue, key=lambda label: label.key[::-1])


def _side(label: Label) -> Grade:
    return "PASS" if label.verdict == "PASS" else "FAIL"


def _is_new(label: Label, known: set[str]) -> bool:
    before = len(known)
    known.add(label.key)
    return len(known) > before


def _judged(judge: Judge, run: SuiteResult) -> Iterator[Label]:
    for case in run.cases:
        for verdict in case.judges:
            if verdict.name == judge.name and verdict.outcome != "judge_error":
                label = Label(
                    format=FORMAT,
                    judge=judge.name,
                    id=case.id,
                    output=case.output or "",
                    input=case.input,
                    expect=case.expect,
                    context=case.context,
                    tool_calls=case.tool_calls,
                )
                label.record(verdict, judge.fingerprint)
                yield label


def imported(path: Path, suite: Suite, judges: Sequence[str]) -> Iterator[tuple[Label, str]]:
    """The rows of a file of cases with `output` and `label`, each with its place in the file."""
    columns = _columns_in(path, suite.settings.columns)
    # One case may have several outputs or judges, so its id is read as a variable, free to repeat.
    id_column = plain(columns.get("id") or "id")
    for case in read_cases([path], folder=Path(), columns=columns | {"id": ""}, recorded="output"):
        variables = {plain(name): value for name, value in case.vars.items()}
        written = as_text(variables.get("label")).strip()
        if normalise(written) not in _GRADES:
            found = f'"label" is {shown(written)}' if written else 'this row has no "label"'
            raise UsageError(f"{found}. Write PASS or FAIL.", case.where)
        if "output" not in case.vars:
            raise UsageError('this row has no "output". Add the text that was graded.', case.where)
        taken = "output", "label", id_column
        own = as_text(variables.get("judge")).strip()
        for name in (name for name in judges if own in ("", name)):
            label = Label(
                format=FORMAT,
                judge=name,
                id=as_text(variables.get(id_column)).strip() or case.id,
                label=_GRADES[normalise(written)],
                output=as_text(case.vars["output"]),
                input=case.input,
                expect=case.expect,
                vars={k: v for k, v in case.vars.items() if plain(k) not in taken},
                context=case.context,
                source=path.name,
            )
            yield label, case.where


def _columns_in(path: Path, columns: Mapping[str, str]) -> dict[str, str]:
    """Those of the suite's `columns` that this file has. `label` is never the right answer here."""
    rows = read_cases([path], folder=Path(), columns=dict.fromkeys(FIELDS, "")) if columns else ()
    names = {plain(name) for row in rows for name in row.vars} - {"label"}
    return {
        field: column
        for field, column in columns.items()
        if not column or names & {plain(column), plain(column.partition(".")[0])}
    }
