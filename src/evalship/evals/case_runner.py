"""One case, from its input to its result: ask the target, run the checks, then the judges."""

import re
from collections.abc import Iterable
from typing import TYPE_CHECKING

from msgspec.structs import replace

from evalship.cases import Case, Turn
from evalship.checks import Check, grade, with_wrapping
from evalship.core.errors import UsageError
from evalship.core.outcomes import UNANSWERED, Outcome
from evalship.core.reply import Reply, Verdict
from evalship.core.scope import InScope, Scope, current_scope
from evalship.core.secrets import remember_environment
from evalship.core.steps import Step
from evalship.core.transcript import Transcript
from evalship.core.usercode import Crashed
from evalship.evals import case_result
from evalship.evals.case_checks import CaseChecks
from evalship.evals.conversation import Conversation, at_turn
from evalship.evals.missing_chunks import require_no_placeholder
from evalship.evals.result import CaseResult
from evalship.evals.targets.exceptions import classify
from evalship.evals.targets.target import app_target, prompt_target
from evalship.pipeline import Pipeline, assemble
from evalship.providers import embedder
from evalship.suite import Suite

if TYPE_CHECKING:
    from evalship.evals.judges.judge import Judges
    from evalship.evals.simulated_user import UserModel

_ANY_TURN = Turn("Hello")  # Stands for what a simulated user will say.


class CaseRunner:
    def __init__(self, suite: Suite, *, fresh: bool) -> None:
        self.suite = suite
        self.fresh = fresh
        self.pipeline: Pipeline | None = None
        self.judges: Judges | None = None
        self.user: UserModel | None = None
        self.checks = CaseChecks(suite)
        self.checks_for = self.checks.all
        self._recorded = suite.recorded
        self.runs_app = bool(suite.settings.target) and not suite.recorded
        self._embeds = False
        self._rendered: set[tuple[str, ...]] = set()
        settings = suite.settings
        if settings.target:
            self.target = app_target(suite, settings.target, self.checks_for)
            remember_environment()  # The app's keys, which its errors may quote.
        else:
            with suite.errors_at("trace"):
                self.pipeline = assemble(suite.for_evals().plan())
            self.target = prompt_target(suite, self.pipeline)
        if settings.judges:
            from evalship.evals.judges import judge

            self.judges = judge.Judges(suite)
        if suite.user:
            from evalship.evals import simulated_user

            self.user = simulated_user.UserModel(suite, suite.user)

    def prepare(self) -> None:
        """Raise CannotMeasure for a missing key, and load the embedder before timeouts start."""
        self.target.require_keys()
        if self.judges:
            self.judges.require_keys()
        if self.user:
            self.user.pipeline.require_keys()
        if self._embeds:
            embedder.load()

    def validate(self, case: Case) -> None:
        """Raise now whatever would keep this case from being run or graded."""
        try:
            require_no_placeholder(case)
            if case.turns or self.user:
                self._validate_conversation(case)
            else:
                self._validate_target(case)
                self._validate_checks(case, self.checks_for(case))
            if self.judges:
                self.judges.validate(case)
        except UsageError as error:
            raise self.suite.explain(case, error) from None

    def _validate_target(self, case: Case) -> None:
        # A plain prompt that renders for one text renders for any with the same variables.
        if self.pipeline and self.suite.prompt.is_plain and type(case.input) is str:
            if (names := tuple(case.vars)) not in self._rendered:
                self.target.validate(case)
                self._rendered.add(names)
        else:
            self.target.validate(case)

    def _validate_conversation(self, case: Case) -> None:
        if self.user:
            self.user.validate(case)
        checks = self.checks.at_end(case)
        self._validate_checks(case, checks)
        is_checked = bool(checks or self.judges)
        for number, turn in enumerate(case.turns or [_ANY_TURN], 1):
            asked = at_turn(case, [{"role": "user", "content": turn.user}], turn.expect)
            self.target.validate(asked)
            try:
                checks = self.checks.at_turn(case, turn)
                self._validate_checks(asked, checks)
            except UsageError as error:
                raise UsageError(f"turn {number}: {error.message}") from None
            is_checked |= bool(checks)
        if not is_checked:
            raise UsageError(
                "nothing would be checked. Give a turn an `expect` or `checks`, as in "
                "{user: Where is my parcel?, expect: on its way}."
            )

    def _validate_checks(self, case: Case, checks: list[Check]) -> None:
        transcript = None
        for check in checks:
            if "embedder" in check.kind.needs and not self._embeds:
                embedder.require_embedder()  # Only now, since production never runs it.
                self._embeds = True
            if check.kind.is_number and case.semicolons and case.expect:
                _require_one_reading(case.expect)
            if check.reads:  # Any other was validated when it was built.
                transcript = transcript or self.add_case(Transcript(), case)
                check.validate(transcript)

    async def run(self, case: Case, repeat: int = 0) -> CaseResult:
        # Checks' own model calls are collected apart: their outages count, but not their cost.
        by_checks: list[Step] = []
        with InScope(Scope("eval", self.fresh, repeat)):
            if case.turns or self.user:
                result = await self._converse(case, by_checks)
            else:
                transcript = self.add_case(await self.target.answer(case), case)
                result = case_result.begin(case, transcript, self._recorded)
                if transcript.messages:
                    checks = self.checks_for(case)
                    result.checks = await self._check(checks, checks, transcript, by_checks)
                    case_result.conclude(result, result.checks)
                    if self.judges and result.outcome == "ok":
                        case_result.add_judging(result, *await self.judges.grade(transcript))
                case_result.add_outage(result, transcript.steps)
        if len(result.steps) > 1:
            case_result.mark_errors(result, self.checks_for(case))
        if by_checks:
            case_result.add_outage(result, by_checks)
        return case_result.finish(result, case, repeat, self._recorded)

    async def _converse(self, case: Case, by_checks: list[Step]) -> CaseResult:
        conversation = Conversation(self.target, case, current_scope())
        replies: list[Reply] = []
        failure = None
        if self.user:
            replies, failure = await self.user.talk(case, conversation)
        for turn in case.turns:
            if not conversation.is_broken:
                await conversation.say(turn.user)
        whole = self.add_case(conversation.so_far(), case)
        result = case_result.begin(case, whole, None)
        result.latency = sum(run.latency for run in conversation.runs)
        if conversation.is_broken:
            result.reason = f"turn {len(conversation.runs)}: {result.reason}"
        elif case.turns and case.expect is None:
            result.expect = case.turns[-1].expect
        if failure is None:
            await self._grade_conversation(result, case, conversation, whole, by_checks)
        for run in conversation.runs:
            case_result.add_outage(result, run.steps)
        case_result.add_user(result, replies, failure)
        return result

    async def _grade_conversation(
        self,
        result: CaseResult,
        case: Case,
        conversation: Conversation,
        whole: Transcript,
        by_checks: list[Step],
    ) -> None:
        every = self.checks_for(case)
        graded: list[tuple[Transcript, list[Verdict]]] = []
        for number, run in enumerate(conversation.runs, 1):
            turn = case.turns[number - 1] if case.turns else _ANY_TURN
            asked = at_turn(case, run.input, turn.expect)
            self.add_case(run, asked)
            checks = self.checks.at_turn(case, turn) if run.messages else []
            verdicts = await self._check(checks, every, run, by_checks)
            for at, check in enumerate(checks):
                if check.reads_conversation and not check.is_guard and number > 1:
                    so_far = self.add_case(conversation.so_far(number), asked)
                    [verdicts[at]] = await self._check([check], every, so_far, by_checks)
            graded.append((run, verdicts))
        # The gate follows each turn of a script apart. A simulated user's turns differ each time.
        result.checks = case_result.of_turns(result, graded, apart=bool(case.turns))
        if not conversation.is_broken:
            result.checks += await self._check(self.checks.at_end(case), every, whole, by_checks)
        case_result.conclude(result, result.checks)
        if self.judges and result.outcome == "ok":
            await self._judge_conversation(result, self.judges, conversation.runs, whole)

    async def _judge_conversation(
        self, result: CaseResult, judges: "Judges", runs: list[Transcript], whole: Transcript
    ) -> None:
        """A judge that compares with `expect` is asked about each turn that has one."""
        comparing = [name for name, judge in judges.by_name.items() if judge.needs_expect]
        graded, spent = [], []
        for run in runs:
            verdicts, replies = await judges.grade(run, comparing * (run.expect is not None))
            graded.append((run, verdicts))
            spent += replies
        last = [
            name for name in judges.by_name if whole.expect is not None or name not in comparing
        ]
        verdicts, replies = await judges.grade(whole, last)
        verdicts = case_result.merged([*case_result.of_turns(result, graded), *verdicts])
        case_result.add_judging(result, verdicts, spent + replies)

    def add_case(self, transcript: Transcript, case: Case) -> Transcript:
        """Add what the checks need from the case. Retrieved chunks replace the case's context."""
        transcript.input, transcript.expect = case.input, case.expect
        transcript.vars = self.suite.variables(case.input, case.vars)
        transcript.context = case.context
        for step in transcript.steps:
            if step.kind == "retrieval" and step.output is not None:
                transcript.context = step.output
        return transcript

    async def _check(
        self, checks: list[Check], every: list[Check], transcript: Transcript, by_checks: list[Step]
    ) -> list[Verdict]:
        """The verdicts of `checks`, which are some or all of `every` check of the case."""
        # A prompt's guards have run already. One that crashed is run again, since the pipeline
        # cannot tell if it met an outage.
        guarded = transcript.replies[-1].verdicts if self.pipeline and checks else ()
        known = {v.name: v for v in guarded if v.outcome != "crashed"}
        left, places = [], []
        for at, check in enumerate(checks):
            if check.name in known:
                places.append(at)
            else:
                left.append(check)
        verdicts = await self._grade(left, transcript, by_checks) if left else []
        for at in places:
            verdicts.insert(at, known[checks[at].name])
        if not transcript.text.strip() and transcript.tool_calls and not _reads_calls(every):
            # Skipping such a reply is right in production, but here it would pass untested.
            reason = "the reply only calls a tool, and no check expects a call"
            for at, check in enumerate(checks):
                if check.skips_tool_replies:
                    verdicts[at] = Verdict(check.name, False, check.outcome, reason)
        return with_wrapping(checks, transcript, verdicts)

    async def _grade(
        self, checks: list[Check], transcript: Transcript, by_checks: list[Step]
    ) -> list[Verdict]:
        grading = grade(checks, transcript, self.suite.settings.timeout, _outcome_of)
        for check in checks:
            if check.kind.is_function:  # No other can call a model.
                with InScope(replace(current_scope(), steps=by_checks)):
                    return await grading
        return await grading


async def _outcome_of(crash: Crashed) -> Outcome:
    outcome = (await classify(crash)).outcome
    return outcome if outcome in UNANSWERED else "crashed"


def _require_one_reading(expect: object) -> None:
    if found := re.search(r"(?<![\d.,])([1-9]\d{0,2})[.,](\d{3})(?![\d.,]*\d)", str(expect)):
        whole, rest = found.groups()
        raise UsageError(
            f'in a file with semicolons, "{found[0]}" could be read two ways. '
            f"Write {whole}{rest} or {whole},{rest}0."
        )


def _reads_calls(checks: Iterable[Check]) -> bool:
    """Whether some check has something to grade in a run that ends with no text."""
    return any(
        "tool_calls" in check.kind.needs
        or "tool_calls" in check.variables
        or "state" in check.kind.needs
        or check.needs_steps
        or check.parts
        or (check.is_guard and not check.skips_tool_replies)
        for check in checks
    )
