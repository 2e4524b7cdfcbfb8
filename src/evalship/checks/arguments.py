"""Where a check's argument comes from, and which part of the reply it is compared with."""

import re
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from evalship.checks.text import unemphasised, unify_characters, unify_pattern
from evalship.checks.values import CheckFailed, Excerpt, reply_json
from evalship.core.errors import UsageError, unknown
from evalship.core.files import read_text
from evalship.core.jsontext import Json, as_text
from evalship.core.patterns import LIMIT, compile_pattern
from evalship.core.template import Template
from evalship.core.transcript import Transcript

if TYPE_CHECKING:
    from regex import Pattern


_ONE_VARIABLE = re.compile(r"\{\{\s*(\w+)\s*\}\}")
_NULL = "\0null"


def from_file(path: Path, *, as_lines: bool) -> Any:
    """The argument that `{file: PATH}` stands for."""
    if path.suffix.lower() in (".json", ".yaml", ".yml"):
        from evalship.core.documents import read_document  # PyYAML is slow to load.

        return read_document(path).data
    text = read_text(path).strip()
    return [line.strip() for line in text.splitlines() if line.strip()] if as_lines else text


class Templated:
    """An argument in which any text may be a template. `names` are the variables that it reads."""

    def __init__(self, argument: Any) -> None:
        self.names: set[str] = set()
        self._render = self._compile(argument)

    def __call__(self, transcript: Transcript) -> Any:
        variables = transcript.variables()
        variables["context"] = "\n\n".join(chunk.text for chunk in transcript.context)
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


class At:
    """The `at` option: selects a part of a JSON reply."""

    def __init__(self, path: str) -> None:
        import jmespath

        self.path = path
        try:
            self._expression = jmespath.compile(path)
        except (ValueError, RecursionError):
            raise UsageError(
                f'`at: {path}` is not a JMESPath. Write it as in items[0].price, with "double '
                'quotes" around a name that has spaces, hyphens or accents.'
            ) from None

    def __call__(self, reply: Any) -> Any:
        try:
            value = self._expression.search(data := reply_json(reply))
            # JMESPath gives null for a missing field too, and a mistyped path must not pass.
            if value is None and self._expression.search(_mark_nulls(data)) != _NULL:
                raise CheckFailed(f'has nothing at "{self.path}"')
        except (ValueError, TypeError) as error:
            raise CheckFailed(f'has nothing at "{self.path}": {str(error)[:100]}') from None
        return value


def _mark_nulls(data: Any) -> Any:
    if isinstance(data, dict):
        return {key: _mark_nulls(value) for key, value in data.items()}
    if isinstance(data, list):
        return [_mark_nulls(item) for item in data]
    return _NULL if data is None else data


class Extract:
    """The `extract` option: selects the last match of a regex.

    Unless it is `verbatim`, it also matches through curly quotes, emphasis and the like.
    """

    def __init__(self, source: str, *, verbatim: bool) -> None:
        self._pattern = compile_pattern(source)
        self._unified = None if verbatim else unify_pattern(source)

    def __call__(self, value: Any) -> str:
        text = as_text(value)
        found = _last_group(self._pattern, text)
        # JSON is left alone: straightening its quotes could change whether it is valid.
        if self._unified and not (found or "").lstrip().startswith(("{", "[")):
            bare = unemphasised(unify_characters(text))
            if bare != text or self._unified.pattern != self._pattern.pattern:
                found = _last_group(self._unified, bare) or (found and unemphasised(found))
        if found is None:
            raise CheckFailed(f"nothing matches /{self._pattern.pattern}/")
        return Excerpt(found)


def _last_group(pattern: "Pattern[str]", text: str) -> str | None:
    matches = pattern.finditer(text, **LIMIT)
    # A pattern such as (.*) also matches the empty string at the end of the text.
    for last in deque((match for match in matches if match[0]), maxlen=1):
        return next((group for group in last.groups() or (last[0],) if group is not None), "")
    return None
