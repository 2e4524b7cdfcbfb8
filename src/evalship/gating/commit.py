"""Another commit's files, for `--base`."""

import atexit
import os
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path

from evalship.core.errors import UsageError
from evalship.gating.baseline import Baseline, baseline_path, parse_baseline, short_path
from evalship.suite import Suite, is_suite

# A split index would write its shared part into the user's .git folder, and a new index runs hooks.
_SETTINGS = "core.splitIndex=false", "core.fsmonitor=", f"core.hooksPath={os.devnull}"
_OPTIONS = "--literal-pathspecs", *(word for setting in _SETTINGS for word in ("-c", setting))
_LINK, _SUBMODULE = "120000", "160000"  # The modes of a tree's entries.


@contextmanager
def scratch_folder() -> Iterator[Path]:
    from tempfile import TemporaryDirectory

    folder = TemporaryDirectory(prefix="evalship-", ignore_cleanup_errors=True)
    # After Ctrl-C, the program may exit while a background thread is still removing a large copy.
    atexit.register(folder.cleanup)
    try:
        yield Path(folder.name).resolve()
    finally:
        folder.cleanup()
        atexit.unregister(folder.cleanup)


class Commit:
    """A commit's files, read without touching the user's checkout or index."""

    def __init__(self, ref: str, folder: Path) -> None:
        self.ref = ref
        self.root = folder
        self._mentions: dict[str, list[str]] = {}
        try:
            self.root = Path(self._git("rev-parse", "--show-toplevel").rstrip("\n"))
            name = f"{ref}^{{commit}}"
            self._id = self._git("rev-parse", "--verify", "-q", "--end-of-options", name).strip()
        except OSError as error:
            raise UsageError(f"--base needs git: {error.strerror}.") from error

    def _git(self, *arguments: str, input: str = "", index: Path | None = None) -> str:
        import subprocess

        command = ["git", *_OPTIONS, "-C", str(self.root), *arguments]
        env = dict(os.environ)
        # A git hook is given these, which would make any folder seem to be the repository's root.
        for name in () if "GIT_WORK_TREE" in env else ("GIT_DIR", "GIT_INDEX_FILE"):
            env.pop(name, None)
        if index:
            env["GIT_INDEX_FILE"] = str(index)
        done = subprocess.run(command, input=os.fsencode(input), capture_output=True, env=env)
        if done.returncode:
            cause = os.fsdecode(done.stderr).partition("\n")[0].removeprefix("fatal: ")
            absent = "git has no such commit. In a shallow clone, fetch that commit first"
            raise UsageError(f"--base {self.ref}: {cause or absent}.")
        return done.stdout.decode("utf-8-sig", "surrogateescape")

    def _list(self, command: str, *arguments: str) -> list[str]:
        return self._git(command, "-z", *arguments).split("\0")[:-1]

    def name(self, path: Path) -> str:
        """A path from the repository's root."""
        whole = path.resolve() if path.is_dir() else path.parent.resolve() / path.name
        return Path(os.path.relpath(whole, self.root)).as_posix()

    def _files(self, path: Path) -> list[str]:
        if (name := self.name(path)).startswith("../"):
            return []
        return self._list("ls-tree", "-r", "--name-only", self._id, "--", name)

    def baseline(self, suite: Suite) -> Baseline | None:
        for path in baseline_path(suite), short_path(suite):
            for name in self._files(path.resolve()):
                text = self._git("cat-file", "blob", f"{self._id}:{name}")
                found = parse_baseline(text, f"{self.ref}:{path}")
                if path == baseline_path(suite) or not path.exists():
                    return found
        return None

    def removed_suites(self, folder: Path) -> list[str]:
        paths = (self.root / name for name in self._files(folder))
        return [os.path.relpath(path) for path in paths if is_suite(path) and not path.exists()]

    def edits_mentioning(self, word: str) -> list[str]:
        """The files in which a line that has this word, a regex, has been added or removed."""
        if word not in self._mentions:
            self._mentions[word] = self._changed(f"-G(^|[^A-Za-z0-9_]){word}([^A-Za-z0-9_]|$)")
        return self._mentions[word]

    def _changed(self, which: str) -> list[str]:
        # Unlike `git diff`, this never refreshes the index.
        return self._list("diff-index", "--name-only", "--ignore-submodules", which, self._id, "--")

    @cached_property
    def _entries(self) -> dict[str, str]:
        """Each file's line in the tree: "mode type id<TAB>name"."""
        return {line.partition("\t")[2]: line for line in self._list("ls-tree", "-r", self._id)}

    @cached_property
    def _always_copied(self) -> list[str]:
        """With these, a copy shows a link that led elsewhere, and a pattern that matched more."""
        return self._changed("--diff-filter=D") + [
            name
            for name, line in self._entries.items()
            if line.startswith((_LINK, _SUBMODULE)) or name.endswith(".gitattributes")
        ]

    def check_out(self, scratch: Path, files: Iterable[Path] | None = None) -> Path:
        """Copy these files, or all, to a root below `scratch`, which is returned."""
        root = scratch / "files"
        root.mkdir(exist_ok=True)
        names = None if files is None else {self.name(file) for file in files}
        self._write(root, scratch / "index", names)
        return root

    def _write(self, root: Path, index: Path, names: Collection[str] | None) -> None:
        index.unlink(missing_ok=True)
        if names is None:
            lines = list(self._entries.values())
            self._git("read-tree", self._id, index=index)
        else:
            wanted = self._entries.keys() & {*names, *self._always_copied}
            lines = [self._entries[name] for name in sorted(wanted)]
            listed = "".join(f"{line}\0" for line in lines)
            self._git("update-index", "-z", "--index-info", input=listed, index=index)
        self._git("checkout-index", "--all", "--force", f"--prefix={root}/", index=index)
        for line in lines:
            if line.startswith(_SUBMODULE):
                self._write_submodule(line, root, index, names)

    def _write_submodule(
        self, line: str, root: Path, index: Path, names: Collection[str] | None
    ) -> None:
        entry, _, folder = line.partition("\t")
        if names is not None:
            names = [n.removeprefix(f"{folder}/") for n in names if n.startswith(f"{folder}/")]
        if names != [] and (self.root / folder / ".git").exists():
            with suppress(UsageError):  # That commit may not have been fetched.
                Commit(entry.split()[-1], self.root / folder)._write(root / folder, index, names)
