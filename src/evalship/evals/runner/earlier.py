"""What `--failed` and `--resume` take from a suite's stored runs."""

from collections.abc import Iterator

from evalship.core.errors import UsageError
from evalship.evals import runs
from evalship.evals.journal import Journal
from evalship.evals.result import Summary
from evalship.suite.suite import Suite


def passed_before(suite: Suite, *, resuming: bool) -> set[str]:
    """The cases whose latest result is a pass. One that has no result has not passed."""
    latest: dict[str, bool] = {}
    stored = False
    for age, (summary, _, journal) in enumerate(_runs(suite)):
        if resuming and age == 0 and not summary.complete:
            continue  # That run chose its cases from the ones before it.
        stored = True
        passed: dict[str, bool] = {}
        for case in journal.recover():
            passed[case.id] = passed.get(case.id, True) and case.passed
        latest = passed | latest
        if summary.complete and not summary.selection:
            break
    if not stored:
        raise UsageError("--failed needs an earlier run. Run it without.", suite.where())
    return {id for id, passed in latest.items() if passed}


def to_resume(suite: Suite, digest: str) -> tuple[Summary, Journal] | None:
    """The suite's part in a command that was cut short, if it had begun."""
    for summary, earlier, journal in _runs(suite):
        if summary.complete:
            unfinished = (run.batch for run in runs.history()[0] if not run.complete)
            if earlier != digest or summary.batch not in unfinished:
                return None
        elif earlier != digest:
            raise UsageError(
                "cannot resume: the suite, its cases or the options have changed since that run. "
                "Put them back, or run without --resume.",
                suite.where(),
            )
        journal.recover().forget_unanswered()
        return summary, journal
    return None


def _runs(suite: Suite) -> Iterator[runs.Stored]:
    stored = runs.of_suite(suite.name, suite.path)
    return (run for run in stored if run.summary.chosen == suite.chosen_ids)
