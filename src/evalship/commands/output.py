"""Where a command's reports go: the terminal, and the files that its options name."""

import os
import signal
import sys
import threading
from argparse import Namespace
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack, redirect_stdout
from io import BufferedWriter
from pathlib import Path
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Self

from evalship.core.errors import UsageError
from evalship.core.files import replacing
from evalship.core.jsontext import encode
from evalship.core.streams import Pipe

if TYPE_CHECKING:
    from evalship.evals import Runner, SuiteResult
    from evalship.evals.compare import Comparison
    from evalship.reports.findings import Finding

Content = str | bytes | Iterable[str] | Iterable[bytes]

# `run --json evals/a.eval.yaml` is easy to type for anyone who takes the option for a switch.
_USERS_FILES = (".yaml", ".yml", ".csv", ".tsv", ".jsonl", ".xlsx", ".py", ".baseline.json")


class Reports(ExitStack):
    """`with Reports(args) as reports:` around a command's work.

    It refuses a path that cannot be written before anything is spent. While a report goes to
    stdout, all else that is printed, even by the user's own code, goes to stderr.
    """

    def __init__(self, args: Namespace) -> None:
        super().__init__()
        formats = ("json", "junit", "markdown", "html")
        given = {name: path for name in formats if (path := getattr(args, name, None))}
        self._paths = {name: "-" if path == "/dev/stdout" else path for name, path in given.items()}
        # A baseline has neither option, and its failing cases are no errors of the job.
        self._in_actions = os.environ.get("GITHUB_ACTIONS") == "true" and hasattr(args, "junit")
        self._for_ci = self._in_actions or bool(self._paths.keys() & {"junit", "markdown"})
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
            # CI cancels a job with SIGTERM, which deserves the same tidy end as Ctrl-C.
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
        """`page` is "module:function", which is imported only if it is wanted."""
        if "html" in self._paths:
            self.write("html", lambda: resolve_name(f"evalship.{page}")(*content))

    def suites(self, results: "Sequence[SuiteResult]") -> None:
        """Every report of `run`, `baseline` or `gate` that was asked for."""
        from evalship.reports.jsonfile import suites_json

        self.write("json", lambda: suites_json(results))
        self.html("reports.html:suites", results)
        if self._for_ci:
            from evalship.reports.findings import of_result

            self._findings([of_result(result) for result in results], annotate=True)

    def comparisons(self, comparisons: "Sequence[Comparison]") -> None:
        from evalship.reports.findings import of_comparison
        from evalship.reports.jsonfile import FORMAT
        from evalship.reports.terminal.compare import comparison_json

        self.json({"format": FORMAT, "comparisons": list(map(comparison_json, comparisons))})
        self.html("reports.html:comparisons", comparisons)
        if self._for_ci:
            self._findings(list(map(of_comparison, comparisons)), annotate=False)

    def _findings(self, findings: "list[Finding]", *, annotate: bool) -> None:
        from evalship.reports import github
        from evalship.reports.junit import junit
        from evalship.reports.markdown import markdown

        self.write("junit", lambda: junit(findings))
        self.write("markdown", lambda: markdown(findings))
        if self._in_actions:
            github.add_summary(findings)
            if annotate and (errors := github.annotations(findings)):
                self.show(errors)

    def estimates(self, runners: "Sequence[Runner]", repeats: Callable[["Runner"], int]) -> int:
        """All that `--dry-run` does."""
        from evalship.evals import estimate
        from evalship.reports.jsonfile import FORMAT
        from evalship.reports.terminal.run import estimate_report

        found = [estimate(runner, repeats(runner)) for runner in runners]
        self.show(["\n\n".join("\n".join(estimate_report(one)) for one in found)])
        self.json({"format": FORMAT, "dry_run": True, "suites": found})
        return 0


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
