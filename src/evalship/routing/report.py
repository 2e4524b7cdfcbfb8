"""The report of `evalship route` in a terminal. The HTML page uses its public parts."""

from msgspec import Struct, to_builtins

from evalship.core.intervals import Interval
from evalship.reports.numbers import count, duration, interval, money, percent, points
from evalship.reports.text import harmless, line, paint, table
from evalship.routing.strategies import Strategy
from evalship.routing.study import MIN_CASES_PER_HALF, Proposal, Routing


class Conclusion(Struct):
    """What to do, in plain text. The parts are shown in this order."""

    headline: str
    details: list[str]
    yaml: list[str] = []  # Lines to paste into the suite.
    caveats: list[str] = []


def route_report(routing: Routing) -> list[str]:
    title = f"{paint(line(routing.name), 'bold')}  {count(routing.total, 'case')}"
    lines = [title, "", *_table(routing.strategies), ""]
    if proposal := routing.proposal:
        lines += [held_out_line(routing, proposal), "", *_table(proposal.held_out), ""]
    advice = conclusion(routing)
    lines.append(paint(harmless(advice.headline), "green" if routing.winner else "yellow"))
    lines += map(harmless, [*advice.details, *(f"  {row}" for row in advice.yaml), *advice.caveats])
    lines += [paint(harmless(text), "yellow") for text in routing.notes]
    return [*lines, "", paint(legend(routing), "dim")]


def held_out_line(routing: Routing, proposal: Proposal) -> str:
    held = count(routing.total - proposal.fitted, "case")
    return f"A rule was fitted to {count(proposal.fitted, 'case')}. On the other {held}:"


def legend(routing: Routing) -> str:
    spent = f"{count(routing.calls, 'call')}, cost {money(routing.cost_usd)}"
    return f"{spent}. Intervals are 95%. Edge: points above a random split of the same cost."


def conclusion(routing: Routing) -> Conclusion:
    gaps = [f"{name} left {count(n, 'case')} unanswered" for name, n in routing.unanswered.items()]
    if routing.verdict == "unmeasured":
        headline = f"Could not measure: {', and '.join(gaps)}."
        return Conclusion(headline, ["`evalship run --model` says why."])
    advice = _pays(routing) if routing.winner else _does_not_pay(routing)
    caveats = advice.caveats
    if routing.total < 2 * MIN_CASES_PER_HALF:
        caveats += ["There are too few cases to fit a new rule to some and test it on others."]
    elif not routing.proposal:
        caveats += ["No new rule did measurably better on cases that it was not fitted to."]
    if not routing.guards:
        caveats += ["The suite has no guards, so a wrong answer never escalates. Try adding one."]
    caveats += [f"{gap}, counted as failed." for gap in gaps]
    return advice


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


def _pays(routing: Routing) -> Conclusion:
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
    headline = f"Routing pays: {'keep' if winner.current else 'use'} {what}."
    details = [f"{gain}, with {spend}."]
    if routing.proposal:
        details.append("Put this in place of `model` and `routes`:")
        return Conclusion(headline, details, _as_yaml(routing.proposal))
    if not winner.current:
        details.append(f"Write `model: {_flow(routing.ladder)}`, with no `routes`.")
    return Conclusion(headline, details)


def _does_not_pay(routing: Routing) -> Conclusion:
    low, high = routing.gap_interval
    small, large = routing.small, routing.large
    if low > 0:
        lead = f"{points(routing.gap)} more than {small} ({_range(routing.gap_interval)})"
        return Conclusion(
            "Routing does not pay: nothing here measurably beats a random split of the same cost.",
            [f"Pick one model. {large} scores {lead}."],
        )
    use_small = f"Use {small} alone."
    if high < 0:
        return Conclusion(f"Routing does not pay: {small} scores more than {large}.", [use_small])
    doubt = f"These cases cannot rule out a lead of {points(high)}."
    return Conclusion(
        f"Routing does not pay on these cases: {large} is not measurably better than {small}.",
        [f"{use_small} {doubt}" if routing.gap <= 0 else f"{doubt} Add more before you pick."],
    )


def _table(strategies: list[Strategy]) -> list[str]:
    return table(strategy_rows(strategies), "<><>><>>>")


def _wide(bounds: Interval) -> bool:
    return bounds[0] < bounds[1] * 0.999


def _signed(share: float) -> str:
    return f"{share * 100:+z.1f}"


def _range(bounds: Interval) -> str:
    return f"{_signed(bounds[0])} to {_signed(bounds[1])}"


def _as_yaml(proposal: Proposal) -> list[str]:
    route = proposal.route
    return [
        f"model: {_flow(proposal.model)}",
        "routes:",
        f"  - name: {route.name}",
        f"    when: {_flow(to_builtins(route.when))}",
        f"    use: {_flow(route.use)}",
    ]


def _flow(value: object) -> str:
    """A value as YAML on one line."""
    import yaml

    text = yaml.safe_dump([value], default_flow_style=True, allow_unicode=True, width=10**6)
    return text.strip()[1:-1]
