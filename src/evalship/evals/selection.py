"""A suite's cases, all validated before any is run, and the ones that were asked for."""

from collections.abc import Iterator, Sequence
from hashlib import sha256

from evalship.cases import Case
from evalship.core.errors import UsageError, unknown
from evalship.core.jsontext import encode
from evalship.evals import runs
from evalship.evals.case_runner import CaseRunner
from evalship.evals.result import Summary
from evalship.evals.runs import Journal
from evalship.suite import Suite

_HELD_BYTES = 4 * 2**20  # Larger sets are read again for each pass.


class Selection:
    """Can be iterated any number of times. `digest` changes when any of its cases does."""

    def __init__(
        self, case_runner: CaseRunner, only: Sequence[str], skip: set[str], limit: int | None
    ) -> None:
        self._suite = case_runner.suite
        self._only = frozenset(only)
        self._skip = skip
        self._limit = limit
        self.names: set[str] = set()  # The ids and tags that `only` could have named.
        self.has_context = False
        self.has_budget = False  # Whether a check reads latency or cost.
        self._count, size, digest = 0, 0, sha256()
        held: list[Case] | None = []
        for case in self._suite.cases():
            case_runner.validate(case)
            self.has_context = self.has_context or bool(case.context) or "context" in case.vars
            if case.checks or case.turns or not self._count:
                checks = case_runner.checks_for(case)
                self.has_budget |= any("usage" in check.kind.needs for check in checks)
            if only:
                self.names.update((case.id, *case.tags))
            if self._takes(case, self._count):
                self._count += 1
                content = _content(case)
                digest.update(content)
                size += len(content)
                if held is not None and (size < _HELD_BYTES or self._suite.path is None):
                    held.append(case)
                else:
                    held = None
        self._held = held
        self.digest = digest.hexdigest()

    def _takes(self, case: Case, taken: int) -> bool:
        if self._only and case.id not in self._only and self._only.isdisjoint(case.tags):
            return False
        return case.id not in self._skip and taken != self._limit

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[Case]:
        return self._read_again() if self._held is None else iter(self._held)

    def _read_again(self) -> Iterator[Case]:
        taken, digest = 0, sha256()
        for case in self._suite.cases():
            if self._takes(case, taken):
                taken += 1
                digest.update(_content(case))
                yield case
        if digest.hexdigest() != self.digest:
            message = "the cases changed while they were being run. Run the suite again."
            raise UsageError(message, self._suite.where("cases"))


def _content(case: Case) -> bytes:
    files = [file.digest for file in case.files]
    fields = case.id, case.input, case.expect, case.vars, case.context, files, case.checks
    parts = *fields, *case.turns
    try:
        return encode((parts, case.tags, case.critical))
    except (TypeError, ValueError, RecursionError):  # An input from Python with no JSON form.
        return ascii(parts).encode()


def check_names(only: Sequence[str], selections: Sequence[Selection]) -> None:
    """Refuse an `--only` that matches nothing, which would otherwise look like a pass."""
    names = set[str]().union(*(selection.names for selection in selections))
    for name in only:
        if name not in names:
            known = sorted(names) if len(names) < 5000 else []
            hint = unknown("tag or id", name, known, list_known=False)
            raise UsageError(f"--only: {hint}")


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
    """This suite's stored run in the command that was interrupted, if it had started."""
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
