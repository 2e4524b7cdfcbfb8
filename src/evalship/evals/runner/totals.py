"""Adding results up as they come, so that no run has to hold them."""

from array import array

from evalship.core.reply import total_cost
from evalship.evals.result import CaseResult, Slice, Summary

_PARTIAL = (
    "The cost is unknown: besides its calls through evalship.Client, the target opened "
    "connections, started programs or called a model from a thread of its own."
)


class Totals:
    def __init__(self, summary: Summary, judges: int) -> None:
        self._summary = summary
        self._judges = judges
        self._latencies = array("d")
        self._unpriced = False
        summary.uncached_cost_usd = 0.0

    def add(self, case: CaseResult) -> None:
        summary = self._summary
        summary.finished += 1
        if case.passed:
            summary.passed += 1
        else:
            summary.outcomes[case.outcome] = summary.outcomes.get(case.outcome, 0) + 1
        summary.unanswered += not case.answered
        summary.fallbacks += case.fallback
        for tag in case.tags:
            part = summary.tags.setdefault(tag, Slice())
            part.total += 1
            part.passed += case.passed
        summary.calls += case.calls + case.judge_calls
        summary.cached += case.cached
        if case.latency and case.output is not None:
            self._latencies.append(case.latency)
        if case.cost_usd is None:
            self._unpriced = True
            summary.known_cost_usd += case.partial_cost_usd or 0
        else:
            summary.known_cost_usd += case.cost_usd
        summary.uncached_cost_usd = total_cost((summary.uncached_cost_usd, case.uncached_cost_usd))
        if case.partial_cost_usd is not None and _PARTIAL not in summary.notes:
            summary.notes.append(_PARTIAL)
        if self._judges:
            self._add_judging(case)

    def _add_judging(self, case: CaseResult) -> None:
        summary = self._summary
        summary.judge_calls += case.judge_calls
        summary.judge_calls_saved += self._judges - len(case.judges)
        if case.judge_cost_usd is None:
            self._unpriced, summary.judge_cost_usd = True, None
            return
        summary.known_cost_usd += case.judge_cost_usd
        if summary.judge_cost_usd is not None:
            summary.judge_cost_usd += case.judge_cost_usd

    def close(self) -> None:
        summary = self._summary
        summary.complete = summary.finished == summary.total and not summary.stopped
        summary.cost_usd = None if self._unpriced else summary.known_cost_usd
        if ranked := sorted(self._latencies):
            summary.latency_p50 = ranked[len(ranked) // 2]
            summary.latency_p95 = ranked[len(ranked) * 95 // 100]
