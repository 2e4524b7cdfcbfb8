"""Sandboxed Jinja templates. They render once, so data is never evaluated."""

import re
from collections.abc import Mapping
from functools import cache
from typing import TYPE_CHECKING, Any

from evalship.core.errors import UsageError, unknown
from evalship.core.jsontext import as_text

if TYPE_CHECKING:
    from jinja2 import Environment

_PLAIN_VARIABLE = re.compile(r"\{\{\s*(?!(?:true|false|none)\b)([a-z_]\w*)\s*\}\}", re.I)
_JINJA = re.compile(r"\{[{%#]")


class Template:
    """`names` are the variables that it reads."""

    def __init__(self, source: str) -> None:
        self.source = source
        # Most prompts are only text and {{ names }}. Joining those needs no Jinja at start-up.
        self._parts: list[str] = _PLAIN_VARIABLE.split(source)
        self.names = frozenset(self._parts[1::2])
        self._jinja = None
        if _JINJA.search(_PLAIN_VARIABLE.sub("{ ", source)):
            from jinja2 import TemplateSyntaxError, meta

            try:
                self.names = frozenset(meta.find_undeclared_variables(_sandbox().parse(source)))
                self._jinja = _sandbox().from_string(source)
            except TemplateSyntaxError as error:
                raise UsageError(
                    f"line {error.lineno} of the template is not valid Jinja: {error.message} "
                    "Put literal braces between {% raw %} and {% endraw %}."
                ) from error

    def render(self, variables: Mapping[str, Any]) -> str:
        try:
            if self._jinja is not None:
                return self._jinja.render(variables)
            parts = self._parts.copy()
            parts[1::2] = [_shown(variables[name]) for name in parts[1::2]]
            return "".join(parts)
        except Exception as error:  # A template can raise whatever its expressions can.
            for name in sorted(self.names - variables.keys()):
                if repr(name) in str(error):
                    raise UsageError(unknown("variable", name, variables)) from None
            raise UsageError(f"the template failed: {error}.") from error


def _shown(value: object) -> str:
    if isinstance(value, str):
        return value
    return as_text(value) if value is None or type(value) in (dict, list, bool) else str(value)


@cache
def _sandbox() -> "Environment":
    from jinja2 import StrictUndefined
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    sandbox = ImmutableSandboxedEnvironment(
        undefined=StrictUndefined, keep_trailing_newline=True, finalize=_shown
    )
    sandbox.filters["tojson"] = _to_json
    return sandbox


def _to_json(value: object, indent: int | None = None) -> str:
    # Jinja's own filter escapes for HTML and sorts keys, which changes what the model reads.
    import json

    return json.dumps(value, indent=indent, ensure_ascii=False, default=str)
