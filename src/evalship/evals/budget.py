"""`--max-cost`: starting only the cases that the money left can pay for."""

import asyncio

from evalship.core.errors import CannotMeasure
from evalship.evals.result import CaseResult


class BudgetSpent(CannotMeasure):
    """No further case can be paid for."""


class Budget:
    """Each case under way is expected to cost as much as the dearest so far.

    The first runs alone, since until it ends there is nothing to expect.
    """

    def __init__(self, limit: float) -> None:
        self.limit = limit
        self.spent = 0.0
        self._dearest: float | None = None
        self._running = 0
        self._unpriced = ""
        self._changed = asyncio.Event()

    async def admit(self) -> None:
        while True:
            if self._unpriced:
                raise BudgetSpent(unpriced(self._unpriced))
            needed = self.spent + (self._running + 1) * (self._dearest or 0)
            if needed <= self.limit and (self._dearest is not None or not self._running):
                self._running += 1
                return
            if not self._running:
                raise BudgetSpent(f"stopped by --max-cost {self.limit:g}. Raise it to go on.")
            self._changed.clear()
            await self._changed.wait()

    def settle(self, result: CaseResult | None) -> None:
        """Count a case that was admitted. None if it never finished."""
        self._running -= 1
        self._changed.set()
        if result is None or not (result.calls or result.judge_calls):
            return
        own = result.cost_usd if result.calls else 0.0
        if own is not None and result.judge_cost_usd is not None:
            cost = own + result.judge_cost_usd
            if result.answered:  # An error is free, which says nothing of what an answer costs.
                self._dearest = max(self._dearest or 0, cost)
            self.spent += cost
        elif self._dearest is not None:
            self.spent += self._dearest
        elif result.answered and result.calls <= 1:
            self._unpriced = result.model or "the judge"


def unpriced(model: str) -> str:
    return (
        f"--max-cost cannot be kept, because the cost of {model} is unknown. "
        'Give it one under "models", as in price: {input: 0.10, output: 0.50}.'
    )
