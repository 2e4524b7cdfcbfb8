"""Reports as one page that works offline. The viewer serves these same pages."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from evalship.evals.compare import Comparison
from evalship.evals.result import SuiteResult
from evalship.reports import findings
from evalship.reports.html import cases, charts
from evalship.reports.html.page import render

if TYPE_CHECKING:
    from evalship.evals.route.result import Routing
    from evalship.tracing.queries import Filter
    from evalship.tracing.summary import Failures


def suites(results: Sequence[SuiteResult], **more: Any) -> Iterator[str]:
    """Suites that did not pass come first. Each one's cases are read when its turn comes."""
    ranked = sorted(map(findings.of_result, results), key=lambda one: one.status == "passed")
    return render("run.html", findings=ranked, listing=cases.of_run, **more)


def comparisons(found: Sequence[Comparison], **more: Any) -> Iterator[str]:
    return render("compare.html", comparisons=found, listing=cases.of_comparison, **more)


def routing(found: "Routing") -> Iterator[str]:
    from evalship.reports.terminal import route

    return render("route.html", routing=found, words=route)


def failures(found: "Failures", chosen: "Filter", period: str, **more: Any) -> Iterator[str]:
    from evalship.reports.terminal import failures as words
    from evalship.tracing.summary import summarise

    bars = partial(charts.over_time, found, partial(summarise, chosen))
    return render("failures.html", found=found, period=period, words=words, bars=bars, **more)
