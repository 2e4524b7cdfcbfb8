"""Which column is which field. It is decided once for each set of names, not for each row."""

import re
import unicodedata
from collections.abc import Callable, Mapping
from typing import Any

from msgspec import Struct

from evalship.cases.case import Header
from evalship.core.errors import UsageError, unknown

FIELDS = ("input", "expect", "id", "context", "files", "tags", "critical", "checks")
ALIASES = {
    "input": ("question", "user_input", "inputs"),
    "expect": ("expected", "expected_output", "ideal", "target", "reference"),
}
CHAT_NAMES = ("messages", "conversations", "conversation", "contents")
# Other tools' names for our fields. They are only guesses, since people also give them to
# variables. They have no underscores, so that camel case matches too. Earlier groups win.
_GUESSES = {
    "input": (
        "query userquery prompt request questions inputquestion inputsquestion inputtext",
        " ".join(CHAT_NAMES),
    ),
    "expect": (
        "groundtruth groundtruths groundtruthanswer groundtruthanswers expectedoutput "
        "expectedoutputs expectedanswer expectedresponse expectedresult referenceanswer "
        "referenceanswers referenceoutput referenceoutputs referenceresponse references "
        "idealanswer correctanswer correctlabel goldanswer goldenanswer targets preferredoutput",
        "expectations",
        "outputs outputanswer outputsanswer completion",
    ),
    "context": (
        "retrievedcontexts retrievedcontext retrievalcontext",
        "contexts",
        "referencecontexts referencecontext",
    ),
}
GUESSED_NAMES = {name for groups in _GUESSES.values() for group in groups for name in group.split()}
INPUT_NAMES = {"input", *ALIASES["input"]}
_FIELD_OF = {name: field for field in FIELDS for name in (field, *ALIASES.get(field, ()))}
# Misspellings of `checks` and `critical`. Read as variables, they would silently weaken the case.
_MISSPELT = re.compile(r"check|cheks?|chekcs|assert|critcal|critial|criticial|is_critical")
_SIMPLE = {"input", "expect", "id"}
_MAX_LAYOUTS = 1024


class Layout(Struct):
    """Where each field is in a row's values. Each row ends with a None, so -1 is "absent"."""

    names: tuple[str, ...]
    fields: dict[str, int]  # Those that this row has.
    variables: list[tuple[str, int]]
    hashed: list[tuple[str, int]]  # The variables that the id is made from, named in snake case.
    nested: list[tuple[int, list[str]]]  # Dotted paths. Their values are added to the row's end.
    is_table: bool  # Every value is text, so a list is written inside a cell.
    recorded: str | None  # The column of recorded outputs.
    input: int
    expect: int
    id: int
    simple: bool  # It has no fields but those three and no dotted paths, so it is read faster.
    header: Header
    guesses: dict[str, list[str]]  # For a field with no column, a variable and a path into it.
    chats: list[int]  # The variables that may hold the case's whole conversation.
    disabled: set[str]  # The fields that `columns` turns off.
    semicolons: bool = False  # The separator is a semicolon, so a comma may be a decimal mark.

    def path(self, index: int) -> tuple[str, ...]:
        """The column at an index, and the keys that lead into it."""
        if index < len(self.names):
            return (self.names[index],) if index >= 0 else ()
        root, keys = self.nested[index - len(self.names)]
        return (self.names[root], *keys)


Row = tuple[Layout, list[Any], str]  # The layout, the values and "file:line".


def snake_case(name: str) -> str:
    """A name without its letter case, spaces and punctuation: "Order No." is `order_no`."""
    words = re.findall(r"[^\W_]+", unicodedata.normalize("NFKC", name).lower())
    lead = "_" if name.startswith("_") else ""  # `_id` is some database's, not `id`.
    return lead + "_".join(words)


class Columns:
    """A suite's `columns` and recorded column, applied to the names in a file."""

    def __init__(
        self,
        columns: Mapping[str, str],
        recorded: str | None = None,
        is_read: Callable[[str], bool] = lambda _: True,
        *,
        scripted: bool = False,
        is_log: bool = False,
    ) -> None:
        """A log's columns are named by options, and it may have rows that are not requests."""
        self.is_log = is_log
        self.unreadable = 0  # The lines of a log that were skipped.
        self.first_error: UsageError | None = None
        self.fields = (*FIELDS, "turns") if scripted else FIELDS
        self.mapping = {_field(name, columns): column or "" for name, column in columns.items()}
        self.recorded = recorded
        self.is_read = is_read
        named = [*self.mapping.values(), recorded or ""]
        self.known = {*_FIELD_OF, *self.fields, *map(snake_case, named)} - {""}
        self._unseen = {field: column for field, column in self.mapping.items() if column}
        self._layouts: dict[tuple[Any, ...], Layout] = {}
        self._names: tuple[str, ...] = ()

    def row(self, record: Mapping[Any, Any], where: str) -> Row:
        keys = tuple(record)
        layout = self._layouts.get(keys)
        if layout is None:
            if len(self._layouts) >= _MAX_LAYOUTS:
                self._layouts.clear()
            layout = self._layouts[keys] = self.layout(tuple(map(str, keys)), where)
        return layout, [*record.values(), None], where

    def layout(self, names: tuple[str, ...], where: str, *, is_table: bool = False) -> Layout:
        self._names = names
        try:
            return self._layout(_Names(names), is_table)
        except UsageError as error:
            raise error.at(where) from None

    def require_all_seen(self, where: str) -> None:
        """A row may lack a column, but one that no row has is a mistake in `columns`."""
        if self._unseen:
            raise self._missing(next(iter(self._unseen))).at(where)

    def _layout(self, names: "_Names", is_table: bool) -> Layout:
        renamed = self._mapped(names, is_table)
        output = names.root(self.recorded) if self.recorded else None
        taken = {*renamed.values(), output}
        fields: dict[str, int] = {}
        for field in self.fields:
            if field in renamed:
                fields[field] = renamed.pop(field)
            elif self.mapping.get(field) != "" and (at := names.by_name(field, taken)) is not None:
                fields[field] = at
        holder = names.holder(fields.get("expect", -1))
        if holder != fields.get("expect", -1) and names.snake[holder] in CHAT_NAMES:
            fields.setdefault("input", holder)  # The turns that lead up to the answer.
        # What holds the right answer is never a variable, so that no prompt or target can read it.
        hidden = {*fields.values(), holder, *renamed.values()}
        hashed = {snake_case(name) or name: index for name, index in renamed.items()}
        variables: dict[str, int] = {}
        for index, (name, simple) in enumerate(zip(names.typed, names.snake, strict=True)):
            if not name or simple in fields or (index in hidden and index != fields.get("input")):
                continue
            variables[name] = index
            if simple and (is_table or not name.isidentifier()):
                variables.setdefault(simple, index)
            if index in hidden or index == output:
                continue
            if not is_table and not self.is_log:
                _refuse_misspelt(name)
            if not (self.recorded and "output" in simple):
                hashed[name if simple in hashed or not simple else simple] = index
        if self.recorded and (place := names.find(self.recorded)) is not None:
            variables[self.recorded] = place
        free = {index for index in variables.values() if index < len(names.typed)} - taken
        guesses = {
            field: found
            for field in _GUESSES
            if field not in self.mapping and (field == "context" or field not in fields)
            if (found := names.guess(field, free))
        }
        sources = {field: names.typed[names.holder(at)] for field, at in fields.items()}
        sources = {field: name for field, (name, *_) in guesses.items()} | sources
        holders = {names.holder(fields[field]) for field in ("input", "expect") if field in fields}
        variables |= renamed
        chats = {
            index
            for index in variables.values()
            if names.holder(index) in holders or names.snake[names.holder(index)] in CHAT_NAMES
        }
        return Layout(
            names.typed,
            fields,
            list(variables.items()),
            sorted(hashed.items()),
            names.nested,
            is_table,
            self.recorded,
            input=fields.get("input", -1),
            expect=fields.get("expect", -1),
            id=fields.get("id", -1),
            simple=not names.nested and "vars" not in variables and fields.keys() <= _SIMPLE,
            header=Header(names.typed, sources, is_table),
            guesses=guesses,
            chats=sorted(chats - {fields.get("input")}),
            disabled={field for field, column in self.mapping.items() if not column},
        )

    def _mapped(self, names: "_Names", is_table: bool) -> dict[str, int]:
        found = {}
        needed = ("input", "expect") if is_table else () if self.is_log else ("input",)
        for field, column in self.mapping.items():
            index = names.find(column) if column else None
            if index is not None:
                found[field] = index
                self._unseen.pop(field, None)
            # One of several files may use the field's own name.
            elif column and field in needed and field not in names.snake:
                raise self._missing(field)
        return found

    def _missing(self, field: str) -> UsageError:
        problem = unknown("column", self.mapping[field], filter(None, self._names))
        if self.is_log:
            return UsageError(f"{problem} Check {'--input' if field == 'input' else '--output'}.")
        return UsageError(f"{problem} The suite's `columns` names it for `{field}`.")


class _Names:
    """The names in one header or record."""

    def __init__(self, typed: tuple[str, ...]) -> None:
        self.typed = typed
        self.snake = [snake_case(name) for name in typed]
        self.nested: list[tuple[int, list[str]]] = []

    def find(self, column: str) -> int | None:
        """The index of a column, or of a dotted path into one."""
        index = self._column(column)
        if index is None and (root := self.root(column)) is not None:
            self.nested.append((root, column.split(".")[1:]))
            return len(self.typed) + len(self.nested) - 1
        return index

    def root(self, column: str) -> int | None:
        """The index of a column, or of the one that a dotted path starts at."""
        index = self._column(column)
        return self._column(column.partition(".")[0]) if index is None else index

    def holder(self, index: int) -> int:
        """The column that holds what `find` found."""
        if index < len(self.typed):
            return index
        return self.nested[index - len(self.typed)][0]

    def by_name(self, field: str, taken: set[int | None]) -> int | None:
        """The column with a field's own name, or else with one of the names other tools use."""
        for wanted in ((field,), ALIASES.get(field, ())):
            found = [i for i, name in enumerate(self.snake) if name in wanted and i not in taken]
            if len(found) > 1:
                first, second = (self.typed[index] for index in found[:2])
                raise UsageError(
                    f'both "{first}" and "{second}" could be `{field}`. Choose one in the suite, '
                    f"as in `columns: {{{field}: {first}}}`."
                )
            if found:
                return found[0]
        return None

    def guess(self, field: str, free: set[int]) -> list[str] | None:
        """The one column with another tool's name for a field, and the path into it."""
        for group in _GUESSES[field]:
            found = [i for i in free if self.snake[i].replace("_", "") in group.split()]
            if len(found) > 1:
                return None
            if found:
                inside = ["expected_response"] if group == "expectations" else []  # MLflow's.
                return [self.typed[found[0]], *inside]
        return None

    def _column(self, name: str) -> int | None:
        if name in self.typed:
            return self.typed.index(name)
        simple = snake_case(name)
        return self.snake.index(simple) if simple and simple in self.snake else None


def _refuse_misspelt(name: str) -> None:
    if _MISSPELT.fullmatch(snake_case(name)):
        raise UsageError(
            f"{unknown('field', name, FIELDS)} If it is a variable, say so with "
            f"`columns: {{{name}: {name}}}`."
        )


def _field(name: str, columns: Mapping[str, str]) -> str:
    """The field that a key of `columns` means. Any other key names a variable."""
    field = _FIELD_OF.get(snake_case(name), name)
    return name if field != name and field in columns else field
