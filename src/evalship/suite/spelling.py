"""Where YAML's reading of a value would lose what was typed: version 3.10 is not version 3.1."""

from collections.abc import Callable
from typing import Any, Self

from evalship.core.jsontext import as_text
from evalship.suite.document import Node

_TEXT_KEYS = {
    *("description", "name", "prompt", "question", "headers", "command", "matches"),
    *("one_of", "forbid", "contains", "similar", "retrieved", "regex", "extract", "unless"),
}
_JSON_KEYS = {"params", "body", "schema", "equals", "tool_calls", "cases"}


class Spelled(float):
    """A variable such as 12.50, which a template may print as well as multiply."""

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
    """Data in which 1.10 and True are text."""
    if node.parts is not None:
        return _each(node, as_typed)
    return node.spelling if _is_respelled(node) else node.value


def as_variable(node: Node) -> Any:
    """A value that a template can still compute with: False is false, and 1.10 is a number."""
    if isinstance(node.parts, list):
        return [as_variable(part) for part in node.parts]
    if isinstance(node.value, float) and node.spelling and _is_respelled(node):
        return Spelled.of(node.spelling)
    return node.value


def as_variables(node: Node) -> Any:
    return node.value if node.parts is None else _each(node, as_variable)


def _is_respelled(node: Node) -> bool:
    return isinstance(node.value, int | float) and as_text(node.value) != node.spelling


def _each(node: Node, read: Callable[[Node], Any]) -> Any:
    if isinstance(node.parts, dict):
        return {name: read(part) for name, part in node.parts.items()}
    return [read(part) for part in node.parts or ()]
