"""What the gate found. It is here, below `gating`, because a stored run keeps it."""

from typing import Any, Literal

from msgspec import Struct

from evalship.core.jsontext import Json
from evalship.core.outcomes import Outcome

Rule = Literal["floor", "broke", "flips", "critical", "cost", "latency"]
Kind = Literal["critical", "broke", "rejudged", "failing", "flaky"]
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
