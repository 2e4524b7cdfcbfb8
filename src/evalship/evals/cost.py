"""What a run may cost: the estimate of `--dry-run`, and the limit of `--max-cost`."""

import asyncio
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING

from msgspec import Struct

from evalship.cases import Case, Turn
from evalship.core.errors import CannotMeasure
from evalship.core.jsontext import Json, as_text
from evalship.core.messages import estimate_tokens
from evalship.core.reply import Usage, total_cost
from evalship.core.store import StoreError
from evalship.evals import runs
from evalship.evals.conversation import at_turn
from evalship.evals.result import CaseResult
from evalship.evals.targets.target import case_request
from evalship.providers import Model
from evalship.suite import Suite

if TYPE_CHECKING:
    from evalship.evals.case_runner import CaseRunner
    from evalship.evals.runner import Runner


REPLY_TOKENS = 256  # Assumed where neither `expect` nor `max_tokens` suggests a length.
_USER_TOKENS = 30  # Of a simulated user's turn. It is taken to use all of its `max_turns`.
_JUDGE_TOKENS = Usage(input_tokens=250, output_tokens=100)  # Its instructions, and its reasons.


class Estimate(Struct):
    name: str
    total: int  # Cases and their repeats.
    calls: int  # To the target and a simulated user, and to judges if every free check passes.
    judge_calls: int
    input_tokens: int
    output_tokens: int
    cost_usd: float | None
    missing: list[str]  # Keys that the real run needs.
    from_last_run: bool = False  # A target's calls and cost cannot be foreseen in any other way.


def estimate(runner: "Runner", repeats: int = 1) -> Estimate:
    suite = runner.suite
    cost: float | None = None if runner.case_runner.runs_app else 0.0
    calls = Counter[str]()
    tokens_in = tokens_out = 0
    for case in runner.cases:
        for role, model, usage in _calls(runner.case_runner, case):
            calls[role] += 1
            if model:
                tokens_in += usage.input_tokens
                tokens_out += usage.output_tokens
                cost = total_cost((cost, model.cost(usage)))
    missing = [model.missing for model in runner.models() if model.missing]
    try:
        runner.case_runner.target.require_keys()
    except CannotMeasure as error:
        missing.append(str(error))
    found = Estimate(
        name=suite.name,
        total=len(runner.cases) * repeats,
        calls=calls.total() * repeats,
        judge_calls=calls["judge"] * repeats,
        input_tokens=tokens_in * repeats,
        output_tokens=tokens_out * repeats,
        cost_usd=None if cost is None else cost * repeats,
        missing=list(dict.fromkeys(missing)),
    )
    if runner.case_runner.runs_app:
        _use_last_run(found, suite)
    return found


def _use_last_run(found: Estimate, suite: Suite) -> None:
    with suppress(StoreError):  # A damaged run is reported by the commands that need it.
        for last, _, _ in runs.of_suite(suite.name, suite.path):
            if last.chosen != suite.chosen_ids or not last.complete or last.unanswered:
                continue
            calls = last.calls + last.cached
            if last.finished and (calls > last.judge_calls + last.user_calls or last.cost_usd):
                scale, cost = found.total / last.finished, last.uncached_cost_usd
                own = round((calls - last.judge_calls) * scale) or found.total
                found.calls, found.from_last_run = own + found.judge_calls, True
                found.cost_usd = None if cost is None else cost * scale
                found.input_tokens = found.output_tokens = 0
            return


def _calls(runner: "CaseRunner", case: Case) -> Iterator[tuple[str, Model | None, Usage]]:
    """Who makes each call of a case, to which model if that is known, and its likely size."""
    suite, pipeline, user = runner.suite, runner.pipeline, runner.user
    judges = list(runner.judges.by_name.values()) if runner.judges else []
    turns = [Turn("x" * 4 * _USER_TOKENS)] * user.max_turns if user else case.turns
    history: list[Json] = []
    said = 0  # The tokens of all the turns so far.
    asks: Sequence[Turn | None] = turns or [None]
    for turn in asks:
        asked = case
        if turn:
            if user:
                brief = estimate_tokens(user.request_body(case, ()))
                yield "user", user.model, Usage(brief + said, _USER_TOKENS)
            history.append({"role": "user", "content": turn.user})
            asked = at_turn(case, history, turn.expect)
        reply = REPLY_TOKENS if asked.expect is None else len(as_text(asked.expect)) // 4 + 2
        if pipeline:
            request = case_request(suite, asked, attach=False)
            reply = min(reply, suite.max_tokens or reply)
            model = pipeline.router.choose(request).models[0]
            yield "target", model, Usage(estimate_tokens(request.body), reply)
        elif runner.runs_app:
            yield "target", None, Usage()
        said += reply + (len(turn.user) // 4 if turn else 0)
        history.append({"role": "assistant", "content": "x" * 4 * reply})
    for judge in judges:
        shown = len(as_text([case.input, case.context, case.expect])) // 4 + said
        usage = Usage(_JUDGE_TOKENS.input_tokens + shown, _JUDGE_TOKENS.output_tokens)
        times = sum(it.expect is not None for it in (case, *turns)) if judge.needs_expect else 1
        yield from [("judge", judge.model, usage)] * times


class BudgetSpent(CannotMeasure):
    """No further case can be paid for."""


class Budget:
    """Admits a case only if the money left covers the cases under way.

    Each is expected to cost as much as the most expensive so far, for each of its script's `turns`.
    Until one has been answered there is only an estimate, so they run one at a time.
    """

    def __init__(self, limit: float) -> None:
        self.limit = limit
        self.spent = 0.0
        self._highest: float | None = None
        self._running = 0
        self._unpriced = ""  # Why the limit cannot be kept, if it cannot.
        self._changed = asyncio.Event()

    async def admit(self, guess: float, turns: int = 1) -> None:
        while True:
            if self._unpriced:
                raise BudgetSpent(self._unpriced)
            known = self._highest is not None
            needed = self.spent + (self._running + turns) * self._expected(guess)
            if needed <= self.limit and (known or not self._running):
                self._running += turns
                return
            if not self._running:
                raise BudgetSpent(f"Stopped by --max-cost {self.limit:g}. Raise it to go on.")
            self._changed.clear()
            await self._changed.wait()

    def settle(self, result: CaseResult | None, guess: float, turns: int = 1) -> None:
        """Count a case that was admitted. None if it never finished."""
        self._running -= turns
        self._changed.set()
        if result is None:
            return
        has_spent = result.calls or result.cost_usd
        if not (has_spent or result.judge_calls or result.user_calls):
            return
        own = result.cost_usd if has_spent else 0.0
        cost = total_cost((own, result.judge_cost_usd, result.user_cost_usd))
        if cost is None:
            if why := _blind_spot(result):
                self._unpriced = why
            elif result.answered and self._highest is None and not guess:
                self._unpriced = unpriced(result.model or "the judge")
            # Calls that timed out or broke off may have been billed in full.
            cost = self._expected(guess) * max(result.calls, 1)
        elif result.answered:  # An error is free, which says nothing of what an answer costs.
            self._highest = max(self._highest or 0, cost / turns)
        self.spent += cost

    def _expected(self, guess: float) -> float:
        return guess if self._highest is None else self._highest


def _blind_spot(result: CaseResult) -> str:
    """Why `--max-cost` cannot be kept, if a target paid for something at an unknown price."""
    steps = result.steps
    if result.partial_cost_usd is not None:
        return (
            "--max-cost cannot be kept, because only a part of the target's cost is known. "
            "Use --limit to bound the run."
        )
    for step in steps if steps and steps[0].kind == "app" else ():
        if step.kind == "model" and step.outcome == "ok" and step.cost_usd is None:
            if step.usage:
                return unpriced(step.name)
            return (
                "--max-cost cannot be kept, because the target does not say what its calls cost. "
                "Return it as cost_usd, or use --limit to bound the run."
            )
    return ""


def unpriced(model: str) -> str:
    return (
        f"--max-cost cannot be kept, because the cost of {model} is unknown. "
        'Give it one under "models", as in price: {input: 0.10, output: 0.50}.'
    )
