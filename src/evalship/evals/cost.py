"""What a run may cost: the estimate of `--dry-run`, and the limit of `--max-cost`."""

import asyncio
from typing import TYPE_CHECKING

from msgspec import Struct

from evalship.core.errors import CannotMeasure
from evalship.core.jsontext import as_text
from evalship.core.messages import estimate_tokens
from evalship.core.reply import Usage, total_cost
from evalship.evals.result import CaseResult
from evalship.evals.targets.target import case_request

if TYPE_CHECKING:
    from evalship.evals.runner import Runner


REPLY_TOKENS = 256  # Assumed where neither `expect` nor `max_tokens` suggests a length.
_JUDGE_TOKENS = Usage(input_tokens=250, output_tokens=100)  # Its instructions, and its reasons.


class Estimate(Struct):
    name: str
    total: int  # Cases and their repeats.
    calls: int  # To the first model or the target, and to judges if every free check passes.
    judge_calls: int
    input_tokens: int
    output_tokens: int
    cost_usd: float | None
    missing: list[str]  # Keys that the real run needs.


def estimate(runner: "Runner", repeats: int = 1) -> Estimate:
    suite, pipeline = runner.suite, runner.case_runner.pipeline
    judges = list(runner.judges.models) if runner.judges else []
    cost: float | None = 0.0 if pipeline or suite.recorded else None
    tokens_in = tokens_out = 0
    for case in runner.cases:
        reply = REPLY_TOKENS if case.expect is None else len(as_text(case.expect)) // 4 + 2
        calls = []
        if pipeline:
            request = case_request(suite, case, attach=False)
            reply = min(reply, suite.max_tokens or reply)
            model = pipeline.router.choose(request).models[0]
            calls.append((model, Usage(estimate_tokens(request.body), reply)))
        shown = len(as_text([case.input, case.context, case.expect])) // 4 + reply if judges else 0
        judging = Usage(_JUDGE_TOKENS.input_tokens + shown, _JUDGE_TOKENS.output_tokens)
        for model, usage in calls + [(judge, judging) for judge in judges]:
            tokens_in += usage.input_tokens
            tokens_out += usage.output_tokens
            cost = total_cost((cost, model.cost(usage)))
    missing = [model.missing for model in runner.models() if model.missing]
    try:
        runner.case_runner.target.require_keys()
    except CannotMeasure as error:
        missing.append(str(error))
    total = len(runner.cases) * repeats
    return Estimate(
        name=suite.name,
        total=total,
        calls=total * len(judges) + (0 if suite.recorded else total),
        judge_calls=total * len(judges),
        input_tokens=tokens_in * repeats,
        output_tokens=tokens_out * repeats,
        cost_usd=None if cost is None else cost * repeats,
        missing=list(dict.fromkeys(missing)),
    )


class BudgetSpent(CannotMeasure):
    """No further case can be paid for."""


class Budget:
    """Admits a case only if the money left covers the cases under way.

    Each is expected to cost as much as the most expensive so far. Until one has been answered there
    is only an estimate, so they run one at a time.
    """

    def __init__(self, limit: float) -> None:
        self.limit = limit
        self.spent = 0.0
        self._dearest: float | None = None
        self._running = 0
        self._unpriced = ""  # Why the limit cannot be kept, if it cannot.
        self._changed = asyncio.Event()

    async def admit(self, guess: float) -> None:
        while True:
            if self._unpriced:
                raise BudgetSpent(self._unpriced)
            known = self._dearest is not None
            needed = self.spent + (self._running + 1) * self._expected(guess)
            if needed <= self.limit and (known or not self._running):
                self._running += 1
                return
            if not self._running:
                raise BudgetSpent(f"Stopped by --max-cost {self.limit:g}. Raise it to go on.")
            self._changed.clear()
            await self._changed.wait()

    def settle(self, result: CaseResult | None, guess: float) -> None:
        """Count a case that was admitted. None if it never finished."""
        self._running -= 1
        self._changed.set()
        if result is None or not (result.calls or result.judge_calls):
            return
        cost = total_cost((result.cost_usd if result.calls else 0.0, result.judge_cost_usd))
        if cost is None:
            if result.partial_cost_usd is not None:
                self._unpriced = (
                    "--max-cost cannot be kept, because only a part of the target's cost is known. "
                    "Use --limit to bound the run."
                )
            elif result.answered and self._dearest is None and not guess:
                self._unpriced = unpriced(result.model or "the judge")
            # Calls that timed out or broke off may have been billed in full.
            cost = self._expected(guess) * max(result.calls, 1)
        elif result.answered:  # An error is free, which says nothing of what an answer costs.
            self._dearest = max(self._dearest or 0, cost)
        self.spent += cost

    def _expected(self, guess: float) -> float:
        return guess if self._dearest is None else self._dearest


def unpriced(model: str) -> str:
    return (
        f"--max-cost cannot be kept, because the cost of {model} is unknown. "
        'Give it one under "models", as in price: {input: 0.10, output: 0.50}.'
    )
