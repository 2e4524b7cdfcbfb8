"""Another commit's files, for `--base`."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from evalship.cases import Case, Needs, case_files, read_cases
from evalship.core.errors import UsageError
from evalship.core.files import files_read
from evalship.gating.baseline import Baseline, baseline_path, parse_baseline, short_path
from evalship.suite import GateSettings, Sources, Suite, SuiteSettings, is_suite, validate
from evalship.suite.prompt import Prompt

# A split index would write its shared part into the user's .git folder.
_OPTIONS = "--literal-pathspecs", "-c", "core.splitIndex=false"


class OldSuite(NamedTuple):
    gate: GateSettings
    critical: list[Case]
    prompt: Prompt | None


class Commit:
    """A commit's files, read without touching the user's checkout or index."""

    def __init__(self, ref: str, folder: Path) -> None:
        self.ref = ref
        self.root = folder
        try:
            self.root = Path(self._git("rev-parse", "--show-toplevel").rstrip("\n"))
            name = f"{ref}^{{commit}}"
            self._id = self._git("rev-parse", "--verify", "-q", "--end-of-options", name).strip()
        except OSError as error:
            raise UsageError(f"--base needs git: {error.strerror}.") from error

    def _git(self, *arguments: str, input: str = "", index: Path | None = None) -> str:
        import subprocess

        command = ["git", *_OPTIONS, "-C", str(self.root), *arguments]
        env = {**os.environ, "GIT_INDEX_FILE": str(index)} if index else None
        done = subprocess.run(command, input=os.fsencode(input), capture_output=True, env=env)
        if done.returncode:
            cause = os.fsdecode(done.stderr).partition("\n")[0].removeprefix("fatal: ")
            absent = "git has no such commit. In a shallow clone, fetch that commit first"
            raise UsageError(f"--base {self.ref}: {cause or absent}.")
        return done.stdout.decode("utf-8-sig", "surrogateescape")

    def name(self, path: Path) -> str:
        """A path from the repository's root."""
        whole = path.resolve() if path.is_dir() else path.parent.resolve() / path.name
        return Path(os.path.relpath(whole, self.root)).as_posix()

    def _files(self, paths: Iterable[Path]) -> list[str]:
        inside = [name for name in map(self.name, paths) if not name.startswith("..")]
        listing = ["ls-tree", "-r", "-z", "--name-only", self._id, "--", *inside]
        return self._git(*listing).split("\0")[:-1] if inside else []

    def baseline(self, suite: Suite) -> Baseline | None:
        for path in baseline_path(suite), short_path(suite):
            for name in self._files([path]):
                text = self._git("cat-file", "blob", f"{self._id}:{name}")
                found = parse_baseline(text, f"{self.ref}:{path}")
                if path == baseline_path(suite) or not path.exists():
                    return found
        return None

    def removed_suites(self, folder: Path) -> list[str]:
        paths = (self.root / name for name in self._files([folder]))
        return [os.path.relpath(path) for path in paths if is_suite(path) and not path.exists()]

    def check_out(
        self,
        scratch: Path,
        paths: Iterable[Path] | None = None,
        with_links_and_deleted: bool = False,
    ) -> Path:
        """Copy these files and folders, or all, to a root below `scratch`, which is returned."""
        index, root = scratch / "index", scratch / "files"
        self._git("read-tree", self._id, index=index)
        which, names = ["--all"], []
        if paths is not None:
            which, names = ["-z", "--stdin"], self._files(paths)
        if with_links_and_deleted:
            names += self._git("ls-files", "-z", "--deleted", index=index).split("\0")[:-1]
            entries = self._git("ls-files", "-z", "--stage", index=index).split("\0")
            names += [entry.partition("\t")[2] for entry in entries if entry.startswith("120000")]
        listed = "\0".join(dict.fromkeys(names))
        self._git("checkout-index", *which, f"--prefix={root}/", input=listed, index=index)
        return root

    @contextmanager
    def copy(
        self, paths: Iterable[Path], *, with_links_and_deleted: bool = False
    ) -> Iterator[Path]:
        from tempfile import TemporaryDirectory

        with TemporaryDirectory(prefix="evalship-") as scratch:
            yield self.check_out(Path(scratch).resolve(), paths, with_links_and_deleted)

    def suite(self, suite: Suite) -> OldSuite | None:
        """The suite at this commit, read without running its code. None if it is new."""
        assert suite.path is not None
        with files_read() as files:
            Prompt(suite.settings.prompt, suite.sources.folder("prompt"), suite.where)
        files += [
            *suite.sources.files,
            *case_files(suite.settings.cases, suite.sources.folder("cases")),
        ]
        folders = {
            place.parent for file in [suite.path, *files] for place in (file, file.resolve())
        }
        with self.copy(folders) as root:
            if not (path := root / self.name(suite.path)).exists():
                return None
            sources = Sources(path, {})
            settings = validate(sources.data, SuiteSettings, sources.where)
            cases = read_cases(
                settings.cases,
                folder=sources.folder("cases"),
                columns=settings.columns,
                document=sources.document("cases"),
                recorded=settings.target.recorded if settings.target else None,
                needs=Needs(is_read=lambda _: False),
            )
            critical, prompt = [case for case in cases if case.critical], None
            with suppress(UsageError):  # Its file may be one that git does not track.
                prompt = Prompt(settings.prompt, sources.folder("prompt"), sources.where)
            return OldSuite(settings.gate, critical, prompt)
