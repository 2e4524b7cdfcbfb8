"""Cases as mappings: in JSON, JSON Lines and YAML, inline in a suite, or from Python."""

import json
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import msgspec

from evalship.cases.columns import INPUT_NAMES, Columns, Row, snake_case
from evalship.cases.scripts import typed_turns
from evalship.core.documents import (
    Document,
    Node,
    as_setting,
    as_typed,
    as_variable,
    as_variables,
    is_too_deep,
    read_document,
    require_shallow,
)
from evalship.core.errors import UsageError
from evalship.core.files import check_size, display_path, read_lines, read_text
from evalship.core.jsontext import as_text
from evalship.core.messages import is_chat
from evalship.core.yaml_errors import MAX_DEPTH, TOO_DEEP

MAX_BYTES = 256 * 2**20

# Between cases there may be comments, or a code fence if they were pasted from a chat.
_GAP = re.compile(r"(?:[\s\ufeff]+|//.*|#.*|```.*|/\*(?s:.*?)\*/)*+")
_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")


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
    """pandas and Hugging Face give a table column by column, which would be read as one case."""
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


def _cases_key(data: Mapping[str, Any], columns: Columns, where: str) -> str | None:
    """The key that holds the cases, as in {"examples": [...]}. None if `data` is itself a case."""
    if isinstance(data.get("cases"), list):
        return "cases"
    fields = {*INPUT_NAMES, "expect", snake_case(columns.mapping.get("input", "input"))}
    fields.update({"turns"} & {*columns.fields})
    if fields & {*map(snake_case, data)}:
        return None
    if data and all(isinstance(it, dict) and fields & it.keys() for it in data.values()):
        raise UsageError("these cases are in a mapping. List them, each with its `id`.", where)
    lists = [
        key
        for key, value in data.items()
        if isinstance(value, list) and value and isinstance(value[0], dict)
        if "role" not in value[0] and snake_case(key) not in columns.known
    ]
    if len(lists) > 1:
        raise UsageError(
            f'both "{lists[0]}" and "{lists[1]}" could hold the cases. Name one "cases".', where
        )
    return lists[0] if lists else None


def yaml_cases(document: Document, columns: Columns) -> Node:
    """The node that holds a YAML file's cases."""
    node = document.root
    if isinstance(node.parts, dict) and (key := _cases_key(node.value, columns, document.where())):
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
    """The value of a case's key. The key decides whether 1.10 is text or a number."""
    if isinstance(node.value, str):
        return node.value
    name = snake_case(key)
    if "turns" in columns.fields and name == snake_case(columns.mapping.get("turns", "turns")):
        return typed_turns(node)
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
    return as_variables(node) if name in INPUT_NAMES or name == "vars" else node.value


def read_json_lines(path: Path, columns: Columns) -> Iterator[Row]:
    if not is_json_lines(path):
        yield from read_json(path, columns)
        return
    name, decode = display_path(path), msgspec.json.Decoder(dict).decode
    for number, line in enumerate(read_lines(path), 1):
        try:
            record = decode(line)
        except (ValueError, RecursionError):
            record = None
        # msgspec is fast but ignores a repeated key, so it is used only if the keys add up.
        if record is not None and line.count('":') == len(record) and line.count("[") < MAX_DEPTH:
            yield columns.row(record, f"{name}:{number}")
            continue
        try:
            for value, where in JsonText(line.rstrip(), name, number).values():
                yield record_row(value, columns, where)
        except UsageError as error:
            if not columns.is_log:
                raise
            # A logger cuts long lines, and its last one may be half written.
            columns.unreadable += 1
            columns.first_error = columns.first_error or error


def is_json_lines(path: Path) -> bool:
    """Files named .jsonl sometimes hold one array, or objects that span lines."""
    lines = (line.strip() for line in read_lines(path))
    first = next((line for line in lines if not _GAP.fullmatch(line)), "")
    return first != "{" and not first.startswith("[")


def read_json(path: Path, columns: Columns) -> Iterator[Row]:
    check_size(path, MAX_BYTES, "Save it as JSONL, which has no such limit.")
    for value, where in JsonText(read_text(path), display_path(path)).cases(columns):
        yield record_row(value, columns, where)


class JsonText:
    """Reads the values in a text one at a time, to know the line of each."""

    def __init__(self, text: str, name: str, line: int = 1) -> None:
        self.text = text
        self.name = name
        self.at = 0
        self.last = (0, 0)  # The span of the last item of the list, or of its opening bracket.
        self._line = line
        self._counted = 0

    def cases(self, columns: Columns) -> Iterator[tuple[Any, str]]:
        """A list of cases, an object that holds one, or one case after another."""
        if self._peek() == "{":
            start = self.at
            data, where = self._value(), self._where(start)
            key, alone = _cases_key(data, columns, where), not self._peek()
            self.at = start
            if key is not None and alone:
                self._enter(key)
                yield from self._items()
                return
            if alone:
                refuse_columns(data, where)
        while self._peek() == "[":
            yield from self._items()
        yield from self.values()

    def values(self) -> Iterator[tuple[Any, str]]:
        while self._peek():
            where = self._where(self.at)
            yield self._value(), where
            self._take(",")

    def _enter(self, key: str) -> None:
        self._take("{")
        while self._value() != key:
            self._take(":")
            self._value()
            self._take(",")
        self._take(":")

    def _items(self) -> Iterator[tuple[Any, str]]:
        self._take("[")
        self.last = (self.at - 1, self.at)
        while not self._take("]"):
            start = self.at
            value = self._value()
            self.last = (start, self.at)
            yield value, self._where(start)
            if not self._take(",") and self._peek() != "]":
                raise self._invalid("a comma or ] is missing", self.at)

    def _value(self) -> Any:
        self._peek()
        start = self.at
        try:
            value, self.at = _decode(self.text, start)
            if _SURROGATE.search(self.text, start, self.at):
                msgspec.json.encode(value)
        except UnicodeError:
            problem = "a text holds half of a Unicode character, such as a cut emoji. Remove it."
            raise UsageError(problem, self._where(start)) from None
        except json.JSONDecodeError as error:
            raise self._invalid(error.msg.removesuffix(" at").lower(), error.pos) from None
        except RecursionError:
            raise UsageError(TOO_DEEP, self._where(start)) from None
        except ValueError as error:
            raise UsageError(str(error), self._where(start)) from None
        opened = self.text.count("[", start, self.at) + self.text.count("{", start, self.at)
        if opened > MAX_DEPTH and is_too_deep(value):
            raise UsageError(TOO_DEEP, self._where(start))
        return value

    def _peek(self) -> str:
        self.at = _GAP.match(self.text, self.at).end()  # type: ignore[union-attr]
        return self.text[self.at : self.at + 1]

    def _take(self, sign: str) -> bool:
        found = self._peek() == sign
        if found:
            self.at += 1
        return found

    def _where(self, position: int) -> str:
        self._line += self.text.count("\n", self._counted, position)
        self._counted = position
        return f"{self.name}:{self._line}"

    def _invalid(self, problem: str, position: int) -> UsageError:
        column = position - self.text.rfind("\n", 0, position)
        found = self.text[position : position + 1]
        if not found:
            remedy = "It ends too early: close it. In JSONL, a case takes one line."
        elif found in "'“”„‘":
            remedy = 'Use plain double quotes (").'
        elif found in "]}":
            remedy = "Remove the comma before the closing bracket, or add the missing value."
        elif found in "/#":
            remedy = "Remove the comment."
        else:
            remedy = r"Inside a text, write \" for a quote, \\ for a backslash, \n for a new line."
        return UsageError(
            f"this is not valid JSON: {problem} (column {column}). {remedy}", self._where(position)
        )


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found = dict(pairs)
    if len(found) < len(pairs):
        [(twice, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f'"{twice}" is set twice in one object. Remove one.')
    return found


# Python writes a missing value as NaN.
_decode = json.JSONDecoder(
    object_pairs_hook=_unique, parse_constant=lambda word: None if word == "NaN" else word
).raw_decode
