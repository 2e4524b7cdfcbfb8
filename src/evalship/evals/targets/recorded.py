"""Outputs that are already in the cases."""

from typing import Any

from evalship.core.errors import UsageError, unknown
from evalship.core.jsontext import as_text
from evalship.evals.targets.answer import Answer, Target
from evalship.suite.case import Case


def recorded_target(column: str) -> Target:
    def output(case: Case) -> Any:
        found: Any = case.vars
        for name in [column] if column in found else column.split("."):
            known = found if isinstance(found, dict) else {}
            if name not in known:
                raise UsageError(unknown("column", name, known))
            found = found[name]
        return found

    async def answer(case: Case, repeat: int, fresh: bool) -> Answer:
        return Answer(as_text(output(case)))

    return Target(answer, output)
