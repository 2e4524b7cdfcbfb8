"""Cases as mappings: in YAML, inline in a suite, or from Python."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from evalship.core.errors import UsageError
from evalship.core.jsontext import as_text
from evalship.suite.cases.columns import ALIASES, Columns, Row, plain
from evalship.suite.document import Document, Node, read_document

_ASKED = {"input", *ALIASES["input"]}
_SPELLED_INSIDE = {*_ASKED, "vars", "tags", "context"}


def record_row(record: object, columns: Columns, where: str) -> Row:
    if isinstance(record, str):
        record = {"input": record}
    if not isinstance(record, Mapping):
        raise UsageError(
            f"a case is a mapping, such as {{input: ..., expect: ...}}, not {record!r:.40}.", where
        )
    return columns.row(record, where)


def cases_key(data: Mapping[str, Any], columns: Columns, where: str) -> str | None:
    """The key under which a file holds its cases, as in {"examples": [...]}. None if it is one."""
    if isinstance(data.get("cases"), list):
        return "cases"
    fields = {*_ASKED, "expect", plain(columns.mapping.get("input", "input"))}
    if fields & {*map(plain, data)}:
        return None
    if data and all(isinstance(it, dict) and fields & it.keys() for it in data.values()):
        raise UsageError("these cases are in a mapping. List them, each with its `id`.", where)
    lists = [
        key
        for key, value in data.items()
        if isinstance(value, list) and value and isinstance(value[0], dict)
        if "role" not in value[0] and plain(key) not in columns.known
    ]
    if len(lists) > 1:
        raise UsageError(
            f'both "{lists[0]}" and "{lists[1]}" could hold the cases. Name one "cases".', where
        )
    return lists[0] if lists else None


def yaml_cases(document: Document, columns: Columns) -> Node:
    node = document.root
    if isinstance(node.parts, dict) and (key := cases_key(node.value, columns, document.where())):
        node = node.parts[key]
    if node.parts is None and node.value is not None:
        raise UsageError('this is not a list of cases. Start each with "- ".', document.where())
    return node


def read_yaml(path: Path, columns: Columns) -> Iterator[Row]:
    document = read_document(path)
    node = yaml_cases(document, columns)
    for item in node.parts if isinstance(node.parts, list) else [node]:
        if item.value is not None:
            yield node_row(item, columns, document.name)


def node_row(node: Node, columns: Columns, name: str) -> Row:
    record = _as_typed(node)
    if isinstance(node.parts, dict):
        record = {
            key: _as_typed(part, key.lower() in _SPELLED_INSIDE) for key, part in node.parts.items()
        }
    return record_row(record, columns, f"{name}:{node.line}")


def _as_typed(node: Node, inside: bool = False) -> Any:
    """Text for a number that would lose its spelling: version 1.10 is not version 1.1."""
    value = node.value
    if isinstance(value, int | float) and as_text(value) != node.spelling:
        return node.spelling
    if inside and isinstance(node.parts, dict):
        return {key: _as_typed(part) for key, part in node.parts.items()}
    if inside and isinstance(node.parts, list):
        return [_as_typed(part) for part in node.parts]
    return value
