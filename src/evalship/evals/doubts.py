"""Cases that are more likely at fault than the feature is."""

from collections import defaultdict
from collections.abc import Container, Iterable

from evalship.cases import Case
from evalship.checks import join_first, normalise, preview, rejecting_guard
from evalship.core.jsontext import as_text
from evalship.core.transcript import Transcript
from evalship.evals.case_result import shown_variables
from evalship.evals.case_runner import CaseRunner

_MOST_GUARDS = 3


def doubts(
    runner: CaseRunner, cases: Iterable[Case], failed: Container[str] | None = None
) -> list[str]:
    """A sentence for each kind of doubt. With `failed`, just those that touch one of these ids."""
    rejected: dict[str, list[str]] = defaultdict(list)
    answers: dict[int, int] = {}  # Only hashes, since the cases may not fit in memory.
    suspects, clashing = set(), set()
    for case in filter(_has_answer, cases):
        question, answer = hash(_question(runner, case)), hash(_answer(case))
        if answers.setdefault(question, answer) != answer:
            clashing.add(question)
        if failed is None or case.id in failed:
            suspects.add(question)
            checks = runner.checks_for(case)
            if checks[1:] and (
                guard := rejecting_guard(checks, runner.add_case(Transcript(), case))
            ):
                rejected[guard.name].append(_named(case))
    notes = [
        f"{len(found):,} {'cases' if found[1:] else 'case'} can never pass, since {name} rejects "
        f"the expected answer: {join_first(found)}. Correct expect, or the check."
        for name, found in list(rejected.items())[:_MOST_GUARDS]
    ]
    if clashes := _clashes(runner, cases, clashing & suspects):
        notes.append(
            f"{len(clashes):,} {'inputs have' if clashes[1:] else 'input has'} different expected "
            f"answers: {join_first(clashes, 2, '; ')}. Keep one, or list both in one expect."
        )
    return notes


def _clashes(runner: CaseRunner, cases: Iterable[Case], hashes: set[int]) -> list[str]:
    given: dict[str, dict[str, str]] = defaultdict(dict)
    for case in filter(_has_answer, cases if hashes else ()):
        if hash(question := _question(runner, case)) in hashes:
            given[question].setdefault(_answer(case), _named(case))
    return [join_first([*one.values()], between=" but ") for one in given.values() if len(one) > 1]


def _has_answer(case: Case) -> bool:
    return case.expect is not None and not case.turns


def _question(runner: CaseRunner, case: Case) -> str:
    """All that the target is given, and how the case is checked."""
    if runner.pipeline:
        variables = {name: case.vars.get(name) for name in runner.suite.prompt.names}
    else:
        variables = shown_variables(case, runner.suite.recorded or "") if case.vars else {}
    files = [file.digest for file in case.files]
    return repr((case.given, sorted(variables.items()), case.context, files, case.checks))


def _answer(case: Case) -> str:
    return normalise(as_text(case.expect))


def _named(case: Case) -> str:
    return f"[{case.id[:40]}] expects {preview(case.expect, 30)}"
