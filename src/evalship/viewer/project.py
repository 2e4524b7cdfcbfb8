"""The suites that a page may name. Loading one can run its code, so it is never any path."""

from collections.abc import Sequence
from pathlib import Path

from evalship.core.errors import UsageError
from evalship.evals import runs
from evalship.suite.load import find_suites, is_suite, load_suite
from evalship.suite.suite import Suite


class Project:
    def __init__(self, named: Sequence[str]) -> None:
        self._named = find_suites(named) if named else []

    def suites(self) -> list[str]:
        """Those named; or else those under evals/, and any other here that has been run."""
        if self._named:
            return list(map(str, self._named))
        here = Path.cwd().resolve()
        ran = {Path(run.path).resolve() for run in runs.history()[0] if run.path}
        found = [path.relative_to(here) for path in sorted(ran) if path.is_relative_to(here)]
        found = [*sorted(Path("evals").rglob("*.*")), *found]
        return list(dict.fromkeys(str(path) for path in found if is_suite(path) and path.is_file()))

    def load(self, name: str) -> Suite:
        if name not in self.suites():
            raise UsageError(
                "that is not one of this project's suites. Name it: `evalship view SUITE`"
            )
        return load_suite(name)
