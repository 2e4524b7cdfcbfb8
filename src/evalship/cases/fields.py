"""Making a Case of a row's values, and giving it an id."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from hashlib import blake2b
from pathlib import Path
from typing import Any
from unicodedata import normalize

import msgspec

from evalship.cases.case import Case, attach, locate, to_chunks
from evalship.cases.cells import LIST_START, cell_checks, cell_list, dig
from evalship.cases.columns import Layout, Row, snake_case
from evalship.cases.conversations import withhold_answer
from evalship.cases.inference import infer
from evalship.cases.needs import Needs
from evalship.cases.scripts import add_script
from evalship.core.errors import UsageError
from evalship.core.jsontext import Json, as_text

# pandas turns 1 and 0 into 1.0 and 0.0 in a column that has blanks.
_YES = ("yes", "true", "1", "1.0", "x")
_NO = ("no", "false", "0", "0.0", "")


def to_cases(rows: Iterable[Row], folder: Path, needs: Needs) -> Iterator[Case]:
    used: dict[str, str] = {}
    repeats: dict[str, int] = {}
    for layout, values, where in rows:
        case = _case(layout, values, where, folder, needs.scripted)
        # Most rows have plain text as their input, and can skip the slower steps.
        is_plain = type(case.input) is str and case.input.lstrip()[:1] not in "[{"
        is_plain = is_plain and not layout.guesses and not layout.chats
        if not is_plain:
            withhold_answer(case, layout, values, needs)
        if not case.id:
            case.id = _content_id(case, layout, values)
            if case.id in used:
                repeats[case.id] = count = repeats.get(case.id, 1) + 1
                case.id = f"{case.id}-{count}"
        if case.id in used:
            raise UsageError(
                f'case id "{case.id}" is already used at {used[case.id]}. '
                "Rename one: the baseline matches cases by id.",
                where,
            )
        used[case.id] = where
        if not is_plain:
            infer(case, layout, needs)
        yield case


def _case(layout: Layout, values: list[Any], where: str, folder: Path, scripted: bool) -> Case:
    """The case that a row holds. Its `id` is blank unless the row gives one."""
    if layout.nested:
        values[-1:-1] = [dig(values[index], path) for index, path in layout.nested]
    name, expect = values[layout.id], values[layout.expect]
    case = Case(
        "" if name is None else as_text(name).strip(),
        values[layout.input],
        None if layout.is_table and not expect else expect,
        {key: values[index] for key, index in layout.variables} if layout.variables else {},
        where=where,
        semicolons=layout.semicolons,
        header=layout.header,
    )
    if scripted or not layout.simple:
        fields = {key: values[index] for key, index in layout.fields.items()}
        try:
            _fill(case, fields, layout, folder)
            if scripted:
                add_script(case, fields.get("turns"))
        except UsageError as error:
            raise error.at(where) from None
    if case.input is None and not case.files and not case.vars:
        raise UsageError(
            "this case has no input. Add `input`, or name its column with `columns`.", where
        )
    return case


def _fill(case: Case, fields: dict[str, Any], layout: Layout, folder: Path) -> None:
    if isinstance(case.vars.get("vars"), Mapping):
        case.vars |= case.vars.pop("vars")
    if (context := fields.get("context")) is not None:
        listed = layout.is_table and isinstance(context, str) and LIST_START.match(context)
        case.context = to_chunks(cell_list(context) if listed else context)
    if files := fields.get("files"):
        one = isinstance(files, str) and os.path.lexists(locate(files, folder))  # As "a, b.pdf".
        paths = [files] if one else _names(files)
        case.files = tuple(attach(path, folder) for path in paths)
    if (tags := fields.get("tags")) is not None:
        case.tags = _names(tags)
    if (critical := fields.get("critical")) is not None:
        case.critical = _is_critical(str(critical).strip())
    if checks := fields.get("checks"):
        case.checks = cell_checks(checks)


def other_variables(case: Case) -> Json:
    """A case's variables, without the column that its input was read from."""
    column = case.header.fields.get("input", "")
    hidden = (column, snake_case(column))
    return {name: value for name, value in case.vars.items() if name not in hidden}


def _is_critical(word: str) -> bool:
    if word.lower() not in _YES + _NO:
        raise UsageError(f'`critical` is "{word}". Write yes or no, or leave it blank.')
    return word.lower() in _YES


def _names(value: Any) -> tuple[str, ...]:
    """Tags or paths, from a list or from one text with separators."""
    if isinstance(value, str):
        text = value.strip()
        if LIST_START.match(text):
            value = cell_list(text)
        else:
            value = re.split("[,;|\n]", text[1:-1] if text[:1] + text[-1:] == "[]" else text)
    elif isinstance(value, Mapping):
        value = [f"{key}:{as_text(item)}" for key, item in value.items()]
    elif not isinstance(value, list | tuple | set):
        value = [value]
    names = (str(item).strip() for item in value if item is not None)
    return tuple(dict.fromkeys(filter(None, names)))


def _content_id(case: Case, layout: Layout, values: list[Any]) -> str:
    """A hash of what the case asks, equal in every format: 7 is "7", and blank is absent."""
    asked = [case.input if type(case.input) is str else _comparable(case.input)]
    variables = [(name, values[index]) for name, index in layout.hashed] if layout.hashed else ()
    if not layout.simple:
        variables = _own_variables(dict(variables), layout)
    for name, value in variables:
        if type(value) is not str:
            value = _comparable(value)
        if type(value) is not str or value:
            asked += (name, value)
    if case.context or case.files:
        asked.append([case.context, [file.digest for file in case.files]])
    try:
        data = _encode(asked)
    except TypeError:  # From Python, a mapping may have keys that JSON cannot sort.
        data = repr(asked).encode()
    except (UnicodeError, RecursionError):
        raise UsageError(
            "this case holds half of a Unicode character, or data nested too deep. Remove it.",
            case.where,
        ) from None
    if not data.isascii():  # macOS may write é as e and an accent.
        data = normalize("NFC", data.decode()).encode()
    return blake2b(data.replace(b"\\r\\n", b"\\n"), digest_size=6).hexdigest()


def _own_variables(variables: dict[str, Any], layout: Layout) -> list[tuple[str, Any]]:
    if isinstance(variables.get("vars"), Mapping):
        variables |= {str(name): value for name, value in variables.pop("vars").items()}
    # If the outputs are at `a.text`, then `b.text` is another system's output. It is left out,
    # because `compare` needs the same ids for both systems.
    path = (layout.recorded or "").split(".")[1:]
    return sorted(item for item in variables.items() if not path or dig(item[1], path) is None)


def _comparable(value: object) -> Any:
    return as_text(value) if value is None or isinstance(value, int | float) else value


def _object_as_data(value: object) -> object:
    """Any object as data. Python's default text for one holds its address, which changes."""
    text = str(value)
    return getattr(value, "__dict__", type(value).__name__) if " at 0x" in text else text


_encode = msgspec.json.Encoder(enc_hook=_object_as_data, order="sorted").encode
