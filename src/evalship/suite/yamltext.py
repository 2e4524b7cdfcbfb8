"""Data as YAML that is easy to read, and that `Document` reads back unchanged."""

import sys
from typing import Any

import yaml

from evalship.suite.document import plain_value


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
        elif not isinstance(plain_value(text), str):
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
