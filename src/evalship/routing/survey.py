"""Asks each model every case once. All the strategies are then worked out from these replies."""

from collections.abc import Iterator, Sequence

from msgspec import Struct
from msgspec.structs import replace

from evalship.core.errors import CannotMeasure, UsageError
from evalship.core.outcomes import OUTCOMES
from evalship.core.reply import total_cost
from evalship.core.request import Request, listed
from evalship.core.settings import ModelSettings, SemanticSettings
from evalship.evals import CaseResult, Options, Runner, check_names
from evalship.evals.judges.agreement import trust
from evalship.evals.targets.target import case_request
from evalship.reports.judges import audit_lines
from evalship.suite import ModelName, Suite

# After these outcomes a ladder asks its next model, even if the suite has no guards.
_NO_REPLY = frozenset(OUTCOMES[: OUTCOMES.index("truncated") + 1])


class CaseTrial(Struct, frozen=True, gc=False):
    """What a model, or a ladder of them, did with one case."""

    passed: bool
    cost_usd: float | None
    latency: float
    escalates: bool = False  # A ladder would ask its next model.
    large: bool = False  # The large model was called.


class Survey:
    """The models to compare and, after `await survey.run()`, what each did with each case.

    Creating one checks the suite and calls no model. Two or more `models` replace the suite's
    own, and a single one is added to them.
    """

    def __init__(self, suite: Suite, models: Sequence[str], options: Options) -> None:
        if suite.settings.target:
            raise UsageError(
                'this suite calls a target, which picks its own model. Give "route" a suite with '
                'a "prompt" and two models, and no "target".',
                suite.where("target"),
            )
        self.suite = suite
        self.models = _models_to_compare(suite, models)
        if len(self.models) < 2:
            raise UsageError(
                'routing needs two models. Write a ladder, as in "model: [small, large]", '
                "or give --model twice.",
                suite.where("model"),
            )
        # A cached reply has no cost and no latency to compare.
        options = replace(options, fresh=True)
        self.runners = [Runner(suite.with_model([m]), options) for m in self.models.values()]
        check_names(options.only, [self.runners[0].cases])
        self.guards = [check.name for check in suite.checks if check.is_guard and check.enforce]
        self.trials: dict[str, list[CaseTrial]] = {}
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
            self.trials[name] = [self._trial(case) for case in result.cases]
            self.calls += result.calls
            self.cost_usd = total_cost((self.cost_usd, result.cost_usd))
            if result.unanswered:
                self.unanswered[name] = result.unanswered

    def requests(self) -> Iterator[Request]:
        return (case_request(self.suite, case) for case in self.runners[0].cases)

    def names(self, ladder: ModelName | Sequence[ModelName] | None) -> list[str]:
        """The survey's names for a ladder's models. Empty if any of them is not being compared."""
        rungs = [self.suite.model_settings(model) for model in listed(ladder)]
        names = [name for rung in rungs for name, model in self.models.items() if model == rung]
        return names if len(names) == len(rungs) else []

    def audit_notes(self) -> list[str]:
        """For each judge that the scores depend on, whether it has been audited."""
        judges = self.runners[0].judges
        return audit_lines(trust(judges), str(self.suite.path)) if judges else []

    def _trial(self, case: CaseResult) -> CaseTrial:
        blocked = any(not check.passed and check.name in self.guards for check in case.checks)
        return CaseTrial(
            case.passed, case.cost_usd, case.latency, blocked or case.outcome in _NO_REPLY
        )


def _models_to_compare(suite: Suite, given: Sequence[str]) -> dict[str, ModelSettings]:
    """The models to compare, each once, by the name that the suite would use for it."""
    settings = suite.settings
    own = [*listed(settings.model), *(n for route in settings.routes for n in listed(route.use))]
    found = _distinct(suite, given if len(given) > 1 else [*own, *given])
    if len(found) > 1:
        return found
    # Fall back on the suite's aliases, without those that only judge, verify or play a user.
    helpers = {judge.model for judge in settings.judges}
    if suite.user:
        helpers.add(suite.user.user)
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
