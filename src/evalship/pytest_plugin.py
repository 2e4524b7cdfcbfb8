"""`pytest --evals`: each suite is a test. Without that option this plugin does nothing."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pytest

_PASSED = "evalship"  # The section for the report of a suite that passed although a tool failed.


def pytest_addoption(parser: pytest.Parser) -> None:
    help = "collect *.eval.yaml: gate the suites that have a baseline, and run the others"
    parser.getgroup("evalship").addoption("--evals", action="store_true", help=help)


def pytest_configure(config: pytest.Config) -> None:
    from_testpaths = config.args_source is pytest.Config.ArgsSource.TESTPATHS
    left_out = from_testpaths and "evals" not in config.args
    if config.getoption("evals") and left_out and (config.rootpath / "evals").is_dir():
        config.args.append("evals")


def pytest_collect_file(file_path: Path, parent: pytest.Collector) -> pytest.File | None:
    if not parent.config.getoption("evals"):
        return None
    from evalship.gating import is_baseline
    from evalship.suite import is_suite

    if is_baseline(file_path):
        return BaselineFile.from_parent(parent, path=file_path)
    return SuiteFile.from_parent(parent, path=file_path) if is_suite(file_path) else None


def pytest_terminal_summary(terminalreporter: Any) -> None:
    for passed in terminalreporter.stats.get("passed", ()):
        for _, text in passed.get_sections(f"Captured {_PASSED}"):
            terminalreporter.section(f"{passed.head_line} passed, but a tool failed", yellow=True)
            terminalreporter.line(text)


class SuiteFile(pytest.File):
    def collect(self) -> Iterator[pytest.Item]:
        from evalship.core.files import suite_name

        yield SuiteItem.from_parent(self, name=suite_name(self.path))


class BaselineFile(pytest.File):
    """It holds no test, but is an error if its suite has gone."""

    def collect(self) -> list[pytest.Item]:
        from evalship.core.errors import EvalshipError
        from evalship.gating import require_suite
        from evalship.suite import is_suite

        try:
            require_suite(self.path, filter(is_suite, self.path.parent.iterdir()))
        except EvalshipError as error:
            raise self.CollectError(str(error)) from None
        return []


class SuiteItem(pytest.Item):
    def runtest(self) -> None:
        from evalship import api
        from evalship.core.errors import EvalshipError
        from evalship.gating import find_baseline
        from evalship.reports.builders.gate import gate_report
        from evalship.reports.builders.run import run_report
        from evalship.reports.terminal import report_lines
        from evalship.suite import load_suite, load_to_run

        try:
            suite = load_suite(self.path)
            if suite.settings.cases is None:
                paths = [item.path for item in self.session.items if isinstance(item, SuiteItem)]
                if self.path not in [other.path for other in load_to_run(paths)]:
                    pytest.skip("it has no cases, and other suites extend it")
            gated = find_baseline(suite) is not None
            report = gate_report(api.gate(self.path)) if gated else run_report(api.run(self.path))
        except EvalshipError as error:
            problem = str(error)
        else:
            problem = "\n".join(report_lines(report)) if report.exit_code else ""
            if report.run.failed_tools and not problem:
                self.add_report_section("call", _PASSED, "\n".join(report_lines(report)))
        if problem:
            pytest.fail(problem, pytrace=False)

    def reportinfo(self) -> tuple[Any, int, str]:
        return self.path, 0, f"suite {self.name}"
