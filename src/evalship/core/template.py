"""Sandboxed Jinja templates. They render once, so data is never evaluated."""

import math
import re
import time
from collections.abc import Iterator, Mapping, Sized
from functools import cache
from typing import TYPE_CHECKING, Any

from evalship.core.errors import UsageError, unknown
from evalship.core.jsontext import as_text

if TYPE_CHECKING:
    from jinja2 import Environment

_PLAIN_VARIABLE = re.compile(r"\{\{\s*(?!(?:true|false|none)\b)([a-z_]\w*)\s*\}\}", re.I)
_JINJA = re.compile(r"\{[{%#]")
_MAX_CHARACTERS = 64 * 2**20
_MAX_SECONDS = 5  # Of CPU time, so that a busy machine does not fail a template.
_DEADLINE = "the deadline"  # With a space, so that no template can name it.


class Template:
    """A Jinja template. `names` are the variables that it reads."""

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
            except (RecursionError, SyntaxError):  # From Python, which compiles what Jinja makes.
                raise UsageError("the template is nested too deeply. Flatten it.") from None

    @property
    def is_plain(self) -> bool:
        """Whether it is only text and {{ names }}, which fails only if a name is missing."""
        return self._jinja is None

    def render(self, variables: Mapping[str, Any]) -> str:
        try:
            if self._jinja is not None:
                deadline = {_DEADLINE: time.thread_time() + _MAX_SECONDS}
                return "".join(_bounded(self._jinja.generate(variables, **deadline)))
            parts = self._parts.copy()
            parts[1::2] = [_format_value(variables[name]) for name in parts[1::2]]
            return "".join(parts)
        except Exception as error:  # A template can raise whatever its expressions can.
            for name in sorted(self.names - variables.keys()):
                if repr(name) in str(error):
                    raise UsageError(unknown("variable", name, variables)) from None
            raise UsageError(f"the template failed: {str(error) or repr(error)}.") from error


def _bounded(pieces: Iterator[str]) -> Iterator[str]:
    size = 0
    for piece in pieces:
        _require_fit(size := size + len(piece))
        yield piece


def _require_fit(size: float) -> None:
    if size > _MAX_CHARACTERS:
        raise OverflowError(f"it makes over {_MAX_CHARACTERS >> 20} million characters")


def _format_value(value: object) -> str:
    if isinstance(value, str):
        return value
    return as_text(value) if value is None or type(value) in (dict, list, bool) else str(value)


@cache
def _sandbox() -> "Environment":
    from jinja2 import StrictUndefined
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    class Sandbox(ImmutableSandboxedEnvironment):
        """Limits time and size, since a request's variable may set the count of a loop."""

        intercepted_binops = frozenset(("*", "**"))

        def call_binop(self, context: Any, operator: str, left: Any, right: Any) -> Any:
            if operator == "**" and isinstance(left, int):
                math.pow(left, right)  # Overflows at once, where integers would grow for hours.
            for repeated, times in ((left, right), (right, left)):
                if isinstance(repeated, Sized) and isinstance(times, int):
                    _require_fit(len(repeated) * times)
            return super().call_binop(context, operator, left, right)

        def call(self, context: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
            if time.thread_time() > context[_DEADLINE]:
                raise TimeoutError(f"it ran for over {_MAX_SECONDS} seconds")
            return super().call(context, function, *args, **kwargs)

    sandbox = Sandbox(undefined=StrictUndefined, keep_trailing_newline=True, finalize=_format_value)
    sandbox.filters["tojson"] = _to_json
    return sandbox


def _to_json(value: object, indent: int | None = None) -> str:
    # Jinja's own filter escapes for HTML and sorts keys, which changes what the model reads.
    import json

    return json.dumps(value, indent=indent, ensure_ascii=False, default=str)
