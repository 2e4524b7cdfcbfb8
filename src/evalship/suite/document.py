"""A YAML or JSON file as plain data, with the line of each part.

Data is built straight from libyaml's events. PyYAML's own loader is several times slower, lets a
repeated key win silently, and follows YAML 1.1, where `no` is false and `007` is 7.
"""

import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec
import yaml

from evalship.core.errors import UsageError
from evalship.core.files import read_text, reading

MAX_BYTES = 32 * 2**20
MAX_DEPTH = 100
MAX_REPEATED = 64 * 2**20  # Characters that aliases may stand for, in all.

_Parser = getattr(yaml, "CBaseLoader", yaml.BaseLoader)
_WORDS: dict[str, bool | None] = {
    **dict.fromkeys(["", "~", "null", "Null", "NULL"]),
    **dict.fromkeys(["true", "True", "TRUE"], True),
    **dict.fromkeys(["false", "False", "FALSE"], False),
}
_NUMBER = re.compile(r"-?(?:0|[1-9][0-9]{0,18}|(?=\.[0-9]))(\.[0-9]*)?([eE][-+]?[0-9]{1,2})?")
_SURROGATES = re.compile(r"\\\\|\\ud[89ab]\w\w\\ud[c-f]\w\w", re.I | re.A)
_NUMBER_SIGN = re.compile(r"[ \t]+#[0-9]\S*")
_REGEX_KEYS = {"regex", "extract", "unless", "matches"}
_TAGS = {None, "!", *(f"tag:yaml.org,2002:{tag}" for tag in ["str", "int", "float", "seq", "map"])}

_QUOTE = "Put the whole text in quotes."
_BRACES = 'YAML reads a text that starts with {{ as a mapping. Put it in quotes: "{{ input }}".'
_INDENT = "Line up the keys of a mapping, and the dashes of a list."
TOO_DEEP = f"this is nested over {MAX_DEPTH} levels deep. Flatten it."
_PASTED = [
    (r"^<{7} ", "a merge conflict is still in this file. Resolve it."),
    (r"^```", "``` belongs to Markdown, not YAML. Remove this line."),
    (r"^[ -]*(?:\w+:|-)\xa0", "this line has a no-break space. Type a plain one."),
]
# A part of what the parser says, and what that nearly always means.
_SLIPS = {
    "mapping values are not allowed": 'a ": " stands where no key can. If it is part of a text, '
    "put the text in quotes. If it ends a key, check the indentation and the line above.",
    "could not find expected ':'": 'this is not "key: value". Put a colon and a space after the '
    "key, or indent the line if it continues a text.",
    "escape": "in double quotes a backslash starts an escape. Use single quotes for a regex or a "
    "Windows path.",
    "quoted scalar": "a quote opens here and is never closed. Close it.",
    "cannot start any token": f"a plain text cannot start with @, ` or %. {_QUOTE}",
    "flow sequence": "a [ opens here and its list is not closed, or lacks a comma. If it is text, "
    "put it in quotes.",
    "flow mapping": "a { opens here and its mapping is not closed, or lacks a comma. If it is "
    "text, put it in quotes.",
    "while scanning an a": f"a plain text cannot start with * or &. {_QUOTE}",
    "block scalar": "after | or >, start the text on the next line and indent all of it.",
    "while parsing a block": f"this does not fit the lines above. {_INDENT} If a text starts with "
    "a quote or a bracket, put all of it in quotes.",
    "nesting depth": TOO_DEEP,
    "document start": f"this does not fit the lines above. {_INDENT}",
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
    size: int = 1  # Roughly its characters, with aliases spelled out.
    depth: int = 0


class Document:
    """`data` is the content. Only true, false, null and plain decimal numbers are not text."""

    def __init__(self, text: str, path: Path) -> None:
        self.path = path
        self.name = shown(path)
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
    check_size(path, MAX_BYTES, "Keep many cases in JSONL or CSV, which have no such limit.")
    text = read_text(path)
    if path.suffix.lower() == ".json":  # JSON spells an emoji as two escapes, which YAML refuses.
        text = _SURROGATES.sub(_joined, text)
    return Document(text, path)


def check_size(path: Path, limit: int, remedy: str) -> None:
    with reading(path):
        if path.stat().st_size > limit:
            raise UsageError(f"this file is over {limit // 2**20} MB. {remedy}", shown(path))


def shown(path: Path) -> str:
    """A path for a message: from the working directory, if it is below that."""
    return str(path).removeprefix(f"{Path.cwd()}{os.sep}")


def _joined(escape: re.Match[str]) -> str:
    return escape[0] if len(escape[0]) == 2 else msgspec.json.decode(f'"{escape[0]}"', type=str)


def plain_value(text: str) -> Any:
    """What a scalar without quotes stands for."""
    if text in _WORDS:
        return _WORDS[text]
    if number := _NUMBER.fullmatch(text):
        return float(text) if number.lastindex else int(text)
    return text


class _Builder:
    def __init__(self, text: str, name: str) -> None:
        self.text = text
        self.name = name
        self.anchors: dict[str, Node] = {}
        self.repeated = 0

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
            raise self.slip(error) from None
        except yaml.reader.ReaderError as error:
            line = self.text.count("\n", 0, self.text.find(chr(error.character))) + 1
            raise UsageError(
                f"YAML cannot hold the character U+{error.character:04X}. Remove it, or save "
                "the file as UTF-8.",
                f"{self.name}:{line}",
            ) from None
        return found

    def node(self, event: Any, depth: int) -> Node:
        if type(event) is yaml.AliasEvent:
            return self.alias(event, depth)
        if event.tag not in _TAGS:
            raise self.error(f"a plain text cannot start with !. {_QUOTE}", event)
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
        node.value, node.spelling = plain_value(event.value), event.value
        if isinstance(node.value, str | None) and (cut := _NUMBER_SIGN.match(self.text, node.end)):
            raise self.error(
                f'YAML would drop "{cut[0].strip()}" and all after it as a comment. {_QUOTE} '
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
        line = event.start_mark.line + 1
        if type(event) is not yaml.ScalarEvent:
            braces = type(event) is yaml.MappingStartEvent
            raise self.error(_BRACES if braces else f"a key must be plain text. {_QUOTE}", event)
        key = event.value
        if key in entries:
            raise self.error(
                f'"{key}" is already set on line {entries[key].line}. Remove one, or put a dash '
                "before this one if it starts a new item.",
                event,
            )
        if key.startswith(("\xa0", "\u3000")):
            raise self.error("this line is indented with no-break spaces. Use plain ones.", event)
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

    def slip(self, error: Any) -> UsageError:
        """The parser's complaint as the slip that most likely caused it."""
        said, mark = f"{error.context} {error.problem}", error.problem_mark
        start = self.text.rfind("\n", 0, mark.index) + 1
        line = self.text[start : start + 1000].partition("\n")[0]
        for pattern, message in _PASTED:  # The parser stumbles over these only further down.
            if found := re.search(pattern, self.text[: start + len(line)], re.M):
                number = self.text.count("\n", 0, found.start()) + 1
                return UsageError(message, f"{self.name}:{number}")
        if re.match(r"[ -]*\t", line):
            message = "YAML cannot be indented with tabs. Use spaces."
        elif self.text.startswith(("{{", "{%"), mark.index) or line[mark.column - 1 :][:2] == "{%":
            message = _BRACES
        else:
            message = next(
                (slip for sign, slip in _SLIPS.items() if sign in said),
                f"this is not valid YAML: {error.problem}.",
            )
            if "opens here" in message or "expected ':'" in said:
                mark = error.context_mark
        return UsageError(message, f"{self.name}:{mark.line + 1}")
