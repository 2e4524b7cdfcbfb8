"""Reports as one page that works offline. The viewer serves these same pages."""

from collections.abc import Iterator, Sequence
from typing import Any

from evalship.evals import SuiteResult
from evalship.evals.compare import Comparison
from evalship.reports import findings
from evalship.reports.html import cases
from evalship.reports.html.page import render


def suites(results: Sequence[SuiteResult], **more: Any) -> Iterator[str]:
    """Suites that did not pass come first. Each one's cases are read when its turn comes."""
    ranked = sorted(map(findings.of_result, results), key=lambda one: one.status == "passed")
    return render("run.html", findings=ranked, listing=cases.of_run, **more)


def comparisons(found: Sequence[Comparison], **more: Any) -> Iterator[str]:
    return render("compare.html", comparisons=found, listing=cases.of_comparison, **more)
