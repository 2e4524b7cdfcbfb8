"""Production's failures, as a page."""

from collections.abc import Callable, Iterator
from datetime import datetime
from functools import partial
from typing import Any, Literal, NamedTuple

from evalship.production import failures_report as words
from evalship.production.summary import By, Failures, Totals, summarise
from evalship.reports.html.charts import _DAY, _HOUR, share
from evalship.reports.html.page import render
from evalship.tracing.queries import Filter


class Bars(NamedTuple):
    unit: str
    start: float
    end: float
    parts: list[tuple[str, float, Totals]]  # A bar's place, its time and its requests.
    width: str


def over_time(found: Failures, by: Callable[[By], Failures]) -> Bars | None:
    """By the hour, or by the day if the traces span more than three."""
    parts = found.slices if found.by == "hour" else by("hour").slices
    unit: Literal["hour", "day"] = "hour"
    if parts and _moment(parts[-1]) - _moment(parts[0]) > 3 * _DAY:
        unit, parts = "day", found.slices if found.by == "day" else by("day").slices
    if not parts:
        return None
    step = _HOUR if unit == "hour" else _DAY
    end = _moment(parts[-1]) + step
    start = min(_moment(parts[0]), end - 12 * step)
    placed = [
        (share((_moment(part) + 0.1 * step - start) / (end - start)), _moment(part), part)
        for part in parts
    ]
    return Bars(unit, start, end, placed, share(0.8 * step / (end - start)))


def _moment(part: Totals) -> float:
    return datetime.fromisoformat(part.key or "").timestamp()


def failures_page(found: Failures, chosen: Filter, period: str, **more: Any) -> Iterator[str]:
    bars = partial(over_time, found, partial(summarise, chosen))
    return render("failures.html", found=found, period=period, words=words, bars=bars, **more)
