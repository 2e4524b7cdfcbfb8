"""What a run found: for one case, and for a whole suite."""

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

from msgspec import Struct

from evalship.core.intervals import wilson
from evalship.core.jsontext import Json
from evalship.core.linking import retried, with_open_calls
from evalship.core.outcomes import UNANSWERED, Outcome
from evalship.core.reply import Verdict
from evalship.core.request import Chunk
from evalship.core.steps import Step
from evalship.evals.gate_result import GateResult

if TYPE_CHECKING:
    from evalship.evals.judges.agreement import Trust


class Output(Struct):
    """What a Python target returns when it has more to show than its answer.

    Example:
        return evalship.Output("Five days [1].", context=[{"id": "faq-3", "text": note}])
    """

    value: Any
    context: Any = None  # The chunks that it retrieved: texts, or {"id", "text"}.
    tool_calls: Any = None  # The tools that it called: {"name", "arguments"}, or OpenAI's shape.
    messages: Any = None  # Its history, in OpenAI's Chat or Responses format, or Anthropic's.
    state: Any = None  # The world after the run, for the `state` check.
    cost_usd: float | None = None


class CaseResult(Struct, kw_only=True):
    """How one case went.

    Example:
        for case in result.failures:
            print(case.input, case.output, case.reason)
    """

    id: str
    input: Any
    expect: Any
    output: str | None  # None when nothing came back.
    passed: bool
    outcome: Outcome
    reason: str
    model: str | None = None
    served_model: str | None = None  # As the provider's reply names it.
    request_id: str | None = None
    checks: list[Verdict] = []
    judges: list[Verdict] = []  # Empty when a free check failed first.
    tags: tuple[str, ...] = ()
    critical: bool = False
    context: tuple[Chunk, ...] = ()
    vars: Json = {}  # The case's own variables.
    tool_calls: list[Json] = []
    steps: list[Step] = []  # The whole run, in order of start.
    route: str | None = None
    fallback: bool = False  # Another model, or the app, answered after a provider had failed.
    calls: int = 0  # Calls to models, not counting judges.
    cached: int = 0
    cost_usd: float | None = None
    partial_cost_usd: float | None = None  # Of its calls through Client, if it made others too.
    uncached_cost_usd: float | None = None  # With judges, and cached replies at their first cost.
    judge_calls: int = 0
    judge_cost_usd: float | None = 0.0
    user_calls: int = 0  # Of the simulated user, whose cost is not part of `cost_usd`.
    user_cost_usd: float | None = 0.0
    latency: float = 0.0
    repeat: int = 0
    where: str = ""  # The case's "file:line".

    @property
    def answered(self) -> bool:
        """Whether this says anything about the system under test."""
        return self.outcome not in UNANSWERED and not self.fallback

    @property
    def failed_verdicts(self) -> list[Verdict]:
        """Those of its checks and judges that failed."""
        return [verdict for verdict in (*self.checks, *self.judges) if not verdict.passed]

    @property
    def failed_calls(self) -> list[Step]:
        """The calls to tools that raised or reported an error, even if the case passed."""
        return [step for step in self.steps if step.kind == "tool" and step.has_failed]

    @property
    def wrong_step(self) -> Step | None:
        """The first step that failed or that a check blames, if the case failed."""
        if self.passed:
            return None
        blamed = {verdict.step for verdict in self.failed_verdicts}
        steps = with_open_calls(self.steps)
        mended = retried(steps) - blamed if any(blamed) else set()
        wrong = [one for one in steps if one.id in blamed or one.has_failed]
        parents = {step.parent for step in wrong}  # These failed because their child did.
        excused = parents | mended
        return next((step for step in wrong if step.id not in excused), None)


class Slice(Struct):
    passed: int = 0
    total: int = 0


class Summary(Struct, kw_only=True):
    """A run without its cases."""

    name: str
    run_id: str = ""
    started: float = 0.0  # Unix time.
    path: str | None = None  # The suite file.
    model: str = ""  # The ladder or the target, as a label.
    chosen: list[str] = []  # The models that --model put in place of the suite's own.
    batch: str = ""  # The same for all the runs of one command.
    selection: str | None = None  # The options that picked only some of the cases.
    complete: bool = False
    # If it is partial: "interrupted", "max_cost", "model_not_found", "model_unused" or
    # "edit_unused".
    stopped: str | None = None
    total: int = 0  # All cases and repeats, run or not.
    finished: int = 0
    passed: int = 0
    unanswered: int = 0  # Fallbacks included.
    fallbacks: int = 0
    repeats: int = 1
    # With repeats, for k from 1: the chance that k runs of a case all pass. Empty if it is partial.
    pass_k: list[float] = []
    outcomes: dict[Outcome, int] = {}  # Of the failures.
    failed_tools: dict[str, int] = {}  # For each tool, the cases in which a call to it failed.
    tags: dict[str, Slice] = {}
    labels: list[str] = []  # The allowed answers, for a suite with `one_of`.
    max_tokens: int | None = None
    calls: int = 0  # Judges and a simulated user included, here and in the next four.
    cached: int = 0
    cost_usd: float | None = None
    known_cost_usd: float = 0.0  # The part that has a price, when the whole is unknown.
    uncached_cost_usd: float | None = None  # With cached replies at what they first cost.
    judge_calls: int = 0
    judge_calls_saved: int = 0
    judge_cost_usd: float | None = 0.0
    user_calls: int = 0  # Of the simulated user.
    user_cost_usd: float | None = 0.0
    latency_p50: float | None = None
    latency_p95: float | None = None
    seconds: float = 0.0
    notes: list[str] = []

    @property
    def score(self) -> float:
        return self.passed / self.total if self.total else 0.0

    @property
    def interval(self) -> tuple[float, float]:
        # Repeats of one case are not further evidence about other inputs.
        return wilson(self.passed / self.repeats, self.total / self.repeats)

    @property
    def failure_shares(self) -> dict[Outcome, float]:
        failures = sum(self.outcomes.values())
        ranked = sorted(self.outcomes.items(), key=lambda item: -item[1])
        return {outcome: count / failures for outcome, count in ranked}


class SuiteResult(Summary, kw_only=True):
    """A run of a suite. `cases` is in the order of the file.

    Example:
        result = evalship.run("evals/refunds.eval.yaml")
        print(result.score, [case.input for case in result.failures])
    """

    cases: Sequence[CaseResult] = ()
    trust: "list[Trust]" = []  # How far each judge can be believed.
    gate: GateResult | None = None

    @property
    def failures(self) -> list[CaseResult]:
        return [case for case in self.cases if not case.passed]

    @property
    def exit_code(self) -> int:
        """What `run` or `gate` exits with, for this suite alone."""
        if self.stopped == "interrupted":
            return 130
        if self.gate is not None:
            return self.gate.exit_code
        if not self.complete:
            return 3
        if self.passed == self.total:
            return 0
        return 1 if any(case.answered and not case.passed for case in self.cases) else 3

    def __repr__(self) -> str:
        return f"SuiteResult(name={self.name!r}, passed={self.passed}, total={self.total})"


def worst_exit_code(exit_codes: Iterable[int]) -> int:
    """The exit code for several suites. A measured failure (1) wins over an outage (3)."""
    return min(exit_codes, key=(130, 1, 3, 0).index, default=0)
