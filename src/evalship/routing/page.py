"""The report of `evalship route` as an HTML page."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from evalship.reports.html.charts import Axis, scores
from evalship.reports.html.page import render
from evalship.routing import report
from evalship.routing.strategies import Strategy
from evalship.routing.study import Routing


class _Scatter(NamedTuple):
    """The chart of score against cost. A position is an x and a y, as CSS percentages."""

    priced: bool  # If not, the x axis is the share of requests that go to the large model.
    x_axis: Axis
    y_axis: Axis
    # The strategies at each position, with their numbers in the table. Several often coincide.
    points: dict[tuple[str, str], list[tuple[int, Strategy]]]
    ends: list[tuple[str, str]]  # The positions of the small model and the large one.


def routing_page(routing: Routing) -> Iterator[str]:
    return render(
        "routing/page.html", routing=routing, report=report, scatter=_scatter, rows=_numbered_rows
    )


def _scatter(strategies: Sequence[Strategy]) -> _Scatter:
    costs = [one.cost_usd for one in strategies]
    priced = None not in costs and any(costs)
    spent = [1000 * (one.cost_usd or 0) if priced else one.large_share for one in strategies]
    y_axis = scores(*(bound for one in strategies for bound in one.score_interval))
    chart = _Scatter(priced, Axis([0, *spent]), y_axis, {}, [])
    for number, (one, cost) in enumerate(zip(strategies, spent, strict=True), 1):
        position = chart.x_axis.x(cost), y_axis.y(one.score)
        chart.points.setdefault(position, []).append((number, one))
        if one.kind in ("small", "large"):
            chart.ends.append(position)
    return chart


def _numbered_rows(strategies: list[Strategy]) -> list[list[str]]:
    heading, *rows = report.strategy_rows(strategies)
    return [heading, *([f"{n}. {name}", *cells] for n, (name, *cells) in enumerate(rows, 1))]
