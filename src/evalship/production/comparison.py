"""`compare --traces`: asking two suites the same real requests, and grading both as the first does.

Users' text is stored nowhere on the way, so erasing a user has no further place to reach: the
replays skip the cache, leave no stored run, and are traced without their text.
"""

import asyncio
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from msgspec.structs import replace

from evalship.cases import Case
from evalship.checks import Check
from evalship.core.errors import CannotMeasure, UsageError
from evalship.core.reply import Reply, Verdict
from evalship.core.steps import Step
from evalship.core.transcript import Transcript
from evalship.evals import Options, Runner, SuiteResult, Totals
from evalship.evals.case_runner import CaseRunner
from evalship.evals.compare import Comparison, Traffic, compare
from evalship.evals.judges.judge import Judge, Judges
from evalship.production.filters import Period
from evalship.production.requests import MASKED, distinct_requests, why_none
from evalship.reports.builders.compare import left_out_lines
from evalship.reports.numbers import count
from evalship.suite import Suite
from evalship.tracing.store import read_from


class _Served(Suite):
    """A suite as production serves it, with real requests for its cases and with no judges."""

    def __init__(self, suite: Suite, cases: list[Case]) -> None:
        if not suite.settings.model and suite.settings.target:
            raise UsageError(
                "--traces never calls a target, whose tools would act for real, and this suite has "
                'nothing else. Give it the "model" and "prompt" that production serves.',
                suite.where("target"),
            )
        vars(self).update(vars(suite))
        self._cases = cases
        self.settings = replace(
            suite.settings,
            target=None,
            conversation=None,
            judges=[],
            cache=replace(suite.settings.cache, mode="off", semantic=False),
            trace=replace(suite.settings.trace, text="none", url=None),
        )

    def cases(self) -> Iterator[Case]:
        return iter(self._cases)

    def drop_guarded(self, case: Case) -> None:
        """No caller can set a variable that a guard reads, so that value was an older suite's."""
        case.vars = {k: v for k, v in case.vars.items() if k not in self._guarded_variables}

    def explain(self, case: Case, error: UsageError) -> UsageError:
        return error


class _Judges(Judges):
    """As in production, a judge skips a request that lacks what it reads, such as `expect`."""

    def keep(self, requests: Sequence[Transcript]) -> None:
        """Forget the judges that can grade none of these, so that they need no key or price."""
        self.by_name = {
            name: judge
            for name, judge in self.by_name.items()
            if any(_can_grade(judge, request) for request in requests)
        }
        self.models = [judge.model for judge in self.by_name.values()]
        self.notes = [it for it in self.notes if any(f'"{name}"' in it for name in self.by_name)]

    def validate(self, case: Case) -> None:
        pass

    async def grade(
        self, transcript: Transcript, names: Iterable[str] | None = None
    ) -> tuple[list[Verdict], list[Reply]]:
        names = [name for name, judge in self.by_name.items() if _can_grade(judge, transcript)]
        verdicts, spent = await super().grade(transcript, names)
        return [verdict for verdict in verdicts if verdict.outcome != "no_steps"], spent


def _can_grade(judge: Judge, transcript: Transcript) -> bool:
    try:
        judge.ask(transcript)
    except UsageError:
        return False
    return not (judge.grades_run and transcript.tool_calls)  # That run has not ended.


class _Replayer(CaseRunner):
    """Its own guards still decide when a side escalates, but the grader's give the verdicts."""

    def __init__(self, side: _Served, judges: _Judges) -> None:
        super().__init__(side, fresh=False)
        self.judges, self._grader = judges, judges.suite
        self.guards = [check for check in self._grader.checks if check.is_guard]
        self.checks_for = lambda case: self.guards
        self.refused = 0  # Replies that pass the grader's guards, but not its own.

    def add_case(self, transcript: Transcript, case: Case) -> Transcript:
        super().add_case(transcript, case).vars = self._grader.variables(case.input, case.vars)
        return transcript

    async def _check(
        self, checks: list[Check], every: list[Check], transcript: Transcript, by_checks: list[Step]
    ) -> list[Verdict]:
        verdicts = await self._grade(checks, transcript, by_checks)
        if transcript.outcome == "ok" and all(verdict.passed for verdict in verdicts):
            self.refused += transcript.replies[-1].outcome != "ok"
        return verdicts


class TrafficComparison:
    """Creating it picks the requests and validates both sides, and calls no model."""

    def __init__(
        self, a: Suite, b: Suite, period: Period, limit: int, options: Options, *, masked: bool
    ) -> None:
        self._cases: list[Case] = []
        self._budget = options.budget
        sides = [_Served(suite, self._cases) for suite in (a, b)]
        grader = _Served(a, self._cases)
        grader.settings = replace(grader.settings, judges=a.settings.judges)
        self._judges = judges = _Judges(grader, live=True)
        self._replayers = [_Replayer(side, judges) for side in sides]
        read_from(a.settings.trace.url)
        self.traffic = traffic = Traffic(period.phrase, Counter())
        self._pick(sides[0], sides[1], period, limit, masked)
        judges.keep([self._replayers[0].add_case(Transcript(), case) for case in self._cases])
        traffic.graded_by = [guard.name for guard in self._replayers[0].guards] + [*judges.by_name]
        self.runners = [Runner(it.suite, options, it) for it in self._replayers]

    def _pick(self, a: _Served, b: _Served, period: Period, limit: int, masked: bool) -> None:
        traffic, since = self.traffic, period.since or 0
        for request in distinct_requests(a, since, limit, b):
            a.drop_guarded(request.case)
            flaw = "" if masked and request.flaw == MASKED else request.flaw
            if flaw := flaw or self._misfit(request.case):
                traffic.left_out[flaw] += 1
                continue
            self._cases.append(request.case)
            traffic.requests += 1
            traffic.masked += bool(request.flaw)
            if traffic.requests == limit:
                break
        if traffic.left_out and not self._cases:
            lines = [f"no request {period.phrase} can be replayed.", *left_out_lines(traffic)]
            raise CannotMeasure(" ".join(lines))
        if not self._cases:
            raise CannotMeasure(why_none(a, since, period.phrase))

    def _misfit(self, case: Case) -> str:
        for name, replayer in zip("AB", self._replayers, strict=True):
            try:
                replayer.validate(case)
            except UsageError as error:
                self.traffic.misfit = self.traffic.misfit or f"{name}: {error.message}"
                return f"an input that {name} cannot take"
        return ""

    async def run(self) -> Comparison:
        """Both sides are asked at the same time, so that they meet the same load."""
        parts: list[list[SuiteResult]] = []
        done = 0
        while done < len(self._cases) and not any(it.stopped for part in parts for it in part):
            batch = self._cases[done : done + self._batch_size(done)]
            parts.append(await asyncio.gather(*(runner.run(batch) for runner in self.runners)))
            done += len(batch)
        a, b = (self._joined(side) for side in zip(*parts, strict=True))
        if not (a.finished and b.finished):
            raise CannotMeasure(f"no request was asked of both. {(a.notes + b.notes)[-1]}")
        if refused := self._replayers[1].refused:
            replies = count(refused, "reply", "replies")
            b.notes.append(f"In production its own guards would refuse {replies} that passed A's.")
        b.notes += self._overridden()
        return replace(compare(a, b), traffic=self.traffic)

    def _overridden(self) -> Iterator[str]:
        """A trace cannot tell a caller's variable from the default of an older suite."""
        a, b = (runner.suite.settings.vars for runner in self.runners)
        for name, value in b.items():
            if value != a.get(name) and (number := sum(name in it.vars for it in self._cases)):
                requests = count(number, "request")
                yield f'Its "{name}" is not tested by {requests}, whose traces have their own.'

    def _batch_size(self, done: int) -> int:
        """Half of what the money left is likely to buy, so that neither side spends it alone."""
        if not (budget := self._budget):
            return len(self._cases)
        if not budget.spent:
            return done + 1
        return max(1, int((budget.limit - budget.spent) / budget.spent * done / 2))

    def _joined(self, parts: Sequence[SuiteResult]) -> SuiteResult:
        last = parts[-1]
        whole = SuiteResult(
            name=last.name,
            model=last.model,
            total=sum(part.finished for part in parts),
            stopped=last.stopped,
            notes=last.notes,
            seconds=sum(part.seconds for part in parts),
            cases=[case for part in parts for case in part.cases],
        )
        totals = Totals(whole, len(self._judges.by_name))
        for case in whole.cases:
            totals.add(case)
        totals.close()
        return whole
