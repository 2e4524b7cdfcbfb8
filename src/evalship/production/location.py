"""Finding the database that a project's suites name in `trace.url`, for commands that read it."""

import re
from argparse import Namespace
from contextlib import suppress
from pathlib import Path

from evalship.core.errors import UsageError, warn
from evalship.core.files import suite_name
from evalship.suite import Sources, is_suite, suites_under, trace_url
from evalship.tracing.store import read_from, url_in_environment


def locate_traces(args: Namespace) -> None:
    """Go by the suites that a command names, or else by those here and under evals/."""
    read_from(None)
    options = vars(args)
    is_local = options.get("source") or (options.get("evals") and not options.get("erase"))
    if is_local or url_in_environment():
        return
    here = suites_here()
    if one := options.get("suite"):
        own = [path for path in here if suite_name(path) == one]
        read_from(_url([Path(one)] if Path(one).is_file() else own or here))
        return
    named: list[Path] = []
    for path in map(Path, filter(None, [options.get("to"), *options.get("suites", ())])):
        named += suites_under(path) if path.is_dir() else [path]
    read_from(_url(named) or _url(here))


def suites_here() -> list[Path]:
    """The suites in this folder, and under evals/."""
    return [*sorted(filter(is_suite, Path().glob("*"))), *suites_under(Path("evals"))]


def _url(files: list[Path]) -> str | None:
    if not any(map(_may_name_one, files)):  # Parsing suites would slow the command down.
        return None
    suites, errors = {}, {}
    for path in sorted(files):
        try:
            suites[suite_name(path), path] = Sources(path, {})
        except UsageError as error:
            errors[path] = error
    # A candidate is traced with the suite that names it, and `failures` says if it is broken.
    tried = {it.candidate.resolve() for it in suites.values() if it.candidate}
    for path, mistake in errors.items():
        if _may_name_one(path) and path.resolve() not in tried:  # Others need not stop us.
            raise mistake
    url = trace_url([suite for suite in suites.values() if suite.trace_url])
    local = [name for (name, _), it in suites.items() if "model" in it.data and not it.trace_url]
    if url and local:
        warn(f"{local[0]} has no trace.url, so its traces are not here. See --suite {local[0]}.")
    return url


def _may_name_one(path: Path, depth: int = 20) -> bool:
    with suppress(OSError, ValueError):
        text = path.read_bytes().replace(b"\0", b"").decode(errors="replace")  # It may be UTF-16.
        if "trace" in text.lower() and re.search(r"(?i)\burl\b", text):
            return True
        if base := re.search(r"""(?m)^[^#\n]*?extends["']?\s*:\s*["']?([^"',}#\r\n]*)""", text):
            path = path.parent / base[1].strip()
            return not (depth and path.is_file()) or _may_name_one(path, depth - 1)
    return False
