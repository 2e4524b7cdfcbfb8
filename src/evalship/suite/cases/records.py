"""Cases as mappings: in YAML, inline in a suite, or from Python."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from evalship.core.errors import UsageError
from evalship.core.jsontext import as_text
from evalship.core.request import is_chat
from evalship.suite.cases.columns import ASKED, Columns, Row, plain
from evalship.suite.depth import require_shallow
from evalship.suite.document import Document, Node, read_document
from evalship.suite.spelling import as_setting, as_typed, as_variable, as_variables


def record_row(record: object, columns: Columns, where: str) -> Row:
    if isinstance(record, str):
        record = {"input": record}
    if not isinstance(record, Mapping):
        raise UsageError(
            f"a case is a mapping, such as {{input: ..., expect: ...}}, not {record!r:.40}.", where
        )
    return columns.row(record, where)


def python_row(record: object, columns: Columns, where: str) -> Row:
    if isinstance(record, Mapping):
        # NaN, which equals nothing, is how pandas writes a blank.
        record = {k: None if isinstance(v, float) and v != v else v for k, v in record.items()}
    require_shallow(record, where)
    return record_row(record, columns, where)


def refuse_columns(data: object, where: str) -> None:
    """pandas and Hugging Face give a table column by column, which would pass for one case."""
    if not isinstance(data, Mapping):
        return
    heights = {_height(value) for value in data.values()}
    if (len(heights) == 1 and 0 not in heights) or {"columns", "data"} <= data.keys():
        raise UsageError(
            "this is a table, column by column. Give a list with a mapping for each case, "
            'which pandas writes with orient="records".',
            where,
        )


def _height(column: object) -> int:
    """How many rows a value would have as a column: a list, or a mapping from row numbers."""
    if isinstance(column, dict):
        return len(column) if all(str(key).isdecimal() for key in column) else 0
    return len(column) if isinstance(column, list) and not is_chat(column) else 0


def cases_key(data: Mapping[str, Any], columns: Columns, where: str) -> str | None:
    """The key under which a file holds its cases, as in {"examples": [...]}. None if it is one."""
    if isinstance(data.get("cases"), list):
        return "cases"
    fields = {*ASKED, "expect", plain(columns.mapping.get("input", "input"))}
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
    refuse_columns(node.value, document.where())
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
    if isinstance(node.parts, dict):
        record = {key: _value(part, key, columns) for key, part in node.parts.items()}
    else:
        record = as_typed(node)
    return record_row(record, columns, f"{name}:{node.line}")


def _value(node: Node, key: str, columns: Columns) -> Any:
    if isinstance(node.value, str):
        return node.value
    name = plain(key)
    if node.parts is None:
        return as_typed(node) if name in columns.known else as_variable(node)
    if name == "checks":
        return as_setting(node, name)
    if name in ("tags", "context"):
        return as_typed(node)
    if is_chat(node.value):  # In a conversation, the answer 42 is text.
        turns = as_typed(node)
        for turn in turns:
            if isinstance(turn.get("content"), int | float):
                turn["content"] = as_text(turn["content"])
        return turns
    # Any other list or mapping may be an answer in JSON, where 1.10 is 1.1.
    return as_variables(node) if name in ASKED or name == "vars" else node.value
