"""The report of `evalship failures` as an HTML page, which the viewer serves too."""

from collections.abc import Iterator, Sequence
from datetime import datetime
from math import ceil
from typing import Any, Literal, NamedTuple

from evalship.production import failures_report
from evalship.production.summary import SECONDS, FailureSummary, TraceTotals, slices_of
from evalship.reports.html.charts import share
from evalship.reports.html.page import render
from evalship.tracing.queries import Filter

_MIN_BARS = 7  # The chart has room for at least this many, so that a lone bar is not huge.
_MOST_DATES = 8  # Under the chart. A phone shows every other one.


class _Timeline(NamedTuple):
    """The chart of failures over time. Positions and widths are CSS percentages."""

    unit: str
    dates: list[tuple[str, float]]  # The position and time of those that are named, latest first.
    bars: list[tuple[str, float, TraceTotals]]  # Each bar's position, time and figures.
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
        timeline=_timeline(summary, chosen) if summary.requests else None,
        **more,
    )


def _timeline(summary: FailureSummary, chosen: Filter) -> _Timeline | None:
    """One bar for each hour, or for each day if the traces span more than three days."""

    def slices(unit: Literal["hour", "day"]) -> list[TraceTotals]:
        return summary.slices if summary.by == unit else slices_of(chosen, unit)

    unit, parts = "hour", slices("hour")
    if parts and _start(parts[-1]) - _start(parts[0]) > 3 * SECONDS["day"]:
        unit, parts = "day", slices("day")
    if not parts:
        return None
    step = SECONDS[unit]
    end = _start(parts[-1]) + step
    start = min(_start(parts[0]), end - _MIN_BARS * step)
    bars = [
        (share((_start(part) + 0.1 * step - start) / (end - start)), _start(part), part)
        for part in parts
    ]
    places = round((end - start) / step)
    dates = [
        (share(1 - (back + 0.5) / places), end - (back + 1) * step)
        for back in range(0, places, ceil(places / _MOST_DATES))
    ]
    return _Timeline(unit, dates, bars, share(0.8 * step / (end - start)))


def _start(part: TraceTotals) -> float:
    return datetime.fromisoformat(part.key or "").timestamp()
