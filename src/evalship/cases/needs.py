"""What a suite needs from its cases, and advice when a file has no column for it."""

import re
from collections.abc import Callable, Mapping
from typing import Literal

from msgspec import Struct

from evalship.cases.case import Case
from evalship.cases.cells import cell_data
from evalship.cases.columns import INPUT_NAMES, snake_case
from evalship.cases.tables import is_sentence
from evalship.checks import join_first
from evalship.core.documents import to_yaml
from evalship.core.errors import UsageError
from evalship.core.messages import is_chat

_MAX_LISTED = 30
# Words in a column's name that suggest a field, the strongest hints first.
_HINTS = {
    "input": (
        "input|question|query|prompt|instruction|problem|request",
        "message|text|sentence|utterance|review|ticket|body|content|document|article",
    ),
    "expect": (
        "expect|gold|truth|correct|ideal|reference|target",
        "answer|label|solution",
        "output|response|reply|completion|categor|intent|class|sentiment|summary",
    ),
}
_METADATA = re.compile(r"(?:^|_)(?:id|idx|index|no|notes?|comments?|metadata|source|contexts?)$")


class Needs(Struct, frozen=True):
    """What a suite reads from its cases. The defaults are for reading a file without a suite.

    This decides whether a column such as `ground_truth` or `query` is a field or only a variable.
    """

    receiver: Literal["model", "app"] | None = None  # Who answers. None: outputs are recorded.
    in_prompt: frozenset[str] = frozenset()  # The variables that the prompt reads.
    preset: frozenset[str] = frozenset()  # The suite's own variables.
    sends_input: bool = False  # Whether the app or the model is given a case's input.
    expect: Callable[[Case], bool] = lambda _: True  # Whether a check or judge compares with it.
    is_read: Callable[[str], bool] = lambda _: True  # Whether anything may read a variable.
    templates: tuple[str, ...] = ()  # The prompt's, if one of them is the user's turn.
    scripted: bool = False  # Whether `turns` is a field.

    def allows_blank(self, name: str) -> bool:
        """Whether the prompt asks if a variable is blank, as `{% if input %}` does."""
        name = re.escape(name)
        test = rf"\b(?:if|elif|and|or|not) +{name}\b(?! *(?:[.\[]|\| *length|in\b))"
        fallback = rf"\b{name} *(?:or\b|\| *default\b)"
        tags = (tag for text in self.templates for tag in re.findall(r"\{[{%][^{}]*", text))
        return any(re.search(f"{test}|{fallback}", tag) for tag in tags)

    def lacks_input(self, case: Case) -> bool:
        """Whether the prompt needs an input that the case does not have."""
        if self.receiver != "model" or case.input is not None or case.files:
            return False
        if asked := self.in_prompt & INPUT_NAMES:
            return bool(asked - self.preset - case.vars.keys())
        # If the prompt reads nothing from the case, the input is sent after it.
        fixed = self.in_prompt <= self.preset | {"context"} and self.in_prompt.isdisjoint(case.vars)
        return fixed and self.sends_input


def lacks_header(case: Case, needs: Needs) -> bool:
    """Whether a table's first case was taken for its header."""
    header = case.header
    if not header.is_table or header.fields or not needs.in_prompt.isdisjoint(case.vars):
        return False
    return any(map(is_sentence, header.names))


def diagnose(
    case: Case, columns: Mapping[str, str], needs: Needs, recorded: str | None
) -> UsageError | None:
    """If a needed field has no column, an error that lists them and suggests a `columns` line."""
    header = case.header
    lacks = {"input": needs.lacks_input(case), "expect": case.expect is None and needs.expect(case)}
    # A column that the prompt shows to the model is never taken for the answer.
    known = {
        field for field, name in header.fields.items() if snake_case(name) not in needs.in_prompt
    }
    fields = [field for field in lacks if lacks[field] and field not in known]
    if not fields or (fields == ["expect"] and _is_conversation(case)):
        return None
    names = [name for name in header.names if name]
    listed = join_first([f'"{name[:60]}"' for name in names], _MAX_LISTED)
    wanted = " or ".join(f'"{field}"' for field in fields)
    message = f"no column is named {wanted}. The columns are {listed}."
    if "turns" in map(snake_case, names) and not needs.scripted and case.input is None:
        remedy = 'If "turns" is a script, add to the suite:\n  conversation: scripted'
        return UsageError(f"{message} {remedy}", case.where)
    used = [header.fields[field] for field in known]
    used += ["vars", *columns.values(), *needs.in_prompt, (recorded or "").partition(".")[0]]
    free = _unused_columns(case, {*map(snake_case, used)}, len(fields))
    # An app would otherwise be given all the columns as one mapping.
    if needs.receiver == "app" and case.input is None and not known and len(free) == 2:
        fields = ["input", "expect"]
    if header.is_table and len(names) == 1 and not known and len(fields) > 1:
        remedy = "Put a comma, a semicolon or a tab between columns, and name them in a header."
        return UsageError(f"{message} {remedy}", case.where)
    if len(free) < len(fields):
        remedy = "." if "input" in fields else ", or use checks that need no right answer."
        return UsageError(f"{message} Add a column `{fields[-1]}`{remedy}", case.where)
    line = to_yaml({**columns, **_guess(fields, free)}, flow=True).strip()
    advice = "Say in the suite which to use, for example"
    any_hint = "|".join(hint for hints in _HINTS.values() for hint in hints)
    if header.is_table and not header.fields and not re.search(any_hint, snake_case(listed)):
        advice = (
            f"If those are values, the table has no header: add one. Otherwise {advice.lower()}"
        )
    return UsageError(f"{message} {advice}:\n  columns: {line}", case.where)


def source_of_expect(case: Case, columns: Mapping[str, str]) -> str:
    """A sentence on where a blank `expect` was looked for, if not in a column of that name."""
    column = columns.get("expect") or case.header.fields.get("expect", "")
    if not column and _is_conversation(case):
        return " This conversation does not end with an assistant's answer."
    return (
        f' Its "expect" is read from "{column}".'
        if snake_case(column) not in ("", "expect")
        else ""
    )


def _is_conversation(case: Case) -> bool:
    return len(case.header.names) == 1 and is_chat(case.input)


def _unused_columns(case: Case, used: set[str], needed: int) -> list[str]:
    """The columns that nothing reads or, if those are too few, the paths into them."""
    free = [name for name in case.header.names if name and snake_case(name) not in used]
    if len(free) >= needed and len(case.header.names) > 1:
        return free
    paths: list[str] = []
    for name in free:
        inner = cell_data(case.vars.get(name))
        paths += [f"{name}.{key}" for key in inner] if isinstance(inner, dict) else [name]
    return paths


def _guess(fields: list[str], free: list[str]) -> dict[str, str]:
    """A column for each field: by its name, or else the first for input and the last for expect."""
    found: dict[str, str] = {}
    for field in reversed(fields):
        left = [name for name in free if name not in found.values()]
        likely = [name for name in left if not _METADATA.search(snake_case(name))] or left
        hinted = (
            name for hint in _HINTS[field] for name in likely if re.search(hint, snake_case(name))
        )
        found[field] = next(hinted, likely[0 if field == "input" else -1])
    return {field: found[field] for field in fields}
