"""What one baseline gave up against an earlier one, so that a reviewer sees an accepted loss."""

from pathlib import Path

from evalship.core.errors import UsageError
from evalship.evals.gate.baseline import Baseline, Record
from evalship.evals.gate.file import parse_baseline
from evalship.evals.gate.tally import Tally
from evalship.evals.gate.verdict import Loss


def baseline_at(path: Path, ref: str) -> Baseline | None:
    """The baseline in a commit, or None if that commit has none."""
    import subprocess

    def git(*arguments: str) -> "subprocess.CompletedProcess[str]":
        command = ["git", "-C", str(path.parent), *arguments]
        return subprocess.run(command, capture_output=True, encoding="utf-8-sig", errors="replace")

    try:
        commit = git("rev-parse", "--verify", "--quiet", "--end-of-options", f"{ref}^{{commit}}")
    except OSError as error:
        raise UsageError(f"--base needs git: {error.strerror}.") from error
    if commit.returncode:
        cause = commit.stderr.partition("\n")[0].removeprefix("fatal: ")
        absent = "git has no such commit. In a shallow clone, fetch that commit first"
        raise UsageError(f"--base {ref}: {cause or absent}.")
    shown = git("cat-file", "blob", f"{commit.stdout.strip()}:./{path.name}")
    return None if shown.returncode else parse_baseline(shown.stdout, f"{ref}:{path}")


def losses(before: Baseline, after: Baseline) -> list[Loss]:
    """Cases and checks that were steady and are so no longer, or that no longer pass at all."""
    found = (_loss(old, after.cases.get(id)) for id, old in before.cases.items())
    return sorted(filter(None, found), key=lambda loss: loss.kind != "worse")


def _loss(old: Record, new: Record | None) -> Loss | None:
    if new is None or new.digest != old.digest:
        was = old.passed
        if not was.passes:
            return None
        if new is None:
            return Loss(id=old.id, kind="removed", before=was.total)
        return Loss(id=old.id, kind="edited", before=was.total, now=new.passed.total)
    parts: list[tuple[str | None, Tally, Tally]] = [(None, old.passed, new.passed)]
    parts += [(name, t, new.checks[name]) for name, t in old.checks.items() if name in new.checks]
    if not new.checks and not new.passed.passes:  # It no longer gives an output to check.
        parts += [(name, t, new.passed) for name, t in old.checks.items()]
    for name, was, now in parts:
        if _is_worse(was, now):
            return Loss(id=old.id, kind="worse", check=name, before=was.total, now=now.total)
    return None


def _is_worse(was: Tally, now: Tally) -> bool:
    """A flaky case's count moves at every recording, so that alone is no loss."""
    if not now.passes:
        return was.steady or 2 * was.passes > was.runs
    return was.always and not now.steady and not now.always
