"""The report of `evalship route`, for a terminal."""

from msgspec import to_builtins

from evalship.reports.numbers import count, duration, interval, money, percent, points
from evalship.reports.text import harmless, line, paint, table
from evalship.routing.strategies import FEWEST_IN_A_HALF, Interval, Proposal, Routing, Strategy


def route_report(routing: Routing) -> list[str]:
    title = f"{paint(line(routing.name), 'bold')}  {count(routing.total, 'case')}"
    lines = [title, "", *_table(routing.strategies), ""]
    if proposal := routing.proposal:
        lines += [held_out_line(routing, proposal), "", *_table(proposal.held_out), ""]
    headline, *rest = map(harmless, advice(routing))
    colour = "green" if routing.winner else "yellow"
    rest += [paint(harmless(text), "yellow") for text in routing.notes]
    return [*lines, paint(headline, colour), *rest, "", paint(legend(routing), "dim")]


def held_out_line(routing: Routing, proposal: Proposal) -> str:
    held = count(routing.total - proposal.fitted, "case")
    return f"A rule was fitted to {count(proposal.fitted, 'case')}. On the other {held}:"


def legend(routing: Routing) -> str:
    spent = f"{count(routing.calls, 'call')}, cost {money(routing.cost_usd)}"
    return f"{spent}. Intervals are 95%. Edge: points above a random split of the same cost."


def advice(routing: Routing) -> list[str]:
    """The conclusion in plain text, its headline first."""
    gaps = [f"{name} left {count(n, 'case')} unanswered" for name, n in routing.unanswered.items()]
    if routing.verdict == "unmeasured":
        return [f"Could not measure: {', and '.join(gaps)}.", "`evalship run --model` says why."]
    lines = _pays(routing) if routing.winner else _does_not_pay(routing)
    if routing.total < 2 * FEWEST_IN_A_HALF:
        lines += ["There are too few cases to fit a new rule to some and test it on others."]
    elif not routing.proposal:
        lines += ["No new rule did measurably better on cases that it was not fitted to."]
    if not routing.guards:
        lines += ["The suite has no guards, so a wrong answer never escalates. Try adding one."]
    return lines + [f"{gap}, counted as failed." for gap in gaps]


def _pays(routing: Routing) -> list[str]:
    strategies = routing.proposal.held_out if routing.proposal else routing.strategies
    by_kind = {strategy.kind: strategy for strategy in strategies}
    winner, large = by_kind[routing.winner or "best"], by_kind["large"]
    what = "escalation" if winner.kind == "escalation" else winner.name
    spend = f"{percent(winner.large_share, 0)} of requests going to {routing.large}"
    if winner.cost_usd is not None and large.cost_usd:
        spend += f", at {percent(winner.cost_usd / large.cost_usd, 0)} of its cost"
    if winner.gap_recovered is not None and winner.gap_recovered <= 1:
        gain = f"That recovers {percent(winner.gap_recovered, 0)} of the gap between the models"
    else:
        gain = "That scores more than either model alone"
    lines = [
        f"Routing pays: {'keep' if winner.current else 'use'} {what}.",
        f"{gain}, with {spend}.",
    ]
    if routing.proposal:
        return [*lines, "Put this in place of `model` and `routes`:", *_as_yaml(routing.proposal)]
    if not winner.current:
        lines += [f"Write `model: {_flow(routing.ladder)}`, with no `routes`."]
    return lines


def _does_not_pay(routing: Routing) -> list[str]:
    low, high = routing.gap_interval
    small, large = routing.small, routing.large
    if low > 0:
        return [
            "Routing does not pay: nothing here measurably beats a random split of the same cost.",
            f"Pick one model. {large} scores {points(routing.gap)} more than {small} "
            f"({_range(routing.gap_interval)}).",
        ]
    if high < 0:
        return [f"Routing does not pay: {small} scores more than {large}.", f"Use {small} alone."]
    doubt = f"These cases cannot rule out a lead of {points(high)}."
    return [
        f"Routing does not pay on these cases: {large} is not measurably better than {small}.",
        f"Use {small} alone. {doubt}" if routing.gap <= 0 else f"{doubt} Add more before you pick.",
    ]


def _table(strategies: list[Strategy]) -> list[str]:
    return table(strategy_rows(strategies), "<><>><>>>")


def strategy_rows(strategies: list[Strategy]) -> list[list[str]]:
    """A heading, then a row for each. An interval follows its figure in a column of its own."""
    rows = [["", "score", "", "to large", "cost of 1,000", "", "p50", "p95", "edge", ""]]
    for one in strategies:
        cost, bounds = one.cost_usd, one.cost_interval
        routes = one.kind not in ("small", "large")
        rows.append(
            [
                f"{line(one.name, 40)} (now)" if one.current else line(one.name, 40),
                percent(one.score, 1),
                interval(one.score_interval),
                percent(one.large_share, 0),
                money(None if cost is None else cost * 1000),
                f"±{money((bounds[1] - cost) * 1000)}" if cost and bounds and _wide(bounds) else "",
                duration(one.latency_p50),
                duration(one.latency_p95),
                _signed(one.edge) if routes else "",
                _range(one.edge_interval) if routes else "",
            ]
        )
    return rows


def _wide(bounds: Interval) -> bool:
    return bounds[0] < bounds[1] * 0.999


def _signed(share: float) -> str:
    return f"{share * 100:+z.1f}"


def _range(bounds: Interval) -> str:
    return f"{_signed(bounds[0])} to {_signed(bounds[1])}"


def _as_yaml(proposal: Proposal) -> list[str]:
    route = proposal.route
    return [
        f"  model: {_flow(proposal.model)}",
        "  routes:",
        f"    - name: {route.name}",
        f"      when: {_flow(to_builtins(route.when))}",
        f"      use: {_flow(route.use)}",
    ]


def _flow(value: object) -> str:
    import yaml

    text = yaml.safe_dump([value], default_flow_style=True, allow_unicode=True, width=10**6)
    return text.strip()[1:-1]
