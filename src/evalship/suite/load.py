"""Finding suites, and making them from files or from Python."""

from collections.abc import Iterable
from os import PathLike
from pathlib import Path

from evalship.core.errors import UsageError
from evalship.core.request import Json
from evalship.suite.sources import Sources
from evalship.suite.suite import Suite

SUFFIXES = (".eval.yaml", ".eval.yml")


def load_suite(path: str | PathLike[str], overrides: Json | None = None) -> Suite:
    path = Path(path)
    return Suite(path.name.partition(".")[0], path, Sources(path, overrides or {}))


def make_suite(keys: Json, name: str = "client") -> Suite:
    return Suite(name, None, Sources(None, keys))


def find_suites(paths: Iterable[str | PathLike[str]]) -> list[Path]:
    """The files named, and the suites under the folders named; by default, under evals/."""
    found: dict[Path, Path] = {}
    for path in [Path(path) for path in paths] or [Path("evals")]:
        inside = sorted(filter(is_suite, path.rglob("*.*"))) if path.is_dir() else []
        if not inside and not path.is_file():
            cause = "holds no *.eval.yaml file" if path.is_dir() else "does not exist"
            raise UsageError(f"{path} {cause}. Name a suite, or write one with `evalship init`.")
        for file in inside or [path]:
            found.setdefault(file.resolve(), file)
    return list(found.values())


def is_suite(path: Path) -> bool:
    return path.name.lower().endswith(SUFFIXES) and not path.name.startswith(".")
