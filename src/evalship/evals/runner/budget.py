"""`--max-cost`: starting only the cases that the money left can pay for."""

import asyncio

from evalship.core.errors import CannotMeasure
from evalship.core.reply import total_cost
from evalship.evals.result import CaseResult


class BudgetSpent(CannotMeasure):
    """No further case can be paid for."""


class Budget:
    """Each case under way is expected to cost as much as the dearest so far.

    Until one has been answered there is only the caller's `guess`, so they run one at a time.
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
