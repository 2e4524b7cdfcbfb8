"""promptfoo's templates are Nunjucks, which is Jinja but for a few spellings."""

import re
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache
from typing import Any

from evalship.core.errors import UsageError
from evalship.core.jsontext import Json, parse_json
from evalship.core.template import Template

# Checks and judges keep these names for the case's own fields.
RENAMED = {name: f"given_{name}" for name in ("context", "output", "expect", "tool_calls")}
GIVEN_INPUT = "given_input"  # The variable `input`, where a case's own is the filled-in prompt.
_PARSED = "_parsed"

_TAG = re.compile(r"(?s)\{%-?\s*raw\s*-?%\}.*?endraw\s*-?%\}|(\{\{.*?\}\}|\{%.*?%\})")
_QUOTED = re.compile(r"""("(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*')""")
_SPELLINGS = [
    (rf"(?<![\w.])({'|'.join(RENAMED)})\b", r"given_\1"),
    (r"(?<![\w.])(\w+)\s*\|\s*load\b", rf"\1{_PARSED}"),
    (r"\|\s*dump\b", "| tojson"),
    (r"(\([^()]*\)|[\w.\[\]]+)\.length\b", r"(\1.length if \1 is mapping else \1 | length)"),
    (r"\.(items|keys|values)\b(?!\()", r"['\1']"),  # In Jinja, a mapping's methods come first.
    (r"([=!]=)=", r"\1"),
    (r"\belseif\b", "elif"),
    (r"(?<![\w.])null\b", "none"),
    (r"(\bfor\s+\w+\s*,\s*\w+\s+in\s+[\w.]+)(?=\s*-?%\})", r"\1 | items"),
]


def to_jinja(source: str) -> str:
    return _respelled(source, _SPELLINGS)


def renamed(jinja: Any, old: str, new: str) -> Any:
    """Data whose templates read the variable `new` where they read `old`."""
    return each_text(jinja, lambda text: _respelled(text, [(rf"(?<![\w.]){old}\b", new)]))


def _respelled(source: str, spellings: list[tuple[str, str]]) -> str:
    def respell(tag: str) -> str:
        pieces = _QUOTED.split(tag)
        for old, new in spellings:
            pieces[::2] = [re.sub(old, new, piece) for piece in pieces[::2]]
        return "".join(pieces)

    return _TAG.sub(lambda tag: respell(tag[0]) if tag[1] else tag[0], source)


@lru_cache(maxsize=1024)
def template(jinja: str) -> Template:
    found = Template(jinja)
    if name := min(found.names & {"env", "_conversation"}, default=None):
        raise UsageError(f'it reads "{name}", which templates here cannot. Make it a variable.')
    return found


def supply(jinja: str, variables: Json) -> list[str]:
    """Add what a template reads and the test lacks. Returns the names that were left blank."""
    blank = []
    for name in sorted(template(jinja).names - variables.keys()):
        source = variables.get(name.removesuffix(_PARSED))
        if source is None:
            if re.search(rf"\b{name}\s*(\|\s*d(efault)?\b|is\s+(not\s+|un)?defined)", jinja):
                continue  # The template has its own plan for this, which a blank would undo.
            blank.append(name)
        variables[name] = "" if source is None else source
        if isinstance(source, str):
            with suppress(ValueError):
                variables[name] = parse_json(source)
    return blank


def rendered(jinja: Any, variables: Json) -> Any:
    """Data with each text in it rendered. As in Nunjucks, an unknown variable is blank."""
    if isinstance(jinja, str):
        known = dict(variables)
        supply(jinja, known)
        return template(jinja).render(known)
    return each_text(jinja, lambda text: rendered(text, variables))


def each_text(data: Any, convert: Callable[[str], Any]) -> Any:
    if isinstance(data, dict):
        return {key: each_text(value, convert) for key, value in data.items()}
    if isinstance(data, list):
        return [each_text(item, convert) for item in data]
    return convert(data) if isinstance(data, str) else data


def is_template(data: Any) -> bool:
    if isinstance(data, str):
        return "{{" in data or "{%" in data
    if isinstance(data, dict):
        data = list(data.values())
    return isinstance(data, list) and any(map(is_template, data))
