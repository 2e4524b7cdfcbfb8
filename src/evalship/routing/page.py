"""The report of `evalship route`, as a page."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from evalship.reports.html.charts import Axis, scores
from evalship.reports.html.page import render
from evalship.routing import report
from evalship.routing.strategies import Routing, Strategy


class Scatter(NamedTuple):
    priced: bool  # If not, the share of requests that go to the large model stands in for cost.
    across: Axis
    up: Axis
    spots: dict[tuple[str, str], list[tuple[int, Strategy]]]  # Strategies often coincide.
    ends: list[tuple[str, str]]  # The small model's spot, and the large one's.


def scatter(strategies: Sequence[Strategy]) -> Scatter:
    costs = [one.cost_usd for one in strategies]
    priced = None not in costs and any(costs)
    spent = [1000 * (one.cost_usd or 0) if priced else one.large_share for one in strategies]
    up = scores(*(bound for one in strategies for bound in one.score_interval))
    found = Scatter(priced, Axis([0, *spent]), up, {}, [])
    for number, (one, cost) in enumerate(zip(strategies, spent, strict=True), 1):
        spot = found.across.x(cost), up.y(one.score)
        found.spots.setdefault(spot, []).append((number, one))
        if one.kind in ("small", "large"):
            found.ends.append(spot)
    return found


def routing_page(found: Routing) -> Iterator[str]:
    return render("routing/page.html", routing=found, words=report, scatter=scatter)
