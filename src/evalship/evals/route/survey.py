"""Asking each of a suite's models every case, once. Every strategy is worked out from that."""

from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from evalship.core.errors import CannotMeasure, UsageError
from evalship.core.outcomes import OUTCOMES
from evalship.core.reply import total_cost
from evalship.core.request import Request, listed
from evalship.core.settings import ModelSettings, SemanticSettings
from evalship.evals.result import CaseResult
from evalship.evals.route.strategies import Try
from evalship.evals.runner import Options, Runner
from evalship.evals.targets.prompt import case_request
from evalship.suite.settings import ModelName
from evalship.suite.suite import Suite

# A ladder moves on from these whatever the guards say.
_NO_REPLY = frozenset(OUTCOMES[: OUTCOMES.index("truncated") + 1])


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
