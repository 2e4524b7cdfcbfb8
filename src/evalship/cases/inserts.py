"""For each format, the text that adds cases to a file in its own style, and where to put it."""

import re
import textwrap
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import msgspec

from evalship.cases.columns import FIELDS, Columns, Row, snake_case
from evalship.cases.records import (
    JsonText,
    is_json_lines,
    read_json,
    read_json_lines,
    read_yaml,
    yaml_cases,
)
from evalship.cases.tables import (
    FORMULA,
    FORMULA_ESCAPE,
    Dialect,
    find_dialect,
    header_layout,
    read_delimited,
)
from evalship.core.documents import Document, Node, to_yaml
from evalship.core.errors import UsageError
from evalship.core.jsontext import Json, as_text

Insert = tuple[int, str]  # An offset in the file's text, and what to insert there.

_ELSEWHERE = "list an empty promoted.jsonl last in the suite's `cases`."


def as_records(cases: list[Json], rows: Iterable[Row], columns: Columns) -> list[Json]:
    """Cases as records with the keys that the file's own rows use."""
    paths = {field: column.split(".") for field, column in columns.mapping.items() if column}
    for layout, _, _ in rows:
        own = layout.fields.items()
        paths |= {field: [layout.names[at]] for field, at in own if at < len(layout.names)}
    if any(step.lstrip("-").isdecimal() for path in paths.values() for step in path[1:]):
        paths = {}  # A path through a list cannot be written, so fields go by their own names.
    if columns.recorded:
        paths["output"] = columns.recorded.split(".")
    records = []
    for case in cases:
        record: Json = {}
        for field in ("id", *FIELDS, *(["output"] if columns.recorded else [])):
            if field in case:
                _put(record, paths.get(field, [field]), case[field])
        for name, value in case.get("vars", {}).items():
            if name in columns.mapping and name not in FIELDS:
                _put(record, paths.get(name, [name]), value)
            elif name not in record or record[name] != value:  # It may be there as the input.
                # A variable called "target" would otherwise be read as a field.
                _put(record, ["vars", name] if snake_case(name) in columns.known else [name], value)
        records.append(record)
    return records


def _put(record: Json, path: list[str], value: Any) -> None:
    for key in path[:-1]:
        record = record.setdefault(key, {})
    record[path[-1]] = value


def _line_end(text: str) -> str:
    found = re.search(r"\r\n|\n|\r(?!\r*\n)", text)
    return found[0] if found else "\n"


def _lines_at(text: str, at: int, lines: Iterable[str]) -> Insert:
    end = _line_end(text)
    start = end if text[:at] and text[at - 1] not in "\r\n" else ""
    return at, start + "".join(line + end for line in lines)


def _indent(text: str, at: int) -> str:
    """The text from the start of the line to this offset."""
    return text[max(text.rfind("\n", 0, at), text.rfind("\r", 0, at)) + 1 : at]


def _json(record: Json, indent: int = 0) -> str:
    text = msgspec.json.format(msgspec.json.encode(record), indent=indent).decode()
    # Many tools take these for line ends.
    return re.sub("[\x85\u2028\u2029]", lambda found: f"\\u{ord(found[0]):04x}", text)


def _into_json_lines(path: Path, text: str, cases: list[Json], columns: Columns) -> Insert:
    if not is_json_lines(path):
        return _into_json(path, text, cases, columns)
    records = as_records(cases, read_json_lines(path, columns), columns)
    return _lines_at(text, len(text), map(_json, records))


def _into_json(path: Path, text: str, cases: list[Json], columns: Columns) -> Insert:
    scanner = JsonText(text, "")
    rows = (columns.row(it, "") for it, _ in scanner.cases(columns) if isinstance(it, dict))
    records = as_records(cases, rows, columns)
    start, end = scanner.last
    if not text.strip():
        return 0, "[\n" + ",\n".join(f"  {_json(record)}" for record in records) + "\n]\n"
    if not end:  # One object after another.
        return _lines_at(text, len(text), map(_json, records))
    lead, last, line_end = _indent(text, start), text[start:end], _line_end(text)
    inner = re.match(r"\{\s*\n( *)", last)
    step = max(len(inner[1]) - len(lead), 2) if inner else 0
    between = " " if lead.strip() else line_end + lead
    items = "".join(f",{between}" + _json(it, step).replace("\n", between) for it in records)
    return end, items[1:].lstrip() if last == "[" else items


def _into_yaml(path: Path, text: str, cases: list[Json], columns: Columns) -> Insert:
    records = as_records(cases, read_yaml(path, columns), columns)
    node = yaml_cases(Document(text, path), columns)
    if node.value is None:
        return _lines_at(text, len(text), to_yaml(records).splitlines())
    return into_yaml_list(text, node, records)


def into_yaml_list(text: str, node: Node, records: list[Json]) -> Insert:
    if not isinstance(node.parts, list):
        raise UsageError('this file holds one case, not a list. Start it with "- ".')
    if node.flow:
        items = ", ".join(to_yaml(record, flow=True).strip() for record in records)
        return (node.parts[-1].end, f", {items}") if node.parts else (node.end - 1, items)
    dashes = re.findall(r"(?:\A|[\r\n])( *)-\s", text[: node.parts[0].start + 1])
    indent = dashes[-1] if dashes else ""
    # A block of text ends at the start of a line. Anything else may have a comment after it.
    end = re.compile(r"(?<=[\r\n])|[^\r\n]*(?:\r\n|\r|\n)?").match(text, node.end)
    lines = textwrap.indent(to_yaml(records), indent, lambda line: line != "\n").splitlines()
    return _lines_at(text, end.end() if end else node.end, lines)


def _into_table(path: Path, text: str, cases: list[Json], columns: Columns) -> Insert:
    dialect, lines = find_dialect(path, columns), []
    if not text.strip():
        used = {"expect"}.union(*cases)  # A blank one is there to be filled in.
        fields = (field for field in FIELDS if field in used)
        variables = dict.fromkeys(name for case in cases for name in case.get("vars", ()))
        header = [columns.mapping.get(name) or name for name in (*fields, *variables)]
        header += [columns.recorded] if columns.recorded and "output" in used else []
        dialect = Dialect("\t" if path.suffix.lower() == ".tsv" else ",", 0, header, spaced=False)
        lines.append(header)
    lines += [_cells(case, dialect.header, columns) for case in cases]
    always = bool(re.match(r'"[^"\r\n]*"[,;\t|]"', text))
    separator = f"{dialect.separator} " if dialect.spaced else dialect.separator
    rows = (separator.join(_quoted(cell, always) for cell in cells) for cells in lines)
    return _lines_at(text, len(text), rows)


def _cells(case: Json, header: list[str], columns: Columns) -> list[str]:
    layout = header_layout(header, columns, "")
    places = dict(layout.variables)
    places |= {field: places[name] for field, (name, *path) in layout.guesses.items() if not path}
    places |= layout.fields
    values = {**case.get("vars", {}), **{field: case[field] for field in FIELDS if field in case}}
    if isinstance(values.get("input"), dict) and "input" not in layout.fields:
        values |= values.pop("input")
    if columns.recorded in places and "output" in case:
        values[columns.recorded] = as_text(case["output"])
    cells = [""] * len(header)
    for name, value in values.items():
        if places.get(name, len(header)) >= len(header):
            if name in ("id", "tags"):
                continue
            raise UsageError(f'this table has no column for "{name}". Add one, or {_ELSEWHERE}')
        if name == "tags" and not re.search("[,;|\n]", "".join(value)):
            value = ",".join(value)
        elif isinstance(value, dict | list) and (name == "input" or name not in FIELDS):
            raise UsageError(
                f'"{name}" is a conversation, list or mapping, and a cell holds only text. '
                f"Keep the cases in JSONL or YAML, or {_ELSEWHERE}"
            )
        cells[places[name]] = as_text(value)
    return cells


def _quoted(cell: str, always: bool) -> str:
    if FORMULA.match(cell) and not re.fullmatch(r"[-+]?[0-9]+([.,][0-9]+)*", cell):
        cell = FORMULA_ESCAPE + cell
    if always or re.search(r'[,;|"\0-\x1f]|^ | $', cell):
        return '"' + cell.replace('"', '""') + '"'
    return cell


INSERTS: dict[Any, Callable[[Path, str, list[Json], Columns], Insert]] = {
    read_delimited: _into_table,
    read_json: _into_json,
    read_json_lines: _into_json_lines,
    read_yaml: _into_yaml,
}
