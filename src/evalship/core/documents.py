"""Reading YAML and JSON files as plain data with the line of each part, and writing YAML.

The data is built straight from libyaml's events. PyYAML's own loader is several times slower,
silently accepts a repeated key, and follows YAML 1.1, where `no` is false and `007` is 7.
"""

import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, Self

import msgspec
import yaml

from evalship.core.errors import UsageError
from evalship.core.files import check_size, display_path, read_text
from evalship.core.jsontext import as_text
from evalship.core.yaml_errors import BRACES, MAX_DEPTH, QUOTE, TOO_DEEP, explain_yaml_error

MAX_BYTES = 32 * 2**20
MAX_VALUES = 500_000  # Each takes about 200 bytes, however short it is.
MAX_REPEATED = 64 * 2**20  # Characters that aliases may stand for, in all.

_USE_JSONL = "Keep many cases in JSONL or CSV, which have no such limit."
_Parser = getattr(yaml, "CBaseLoader", yaml.BaseLoader)
_WORDS: dict[str, bool | None] = {
    **dict.fromkeys(["", "~", "null", "Null", "NULL"]),
    **dict.fromkeys(["true", "True", "TRUE"], True),
    **dict.fromkeys(["false", "False", "FALSE"], False),
}
_NUMBER = re.compile(r"-?(?:0|[1-9][0-9]{0,18}|(?=\.[0-9]))(\.[0-9]*)?([eE][-+]?[0-9]{1,2})?")
_SURROGATES = re.compile(r"\\\\|\\ud[89ab]\w\w\\ud[c-f]\w\w", re.I | re.A)
_NUMBER_SIGN = re.compile(r"[ \t]+#[0-9]\S*")
_NO_COLON = re.compile(r"\s*[,}]")
_REGEX_KEYS = {"regex", "extract", "unless", "matches"}
_TAGS = {None, "!", *(f"tag:yaml.org,2002:{tag}" for tag in ["str", "int", "float", "seq", "map"])}
_CONTAINERS = (dict, list, tuple)

# Under these keys of a suite, 1.10 and True are text, as they were typed.
_TEXT_KEYS = {
    *("description", "name", "prompt", "question", "headers", "command", "matches"),
    *("one_of", "forbid", "contains", "similar", "retrieved", "regex", "extract", "unless"),
    *("failed", "tools"),
}
# Under these, values are JSON data at any depth, whatever the inner keys are called.
_JSON_KEYS = {
    *("params", "body", "cases"),
    *("schema", "equals", "tool_calls", "actions", "never_calls", "state"),
}


class Node(msgspec.Struct, gc=False):
    """A value and its place in the text."""

    value: Any
    line: int  # For a value in a mapping, the line of its key.
    start: int
    end: int
    parts: "dict[str, Node] | list[Node] | None" = None
    spelling: str | None = None  # Of a plain scalar, as it was typed.
    flow: bool = False  # Written in brackets or braces.
    size: int = 8  # Roughly its characters, with aliases spelled out.
    depth: int = 0


class Document:
    """A parsed file. In `data`, every scalar is text except true, false, null and decimals."""

    def __init__(self, text: str, path: Path) -> None:
        self.path = path
        self.name = display_path(path)
        self.root = _Builder(text, self.name).document()
        self.data: Any = self.root.value

    def node(self, *keys: str | int) -> Node:
        """The node at these keys, in any letter case, or its nearest parent."""
        node = self.root
        for key in keys:
            if isinstance(node.parts, dict) and key not in node.parts:
                key = next((name for name in node.parts if name.lower() == key), key)
            try:
                node = node.parts[key]  # type: ignore[index]
            except (LookupError, TypeError):
                break
        return node

    def where(self, *keys: str | int) -> str:
        return f"{self.name}:{self.node(*keys).line}"


def read_document(path: Path) -> Document:
    check_size(path, MAX_BYTES, _USE_JSONL)
    text = read_text(path)
    if path.suffix.lower() == ".json":  # JSON spells an emoji as two escapes, which YAML refuses.
        text = _SURROGATES.sub(_decode_surrogates, text)
    return Document(text, path)


def _decode_surrogates(escape: re.Match[str]) -> str:
    return escape[0] if len(escape[0]) == 2 else msgspec.json.decode(f'"{escape[0]}"', type=str)


class _Builder:
    """Makes Nodes from the parser's events, within the limits on size and depth."""

    def __init__(self, text: str, name: str) -> None:
        self.text = text
        self.name = name
        self.anchors: dict[str, Node] = {}
        self.repeated = self.values = 0

    def document(self) -> Node:
        found = Node(None, 1, 0, 0)
        try:
            self.next: Callable[[], Any] = _Parser(self.text).get_event
            while (event := self.next()) is not None:
                if isinstance(event, yaml.DocumentStartEvent):
                    node = self.node(self.next(), 0)
                    if found.value is None:
                        found = node
                    elif node.value is not None:
                        raise self.error("--- starts a second document. Remove it.", event)
        except yaml.MarkedYAMLError as error:
            raise explain_yaml_error(error, self.text, self.name) from None
        except yaml.reader.ReaderError as error:
            line = self.text.count("\n", 0, self.text.find(chr(error.character))) + 1
            raise UsageError(
                f"YAML cannot hold the character U+{error.character:04X}. Remove it, or save "
                "the file as UTF-8.",
                f"{self.name}:{line}",
            ) from None
        return found

    def node(self, event: Any, depth: int) -> Node:
        self.values += 1
        if self.values > MAX_VALUES:
            raise self.error(f"this file has over {MAX_VALUES:,} values. {_USE_JSONL}", event)
        if type(event) is yaml.AliasEvent:
            return self.alias(event, depth)
        if event.tag not in _TAGS:
            raise self.error(f"a plain text cannot start with !. {QUOTE}", event)
        node = Node(None, event.start_mark.line + 1, event.start_mark.index, event.end_mark.index)
        if type(event) is yaml.ScalarEvent:
            self.scalar(node, event)
        elif depth >= MAX_DEPTH:
            raise self.error(TOO_DEEP, event)
        else:
            node.flow = bool(event.flow_style)
            self.collection(node, type(event) is yaml.MappingStartEvent, depth + 1)
        if event.anchor:
            self.anchors[event.anchor] = node
        return node

    def scalar(self, node: Node, event: Any) -> None:
        node.value, node.size = event.value, len(event.value) + 8
        if event.style or (event.tag and not event.tag.endswith(("int", "float"))):
            return
        node.value, node.spelling = _scalar_value(event.value), event.value
        if isinstance(node.value, str | None) and (cut := _NUMBER_SIGN.match(self.text, node.end)):
            raise self.error(
                f'YAML would drop "{cut[0].strip()}" and all after it as a comment. {QUOTE} '
                "If it is a comment, put a space after the #.",
                event,
            )

    def collection(self, node: Node, is_mapping: bool, depth: int) -> None:
        items: list[Node] = []
        entries: dict[str, Node] = {}
        while type(event := self.next()) not in (yaml.MappingEndEvent, yaml.SequenceEndEvent):
            part = self.entry(event, entries, depth) if is_mapping else self.node(event, depth)
            items.append(part)
            node.size += part.size
            node.depth = max(node.depth, part.depth + 1)
        node.end = event.end_mark.index if node.flow else items[-1].end
        if is_mapping:
            node.parts = entries = self.merged(entries) if "<<" in entries else entries
            node.value = {key: part.value for key, part in entries.items()}
        else:
            node.parts, node.value = items, [part.value for part in items]

    def entry(self, event: Any, entries: dict[str, Node], depth: int) -> Node:
        line, end = event.start_mark.line + 1, event.end_mark.index
        if type(event) is not yaml.ScalarEvent:
            braces = type(event) is yaml.MappingStartEvent
            raise self.error(BRACES if braces else f"a key must be plain text. {QUOTE}", event)
        key = event.value
        if key in entries:
            raise self.error(
                f'"{key}" is already set on line {entries[key].line}. Remove one, or put a dash '
                "before this one if it starts a new item.",
                event,
            )
        if key.startswith(("\xa0", "\u3000")):
            raise self.error("this line is indented with no-break spaces. Use plain ones.", event)
        if entries and _NO_COLON.match(self.text, end):
            raise self.error(
                f'between braces a comma ends a text, so "{key[:40]}" would be a key. {QUOTE} '
                "If it is a key, put a colon after it.",
                event,
            )
        entries[key] = part = self.node(self.next(), depth)
        part.line = line
        part.size += len(key)
        if key in _REGEX_KEYS and isinstance(part.value, str) and "\b" in part.value:
            raise self.error("in double quotes \\b is a backspace. Use single quotes.", event)
        return part

    def merged(self, entries: dict[str, Node]) -> dict[str, Node]:
        merge = entries.pop("<<")
        for source in merge.parts if isinstance(merge.parts, list) else [merge]:
            if not isinstance(source.parts, dict):
                raise UsageError(
                    "<< takes a mapping, as in <<: *name.", f"{self.name}:{merge.line}"
                )
            entries = source.parts | entries
        return entries

    def alias(self, event: Any, depth: int) -> Node:
        node = self.anchors.get(event.anchor)
        if node is None:
            raise self.error(
                f"*{event.anchor} names no anchor above it. If it is text, put it in quotes.", event
            )
        self.repeated += node.size
        if self.repeated > MAX_REPEATED or depth + node.depth > MAX_DEPTH:
            raise self.error("the aliases up to here repeat too much data. Use fewer.", event)
        start, end = event.start_mark, event.end_mark
        return msgspec.structs.replace(node, line=start.line + 1, start=start.index, end=end.index)

    def error(self, message: str, event: Any) -> UsageError:
        return UsageError(message, f"{self.name}:{event.start_mark.line + 1}")


def _scalar_value(text: str) -> Any:
    """What a scalar without quotes stands for."""
    if text in _WORDS:
        return _WORDS[text]
    if number := _NUMBER.fullmatch(text):
        return float(text) if number.lastindex else int(text)
    return text


class SpelledFloat(float):
    """A number that prints as it was typed, so that a template shows 12.50 and not 12.5."""

    text: str

    @classmethod
    def of(cls, text: str) -> Self:
        number = cls(text)
        number.text = text
        return number

    def __repr__(self) -> str:
        return self.text


def as_setting(node: Node, key: str) -> Any:
    """The value of a suite's key, or of a case's `checks`."""
    key = key.lower()
    if key == "vars":
        return as_variables(node)
    if key in _TEXT_KEYS:
        return as_typed(node)
    if key in _JSON_KEYS or node.parts is None:
        return node.value
    if isinstance(node.parts, list):
        return [as_setting(part, key) for part in node.parts]
    return {name: as_setting(part, name) for name, part in node.parts.items()}


def as_typed(node: Node) -> Any:
    """A node's data, in which 1.10 and True stay text so that they keep their spelling."""
    if node.parts is not None:
        return _each(node, as_typed)
    return node.spelling if _is_respelled(node) else node.value


def as_variable(node: Node) -> Any:
    """A value that a template can still compute with: False is false, and 1.10 is a number."""
    if isinstance(node.parts, list):
        return [as_variable(part) for part in node.parts]
    if isinstance(node.value, float) and node.spelling and _is_respelled(node):
        return SpelledFloat.of(node.spelling)
    return node.value


def as_variables(node: Node) -> Any:
    return node.value if node.parts is None else _each(node, as_variable)


def _is_respelled(node: Node) -> bool:
    return isinstance(node.value, int | float) and as_text(node.value) != node.spelling


def _each(node: Node, read: Callable[[Node], Any]) -> Any:
    if isinstance(node.parts, dict):
        return {name: read(part) for name, part in node.parts.items()}
    return [read(part) for part in node.parts or ()]


def require_shallow(value: object, where: str = "") -> None:
    """Refuse deeply nested data from Python. The parsers do the same for files."""
    if is_too_deep(value):
        raise UsageError(TOO_DEEP, where)


def is_too_deep(value: object, room: int = MAX_DEPTH) -> bool:
    """Whether data is nested more than `room` levels deep, or contains itself."""
    if not isinstance(value, _CONTAINERS):
        return False
    if not room:
        return True
    for item in value.values() if isinstance(value, dict) else value:
        if type(item) is not str and is_too_deep(item, room - 1):
            return True
    return False


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True

    def increase_indent(self, flow: bool = False, indentless: bool = False) -> None:
        super().increase_indent(flow, indentless=False)

    def represent_text(self, text: str) -> yaml.ScalarNode:
        style = None
        if not text.replace("\n", "").isprintable() or text.endswith("\n\n") or text == "\n":
            style = '"'
        elif "\n" in text:
            style = "|"  # In braces, PyYAML turns this into double quotes.
        elif not isinstance(_scalar_value(text), str):
            style = "'"
        return self.represent_scalar("tag:yaml.org,2002:str", text, style)


_Dumper.add_representer(str, _Dumper.represent_text)


def to_yaml(data: Any, *, flow: bool = False) -> str:
    """With `flow`, on one line and in braces."""
    return yaml.dump(
        data,
        Dumper=_Dumper,
        default_flow_style=flow,
        allow_unicode=True,
        sort_keys=False,
        width=sys.maxsize,
    )
