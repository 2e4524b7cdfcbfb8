"""The files that a suite reads, and whether they are as they were at another commit."""

from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from evalship.core.errors import UsageError
from evalship.core.files import files_read
from evalship.core.jsontext import canonical
from evalship.gating.commit import Commit
from evalship.suite import build_unique_check, load_suite


class Footprint(NamedTuple):
    files: list[Path]  # In the order that they are read, with symlinks resolved.
    python_checks: set[str]  # Their names. They may read or import anything.


def footprint(path: Path) -> Footprint:
    """Read a suite, its cases and their checks, and note each file that this takes."""
    with files_read() as files:
        suite = load_suite(path)
        python = {check.name for check in suite.checks if check.kind.is_function}
        own = {}
        for case in suite.cases():
            files += [Path(file.path) for file in case.files]
            own[canonical(case.checks)] = case.checks
        for specs in own.values():
            built = (build_unique_check(spec, suite.sources.folder("cases"), ()) for spec in specs)
            python.update(check.name for check in built if check.kind.is_function)
    return Footprint([file.resolve() for file in files if file.is_file()], python)


def is_unchanged(suite: Path, baseline: Path, base: Commit) -> bool:
    """Whether a suite reads the same files with the same bytes as at `base`, and nothing else."""
    today = footprint(suite)
    files = dict.fromkeys([*today.files, baseline.resolve()])
    if today.python_checks or not all(file.is_relative_to(base.root) for file in files):
        return False
    # With its symlinks and the files that have since been deleted, the copy shows a link that led
    # elsewhere, and a pattern that matched more.
    with suppress(UsageError, OSError), base.copy(files, with_links_and_deleted=True) as root:
        copies = {file: root / base.name(file) for file in files}
        if all(file.read_bytes() == copy.read_bytes() for file, copy in copies.items()):
            return footprint(root / base.name(suite)).files == [copies[f] for f in today.files]
    return False
