"""What a page is asked, and what it may answer."""

from collections.abc import Iterable
from typing import Any

from msgspec import Struct

from evalship.core.errors import EvalshipError
from evalship.reports.html.page import render
from evalship.viewer.project import Project


class Visit(Struct):
    project: Project
    id: str  # The last part of the path, for a run or a trace.
    query: dict[str, str]
    form: dict[str, str]


class Answer(Struct):
    pieces: Iterable[str] = ()
    status: int = 200
    location: str | None = None


class NotFound(EvalshipError):
    """An address that names nothing in the store."""


def page(template: str, status: int = 200, **values: Any) -> Answer:
    return Answer(render(template, served=True, **values), status)
