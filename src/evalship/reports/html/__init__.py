"""Reports as one page that works offline. The viewer serves these same pages."""

from collections.abc import Iterator, Sequence
from typing import Any

from evalship.reports.html import cases, page
from evalship.reports.report import Report


def render(reports: Sequence[Report]) -> Iterator[str]:
    is_comparison = bool(reports) and reports[0].kind == "comparison"
    return comparisons(reports) if is_comparison else suites(reports)


def suites(reports: Sequence[Report], **more: Any) -> Iterator[str]:
    """Suites that did not pass come first. Each one's cases are read when its turn comes."""
    ranked = sorted(reports, key=lambda report: report.status == "passed")
    return page.render("run.html", reports=ranked, listing=cases.listing, **more)


def comparisons(reports: Sequence[Report], **more: Any) -> Iterator[str]:
    return page.render("compare.html", reports=reports, listing=cases.listing, **more)
