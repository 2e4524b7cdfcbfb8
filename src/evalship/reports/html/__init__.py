"""Reports as one page that works offline. The viewer serves these same pages."""

from collections import Counter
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
    return _page("run.html", ranked, **more)


def comparisons(reports: Sequence[Report], **more: Any) -> Iterator[str]:
    return _page("compare.html", reports, **more)


def _page(template: str, reports: Sequence[Report], **more: Any) -> Iterator[str]:
    values = {"listing": cases.listing, "most_causes": cases.MOST_CAUSES}
    return page.render(template, reports=_keyed(reports), **values, **more)


def _keyed(reports: Sequence[Report]) -> dict[str, Report]:
    """Each report by what an address calls it. One that has the page to itself needs no name."""
    if len(reports) == 1:
        return {"": reports[0]}
    names, keyed = Counter(report.run.name for report in reports), {}
    for at, report in enumerate(reports, 1):
        run = report.run
        key = run.name if names[run.name] == 1 else f"{run.path or run.name} {run.model}"
        keyed[f"{key} {at}" if key in keyed else key] = report
    return keyed
