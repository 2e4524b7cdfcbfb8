"""From what each model did with each case to advice: which strategy pays, if any does."""

from collections.abc import Sequence
from statistics import fmean, median_high
from typing import TypeVar

from msgspec import Struct
from msgspec.structs import replace

from evalship.core.settings import Route
from evalship.pipeline import matcher
from evalship.routing.rules import fit, traits_of
from evalship.routing.strategies import (
    FEWEST_IN_A_HALF,
    Kind,
    Proposal,
    Routing,
    Strategy,
    Survey,
    Try,
    Yardstick,
    climb,
    difference_interval,
    hindsight,
    mean_cost,
)

T = TypeVar("T")

_MOST_UNANSWERED = 0.05  # Beyond this share, an outage would pass for a weak model.
_ROUTERS = ("rules", "escalation")


class _Way(Struct):
    kind: Kind
    name: str
    tries: list[Try]
    current: bool = False


class Study:
    def __init__(self, survey: Survey) -> None:
        self._survey = survey
        self._ranked = _cheapest_first(survey.tries)
        self._small, self._large = self._ranked[0], self._ranked[-1]
        self._tries = dict(survey.tries)
        self._tries[self._large] = [replace(one, large=True) for one in self._tries[self._large]]
        self._cases = range(len(self._tries[self._small]))
        # The suite's own ladder, unless it only falls back from a dear model to a cheap one.
        own = survey.names(survey.suite.settings.model)
        self._ladder = own if len(own) > 1 and own[0] != self._large else self._ranked
        self._ways = self._list_ways()

    def conclude(self) -> Routing:
        survey, leads = self._survey, self._yardstick(self._cases).leads
        routing = Routing(
            name=survey.suite.name,
            total=len(self._cases),
            small=self._small,
            large=self._large,
            ladder=self._ladder,
            verdict="unmeasured",
            gap=fmean(leads),
            gap_interval=difference_interval(leads),
            strategies=self._measure(self._ways, self._cases),
            guards=survey.guards,
            unanswered=survey.unanswered,
            calls=survey.calls,
            cost_usd=survey.cost_usd,
        )
        if max(survey.unanswered.values(), default=0) > _MOST_UNANSWERED * routing.total:
            return routing
        winners = [s for s in routing.strategies if s.kind in _ROUTERS and s.edge_interval[0] > 0]
        routing.proposal = self._propose()
        if routing.proposal:
            routing.winner = "proposed"
        elif winners:
            routing.winner = max(winners, key=lambda strategy: strategy.edge).kind
        routing.verdict = "pays" if routing.winner else "does_not_pay"
        return routing

    def _list_ways(self) -> list[_Way]:
        survey, settings = self._survey, self._survey.suite.settings
        default = survey.names(settings.model)
        plain = [] if settings.routes else default
        kinds: dict[str, Kind] = {self._small: "small", self._large: "large"}
        ways = [
            _Way(kinds.get(name, "other"), f"always {name}", self._tries[name], plain == [name])
            for name in self._ranked
        ]
        rules = [(matcher(route.when), survey.names(route.use)) for route in settings.routes]
        if rules and default and all(ladder for _, ladder in rules):
            tries = [
                self._climb(next((use for holds, use in rules if holds(request)), default), at)
                for at, request in enumerate(survey.requests())
            ]
            ways.append(_Way("rules", "the suite's routes", tries, current=True))
        tries = [self._climb(self._ladder, at) for at in self._cases]
        ways.append(_Way("escalation", " → ".join(self._ladder), tries, plain == self._ladder))
        best = [hindsight([self._tries[name][at] for name in self._ranked]) for at in self._cases]
        return [*ways, _Way("best", "best possible choice", best)]

    def _propose(self) -> Proposal | None:
        """Fit one rule to half of the cases, and keep it only if it wins on the other half."""
        survey, suite = self._survey, self._survey.suite
        # Other columns may hold what production never knows, even the answer.
        routed = (route.when.vars for route in suite.settings.routes)
        variables = suite.prompt.names.union(*routed)
        traits = [traits_of(request, variables) for request in survey.requests()]
        middle = median_high(case.lot for case in traits)
        fitting = [at for at in self._cases if traits[at].lot < middle]
        held_out = [at for at in self._cases if traits[at].lot >= middle]
        if min(len(fitting), len(held_out)) < FEWEST_IN_A_HALF:
            return None

        large, yardstick, fits = self._tries[self._large], self._yardstick(fitting), []
        for ladder in ([self._small], self._ladder):
            below = [self._climb(ladder, at) for at in self._cases]
            gains = [large[at].passed - below[at].passed for at in fitting]
            if found := fit(_among(traits, fitting), gains):
                tries = [(large if n in found[1] else below)[at] for n, at in enumerate(fitting)]
                fits.append((fmean(yardstick.edges(tries)), found[0], ladder, below))
        if not fits:
            return None
        _, when, ladder, below = max(fits, key=lambda found: found[0])

        matched = map(matcher(when), survey.requests())  # As production would apply it.
        tries = [(large if holds else below)[at] for at, holds in enumerate(matched)]
        if not self._wins(tries, held_out):
            return None
        ways = [*self._ways[:-1], _Way("proposed", "the proposed rule", tries), self._ways[-1]]
        route = Route("hard", when, self._large)
        return Proposal(route, ladder, len(fitting), self._measure(ways, held_out))

    def _wins(self, tries: list[Try], cases: Sequence[int]) -> bool:
        """Whether a strategy beats chance, and all that the suite could do without it."""
        yardstick = self._yardstick(cases)
        edges = yardstick.edges(_among(tries, cases))
        rivals = [yardstick.edges(_among(w.tries, cases)) for w in self._ways if w.kind in _ROUTERS]
        return all(
            difference_interval([a - b for a, b in zip(edges, rival, strict=True)])[0] > 0
            for rival in ([0.0] * len(cases), *rivals)
        )

    def _climb(self, ladder: list[str], at: int) -> Try:
        return climb([self._tries[name][at] for name in ladder])

    def _yardstick(self, cases: Sequence[int]) -> Yardstick:
        return Yardstick(*(_among(self._tries[name], cases) for name in (self._small, self._large)))

    def _measure(self, ways: list[_Way], cases: Sequence[int]) -> list[Strategy]:
        measure = self._yardstick(cases).measure
        return [
            replace(measure(way.kind, way.name, _among(way.tries, cases)), current=way.current)
            for way in ways
        ]


def _cheapest_first(tries: dict[str, list[Try]]) -> list[str]:
    """By what they cost here. With no prices, as they are named, or else as they are written."""
    ranked = sorted(tries, key=lambda name: {"small": -1, "large": 1}.get(name, 0))
    priced = [row for row in zip(*tries.values(), strict=True) if mean_cost(row) is not None]
    spent = dict(zip(tries, map(mean_cost, zip(*priced, strict=True)), strict=False))
    return sorted(ranked, key=lambda name: spent.get(name) or 0)


def _among(items: Sequence[T], cases: Sequence[int]) -> list[T]:
    return [items[at] for at in cases]
