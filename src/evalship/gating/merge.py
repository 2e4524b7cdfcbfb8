"""One baseline from the two sides of a merge conflict, with the losses that either accepted."""

from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from fractions import Fraction
from pathlib import Path

from evalship.core.errors import UsageError
from evalship.core.files import read_text
from evalship.gating.baseline import Baseline, Fingerprint, Record, parse_baseline
from evalship.gating.inventory import Inventory
from evalship.gating.tally import Tally

# The sides that the lines after each of git's markers belong to. "|" opens their common ancestor.
_SIDES = {"<" * 7: (0,), "|" * 7: (), "=" * 7: (1,), ">" * 7: (0, 1)}


def resolve(path: Path, inventory: Inventory) -> Baseline:
    """Merge a file that has conflict markers. If both sides changed a case, the lower one stays."""
    ours, theirs = (inventory.match(parse_baseline(side, str(path))) for side in _sides(path))
    cases, ancestor = dict(theirs.cases), _ancestor(path, inventory)
    for id, record in ours.cases.items():
        other, was = cases.get(id), ancestor.get(id)
        if other and other.digest == record.digest:
            cases[id] = (
                other if record == was else record if other == was else _lower(record, other)
            )
        elif not other or other.digest != inventory.digests.get(id):
            cases[id] = record
    a, b, now = ours.fingerprint, theirs.fingerprint, inventory.fingerprint
    fingerprint = Fingerprint(
        _nearest(a.feature, b.feature, now.feature),
        _nearest(a.checks, b.checks, now.checks),
        _nearest(a.judges, b.judges, now.judges),
    )
    reasons = [*ours.reasons, *(Counter(theirs.reasons) - Counter(ours.reasons)).elements()]
    return Baseline(fingerprint, cases, ours.columns, ours.served_models, reasons)


def _ancestor(path: Path, inventory: Inventory) -> dict[str, Record]:
    """The cases before the branches parted, which git keeps until the conflict is resolved."""
    import subprocess

    command = ["git", "-C", str(path.parent), "cat-file", "blob", f":1:./{path.name}"]
    with suppress(OSError, UsageError):
        text = subprocess.run(command, capture_output=True).stdout.decode("utf-8-sig", "replace")
        return inventory.match(parse_baseline(text, str(path))).cases
    return {}


def _sides(path: Path) -> list[str]:
    """Each side's text. The other side's lines are blank, so that errors name the right line."""
    sides: list[list[str]] = [[], []]
    owners: tuple[int, ...] = (0, 1)
    for line in read_text(path).split("\n"):
        if line[:7] in _SIDES:
            owners, line = _SIDES[line[:7]], ""
        for at, side in enumerate(sides):
            side.append(line if at in owners else "")
    return ["\n".join(side) for side in sides]


def _lower(a: Record, b: Record) -> Record:
    def share(tally: Tally) -> Fraction:
        return Fraction(*tally.total)

    checks = a.checks | b.checks
    for name in a.checks.keys() & b.checks.keys():
        checks[name] = min(a.checks[name], b.checks[name], key=share)
    return Record(
        a.id,
        a.digest,
        min(a.passed, b.passed, key=share),
        dict(sorted(checks.items())),
        max(a.crashes, b.crashes),
        max(filter(None, [a.cost, b.cost]), default=None),
        max(filter(None, [a.latency, b.latency]), default=None),
    )


def _nearest(a: Mapping[str, str], b: Mapping[str, str], now: Mapping[str, str]) -> dict[str, str]:
    """Both sides' hashes, with today's wherever one side has recorded it."""
    return {**b, **a} | {name: hash for name, hash in b.items() if hash == now.get(name)}
