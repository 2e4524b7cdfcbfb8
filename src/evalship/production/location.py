"""Finding the database that a project's suites name in `trace.url`, for commands that read it."""

from argparse import Namespace
from contextlib import suppress
from pathlib import Path

from evalship.core.errors import UsageError, warn
from evalship.tracing.store import read_from, url_in_environment


def locate_traces(args: Namespace) -> None:
    """Go by the suites that a command names, or else by those here and under evals/."""
    read_from(None)
    options = vars(args)
    is_local = options.get("source") or (options.get("evals") and not options.get("erase"))
    if is_local or url_in_environment():
        return
    here = [*Path().glob("*.eval.y*ml"), *Path("evals").rglob("*.eval.y*ml")]
    if one := options.get("suite"):
        own = [path for path in here if path.name.partition(".")[0] == one]
        read_from(_url([Path(one)] if Path(one).is_file() else own or here))
        return
    named: list[Path] = []
    for path in map(Path, filter(None, [options.get("to"), *options.get("suites", ())])):
        named += path.rglob("*.eval.y*ml") if path.is_dir() else [path]
    read_from(_url(named) or _url(here))


def _url(files: list[Path]) -> str | None:
    if not any(map(_may_name_one, files)):  # Loading suites would slow the command down.
        return None
    from evalship.suite import load_suite, trace_url

    suites = []
    for path in sorted(files):
        try:
            suites.append(load_suite(path))
        except UsageError:
            if b"url" in path.read_bytes():  # A mistake in any other suite need not stop us.
                raise
    url = trace_url([suite for suite in suites if suite.settings.trace.url])
    local = [it.name for it in suites if it.settings.model and not it.settings.trace.url]
    if url and local:
        warn(
            f"{local[0]} has no trace.url, so `evalship traces --suite {local[0]}` has its traces."
        )
    return url


def _may_name_one(path: Path) -> bool:
    with suppress(OSError):
        text = path.read_bytes().replace(b"\0", b"")  # It may be UTF-16.
        return b"extends" in text or (b"trace" in text and b"url" in text)
    return False
