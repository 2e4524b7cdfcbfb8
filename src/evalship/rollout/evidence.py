"""Turning a trial's requests into comparisons: how much worse the candidate did, from -1 to 1.

A shadow's call is compared with the present reply to the same request. A canary's request is
compared with the other side's latest ones, so the share plays no part, and whatever happens to both
sides at one time cancels out. A user is compared once, by the share of their requests that failed.
"""

from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Hashable, Iterator, Sequence
from typing import Literal, NamedTuple, get_args

from msgspec import Struct, field

from evalship.core.outcomes import UNANSWERED, Outcome
from evalship.core.sequential import Sample

Measure = Literal["failures", "errors", "judges", "flags", "cost", "latency"]
Ignored = Literal["cached", "repeated", "same_user", "outage", "cancelled"]

_UNNOTICED = 0.05  # Seconds of extra latency that are always allowed, as in the gate.
_WAITING = 8  # How many of a side's latest requests can still be matched.
_OUTAGE = 10  # Comparisons to skip after an error on both sides.
_COST_HEADROOM = 8  # Rises in cost are scaled by at least this many times the mean cost.
_REMEMBERED = 100_000  # Requests or users, in each half of a `_Seen`.
_TIMINGS = 10_000  # The latest latencies that a side keeps.
_EXAMPLES = 3


class Terms(Struct, frozen=True):
    """What the present suite says that a candidate is held to."""

    has_guards: bool = False
    has_judges: bool = False  # That sample production.
    max_cost_increase: float | None = None
    max_latency_increase: float | None = None


class Answer(NamedTuple):
    """How one request ended on one side."""

    id: str
    side: int  # 1 for the candidate.
    outcome: Outcome  # Before any judge or flag.
    unit: str | None = None  # Its user, its session or its run.
    digest: int | None = None  # Of what was asked.
    cached: bool = False
    cost: float | None = None
    latency: float = 0.0
    judged: int | None = None  # As in the table of traces.
    flagged: bool = False
    unit_flagged: bool = False  # It was, or another request of its unit.


class Side(Struct):
    """Sums over all of one side's requests, whether or not they are evidence."""

    requests: int = 0
    outcomes: Counter[Outcome] = field(default_factory=Counter)  # Of the failures.
    errors: int = 0
    judged: int = 0
    judged_wrong: int = 0
    flagged: int = 0
    cached: int = 0
    cost: float = 0.0  # Of the calls that have a price.
    unpriced: int = 0
    latencies: deque[float] = field(default_factory=lambda: deque(maxlen=_TIMINGS))
    fresh: int = 0  # Those that are evidence: new requests that were not cached.
    fresh_failures: int = 0
    prewarmed: int = 0  # Those that would be, but that its cache had already.

    def add(self, answer: Answer, flagged: bool) -> None:
        outcome = answer.outcome
        if outcome != "ok":
            self.errors += outcome in UNANSWERED
        elif flagged or answer.judged == 0:
            outcome = "wrong_answer" if flagged else "judge_failed"
        if outcome != "ok":
            self.outcomes[outcome] += 1
        self.requests += 1
        self.flagged += flagged
        if answer.judged in (0, 1):
            self.judged += 1
            self.judged_wrong += answer.judged == 0
        if answer.cached:
            self.cached += 1
            return
        self.latencies.append(answer.latency)
        if answer.cost is not None:
            self.cost += answer.cost
        elif answer.outcome == "ok":
            self.unpriced += 1


class _Seen:
    """A set that forgets its older half when it is full."""

    def __init__(self) -> None:
        self._new: set[Hashable] = set()
        self._old: set[Hashable] = set()

    def __contains__(self, key: Hashable) -> bool:
        return key in self._new or key in self._old

    def is_first(self, key: Hashable) -> bool:
        """Note a key. None stands for one that is never seen again."""
        if key is None or key in self._new:
            return key is None
        if len(self._new) >= _REMEMBERED:
            self._new, self._old = set(), self._new
        self._new.add(key)
        return key not in self._old


Match = tuple[list[Answer], list[Answer]]  # The present side's, and the candidate's.


class _Matcher:
    """Matches each request with up to `most` of the other side's. Each is used at most once."""

    def __init__(self, most: int = _WAITING) -> None:
        self._most = most
        self._waiting: deque[Answer] = deque(maxlen=_WAITING)

    def add(self, answers: tuple[Answer, ...]) -> Iterator[Match]:
        if len(answers) == 2:
            yield [answers[0]], [answers[1]]
            return
        [answer], waiting = answers, self._waiting
        if not waiting or waiting[0].side == answer.side:
            waiting.append(answer)
            return
        # Where one side has requests to spare, the mean of several is less noisy than one.
        others = [waiting.pop() for _ in range(min(self._most, len(waiting) // 2) or 1)]
        yield (others, [answer]) if answer.side else ([answer], others)


class _Unit(Struct):
    """How a user, a session or a run has done on one side."""

    failures: int
    requests: int = 1
    match: "tuple[list[_Unit], list[_Unit]] | None" = None


class Evidence:
    """Give `add` a trial's requests in order of time, and read each measure's `sample`."""

    def __init__(self, shadow: bool, terms: Terms) -> None:
        self.shadow, self.terms = shadow, terms
        self.sides = Side(), Side()
        self.ignored: Counter[Ignored] = Counter()  # Why requests did not count, by each reason.
        self.examples: deque[tuple[Answer, Answer | None]] = deque(maxlen=_EXAMPLES)
        self._rises: dict[Measure, Counter[float]] = {it: Counter() for it in get_args(Measure)}
        self._wrong: tuple[dict[Measure, float], ...] = defaultdict(float), defaultdict(float)
        self._requests, self._units, self._judged_units, self._erred = (_Seen() for _ in range(4))
        self._failures, self._errors, self._judges = _Matcher(), _Matcher(), _Matcher()
        self._spend = _Matcher(most=1)
        self._recent: tuple[deque[str], ...] = deque(maxlen=_WAITING), deque(maxlen=_WAITING)
        self._outage = {"failures": 0, "errors": 0}
        self._highest_cost = 0.0
        self._counted: OrderedDict[tuple[str | None, int], _Unit] = OrderedDict()

    def sample(self, measure: Measure) -> Sample:
        rises = {-1.0: 0, 1.0: 0, **+self._rises[measure]}
        return Sample(tuple(rises), tuple(rises.values()))

    def hidden_rise(self, measure: Measure) -> float:
        """How much higher the sample's mean would be if cached replies counted, as passes.

        A cache drops what went wrong, so a warm one leaves its side with the hardest requests.
        """
        size, shifts = max(1, self._rises[measure].total()), []
        for side, wrong in zip(self.sides, self._wrong, strict=True):
            warm = side.prewarmed / max(1, side.prewarmed + side.fresh)
            # A wrong reply that no judge saw stays in the cache.
            seen = side.judged / max(1, side.requests) if measure == "judges" else 1
            shifts.append(wrong[measure] / size * warm * seen)
        return shifts[0] - shifts[1]

    def count(self, answer: Answer) -> None:
        """Put a request in its side's figures. A cached one is no evidence beyond that."""
        side = self.sides[answer.side]
        side.add(answer, answer.flagged and not self.shadow)
        if answer.cached:
            self.ignored["cached"] += 1
            side.prewarmed += self._requests.is_first(answer.digest)

    def add(self, *answers: Answer) -> None:
        """Weigh a canary's request, or the present reply and its shadow."""
        first, last = answers[0], answers[-1]
        if first.cached or last.cached:
            return
        if "cancelled" in (first.outcome, last.outcome):
            self.ignored["cancelled"] += 1
            return
        self._add_errors(answers)
        # A failure is never cached, so its repeats would be the only ones to count.
        if not self._requests.is_first(last.digest):
            self.ignored["repeated"] += 1
            return
        is_ok = first.outcome == last.outcome == "ok"
        if last.side and self._is_wrong(last) and (first is last or not self._is_wrong(first)):
            self.examples.append((last, None if first is last else first))
        if is_ok and self.terms.has_judges:
            self._add_verdicts(answers)
        for answer in answers:
            self.sides[answer.side].fresh += 1
            self.sides[answer.side].fresh_failures += answer.outcome != "ok"
        if not self._units.is_first(first.unit):
            self.ignored["same_user"] += 1
            for answer in answers:
                self._add_later(answer)
            return
        for answer in answers if first.unit else ():
            self._counted[first.unit, answer.side] = _Unit(answer.outcome != "ok")
            if len(self._counted) > _REMEMBERED:
                self._counted.popitem(last=False)
        for match in self._failures.add(answers):
            if self._is_outage("failures", match):
                self.ignored["outage"] += 1
                continue
            units = [*map(self._unit_of, match[0])], [*map(self._unit_of, match[1])]
            for unit in (*units[0], *units[1]):
                unit.match = units
            self._compare_units(units)
            if not self.shadow:
                old, new = ([it.unit_flagged for it in side] for side in match)
                self._compare("flags", old, new)
        if is_ok:
            for [present], [candidate] in self._spend.add(answers):
                self._add_spend(present, candidate)

    def _unit_of(self, answer: Answer) -> _Unit:
        return self._counted.get((answer.unit, answer.side)) or _Unit(answer.outcome != "ok")

    def _add_later(self, answer: Answer) -> None:
        """Redo a user's comparison, or an agent would be judged on its first tool call alone."""
        unit = self._counted.get((answer.unit, answer.side))
        if not unit or (answer.outcome in UNANSWERED and self._outage["errors"]):
            return
        has_failed = answer.outcome != "ok"
        moved = unit.match if has_failed or unit.failures else None
        self._compare_units(moved, -1)
        unit.requests += 1
        unit.failures += has_failed
        self._compare_units(moved)

    def _compare_units(self, match: tuple[list[_Unit], list[_Unit]] | None, times: int = 1) -> None:
        if match:
            old, new = ([it.failures / it.requests for it in side] for side in match)
            self._compare("failures", old, new, times)

    def _is_wrong(self, answer: Answer) -> bool:
        return answer.outcome != "ok" or answer.judged == 0 or (answer.flagged and not self.shadow)

    def _compare(
        self, measure: Measure, present: Sequence[float], candidate: Sequence[float], times: int = 1
    ) -> None:
        old, new = sum(present) / len(present), sum(candidate) / len(candidate)
        self._rises[measure][round(new - old, 3)] += times
        self._wrong[0][measure] += old * times
        self._wrong[1][measure] += new * times

    def _add_errors(self, answers: tuple[Answer, ...]) -> None:
        """A provider may fail after all users have been counted, so here they take turns.

        Each user and each request still adds at most one error.
        """
        unit, digest, recent = answers[0].unit, answers[-1].digest, self._recent[answers[0].side]
        if unit in recent or unit in self._erred or digest in self._erred:
            return
        recent.append(unit or "")
        if answers[0].outcome in UNANSWERED or answers[-1].outcome in UNANSWERED:
            self._erred.is_first(unit)
            self._erred.is_first(digest)
        for match in self._errors.add(answers):
            if not self._is_outage("errors", match):
                old, new = ([it.outcome in UNANSWERED for it in side] for side in match)
                self._compare("errors", old, new)

    def _is_outage(self, measure: Measure, match: Match) -> bool:
        """Skipping on what came before, and skipping a tie, can favour neither side."""
        present, candidate = ([it.outcome in UNANSWERED for it in side] for side in match)
        left = self._outage[measure]
        self._outage[measure] = _OUTAGE if any(present) and any(candidate) else max(0, left - 1)
        return left > 0 or all(present + candidate)

    def _add_verdicts(self, answers: tuple[Answer, ...]) -> None:
        """Only a sample is judged, so verdicts are matched with each other."""
        judged = tuple(it for it in answers if it.judged in (0, 1))
        if judged and self._judged_units.is_first(answers[0].unit):
            for match in self._judges.add(judged):
                old, new = ([it.judged == 0 for it in side] for side in match)
                self._compare("judges", old, new)

    def _add_spend(self, present: Answer, candidate: Answer) -> None:
        """As in the gate, cost goes by the mean, and latency by the median."""
        if (limit := self.terms.max_latency_increase) is not None:
            allowed = present.latency + max(limit * present.latency, _UNNOTICED)
            self._rises["latency"][1 if candidate.latency > allowed else -1] += 1
        limit = self.terms.max_cost_increase
        if limit is not None and present.cost is not None and candidate.cost is not None:
            allowed = present.cost * (1 + limit)
            self._highest_cost = max(self._highest_cost, allowed, candidate.cost)
            # A rare escalation may be yet to come, so the scale leaves room for one.
            side = self.sides[0]
            mean = side.cost / max(1, side.requests - side.cached)
            scale = max(self._highest_cost, _COST_HEADROOM * mean)
            self._rises["cost"][round((candidate.cost - allowed) / (scale or 1), 3)] += 1
