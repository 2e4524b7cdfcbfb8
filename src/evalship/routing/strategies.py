"""Asking each model every case once, and scoring each way of choosing between them."""

from collections.abc import Iterator, Sequence
from math import ceil, floor, fsum, sqrt
from statistics import fmean, stdev
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from evalship.core.errors import CannotMeasure, UsageError
from evalship.core.intervals import Z95, wilson
from evalship.core.outcomes import OUTCOMES
from evalship.core.reply import total_cost
from evalship.core.request import Request, listed
from evalship.core.settings import ModelSettings, Route, SemanticSettings
from evalship.evals import CaseResult, Options, Runner
from evalship.evals.targets.target import case_request
from evalship.suite import ModelName, Suite

FEWEST_IN_A_HALF = 10  # Cases to fit a rule to, and cases to test it on.

Interval = tuple[float, float]

# "other" is a model between the small and the large one, and "best" is hindsight.
Kind = Literal["small", "large", "other", "rules", "escalation", "proposed", "best"]


# A ladder moves on from these whatever the guards say.
_NO_REPLY = frozenset(OUTCOMES[: OUTCOMES.index("truncated") + 1])


class Strategy(Struct, kw_only=True):
    """One way of choosing a model, and how it did."""

    kind: Kind
    name: str
    current: bool = False  # It is what the suite does now.
    total: int
    passed: int
    score: float
    score_interval: Interval
    large_share: float  # Of the requests, those that call the large model.
    cost_usd: float | None  # For one request, on average. Judges are left out.
    cost_interval: Interval | None
    latency_p50: float
    latency_interval: Interval  # Of the median.
    latency_p95: float
    gap_recovered: float | None  # 0 at the small model's score, and 1 at the large one's.
    # Its score, less that of sending requests to the large model at random for the same money.
    edge: float
    edge_interval: Interval


class Proposal(Struct):
    """A rule that won on cases that it was not fitted to."""

    route: Route
    model: list[str]  # For the requests that it does not match.
    fitted: int  # Cases.
    held_out: list[Strategy]  # Every strategy on the other cases alone, the proposed one included.


class Routing(Struct, kw_only=True):
    name: str
    total: int
    small: str
    large: str
    ladder: list[str]  # What escalation climbs.
    verdict: Literal["pays", "does_not_pay", "unmeasured"]
    winner: Kind | None = None
    gap: float  # The large model's score, less the small one's.
    gap_interval: Interval
    strategies: list[Strategy]
    proposal: Proposal | None = None
    guards: list[str]  # The checks that make a request escalate.
    unanswered: dict[str, int]  # For each model that left any. They count as failures.
    calls: int  # What the study itself took, judges included.
    cost_usd: float | None
    notes: list[str] = []  # Whether the judges that the scores rest on are audited.


class Try(Struct, frozen=True, gc=False):
    """What a model, or a ladder of them, did with one case."""

    passed: bool
    cost_usd: float | None
    latency: float
    moves_on: bool = False  # A ladder would ask its next model.
    large: bool = False  # The large model was called.


def climb(rungs: Sequence[Try]) -> Try:
    """What a ladder does: it stands on the first reply that passes the guards, and pays for all."""
    asked = next((at for at, rung in enumerate(rungs, 1) if not rung.moves_on), len(rungs))
    rungs = rungs[:asked]
    return Try(
        rungs[-1].passed,
        total_cost(rung.cost_usd for rung in rungs),
        sum(rung.latency for rung in rungs),
        large=any(rung.large for rung in rungs),
    )


def hindsight(cheapest_first: Sequence[Try]) -> Try:
    return next((one for one in cheapest_first if one.passed), cheapest_first[0])


class Yardstick:
    """Chance. Sending a random share of requests to the large model buys that share of its lead,
    so a strategy is worth having only if it scores more than that for the same money."""

    def __init__(self, small: Sequence[Try], large: Sequence[Try]) -> None:
        self._small = small
        self._costs = mean_cost(small), mean_cost(large)
        self.leads = [big.passed - little.passed for little, big in zip(small, large, strict=True)]

    def edges(self, tries: Sequence[Try]) -> list[float]:
        """For each case, what the strategy scored beyond chance."""
        (least, most), cost = self._costs, mean_cost(tries)
        if least is None or most is None or cost is None or most <= least:
            share = fmean(one.large for one in tries)  # With no prices, calls stand for money.
        else:
            share = min(max((cost - least) / (most - least), 0), 1)
        if sum(self.leads) < 0:  # Nobody would pay for a share of a worse model.
            share = 0
        return [
            one.passed - small.passed - share * lead
            for one, small, lead in zip(tries, self._small, self.leads, strict=True)
        ]

    def measure(self, kind: Kind, name: str, tries: Sequence[Try]) -> Strategy:
        total, passed = len(tries), sum(one.passed for one in tries)
        gain, lead = passed - sum(one.passed for one in self._small), sum(self.leads)
        latencies, edges = sorted(one.latency for one in tries), self.edges(tries)
        ranks = Z95 * sqrt(total) / 2  # How far from the middle the true median may lie.
        low, high = max(floor(total / 2 - ranks) - 1, 0), min(ceil(total / 2 + ranks), total - 1)
        return Strategy(
            kind=kind,
            name=name,
            total=total,
            passed=passed,
            score=passed / total,
            score_interval=wilson(passed, total),
            large_share=fmean(one.large for one in tries),
            cost_usd=mean_cost(tries),
            cost_interval=_cost_interval(tries),
            latency_p50=latencies[total // 2],
            latency_interval=(latencies[low], latencies[high]),
            latency_p95=latencies[total * 95 // 100],
            gap_recovered=gain / lead if lead > 0 else None,
            edge=fmean(edges),
            edge_interval=difference_interval(edges),
        )


def difference_interval(differences: Sequence[float]) -> Interval:
    """For the mean of case-by-case differences in score.

    Half a case that went each way, and one that went neither, are added first (Agresti and Min),
    or a few cases that happen to agree would look like certainty.
    """
    total = len(differences) + 2
    mean = fsum(differences) / total
    variance = (fsum(difference**2 for difference in differences) + 1) / total - mean**2
    spread = Z95 * sqrt(variance / total)
    return mean - spread, mean + spread


def mean_cost(tries: Sequence[Try]) -> float | None:
    total = total_cost(one.cost_usd for one in tries)
    return None if total is None else total / len(tries)


def _cost_interval(tries: Sequence[Try]) -> Interval | None:
    mean = mean_cost(tries)
    if mean is None or len(tries) < 2:
        return None
    spread = Z95 * stdev(one.cost_usd or 0.0 for one in tries) / sqrt(len(tries))
    return max(mean - spread, 0.0), mean + spread


class Survey:
    """Making one validates the suite and calls nothing. `models` stand in for the suite's own."""

    def __init__(self, suite: Suite, models: Sequence[str], options: Options) -> None:
        if suite.settings.target:
            raise UsageError(
                'this suite calls a target, which picks its own model. Give "route" a suite with '
                'a "prompt" and two models, and no "target".',
                suite.where("target"),
            )
        self.suite = suite
        self.models = _contenders(suite, models)
        if len(self.models) < 2:
            raise UsageError(
                'routing needs two models. Write a ladder, as in "model: [small, large]", '
                "or give --model twice.",
                suite.where("model"),
            )
        # A cached reply has no cost and no latency to compare.
        options = replace(options, fresh=True)
        self.runners = [Runner(suite.with_model([m]), options) for m in self.models.values()]
        self.guards = [check.name for check in suite.checks if check.is_guard and check.enforce]
        self.tries: dict[str, list[Try]] = {}
        self.unanswered: dict[str, int] = {}
        self.calls = 0
        self.cost_usd: float | None = 0.0

    async def run(self) -> None:
        for runner in self.runners:
            runner.prepare()
        cases = list(self.runners[0].cases)
        for name, runner in zip(self.models, self.runners, strict=True):
            result = await runner.run(cases)
            if not result.complete:
                raise CannotMeasure(result.notes[-1])
            if result.unanswered == result.total:
                first = next(iter(result.cases))
                raise CannotMeasure(f"{name} answered no case ({first.outcome}): {first.reason}")
            self.tries[name] = [self._try(case) for case in result.cases]
            self.calls += result.calls
            self.cost_usd = total_cost((self.cost_usd, result.cost_usd))
            if result.unanswered:
                self.unanswered[name] = result.unanswered

    def requests(self) -> Iterator[Request]:
        return (case_request(self.suite, case) for case in self.runners[0].cases)

    def names(self, ladder: ModelName | Sequence[ModelName] | None) -> list[str]:
        """A ladder of the suite by the names used here, or nothing if any rung was left out."""
        rungs = [self.suite.model_settings(model) for model in listed(ladder)]
        names = [name for rung in rungs for name, model in self.models.items() if model == rung]
        return names if len(names) == len(rungs) else []

    def _try(self, case: CaseResult) -> Try:
        blocked = any(not check.passed and check.name in self.guards for check in case.checks)
        return Try(case.passed, case.cost_usd, case.latency, blocked or case.outcome in _NO_REPLY)


def _contenders(suite: Suite, given: Sequence[str]) -> dict[str, ModelSettings]:
    """The models to compare, each once, by the name that the suite would use for it."""
    settings = suite.settings
    own = [*listed(settings.model), *(n for route in settings.routes for n in listed(route.use))]
    found = _distinct(suite, given if len(given) > 1 else [*own, *given])
    if len(found) > 1:
        return found
    helpers = {judge.model for judge in settings.judges}
    if isinstance(settings.cache.semantic, SemanticSettings):
        helpers.add(settings.cache.semantic.verifier or "")
    return _distinct(suite, [*(name for name in settings.models if name not in helpers), *own])


def _distinct(suite: Suite, models: Sequence[ModelName]) -> dict[str, ModelSettings]:
    found: dict[str, ModelSettings] = {}
    for model in models:
        settings = suite.model_settings(model)
        if settings not in found.values():
            name = model if isinstance(model, str) else model.id
            found[f"{name}#{len(found) + 1}" if name in found else name] = settings
    return found
