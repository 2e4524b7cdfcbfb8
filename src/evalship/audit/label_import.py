"""Reads `audit --labels FILE`: a file of cases in which people have graded each output."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from msgspec.structs import replace

from evalship.cases import FIELDS, Case, read_cases, snake_case
from evalship.checks import normalise, preview
from evalship.core.errors import UsageError
from evalship.core.jsontext import as_text
from evalship.core.reasoning import split_reasoning
from evalship.evals.judges.labels import FORMAT, Grade, Label
from evalship.suite import Suite

_PASSES = (
    "pass|passed|p|yes|y|true|t|1|1.0|+1|good|ok|okay|correct|right|accept|accepted|acceptable"
    "|approve|approved|up|thumbs up|👍|✓|✔|✅"
)
_FAILS = (
    "fail|failed|f|no|n|false|0|0.0|-1|bad|not ok|incorrect|wrong|reject|rejected|unacceptable"
    "|down|thumbs down|👎|✗|✘|❌"
)
_NOT_YET = "|-|–|—|?|n/a|#n/a|na|nan|null|none|todo|tbd|pending|skip|unsure|unlabelled|unlabeled"
_GRADES: dict[str, Grade | None] = {
    **dict.fromkeys(_PASSES.split("|"), "PASS"),
    **dict.fromkeys(_FAILS.split("|"), "FAIL"),
    **dict.fromkeys(_NOT_YET.split("|")),
}
_EMOJI_STYLE = re.compile("[\ufe0f\U0001f3fb-\U0001f3ff]")  # Colour and skin-tone modifiers.
# The names that each column may have, the likeliest first.
_LABEL_COLUMNS = ("label", "human_label", "human", "grade", "verdict")
_OUTPUT_COLUMNS = ("actual_output", "response", "reply", "completion")


def import_labels(path: Path, suite: Suite, judges: Sequence[str]) -> Iterator[tuple[Label, Case]]:
    """Yield a label for each row and judge, with the row as a case. Its grade may be None."""
    columns, output = _find_columns(path, suite)
    # Case ids must be unique, but here one case may have several rows. Read it as a variable.
    id_column = snake_case(columns.get("id") or "id")
    columns["id"] = ""
    # If the suite calls an app, a row with no input would get all of its columns as its input,
    # including the label. Read the rows as for a model, which does not do that.
    needs = replace(suite.needs, receiver="model" if suite.needs.receiver else None)
    for case in read_cases([path], folder=Path(), columns=columns, recorded=output, needs=needs):
        variables = {snake_case(name): value for name, value in case.vars.items()}
        grade = _grade(as_text(variables.get("label")), case.where)
        if grade and output not in case.vars:
            raise UsageError(
                f'this row has no "{output}". Add the text that was graded.', case.where
            )
        taken = snake_case(output), "label", snake_case(columns["label"]), id_column
        only_judge = as_text(variables.get("judge")).strip()
        for name in (name for name in judges if only_judge in ("", name)):
            label = Label(
                format=FORMAT,
                judge=name,
                id=as_text(variables.get(id_column)).strip() or case.id,
                label=grade,
                output=split_reasoning(as_text(case.vars.get(output)))[1],
                input=case.input,
                expect=case.expect,
                vars={k: v for k, v in case.vars.items() if snake_case(k) not in taken},
                context=case.context,
                source=path.name,
            )
            yield label, case


def _grade(written: str, where: str) -> Grade | None:
    word = normalise(_EMOJI_STYLE.sub("", written).replace("_", " "))
    if word not in _GRADES:
        raise UsageError(
            f'"label" is {preview(written.strip())}. Write PASS or FAIL, or leave it blank.', where
        )
    return _GRADES[word]


def _find_columns(path: Path, suite: Suite) -> tuple[dict[str, str], str]:
    """Returns this file's `columns` mapping with `label`, and the name of its output column."""
    rows = read_cases([path], folder=Path(), columns=dict.fromkeys(FIELDS, ""))
    first = next(rows)
    names = {snake_case(name) for row in (first, *rows) for name in row.vars}

    def has_column(column: str) -> bool:
        return bool(names & {snake_case(column), snake_case(column.partition(".")[0])})

    columns = {k: v for k, v in suite.settings.columns.items() if not v or has_column(v)}
    unmapped = names - set(map(snake_case, columns.values()))
    # A suite may keep its right answers in "label". That is the grade only if no other column is.
    labels = [columns.get("label"), *(name for name in _LABEL_COLUMNS if name in unmapped)]
    label = next(filter(None, labels), "label")
    if not has_column(label):
        message = 'this row has no "label". Add that column, and write PASS or FAIL in it.'
        raise UsageError(message, first.where)
    runs = suite.settings.target and suite.settings.target.transcript
    outputs = [runs or None, columns.pop("output", None), "output", suite.recorded]
    outputs += [name for name in _OUTPUT_COLUMNS if name in unmapped]
    output = next((name for name in outputs if name and has_column(name)), "output")
    others = {
        field: column
        for field, column in columns.items()
        if snake_case(column) != snake_case(label)
    }
    return others | {"label": label}, output
