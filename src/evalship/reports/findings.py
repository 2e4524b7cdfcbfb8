"""A run, a gate or a comparison, cut down to what a CI system shows. All of it is plain text."""

from collections.abc import Callable, Iterable, Iterator
from typing import Literal

from msgspec import Struct

from evalship.evals import CaseResult, GateResult, SuiteResult
from evalship.evals.compare import Comparison
from evalship.reports import summary, verdicts
from evalship.reports.terminal import compare
from evalship.reports.terminal.run import case_lines, runs_table
from evalship.reports.text import line, plain

_WIDTH = 400

Status = Literal["passed", "failed", "error", "excused"]


class Entry(Struct):
    """A case, and whether it counts against the verdict."""

    case: CaseResult
    status: Status
    label: str = ""
    notable: bool = False  # A reviewer should see it, whatever the verdict.

    @property
    def text(self) -> str:
        lines = case_lines(self.case, width=_WIDTH, mark=line(self.label, 80))
        return "\n".join(plain(row).removeprefix("  ") for row in lines)


class Finding(Struct):
    run: SuiteResult
    status: Status
    headline: str
    sentences: list[str]
    entries: Callable[[], Iterable[Entry]]
    table: list[str] = []

    def failures(self) -> Iterator[Entry]:
        if self.status == "passed":
            return
        for wanted in "failed", "error":
            yield from (entry for entry in self.entries() if entry.status == wanted)

    def to_review(self) -> Iterator[Entry]:
        """The failures, and then those that the gate let through, such as an allowed break."""
        yield from self.failures()
        if self.run.gate and self.run.gate.failures:
            excused = [e for e in self.entries() if e.notable and e.status == "excused"]
            yield from sorted(excused, key=lambda entry: entry.label.startswith("failing"))


def of_result(result: SuiteResult) -> Finding:
    status = _status(result.exit_code)
    closing = [*summary.note_lines(result), summary.cost_line(result)]
    gate = result.gate
    if gate is None:
        sentences = [*summary.share_lines(result), *closing]
        return Finding(
            result, status, summary.score_line(result), sentences, lambda: map(_ran, result.cases)
        )
    sentences = [
        *verdicts.reason_lines(result),
        verdicts.score_line(gate),
        *verdicts.change_lines(gate),
    ]
    if gate.base:
        sentences += [verdicts.base_line(gate), *verdicts.loss_lines(gate.given_up or [], 20)]
    sentences += [*verdicts.note_lines(gate), *closing, *verdicts.next_lines(result)]
    return Finding(result, status, verdicts.headline(gate), sentences, lambda: _gated(result, gate))


def of_comparison(comparison: Comparison) -> Finding:
    def entries() -> Iterator[Entry]:
        broke = {change.after.id: compare.counts_label(change) for change in comparison.broke}
        for case in comparison.b.cases:
            if case.id in broke and not case.passed:
                yield Entry(case, "failed", f"broke in B, {broke[case.id]}".removesuffix(", "))
            else:
                yield Entry(case, "passed" if case.passed else "excused", "did not break in B")

    code = 3 if comparison.verdict == "unmeasured" else int(bool(comparison.broke))
    return Finding(
        comparison.b,
        _status(code),
        compare.verdict_line(comparison),
        compare.detail_lines(comparison),
        entries,
        [plain(row) for row in runs_table([comparison.a, comparison.b])],
    )


def _status(exit_code: int) -> Status:
    return "passed" if exit_code == 0 else "failed" if exit_code == 1 else "error"


def _ran(case: CaseResult) -> Entry:
    status: Status = "passed" if case.passed else "failed" if case.answered else "error"
    return Entry(case, status, case.outcome)


def _gated(result: SuiteResult, gate: GateResult) -> Iterator[Entry]:
    """Under a gate, only what it holds against the run fails. A known failure is excused."""
    held = {failure.id: failure for failure in gate.failures}
    for case in result.cases:
        failure = held.get(case.id)
        if failure is not None:
            shown = verdicts.as_case(failure)
            shown.where, shown.latency = case.where, case.latency
            counts = gate.verdict == "regression" and failure.kind in ("broke", "critical")
            label = f"{failure.kind}, {verdicts.failure_label(failure)}"
            yield Entry(shown, "failed" if counts else "excused", label, failure.kind != "flaky")
        elif not case.answered:
            yield Entry(case, "error" if gate.verdict == "unmeasured" else "excused", "unanswered")
        else:
            yield Entry(case, "passed" if case.passed else "excused", "no regression")
