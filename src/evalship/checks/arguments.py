"""Where a check's argument comes from: the suite, a file, a column or `expect`."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from evalship.checks.subject import Subject
from evalship.core.errors import UsageError, unknown
from evalship.core.files import read_text
from evalship.core.jsontext import parse_json
from evalship.core.request import Json
from evalship.core.template import Template

Load = Callable[[Path], Any]

_ONE_VARIABLE = re.compile(r"\{\{\s*(\w+)\s*\}\}")


def load_json(path: Path) -> Any:
    try:
        return parse_json(read_text(path))
    except ValueError as error:
        raise UsageError(f"{path} is not valid JSON: {error}.") from None


def from_file(path: Path, load: Load, *, as_lines: bool) -> Any:
    if path.suffix.lower() in (".json", ".yaml", ".yml"):
        return load(path)
    text = read_text(path).strip()
    return [line.strip() for line in text.splitlines() if line.strip()] if as_lines else text


class Templated:
    """An argument in which any text may be a template. `names` are the variables that it reads."""

    def __init__(self, argument: Any) -> None:
        self.names: set[str] = set()
        self._render = self._compile(argument)

    def __call__(self, subject: Subject) -> Any:
        variables = subject.variables()
        variables["context"] = "\n\n".join(chunk.text for chunk in subject.context)
        return self._render(variables)

    def _compile(self, value: Any) -> Callable[[Json], Any]:
        if isinstance(value, list):
            items = [self._compile(item) for item in value]
            return lambda variables: [item(variables) for item in items]
        if isinstance(value, dict):
            fields = {key: self._compile(item) for key, item in value.items()}
            return lambda variables: {key: item(variables) for key, item in fields.items()}
        if not isinstance(value, str) or "{{" not in value:
            return lambda _: value
        template = Template(value)
        self.names |= template.names
        if whole := _ONE_VARIABLE.fullmatch(value.strip()):  # A list stays a list.
            return lambda variables: _look_up(whole[1], variables)
        return template.render


def _look_up(name: str, variables: Json) -> Any:
    if name not in variables:
        raise UsageError(unknown("variable", name, variables))
    return variables[name]
