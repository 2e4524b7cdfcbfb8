"""Translates and renders promptfoo's Nunjucks templates, which are very nearly Jinja."""

import re
from contextlib import suppress
from functools import lru_cache
from typing import Any

from evalship.core.errors import UsageError
from evalship.core.jsontext import Json, map_strings, parse_json
from evalship.core.template import Template

# Checks and judges use these names for a case's own fields, so variables with them are renamed.
RESERVED_NAMES = {name: f"given_{name}" for name in ("context", "output", "expect", "tool_calls")}
# The new name of the variable `input`, in a case whose input is the filled-in prompt.
GIVEN_INPUT = "given_input"
_PARSED = "_parsed"  # `x | load` becomes the variable `x_parsed`, which holds x parsed as JSON.

_TAG = re.compile(r"(?s)\{%-?\s*raw\s*-?%\}.*?endraw\s*-?%\}|(\{\{.*?\}\}|\{%.*?%\})")
_QUOTED = re.compile(r"""("(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*')""")
_SPELLINGS = [
    (rf"(?<![\w.])({'|'.join(RESERVED_NAMES)})\b", r"given_\1"),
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


def rename_variable(jinja: Any, old: str, new: str) -> Any:
    """Rename a variable in every template inside this data."""
    return map_strings(jinja, lambda text: _respelled(text, [(rf"(?<![\w.]){old}\b", new)]))


@lru_cache(maxsize=1024)
def compile_template(jinja: str) -> Template:
    found = Template(jinja)
    if name := min(found.names & {"env", "_conversation"}, default=None):
        raise UsageError(f'it reads "{name}", which templates here cannot. Make it a variable.')
    return found


def add_missing_vars(jinja: str, variables: Json) -> list[str]:
    """Add what a template reads and the test lacks. Returns the names that were left blank."""
    blank = []
    for name in sorted(compile_template(jinja).names - variables.keys()):
        source = variables.get(name.removesuffix(_PARSED))
        if source is None:
            if re.search(rf"\b{name}\s*(\|\s*d(efault)?\b|is\s+(not\s+|un)?defined)", jinja):
                continue  # A blank would override the template's own default.
            blank.append(name)
        variables[name] = "" if source is None else source
        if isinstance(source, str):
            with suppress(ValueError):
                variables[name] = parse_json(source)
    return blank


def render(jinja: Any, variables: Json) -> Any:
    """Render every template inside this data. As in Nunjucks, an unknown variable is blank."""
    if isinstance(jinja, str):
        known = dict(variables)
        add_missing_vars(jinja, known)
        return compile_template(jinja).render(known)
    return map_strings(jinja, lambda text: render(text, variables))


def is_template(data: Any) -> bool:
    if isinstance(data, str):
        return "{{" in data or "{%" in data
    if isinstance(data, dict):
        data = list(data.values())
    return isinstance(data, list) and any(map(is_template, data))


def _respelled(source: str, spellings: list[tuple[str, str]]) -> str:
    """Apply these substitutions inside tags, but not in quoted strings or raw blocks."""

    def respell(tag: str) -> str:
        pieces = _QUOTED.split(tag)
        for old, new in spellings:
            pieces[::2] = [re.sub(old, new, piece) for piece in pieces[::2]]
        return "".join(pieces)

    return _TAG.sub(lambda tag: respell(tag[0]) if tag[1] else tag[0], source)
