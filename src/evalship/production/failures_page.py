"""The report of `evalship failures` as an HTML page, which the viewer serves too."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from math import ceil
from typing import Any, NamedTuple

from evalship.core.outcomes import Outcome
from evalship.production import failures_report
from evalship.production.incidents import most_first
from evalship.production.summary import FailureSummary
from evalship.production.totals import SECONDS, hourly_outcomes
from evalship.reports.html.charts import share
from evalship.reports.html.page import render
from evalship.tracing.queries import Filter

_MIN_BARS = 7  # The chart has room for at least this many, so that a lone bar is not huge.
_MOST_DATES = 8  # Under the chart. A phone shows every other one.


class _Bar(NamedTuple):
    requests: int
    failures: int
    failure_rate: float
    outcomes: dict[Outcome, int]  # Of the failures.

    @classmethod
    def of(cls, outcomes: Counter[Outcome]) -> "_Bar":
        failed = most_first({name: n for name, n in outcomes.items() if name != "ok"})
        requests, failures = outcomes.total(), sum(failed.values())
        return cls(requests, failures, failures / requests, failed)


class _Chart(NamedTuple):
    """The chart of failures over time. Positions and widths are CSS percentages."""

    unit: str
    dates: list[tuple[str, int]]  # The position and time of those that are named, latest first.
    bars: list[tuple[str, int, _Bar]]  # Each bar's position, time and figures.
    bar_width: str


def failures_page(
    summary: FailureSummary, chosen: Filter, period: str, empty: Sequence[str] = (), **more: Any
) -> Iterator[str]:
    """`chosen` is the filter that `summary` was made with. `more` goes to the template.

    If there are no requests, `empty` has the lines that say so and why.
    """
    return render(
        "production/failures_page.html",
        summary=summary,
        period=period,
        empty=empty,
        report=failures_report,
        chart=_chart(chosen) if summary.requests else None,
        **more,
    )


def _chart(chosen: Filter) -> _Chart | None:
    """One bar for each hour, or for each day if the traces span more than three days."""
    if not (hours := hourly_outcomes(chosen)):
        return None
    unit = "day" if max(hours) - min(hours) > 3 * SECONDS["day"] else "hour"
    step, parts = SECONDS[unit], defaultdict[int, Counter[Outcome]](Counter)
    for hour, outcomes in hours.items():
        parts[hour // step * step] += outcomes
    end = max(parts) + step
    start = min(*parts, end - _MIN_BARS * step)
    bars = [
        (share((at + 0.1 * step - start) / (end - start)), at, _Bar.of(outcomes))
        for at, outcomes in parts.items()
    ]
    places = round((end - start) / step)
    dates = [
        (share(1 - (back + 0.5) / places), end - (back + 1) * step)
        for back in range(0, places, ceil(places / _MOST_DATES))
    ]
    return _Chart(unit, dates, bars, share(0.8 * step / (end - start)))
