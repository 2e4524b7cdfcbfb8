"""Checks a case before it is added to a suite, with no model, key or extra."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

from evalship.cases import Case
from evalship.checks import Check, cell_json, grade
from evalship.core import runtime
from evalship.core.errors import EvalshipError, UsageError
from evalship.core.jsontext import as_text
from evalship.core.reply import Verdict
from evalship.core.scope import InScope, Scope
from evalship.core.transcript import Transcript
from evalship.evals.case_checks import CaseChecks
from evalship.evals.missing_chunks import require_no_placeholder
from evalship.evals.targets.target import app_target
from evalship.suite import Suite


class NewCases:
    def __init__(self, suite: Suite) -> None:
        self.suite = suite
        self._validators: list[Callable[[Case], object]] = [require_no_placeholder]
        settings = suite.settings
        # An app or a judge that cannot be loaded on this machine is no fault of the case's.
        with suppress(EvalshipError), InScope(Scope("eval")):
            if settings.target and not suite.recorded:
                target = app_target(suite, settings.target, CaseChecks(suite).all)
                self._validators.append(target.validate)
        with suppress(EvalshipError):
            if settings.judges:
                from evalship.evals.judges.judge import Judges

                self._validators.append(Judges(suite).validate)

    def validate(self, case: Case) -> None:
        """Raise UsageError if the case would stop the suite, or no reply could pass it."""
        suite = self.suite
        if not as_text(case.expect).strip() and suite.needs.expect(case):
            raise UsageError("the suite's checks need the right answer, and it is blank.")
        if not suite.settings.target:
            suite.request(case.input, case.vars, case.context, is_case=True)
        for validate in self._validators:
            validate(case)
        for check in suite.checks:
            check.validate(self._transcript(case, ""))
        self._require_passable(case)

    def failures(self, case: Case, checks: list[Check], text: str) -> list[Verdict]:
        """Which of these checks an answer fails, of those that read only its text."""
        quick = [it for it in checks if it.kind.make and it.kind.needs == ("text",)]
        run = self._transcript(case, text)
        verdicts = runtime.run(grade(quick, run, self.suite.settings.timeout)) if quick else []
        return [verdict for verdict in verdicts if not verdict.passed]

    def _require_passable(self, case: Case) -> None:
        """What must equal `expect` must also pass the guards that read the same part of a reply."""
        guards = [check for check in self.suite.checks if check.is_guard]
        for check in self.suite.checks:
            if not (check.kind.make_for_field and "expect" in check.variables):
                continue
            expect = cell_json(case.expect)
            if check.selectors and not check.at:
                continue
            if check.at and not isinstance(expect, dict):
                expect = _nested(check.at, expect)
            same = [it for it in guards if it.at == check.at or not check.at]
            # A list is either the answer, or several of which any is right.
            answers = [expect, *expect] if isinstance(expect, list) else [expect]
            failed = [self.failures(case, same, as_text(answer)) for answer in answers]
            if expect is not None and all(failed):
                first = failed[-1][0]
                raise UsageError(
                    f'no reply could pass, since the right answer fails "{first.name}": '
                    f"{first.reason.rstrip('.')}."
                )

    def _transcript(self, case: Case, text: str) -> Transcript:
        run = Transcript.of_answer(text, input=case.input, context=case.context)
        run.expect, run.vars = case.expect, self.suite.variables(case.input, case.vars)
        return run


def _nested(path: str, value: Any) -> Any:
    """The reply that has this value at a path such as `a.b`. None if the path is not so simple."""
    for key in reversed(path.split(".")):
        if not key.isidentifier():
            return None
        value = {key: value}
    return value
