"""What each page's function is given, and what it returns."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from msgspec import Struct

from evalship.core.errors import EvalshipError, UsageError
from evalship.core.files import suite_name
from evalship.evals import runs
from evalship.reports.html.page import render
from evalship.suite import Suite, find_suites, is_suite, load_suite, suites_under


class Project:
    """The suites that pages may open. Loading one can run its code, so no other path is allowed."""

    def __init__(self, named: Sequence[str]) -> None:
        self._named = find_suites(named) if named else []

    def suites(self) -> list[str]:
        """The suites named, or else those under evals/ and any in this folder that has been run."""
        if self._named:
            return list(map(str, self._named))
        here = Path.cwd().resolve()
        ran = {Path(run.path).resolve() for run in runs.history()[0] if run.path}
        found = [path.relative_to(here) for path in sorted(ran) if path.is_relative_to(here)]
        found = [*suites_under(Path("evals")), *found]
        return list(dict.fromkeys(str(path) for path in found if is_suite(path) and path.is_file()))

    def serving(self, name: str, version: str | None) -> str | None:
        """The suite that served under this name and version, if just one can have."""
        named = [path for path in self.suites() if suite_name(Path(path)) == name]
        if len(named) < 2:
            return next(iter(named), None)
        same = []
        for path in named:
            with suppress(EvalshipError):
                same += [path] * (load_suite(path).version == version)
        return same[0] if len(same) == 1 else None

    def load(self, name: str) -> Suite:
        if name not in self.suites():
            raise UsageError(
                "that is not one of this project's suites. Name it: `evalship view SUITE`"
            )
        return load_suite(name)


class PageRequest(Struct):
    project: Project
    id: str  # The last part of the path, for a run or a trace.
    query: dict[str, str]
    form: dict[str, str]
    read_only: bool  # It is for a team, and shows nothing of this machine's project.


class Page(Struct):
    """HTML in pieces, or a redirect to `location`."""

    html: Iterable[str] = ()
    status: int = 200
    location: str | None = None


class NotFound(EvalshipError):
    """An address that names nothing in the store."""


def page(template: str, status: int = 200, **values: Any) -> Page:
    """Fill in one of the viewer's templates: `page("error.html", 404, title=..., message=...)`."""
    return Page(render(f"viewer/templates/{template}", served=True, **values), status)
