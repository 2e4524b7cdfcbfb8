"""Where a command's reports go: the terminal, and the files that its options name."""

import os
import signal
import sys
import threading
from argparse import Namespace
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack, redirect_stdout
from functools import partial
from importlib import import_module
from io import BufferedWriter
from math import ceil
from pathlib import Path
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Self

from msgspec.structs import asdict

from evalship.core.errors import UsageError
from evalship.core.files import replacing
from evalship.core.jsontext import Json, encode
from evalship.core.streams import Pipe
from evalship.reports import FORMATS

if TYPE_CHECKING:
    from evalship.evals import Runner
    from evalship.reports.report import Report

Content = str | bytes | Iterable[str] | Iterable[bytes]

# Someone who thinks that --json takes no value may type `run --json evals/a.eval.yaml`.
# These files are never overwritten.
_USERS_FILES = (".yaml", ".yml", ".csv", ".tsv", ".jsonl", ".xlsx", ".py", ".baseline.json")


class Reports(ExitStack):
    """`with Reports(args) as reports:` around a command's work.

    It refuses a path that cannot be written before anything is spent. While a report goes to
    stdout, all else that is printed, even by the user's own code, goes to stderr.
    """

    def __init__(self, args: Namespace) -> None:
        super().__init__()
        given = {name: path for name in FORMATS if (path := getattr(args, name, None))}
        self._paths = {name: "-" if path == "/dev/stdout" else path for name, path in given.items()}
        if len(set(map(os.path.abspath, self._paths.values()))) < len(self._paths):
            raise UsageError("two reports would go to the same place. Give each its own path.")
        for path in self._paths.values():
            if path != "-":
                _check_writable(Path(path))

    def __enter__(self) -> Self:
        if "-" in self._paths.values():
            sys.stdout.flush()
            self._stdout = self.enter_context(BufferedWriter(Pipe(os.dup(1), "w")))
            os.dup2(2, 1)
            self.callback(os.dup2, self._stdout.fileno(), 1)
            self.enter_context(redirect_stdout(sys.stderr))
        if threading.current_thread() is threading.main_thread():
            # CI cancels a job with SIGTERM, which should end the command as Ctrl-C does.
            before = signal.signal(signal.SIGTERM, signal.default_int_handler)
            self.callback(signal.signal, signal.SIGTERM, before)
        return self

    def show(self, lines: Iterable[str]) -> None:
        """Print a report for people."""
        print("\n".join(lines), flush=True)

    def write(self, format: str, render: Callable[[], Content]) -> None:
        """Write a report, if its option was given."""
        path = self._paths.get(format)
        if path is None:
            return
        content = render()
        pieces = [content] if isinstance(content, str | bytes) else content
        with ExitStack() as stack:
            if path == "-":
                file = self._stdout
            elif Path(path).is_char_device() or Path(path).is_fifo():
                file = stack.enter_context(BufferedWriter(Pipe(path, "w")))
            else:
                file = stack.enter_context(replacing(Path(path)))  # type: ignore[arg-type]
            file.writelines(p.encode(errors="replace") if isinstance(p, str) else p for p in pieces)
            file.flush()

    def json(self, data: object) -> None:
        self.write("json", lambda: encode(data) + b"\n")

    def html(self, page: str, *content: object) -> None:
        """Write a page of the command's own. `page` is "module:function", imported if needed."""
        if "html" in self._paths:
            self.write("html", lambda: resolve_name(f"evalship.{page}")(*content))

    def write_all(self, reports: "Sequence[Report]") -> None:
        """Write each format that was asked for, and what GitHub Actions shows if it is running."""
        for format in self._paths:
            self.write(format, partial(_render, format, reports))
        # The failing cases in a baseline are not errors of the job.
        shown = [report for report in reports if report.kind != "baseline"]
        if shown and os.environ.get("GITHUB_ACTIONS") == "true":
            from evalship.reports import github, markdown

            github.add_summary(markdown.render(shown))
            if errors := github.annotations(shown):
                self.show(errors)

    def estimates(
        self,
        runners: "Sequence[Runner]",
        repeats: Callable[["Runner"], int],
        most_runs: "Mapping[Runner, float] | None" = None,
    ) -> int:
        """Print and write what `--dry-run` found, and return its exit code."""
        from evalship.evals import estimate
        from evalship.reports.jsonfile import FORMAT
        from evalship.reports.terminal import estimate_lines

        texts, found = [], []
        for runner in runners:
            one, doubts = estimate(runner, repeats(runner)), runner.doubts()
            lines, data = estimate_lines(one, doubts), asdict(one) | {"notes": doubts}
            if (most := (most_runs or {}).get(runner, 1)) > 1:
                lines.insert(2, _add_rounds(data, most, runner.suite.settings.gate.detect))
            texts.append("\n".join(lines))
            found.append(data)
        self.show(["\n\n".join(texts)])
        self.json({"format": FORMAT, "dry_run": True, "suites": found})
        return 0


def _add_rounds(estimate: Json, most_runs: float, detect: float | None) -> str:
    """Add the cost of all of a gate's rounds to its estimate, and return a line that gives it."""
    from evalship.reports.numbers import count, money

    calls = estimate["most_calls"] = ceil(estimate["calls"] * most_runs)
    cost = estimate["most_cost_usd"] = estimate["cost_usd"] and estimate["cost_usd"] * most_runs
    amount = f"up to {count(calls, 'call')} in all" + (f", for about {money(cost)}" if cost else "")
    if not detect:
        return f"If the score looks low, rounds beside the old version make it {amount}."
    # Here the rounds are usual, so whoever budgets by these two fields has to allow for them.
    estimate.update(calls=calls, cost_usd=cost)
    return f'The rounds for "detect: {detect:g}" make it {amount}. They stop early when they can.'


def _render(format: str, reports: "Sequence[Report]") -> Content:
    content: Content = import_module(f"evalship.reports.{FORMATS[format][0]}").render(reports)
    return content


def _check_writable(path: Path) -> None:
    try:
        if path.is_dir():
            raise UsageError(f"{path} is a folder. Name a file for the report.")
        if path.exists() and path.name.lower().endswith(_USERS_FILES):
            raise UsageError(f"a report would overwrite {path}. Give it a path, or - for stdout.")
        if path.exists() and not path.is_file():
            return
        probe = path.with_name(f".{path.name}.{os.getpid()}.tmp")
        path.parent.mkdir(parents=True, exist_ok=True)
        probe.touch()
        probe.unlink()
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}. Choose another path.") from error
