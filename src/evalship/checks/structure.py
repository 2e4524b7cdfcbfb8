"""Checks on the shape of a JSON reply."""

from typing import Any

from evalship.checks.subject import Subject, Test
from evalship.checks.values import Excerpt, reply_json, shown, some, texts


def is_json(value: Any, _: Subject) -> None:
    reply_json(value)


def fields(argument: Any) -> Test:
    names = [name.strip() for name in texts(argument, names=True)]

    def test(value: Any, _: Subject) -> str | None:
        data = reply_json(value)
        if not isinstance(data, dict):
            return f"{shown(data)} is not a JSON object"
        absent = [shown(name) for name in names if not _has(data, name)]
        return f"has no field {some(absent, most=6)}" if absent else None

    return test


def _has(data: Any, name: str) -> bool:
    if not isinstance(data, dict):
        return False
    head, _, rest = name.partition(".")
    return name in data or _has(data.get(head), rest)


def schema(argument: Any) -> Test:
    from evalship.checks.jsonschemas import faults, validator_for

    validator = validator_for(argument)

    def test(value: Any, subject: Subject) -> str | None:
        is_text = value is subject.text or isinstance(value, Excerpt)
        return faults(validator, reply_json(value) if is_text else value)

    return test
