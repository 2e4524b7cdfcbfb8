"""What a baseline holds, and how runs become one."""

from collections.abc import Mapping, Sequence
from statistics import median

from msgspec import Struct

from evalship.evals.gate.spend import Typical, pool, typical
from evalship.evals.gate.tally import Run, Tally, tally


class Fingerprint(Struct, forbid_unknown_fields=True, omit_defaults=True):
    """Hashes of all that a result depends on, apart from the cases."""

    feature: dict[str, str] = {}  # The prompt, the models and so on.
    checks: dict[str, str] = {}
    judges: dict[str, str] = {}


class Record(Struct, forbid_unknown_fields=True, omit_defaults=True, gc=False):
    """One case, and one line of the file."""

    id: str
    digest: str  # Tells an edited case from the one that was measured.
    passed: Tally
    checks: dict[str, Tally] = {}
    crashes: int = 0  # Runs that gave no output to check.
    cost: Typical | None = None
    latency: Typical | None = None


class Baseline(Struct):
    fingerprint: Fingerprint
    cases: dict[str, Record]
    columns: list[str] | None = None  # Those that the digests cover. Format 1 covered them all.

    def shared(self, digests: Mapping[str, str]) -> list[Record]:
        """The cases that are still in the suite as they were measured, in the suite's order."""
        found = ((self.cases.get(id), digest) for id, digest in digests.items())
        return [record for record, digest in found if record and record.digest == digest]


def record(id: str, digest: str, runs: Sequence[Run], *, cost: bool, latency: bool) -> Record:
    """Count a case's runs. Cost and latency never repeat exactly, so each is kept only if gated."""
    results = {
        name: [seen for run in runs if (seen := run.result(name)) is not None]
        for name in {name for run in runs for name in run.checks}
    }
    return Record(
        id,
        digest,
        tally((sum([run.passed for run in runs]), len(runs))),
        {name: tally((sum(seen), len(seen))) for name, seen in sorted(results.items())},
        sum([run.crashed for run in runs]),
        typical([run.cost or 0.0 for run in runs]) if cost else None,
        typical([run.latency for run in runs], median) if latency else None,
    )


def pooled(old: Record, new: Record) -> Record:
    """A case with one more day of runs."""
    checks = dict(old.checks)
    for name, today in new.checks.items():
        passes, runs = checks[name].total if name in checks else (0, 0)
        checks[name] = tally((passes + today.passes, runs + today.runs))
    weight = old.passed.runs / (old.passed.runs + new.passed.runs)
    return Record(
        new.id,
        new.digest,
        tally(*old.passed.days, *new.passed.days),
        dict(sorted(checks.items())),
        old.crashes + new.crashes,
        pool(old.cost, new.cost, weight),
        pool(old.latency, new.latency, weight),
    )
