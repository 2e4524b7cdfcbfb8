"""A case's `turns`, in a suite with `conversation: scripted`."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from evalship.cases.case import Case, Turn
from evalship.cases.cells import cell_checks
from evalship.core.documents import Document, Node, as_setting, as_typed
from evalship.core.errors import UsageError, unknown
from evalship.core.jsontext import as_text, parse_list

MOST_TURNS = 200  # Each turn sends all the earlier ones.

_KEYS = ("user", "expect", "checks")
_LABEL = re.compile(r"(?i)(user|expect):")
_IS_DATA = re.compile(r"""(?is)\[\s*["'{].*|\[[^\[\]]*\]|\{.*|-\s.*|(?:.*\n)?(?:user|expect):.*""")


def add_script(case: Case, written: Any) -> None:
    """Give a case its turns. What the user says becomes its input, which the id is made from."""
    items = _in_cell(written.strip()) if isinstance(written, str) else written
    if items is None or items == []:
        if not as_text(case.input).strip():
            raise UsageError(
                'this case has no "turns". List what the user says, or name that column with '
                "`columns: {turns: COLUMN}`."
            )
        case.turns = (Turn(case.input),) if isinstance(case.input, str) else ()
        return
    if as_text(case.input).strip():
        raise UsageError('this case has both "input" and "turns". Make the input its first turn.')
    items = items if isinstance(items, list | tuple) else [items]
    if len(items) > MOST_TURNS:
        raise UsageError(f"this case has {len(items):,} turns. Split it: the most is {MOST_TURNS}.")
    case.turns = tuple(_turn(item, number) for number, item in enumerate(items, 1))
    case.input = [turn.user for turn in case.turns]


def typed_turns(node: Node) -> Any:
    """Turns in YAML, whose values are read as a case's own are: `expect: 1.10` keeps its zero."""
    if isinstance(node.parts, list):
        return list(map(typed_turns, node.parts))
    if node.parts is None:
        return as_typed(node)
    turn = {key: as_typed(it) if it.parts is None else it.value for key, it in node.parts.items()}
    return turn | {key: as_setting(node.parts[key], key) for key in turn if key.lower() == "checks"}


def _in_cell(text: str) -> Any:
    """A list as JSON, pandas or YAML writes it, or else a turn on each line."""
    lines = [line.strip() for line in text.splitlines() if line.strip()]
    if not _IS_DATA.fullmatch(text):
        return lines
    if all(map(_LABEL.match, lines)) and sum(line[0] in "uU" for line in lines) > 1:
        return _labelled(lines)
    if (items := parse_list(text)) is not None:
        return items
    try:
        return typed_turns(Document(text, Path()).root)
    except UsageError as error:
        raise UsageError(f"in `turns`, {error.message}") from None


def _labelled(lines: list[str]) -> list[dict[str, str]]:
    """Lines such as "User: Hello", each of which may be followed by its "Expect: Hi"."""
    turns: list[dict[str, str]] = []
    for label, _, said in (line.partition(":") for line in lines):
        key = label.lower()
        if key == "user" or not turns or key in turns[-1]:
            turns.append({})
        turns[-1][key] = said.strip()
    return turns


def _turn(item: Any, number: int) -> Turn:
    given = item if isinstance(item, Mapping) else {"user": item}
    fields = {str(key).strip().lower(): value for key, value in given.items()}
    for key in fields:
        if key not in _KEYS:
            raise UsageError(
                f"turn {number}: {unknown('key', key, _KEYS)} "
                'A turn is {user, expect, checks}, or a text, in quotes if it holds ": ".'
            )
    user, expect = fields.get("user"), fields.get("expect")
    if isinstance(user, Mapping | list | tuple) or not as_text(user).strip():
        raise UsageError(f'turn {number} needs "user": the text that the user says.')
    return Turn(as_text(user), None if expect == "" else expect, cell_checks(fields.get("checks")))
