"""How far each judge of a run can be believed."""

from evalship.evals.audit.agreement import Estimate, Trust
from evalship.evals.judges.judge import Judges
from evalship.evals.result import SuiteResult


def trust(judges: Judges, result: SuiteResult | None = None) -> list[Trust]:
    found = []
    for name, fingerprint in judges.fingerprints.items():
        entry = Trust(name=name, fingerprint=fingerprint)
        found.append(entry)
        labels = [label for label in judges.labels if label.judge == name]
        entry.outdated = sum(label.judged_by != fingerprint for label in labels)
        if not labels or entry.outdated:
            continue
        estimate = Estimate(labels)
        entry.audit = estimate.agreement()
        decided, passed = _decided_by(name, result) if result else (0, 0)
        if result and decided:
            rate, (low, high) = estimate.corrected(passed / decided)
            share = decided / result.total
            entry.corrected_score = rate * share
            entry.corrected_interval = low * share, high * share
    return found


def _decided_by(name: str, result: SuiteResult) -> tuple[int, int]:
    """How many cases hung on this judge's verdict alone, and how many of those it passed."""
    decided = passed = 0
    for case in result.cases:
        others_passed = all(verdict.passed for verdict in case.judges if verdict.name != name)
        # A case that had no context failed without the judge being asked.
        if case.judges and others_passed and case.outcome not in ("judge_error", "ungrounded"):
            decided += 1
            passed += case.passed
    return decided, passed
