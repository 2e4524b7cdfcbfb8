"""Which checks apply to a case and, in a conversation, to each of its turns."""

from typing import Any

from msgspec.structs import replace

from evalship.cases import Case, Turn
from evalship.checks import Check
from evalship.core.jsontext import canonical
from evalship.suite import Suite


class CaseChecks:
    def __init__(self, suite: Suite) -> None:
        self._suite = suite
        self._built: dict[bytes, list[Check]] = {}

    def all(self, case: Case) -> list[Check]:
        """The suite's checks, then the case's own."""
        if case.turns:
            return [*self._suite.checks, *self.own(case)]
        return [*self._shared(case), *self._own(case)] if case.checks else self._suite.checks

    def own(self, case: Case) -> list[Check]:
        """Those that a case or its turns list. To move one to another turn is to edit it."""
        of_turns = [
            replace(check, fingerprint=[number, check.fingerprint])
            for number, turn in enumerate(case.turns, 1)
            for check in self._own(turn)
        ]
        return of_turns + self._own(case)

    def at_turn(self, case: Case, turn: Turn) -> list[Check]:
        """Guards, a script's budgets, and the rest of the suite's if the turn has an `expect`."""
        has_budgets = not _is_graded_whole(case)
        shared = [
            check
            for check in self._suite.checks
            if check.is_guard
            or (has_budgets and check.outcome == "over_budget")
            or (turn.expect is not None and not _waits_for_the_end(check))
        ]
        return shared + self._own(turn)

    def at_end(self, case: Case) -> list[Check]:
        """The checks on a conversation as a whole."""
        shared = [check for check in self._shared(case) if not check.is_guard]
        if not _is_graded_whole(case):
            shared = list(filter(_waits_for_the_end, shared))
        elif case.expect is None and case.has_script:
            shared = [check for check in shared if "expect" not in check.variables]
        return shared + self._own(case)

    def _shared(self, holder: Case | Turn) -> list[Check]:
        # The default `equals` does not apply to a case with checks of its own and no `expect`.
        applies = self._suite.settings.checks or holder.expect is not None or not holder.checks
        return self._suite.checks if applies else []

    def _own(self, holder: Case | Turn) -> list[Check]:
        return self._build(holder.checks, self._shared(holder)) if holder.checks else []

    def _build(self, specs: tuple[Any, ...], shared: list[Check]) -> list[Check]:
        key = canonical([specs, len(shared)])
        if key not in self._built:
            if len(self._built) > 1000:
                self._built.clear()
            checks = list(shared)
            for spec in specs:
                checks.append(self._suite.build_check(spec, "cases", checks))
            self._built[key] = checks[len(shared) :]
        return self._built[key]


def _is_graded_whole(case: Case) -> bool:
    return case.expect is not None or all(turn.expect is None for turn in case.turns)


def _waits_for_the_end(check: Check) -> bool:
    """Whether it asks for something that any turn may say, whatever a turn expects."""
    return check.reads_conversation and "expect" not in check.reads
