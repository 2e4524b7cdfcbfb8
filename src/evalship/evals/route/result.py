"""What a study of routing found. Every interval is 95%."""

from typing import Literal

from msgspec import Struct

from evalship.core.settings import Route

FEWEST_IN_A_HALF = 10  # Cases to fit a rule to, and cases to test it on.

Interval = tuple[float, float]

# "other" is a model between the small and the large one, and "best" is hindsight.
Kind = Literal["small", "large", "other", "rules", "escalation", "proposed", "best"]


class Strategy(Struct, kw_only=True):
    """One way of choosing a model, and how it did."""

    kind: Kind
    name: str
    current: bool = False  # It is what the suite does now.
    total: int
    passed: int
    score: float
    score_interval: Interval
    large_share: float  # Of the requests, those that call the large model.
    cost_usd: float | None  # For one request, on average. Judges are left out.
    cost_interval: Interval | None
    latency_p50: float
    latency_interval: Interval  # Of the median.
    latency_p95: float
    gap_recovered: float | None  # 0 at the small model's score, and 1 at the large one's.
    # Its score, less that of sending requests to the large model at random for the same money.
    edge: float
    edge_interval: Interval


class Proposal(Struct):
    """A rule that won on cases that it was not fitted to."""

    route: Route
    model: list[str]  # For the requests that it does not match.
    fitted: int  # Cases.
    held_out: list[Strategy]  # Every strategy on the other cases alone, the proposed one included.


class Routing(Struct, kw_only=True):
    name: str
    total: int
    small: str
    large: str
    ladder: list[str]  # What escalation climbs.
    verdict: Literal["pays", "does_not_pay", "unmeasured"]
    winner: Kind | None = None
    gap: float  # The large model's score, less the small one's.
    gap_interval: Interval
    strategies: list[Strategy]
    proposal: Proposal | None = None
    guards: list[str]  # The checks that make a request escalate.
    unanswered: dict[str, int]  # For each model that left any. They count as failures.
    calls: int  # What the study itself took, judges included.
    cost_usd: float | None
    notes: list[str] = []  # Whether the judges that the scores rest on are audited.
