"""What a suite reads, and whether that is as it was at another commit."""

from collections.abc import Collection, Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from evalship.checks import Check
from evalship.core.environment import references
from evalship.core.errors import UsageError
from evalship.core.files import files_read
from evalship.core.request import listed
from evalship.core.settings import ModelSettings
from evalship.evals.case_checks import CaseChecks
from evalship.evals.judges.labels import labels_path
from evalship.gating.commit import Commit, scratch_folder
from evalship.providers import PRESETS
from evalship.suite import Suite, is_suite, load_suite

# As in "evalship[redis]==1.2", "evalship@v1" and a lock file's "evalship-1.2.tar.gz".
_PINNED = r"""evalship(\[[^]]*\])?( *@ *[a-z0-9]+|[ "'=<>~^-]+[0-9]+)"""


class Footprint(NamedTuple):
    files: list[Path]  # In the order that they are read, with symlinks resolved.
    functions: list[Check]  # The Python checks. They may read or import anything.
    models: list[ModelSettings]  # Judges and a simulated user included.

    @property
    def runs_code(self) -> bool:
        return bool(self.functions) or any(model.token_function for model in self.models)


def footprint(path: Path) -> Footprint:
    """Read a suite, its cases and their checks, and note each file that this takes."""
    with files_read() as files:
        suite = load_suite(path)
        own = CaseChecks(suite).own
        functions = {(c.name, c.is_guard): c for c in suite.checks if c.kind.is_function}
        for case in suite.cases():
            files += [Path(file.path) for file in case.files]
            if case.checks or case.turns:
                functions |= {(c.name, c.is_guard): c for c in own(case) if c.kind.is_function}
    if suite.settings.judges and (labels := labels_path(suite)):
        files.append(labels)
    read = dict.fromkeys(file.resolve() for file in dict.fromkeys(files) if file.is_file())
    return Footprint(list(read), list(functions.values()), _models(suite))


def _models(suite: Suite) -> list[ModelSettings]:
    settings = suite.settings
    names = [*listed(settings.model), *(judge.model for judge in settings.judges)]
    names += [name for route in settings.routes for name in listed(route.use)]
    return list(map(suite.model_settings, [*names, *([suite.user.user] if suite.user else ())]))


def edited_setup(models: Iterable[ModelSettings], own: Collection[str], base: Commit) -> str:
    """An edit to what both versions share: evalship, or a variable that decides where calls go.

    Only the change's text can show one. `own` names the suite's files, which set neither.
    """
    words = {_PINNED: "evalship's version"}
    for model in models:
        texts = [model.base_url or "", *model.headers.values()]
        if not model.base_url and (preset := PRESETS.get(model.id.partition(":")[0].lower())):
            texts.append(preset.url)
            words[preset.url_env] = preset.url_env
        words.update({name: name for name in references(" ".join(texts))})
    for word, meaning in words.items():
        for file in base.edits_mentioning(word):
            if file not in own and not is_suite(Path(file)):
                return f"{meaning} in {file}"
    return ""


def is_unchanged(suite: Path, today: Footprint, baseline: Path, base: Commit) -> bool:
    """Whether a suite reads the same files with the same bytes as at `base`, and nothing else."""
    files = [*today.files, baseline.resolve()]
    if today.runs_code or not all(file.is_relative_to(base.root) for file in files):
        return False
    with suppress(UsageError, OSError), scratch_folder() as scratch:
        root = base.check_out(scratch, files)
        copies = {file: root / base.name(file) for file in files}
        return (
            all(file.read_bytes() == copy.read_bytes() for file, copy in copies.items())
            and footprint(root / base.name(suite)).files == [copies[f] for f in today.files]
            and not edited_setup(today.models, (), base)
        )
    return False
