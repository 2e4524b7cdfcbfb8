"""Finding suites, and making them from files or from Python."""

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from os import PathLike
from pathlib import Path

from evalship.core.errors import UsageError
from evalship.core.files import suite_name
from evalship.core.jsontext import Json
from evalship.suite.sources import Sources
from evalship.suite.suite import Suite

_SUFFIXES = (".eval.yaml", ".eval.yml")


def load_suite(path: str | PathLike[str], overrides: Json | None = None) -> Suite:
    """Read a suite file. `overrides` replace its top-level keys."""
    path = Path(path)
    return Suite(suite_name(path), path, Sources(path, overrides or {}))


def make_suite(keys: Json, name: str = "client") -> Suite:
    """A suite with no file, from the keys that one would have."""
    return Suite(name, None, Sources(None, keys))


def load_to_run(paths: Iterable[str | PathLike[str]]) -> list[Suite]:
    """Load the suites at these paths, except a base that has no cases and is only extended."""
    suites = [load_suite(path) for path in find_suites(paths)]
    bases = {file for suite in suites for file in suite.sources.files[1:]}
    return [s for s in suites if s.settings.cases is not None or s.sources.files[0] not in bases]


def one_suite(path: str | None) -> Suite:
    """The suite named, or the only one in a folder; by default, under evals/."""
    suite, *others = load_to_run([path] if path else [])
    if others:
        raise UsageError(f"{path or 'evals'} holds several suites. Name one, such as {suite.path}.")
    return suite


def find_suites(paths: Iterable[str | PathLike[str]]) -> list[Path]:
    """The files named, and the suites under the folders named; by default, under evals/."""
    found: dict[Path, Path] = {}
    for path in search_paths(paths):
        inside = suites_under(path)
        if not inside and not path.is_file():
            cause = f'there is no file or folder "{path}"'
            if path.is_dir():
                cause = f"{path} holds no *.eval.yaml file"
            raise UsageError(f"{cause}. Name a suite, or write one with `evalship init`.")
        for file in inside or [path]:
            found.setdefault(file.resolve(), file)
    return list(found.values())


def trace_url(suites: Sequence[Sources]) -> str | None:
    """The `trace.url` of suites that must all keep their traces in one place."""
    for suite in suites:
        if suite.trace_url != suites[0].trace_url:
            raise UsageError(
                f"its trace.url differs from that of {suites[0].where()}. Make them the same, "
                "choose one of the suites, or set EVALSHIP_TRACES_URL.",
                suite.where("trace", "url"),
            )
    return suites[0].trace_url if suites else None


def search_paths(paths: Iterable[str | PathLike[str]]) -> list[Path]:
    return [Path(path) for path in paths] or [Path("evals")]


def suites_under(folder: Path) -> list[Path]:
    return sorted(filter(is_suite, files_under(folder)))


def files_under(folder: Path) -> Iterator[Path]:
    for parent, folders, names in os.walk(folder):
        folders[:] = [name for name in folders if not name.startswith((".", "node_modules"))]
        yield from (Path(parent, name) for name in names)


def is_suite(path: Path) -> bool:
    return path.name.lower().endswith(_SUFFIXES) and not path.name.startswith(".")


def whole_name(path: Path) -> str:
    """`support.en` for support.en.eval.yaml, whose name is only `support`."""
    return re.sub(r"(?i)(\.eval)?\.\w+$", "", path.name)


def namesakes(suite: Suite) -> list[Path]:
    """The other suites in its folder that have cases, and the same name up to the first dot."""
    assert suite.path is not None
    beside = [path for path in sorted(suite.folder.iterdir()) if path.name != suite.path.name]
    alike = [path for path in beside if is_suite(path) and path.name.startswith(f"{suite.name}.")]
    return [path for path in alike if "cases" in Sources(path, {}).data]
