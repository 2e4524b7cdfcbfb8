"""Compares the routing strategies on a survey's replies, and decides whether any of them pays."""

from collections.abc import Sequence
from statistics import fmean, median_high
from typing import Literal, TypeVar

from msgspec import Struct
from msgspec.structs import replace

from evalship.core.intervals import Interval
from evalship.core.settings import Route
from evalship.pipeline import matcher
from evalship.routing.rules import features_of, fit
from evalship.routing.strategies import (
    RandomSplit,
    Strategy,
    StrategyKind,
    difference_interval,
    escalate,
    mean_cost,
    oracle,
)
from evalship.routing.survey import CaseTrial, Survey

T = TypeVar("T")

MIN_CASES_PER_HALF = 10  # A rule is fitted to one half of the cases, and tested on the other.
_MAX_UNANSWERED = 0.05  # Above this share, an outage could be mistaken for a weak model.
_ROUTERS = ("rules", "escalation")


class Proposal(Struct):
    """A rule that won on cases that it was not fitted to."""

    route: Route
    model: list[str]  # The ladder for requests that the route does not match.
    fitted: int  # How many cases it was fitted to.
    held_out: list[Strategy]  # Every strategy on the other cases alone, the proposed one included.


class Routing(Struct, kw_only=True):
    """What `evalship route` found. This is also its JSON report."""

    name: str
    total: int
    small: str
    large: str
    ladder: list[str]  # The models that escalation asks, in order.
    verdict: Literal["pays", "does_not_pay", "unmeasured"]
    winner: StrategyKind | None = None
    gap: float  # The large model's score minus the small one's.
    gap_interval: Interval
    strategies: list[Strategy]
    proposal: Proposal | None = None
    guards: list[str]  # The checks that make a request escalate.
    unanswered: dict[str, int]  # By model. These cases count as failures.
    calls: int  # The calls and cost of the study itself, judges included.
    cost_usd: float | None
    notes: list[str] = []  # For each of the suite's judges, whether it has been audited.


class _Candidate(Struct):
    """A strategy that has not been scored yet, with what it would do with each case."""

    kind: StrategyKind
    name: str
    trials: list[CaseTrial]
    current: bool = False


class Study:
    """`Study(survey).conclude()` works out every strategy, with no further call to a model."""

    def __init__(self, survey: Survey) -> None:
        self._survey = survey
        self._ranked = _cheapest_first(survey.trials)
        self._small, self._large = self._ranked[0], self._ranked[-1]
        self._trials = dict(survey.trials)
        self._trials[self._large] = [replace(one, large=True) for one in self._trials[self._large]]
        self._cases = range(len(self._trials[self._small]))
        # Use the suite's own ladder, unless it starts with the large model: that is a fallback.
        own = survey.names(survey.suite.settings.model)
        self._ladder = own if len(own) > 1 and own[0] != self._large else self._ranked
        self._candidates = self._list_candidates()

    def conclude(self) -> Routing:
        survey, leads = self._survey, self._random_split(self._cases).leads
        routing = Routing(
            name=survey.suite.name,
            total=len(self._cases),
            small=self._small,
            large=self._large,
            ladder=self._ladder,
            verdict="unmeasured",
            gap=fmean(leads),
            gap_interval=difference_interval(leads),
            strategies=self._measure(self._candidates, self._cases),
            guards=survey.guards,
            unanswered=survey.unanswered,
            calls=survey.calls,
            cost_usd=survey.cost_usd,
            notes=survey.audit_notes(),
        )
        if max(survey.unanswered.values(), default=0) > _MAX_UNANSWERED * routing.total:
            return routing
        winners = [s for s in routing.strategies if s.kind in _ROUTERS and s.edge_interval[0] > 0]
        routing.proposal = self._propose()
        if routing.proposal:
            routing.winner = "proposed"
        elif winners:
            routing.winner = max(winners, key=lambda strategy: strategy.edge).kind
        routing.verdict = "pays" if routing.winner else "does_not_pay"
        return routing

    def _list_candidates(self) -> list[_Candidate]:
        survey, settings = self._survey, self._survey.suite.settings
        default = survey.names(settings.model)
        current = [] if settings.routes else default
        kinds: dict[str, StrategyKind] = {self._small: "small", self._large: "large"}
        candidates = [
            _Candidate(
                kinds.get(name, "other"), f"always {name}", self._trials[name], current == [name]
            )
            for name in self._ranked
        ]
        rules = [(matcher(route.when), survey.names(route.use)) for route in settings.routes]
        if rules and default and all(ladder for _, ladder in rules):
            trials = [
                self._escalate(next((use for holds, use in rules if holds(request)), default), at)
                for at, request in enumerate(survey.requests())
            ]
            candidates.append(_Candidate("rules", "the suite's routes", trials, current=True))
        trials = [self._escalate(self._ladder, at) for at in self._cases]
        candidates.append(
            _Candidate("escalation", " → ".join(self._ladder), trials, current == self._ladder)
        )
        best = [oracle([self._trials[name][at] for name in self._ranked]) for at in self._cases]
        return [*candidates, _Candidate("best", "best possible choice", best)]

    def _propose(self) -> Proposal | None:
        """Fit one rule to half of the cases, and keep it only if it wins on the other half."""
        survey, suite = self._survey, self._survey.suite
        # A rule may read only variables that production has. Other columns may hold the answer.
        routed = (route.when.vars for route in suite.settings.routes)
        variables = suite.prompt.names.union(*routed)
        features = [features_of(request, variables) for request in survey.requests()]
        middle = median_high(case.split_key for case in features)
        fitting = [at for at in self._cases if features[at].split_key < middle]
        held_out = [at for at in self._cases if features[at].split_key >= middle]
        if min(len(fitting), len(held_out)) < MIN_CASES_PER_HALF:
            return None

        large, baseline, fits = self._trials[self._large], self._random_split(fitting), []
        for ladder in ([self._small], self._ladder):
            below = [self._escalate(ladder, at) for at in self._cases]
            gains = [large[at].passed - below[at].passed for at in fitting]
            if found := fit(_pick(features, fitting), gains):
                trials = [(large if n in found[1] else below)[at] for n, at in enumerate(fitting)]
                fits.append((fmean(baseline.edges(trials)), found[0], ladder, below))
        if not fits:
            return None
        _, when, ladder, below = max(fits, key=lambda found: found[0])

        matched = map(matcher(when), survey.requests())  # The same matcher that production uses.
        trials = [(large if holds else below)[at] for at, holds in enumerate(matched)]
        if not self._wins(trials, held_out):
            return None
        *others, best = self._candidates
        candidates = [*others, _Candidate("proposed", "the proposed rule", trials), best]
        route = Route("hard", when, self._large)
        return Proposal(route, ladder, len(fitting), self._measure(candidates, held_out))

    def _wins(self, trials: list[CaseTrial], cases: Sequence[int]) -> bool:
        """Whether a strategy measurably beats a random split, the suite's routes and escalation."""
        baseline = self._random_split(cases)
        edges = baseline.edges(_pick(trials, cases))
        routers = [one for one in self._candidates if one.kind in _ROUTERS]
        rivals = [baseline.edges(_pick(one.trials, cases)) for one in routers]
        return all(
            difference_interval([a - b for a, b in zip(edges, rival, strict=True)])[0] > 0
            for rival in ([0.0] * len(cases), *rivals)
        )

    def _escalate(self, ladder: list[str], at: int) -> CaseTrial:
        return escalate([self._trials[name][at] for name in ladder])

    def _random_split(self, cases: Sequence[int]) -> RandomSplit:
        return RandomSplit(
            *(_pick(self._trials[name], cases) for name in (self._small, self._large))
        )

    def _measure(self, candidates: list[_Candidate], cases: Sequence[int]) -> list[Strategy]:
        measure = self._random_split(cases).measure
        return [
            replace(measure(one.kind, one.name, _pick(one.trials, cases)), current=one.current)
            for one in candidates
        ]


def _cheapest_first(trials: dict[str, list[CaseTrial]]) -> list[str]:
    """Rank models by cost. With no prices, go by the names "small" and "large", then by order."""
    ranked = sorted(trials, key=lambda name: {"small": -1, "large": 1}.get(name, 0))
    priced = [row for row in zip(*trials.values(), strict=True) if mean_cost(row) is not None]
    spent = dict(zip(trials, map(mean_cost, zip(*priced, strict=True)), strict=False))
    return sorted(ranked, key=lambda name: spent.get(name) or 0)


def _pick(items: Sequence[T], cases: Sequence[int]) -> list[T]:
    return [items[at] for at in cases]
