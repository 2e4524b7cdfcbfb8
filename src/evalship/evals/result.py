"""What a run found: for one case, for a whole suite, and at the gate."""

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, Literal

from msgspec import Struct

from evalship.core.intervals import wilson
from evalship.core.jsontext import Json
from evalship.core.outcomes import UNANSWERED, Outcome
from evalship.core.reply import Verdict
from evalship.core.request import Chunk

if TYPE_CHECKING:
    from evalship.evals.judges.agreement import Trust


Rule = Literal["floor", "broke", "flips", "critical", "cost", "latency"]
Kind = Literal["critical", "broke", "rejudged", "failing", "flaky"]
Edit = Literal["added", "removed", "edited"]
MOST_CASES_NAMED = 3
EXIT_CODES = {"pass": 0, "regression": 1, "unmeasured": 3}


class Output(Struct):
    """What a Python target returns when it has more to show than its answer.

    Example:
        return evalship.Output("Five days [1].", context=[{"id": "faq-3", "text": note}])
    """

    value: Any
    context: Any = None  # The chunks that it retrieved: texts, or {"id", "text"}.
    tool_calls: Any = None  # The tools that it called: {"name", "arguments"}, or OpenAI's shape.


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
    request_id: str | None = None
    checks: list[Verdict] = []
    judges: list[Verdict] = []  # Empty when a free check failed first.
    tags: tuple[str, ...] = ()
    critical: bool = False
    context: tuple[Chunk, ...] = ()
    tool_calls: list[Json] = []
    route: str | None = None
    fallback: bool = False  # Another model, or the app, answered after a provider had failed.
    calls: int = 0  # Calls to models, not counting judges.
    cached: int = 0
    cost_usd: float | None = None
    partial_cost_usd: float | None = None  # Of its calls through Client, if it made others too.
    uncached_cost_usd: float | None = None  # With judges, and cached replies at their first cost.
    judge_calls: int = 0
    judge_cost_usd: float | None = 0.0
    latency: float = 0.0
    repeat: int = 0
    where: str = ""  # The case's "file:line".

    @property
    def answered(self) -> bool:
        """Whether this says anything about the system under test."""
        return self.outcome not in UNANSWERED and not self.fallback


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
    stopped: str | None = None  # If it is partial: "interrupted", "max_cost" or "model_not_found".
    total: int = 0  # All cases and repeats, run or not.
    finished: int = 0
    passed: int = 0
    unanswered: int = 0  # Fallbacks included.
    fallbacks: int = 0
    repeats: int = 1
    outcomes: dict[Outcome, int] = {}  # Of the failures.
    tags: dict[str, Slice] = {}
    labels: list[str] = []  # The allowed answers, for a suite with `one_of`.
    max_tokens: int | None = None
    calls: int = 0  # Judges' calls and cost included, here and in the next three.
    cached: int = 0
    cost_usd: float | None = None
    known_cost_usd: float = 0.0  # The part that has a price, when the whole is unknown.
    uncached_cost_usd: float | None = None  # With cached replies at what they first cost.
    judge_calls: int = 0
    judge_calls_saved: int = 0
    judge_cost_usd: float | None = 0.0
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
    gate: "GateResult | None" = None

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


def exit_code(results: Iterable[SuiteResult]) -> int:
    return worst_exit_code(result.exit_code for result in results)


def worst_exit_code(exit_codes: Iterable[int]) -> int:
    """The exit code for several suites. A measured failure (1) wins over an outage (3)."""
    return min(exit_codes, key=(130, 1, 3, 0).index, default=0)


class Failure(Struct, kw_only=True):
    """A failing case that the gate reports, from the first run in which it failed."""

    id: str
    kind: Kind
    input: Any = None
    expect: Any = None
    output: str | None = None
    tool_calls: list[Json] = []
    outcome: Outcome = "wrong_answer"
    reason: str = ""
    checks: list[str] = []  # The checks and judges that it used to pass, and failed.
    before: tuple[int, int] | None = None  # Its passes and runs in the baseline, if it is there.
    now: tuple[int, int] = (0, 1)  # The same for this gate, reruns included.
    counted: str | None = None  # The check that those counts are of, if not of the whole case.


class Flips(Struct, kw_only=True):
    """Cases that had one result in every baseline run, and now have the other."""

    down: int
    up: int
    allowed: int  # The most that `down` may exceed `up`.


class Spend(Struct, kw_only=True):
    """USD or seconds for one case. `now` is None when it is unknown."""

    baseline: float
    now: float | None
    allowed: float


class Loss(Struct, kw_only=True):
    """What the baseline file gave up since another commit."""

    id: str
    kind: Literal["worse", "edited", "removed"]
    check: str | None = None  # Set when only one check of the case is worse.
    before: tuple[int, int]  # Passes and runs.
    now: tuple[int, int] | None = None
    input: Any = None


class GateResult(Struct, kw_only=True):
    """Scores are shares of the `compared` cases: those that the suite and the baseline share."""

    verdict: Literal["pass", "regression", "unmeasured"]
    baseline: float
    tolerance: float
    floor: float
    score: float = 0.0
    compared: int = 0
    failed_rules: list[Rule] = []
    undecided_rules: list[Rule] = []  # These fail only if what is unknown counts as a failure.
    broke: list[str] = []
    fixed: list[str] = []
    flaky: list[str] = []
    added: list[str] = []
    removed: list[str] = []
    edited: list[str] = []
    failing: list[str] = []  # Added or edited cases that fail.
    # Those of `failing` that may be in a format 1 baseline, under a note that was since edited.
    unmatched: list[str] = []
    critical: list[str] = []  # Critical cases that failed.
    unanswered: list[str] = []
    rejudged: list[str] = []  # Steady cases that fail only a judge that has changed.
    unconfirmed: list[str] = []  # Those of `broke` whose reruns were cut short, or never made.
    failures: list[Failure] = []  # The most serious first.
    inputs: dict[
        str, Any
    ] = {}  # Of the first MOST_CASES_NAMED cases in each list, since ids may be hashes.
    flips: Flips | None = None  # None under a written tolerance.
    cost: Spend | None = None
    latency: Spend | None = None
    written_tolerance: bool = False
    max_broke: int = 0
    protected: int = 0  # Cases that the gate would catch breaking alone.
    detectable: float | None = None  # The least drop in score that fails four gates in five.
    reruns: int = 0
    runs: int = 0  # Of the baseline, over this many days.
    days: int = 1
    changed: list[str] = []  # Parts of the fingerprint, such as "prompt" and "models".
    has_target: bool = False
    changed_checks: dict[str, Edit] = {}
    changed_judges: dict[str, Edit] = {}
    base: str | None = None  # The git ref that `given_up` is measured from.
    given_up: list[Loss] | None = None  # None when that commit has no baseline.
    checks_given_up: dict[str, Edit] = {}  # Checks and judges removed or edited since then.
    removed_critical: list[str] = []  # Cases that were critical then, and are gone or are not now.
    loosened: list[str] = []  # Settings of the gate, as in "max_broke 0 → 2".
    removed_suites: list[str] = []  # Only in a command's first result.

    @property
    def exit_code(self) -> int:
        return EXIT_CODES[self.verdict]
