"""What the gate found. It is here, below `gating`, because a stored run keeps it."""

from typing import TYPE_CHECKING, Any, Literal

from msgspec import Struct

from evalship.core.jsontext import Json
from evalship.core.outcomes import Outcome
from evalship.core.reply import Verdict
from evalship.core.request import Chunk
from evalship.core.steps import Step

if TYPE_CHECKING:
    from evalship.evals.result import CaseResult

# "control" is only ever undecided: most steady cases fail in the old version too.
Rule = Literal["floor", "broke", "flips", "drop", "critical", "cost", "latency", "control"]
Kind = Literal["critical", "broke", "drifted", "rejudged", "failing", "flaky"]
Balance = Literal["better", "level", "worse"]
Edit = Literal["added", "removed", "edited"]
MOST_CASES_NAMED = 3
EXIT_CODES = {"pass": 0, "regression": 1, "unmeasured": 3}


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
    verdicts: list[Verdict] = []  # Of all its checks, and then its judges.
    context: tuple[Chunk, ...] = ()
    vars: Json = {}
    steps: list[Step] = []  # Empty for a lone request, like the next two.
    latency: float = 0.0
    cost_usd: float | None = None
    old: tuple[int, int] | None = None  # Passes and runs today, of the version at `--base`.
    old_output: str | None = None
    old_tool_calls: list[Json] = []
    old_steps: list[Step] = []

    @property
    def passes_at_base(self) -> bool:
        return bool(self.old and 2 * self.old[0] > self.old[1])

    def fill(self, case: "CaseResult") -> None:
        """Take what a report shows from the run in which the case failed."""
        self.input, self.expect, self.output = case.input, case.expect, case.output
        self.tool_calls, self.context, self.vars = case.tool_calls, case.context, case.vars
        self.outcome, self.reason = case.outcome, case.reason
        self.verdicts = [*case.checks, *case.judges]
        if len(case.steps) > 1:
            self.steps, self.latency, self.cost_usd = case.steps, case.latency, case.cost_usd
        if self.counted:  # Give only the newly failing checks as the reason.
            lost = [one for one in self.verdicts if one.name in self.checks and not one.passed]
            self.reason = "; ".join(f"{one.name}: {one.reason}" for one in lost) or case.reason

    def fill_old(self, case: "CaseResult") -> None:
        """Take the same from a run of the version at `--base`."""
        self.old_output, self.old_tool_calls = case.output, case.tool_calls
        self.old_steps = case.steps if len(case.steps) > 1 else []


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
    expect: Any = None
    output: str | None = None
    reason: str = ""  # Why that output fails.
    old_output: str | None = None  # Of the version at `--base`, today.


class Group(Struct, kw_only=True):
    """The cases that have one tag, or that expect one answer."""

    kind: Literal["tag", "label"]
    name: str
    fixed: int
    broke: int


class ControlUse(Struct, kw_only=True):
    """What became of the control: the version at `--base`, run today beside the new one."""

    ran: bool = False
    why: str = ""  # A sentence, if there could be none or it could excuse nothing.
    calls: int = 0


class Rounds(Struct, kw_only=True):
    """Repeated runs that settle a general drop. Without a control, `old` is the baseline's."""

    rounds: int
    cases: int
    old: float  # The mean score on those cases.
    new: float


class GateResult(Struct, kw_only=True):
    """Scores are shares of the `compared` cases: those that the suite and the baseline share."""

    verdict: Literal["pass", "regression", "unmeasured"]
    baseline: float
    tolerance: float
    floor: float
    score: float = 0.0
    compared: int = 0
    balance: Balance = "level"
    worse_groups: list[Group] = []  # Any of these keeps the balance from being "better".
    failed_rules: list[Rule] = []
    undecided_rules: list[Rule] = []  # These fail only if what is unknown counts as a failure.
    broke: list[str] = []
    fixed: list[str] = []
    drifted: list[str] = []  # The version at `--base` fails these today too.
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
    # Of the first MOST_CASES_NAMED cases in each list, since ids may be hashes.
    inputs: dict[str, Any] = {}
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
    needs_update: bool = False  # `serve --gated` refuses the suite until `baseline --update`.
    served_models: dict[str, tuple[str, str]] = {}  # A model's old name at its provider, and new.
    has_target: bool = False
    changed_checks: dict[str, Edit] = {}
    changed_judges: dict[str, Edit] = {}
    rounds: Rounds | None = None
    base: str | None = None  # The git ref of `--base`, which all the fields below refer to.
    skipped: bool = False  # By `--changed`.
    control: ControlUse | None = None
    prompts: tuple[str, str] | None = None  # The prompt then and now, if they differ.
    base_score: float | None = None  # In its baseline.
    gained: list[str] = []  # Cases that never passed in its baseline, and are steady in this one.
    fixed_at_base: list[str] = []  # Fixed or gained cases that its version passes today too.
    reasons: list[str] = []  # Given to `baseline --reason` since then.
    given_up: list[Loss] | None = None  # None when that commit has no baseline.
    checks_given_up: dict[str, Edit] = {}  # Checks and judges removed or edited since then.
    removed_critical: list[str] = []  # Cases that were critical then, and are gone or are not now.
    loosened: list[str] = []  # Settings of the gate, as in "max_broke 0 → 2".
    removed_suites: list[str] = []  # Only in a command's first result.

    @property
    def score_fell(self) -> bool:
        """Whether a rule on the whole score failed, as opposed to one on single cases."""
        return not {"floor", "flips", "drop"}.isdisjoint(self.failed_rules)

    @property
    def is_excused(self) -> bool:
        """Whether the score is too low, but is as low in the version at `--base`."""
        if self.score >= self.floor or self.score_fell or self.undecided_rules:
            return False
        return bool(self.drifted or (self.rounds and self.control and self.control.ran))

    @property
    def credited(self) -> int:
        """The fixed and gained cases, less those that the version at `--base` passes too."""
        return len({*self.fixed, *self.gained}.difference(self.fixed_at_base))

    @property
    def is_trade(self) -> bool:
        """Whether it fails only for breaks that its fixes outweigh, which need no `--accept`."""
        # A gate that is failing anyway does not time a slow run again, so that rule never fails.
        is_slow = self.latency and (self.latency.now or 0) > self.latency.allowed
        if self.verdict != "regression" or self.undecided_rules or self.rejudged or is_slow:
            return False
        return self.balance == "better" and self.failed_rules == ["broke"]

    @property
    def exit_code(self) -> int:
        return EXIT_CODES[self.verdict]
