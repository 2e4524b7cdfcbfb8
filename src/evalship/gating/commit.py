"""Another commit's files, for `--base`."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from evalship.cases import Case, Needs, case_files, read_cases
from evalship.core.errors import UsageError
from evalship.gating.baseline import Baseline, baseline_path, parse_baseline, short_path
from evalship.suite import GateSettings, Sources, Suite, SuiteSettings, is_suite, validate


class Commit:
    """A commit's files, read without touching the user's checkout or index."""

    def __init__(self, ref: str, folder: Path) -> None:
        self.ref = ref
        self._root = folder
        try:
            self._root = Path(self._git("rev-parse", "--show-toplevel").rstrip("\n"))
            name = f"{ref}^{{commit}}"
            self._id = self._git("rev-parse", "--verify", "-q", "--end-of-options", name).strip()
        except OSError as error:
            raise UsageError(f"--base needs git: {error.strerror}.") from error

    def _git(self, *arguments: str, input: str = "", index: Path | None = None) -> str:
        import subprocess

        command = ["git", "--literal-pathspecs", "-C", str(self._root), *arguments]
        env = {**os.environ, "GIT_INDEX_FILE": str(index)} if index else None
        done = subprocess.run(command, input=os.fsencode(input), capture_output=True, env=env)
        if done.returncode:
            cause = os.fsdecode(done.stderr).partition("\n")[0].removeprefix("fatal: ")
            absent = "git has no such commit. In a shallow clone, fetch that commit first"
            raise UsageError(f"--base {self.ref}: {cause or absent}.")
        return done.stdout.decode("utf-8-sig", "surrogateescape")

    def _name(self, path: Path) -> str:
        """A path from the repository's root."""
        whole = path.resolve() if path.is_dir() else path.parent.resolve() / path.name
        return Path(os.path.relpath(whole, self._root)).as_posix()

    def _files(self, paths: Iterable[Path]) -> list[str]:
        inside = [name for name in map(self._name, paths) if not name.startswith("..")]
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
        paths = (self._root / name for name in self._files([folder]))
        return [os.path.relpath(path) for path in paths if is_suite(path) and not path.exists()]

    @contextmanager
    def _copy(self, folders: Iterable[Path]) -> Iterator[Path]:
        from tempfile import TemporaryDirectory

        with TemporaryDirectory() as scratch:
            index, root = Path(scratch, "index"), Path(scratch, "files")
            self._git("read-tree", self._id, index=index)
            names = "\0".join(self._files(folders))
            checkout = ["checkout-index", "-z", "--stdin", f"--prefix={root}/"]
            self._git(*checkout, input=names, index=index)
            yield root

    def rules(self, suite: Suite) -> tuple[GateSettings, list[Case]] | None:
        """The suite's `gate` settings and its critical cases. None if it is new."""
        assert suite.path is not None
        today = case_files(suite.settings.cases, suite.sources.folder("cases"))
        with self._copy({file.parent for file in [*suite.sources.files, *today]}) as root:
            if not (path := root / self._name(suite.path)).exists():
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
            return settings.gate, [case for case in cases if case.critical]
