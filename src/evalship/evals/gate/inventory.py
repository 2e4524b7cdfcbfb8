"""What a suite is made of today, in the terms that a baseline keeps."""

from collections.abc import Mapping
from hashlib import sha256

from evalship.core.jsontext import canonical
from evalship.evals.gate.baseline import Fingerprint
from evalship.evals.gate.verdict import Edit
from evalship.evals.runner import Runner
from evalship.suite.case import Case


class Inventory:
    def __init__(self, runner: Runner) -> None:
        self._examiner = runner.examiner
        suite = runner.suite
        self._recorded = suite.recorded
        judges = runner.judges.fingerprints if runner.judges else {}
        self.fingerprint = Fingerprint(
            {part: _hash(value) for part, value in suite.feature_fingerprints().items()},
            dict(sorted((check.name, _hash(check.fingerprint)) for check in suite.checks)),
            {name: _hash(judges[name]) for name in sorted(judges)},
        )
        self.digests: dict[str, str] = {}  # In the order of the file.
        self.critical: list[str] = []
        for case in runner.cases:
            self.digests[case.id] = self._digest(case)
            if case.critical:
                self.critical.append(case.id)

    def _digest(self, case: Case) -> str:
        """Changes with what the case asks or expects. Tags and `critical` are no part of that."""
        checks = self._examiner.checks_for(case)
        own = [check.fingerprint for check in checks[len(checks) - len(case.checks) :]]
        vars, context = case.vars, case.context
        if self._recorded:
            # Outputs, and the chunks and timings recorded with them, are what is being gated.
            read = {name for check in checks for name in check.variables}
            vars = {name: vars[name] for name in read & vars.keys() - {self._recorded}}
            context = ()
        files = [file.digest for file in case.files]
        return _hash((case.input, case.expect, vars, context, files, own))


def edits(before: Mapping[str, str], now: Mapping[str, str]) -> dict[str, Edit]:
    """What became of each name whose hash is not what it was."""
    return {
        name: "added" if name not in before else "removed" if name not in now else "edited"
        for name in {**before, **now}
        if before.get(name) != now.get(name)
    }


def _hash(data: object) -> str:
    try:
        text = canonical(data)
    except TypeError:  # Keys that are not all text cannot be sorted.
        text = ascii(data).encode()
    # A checkout on Windows changes the line ends inside a cell, which edits nothing.
    return sha256(text.replace(rb"\r\n", rb"\n")).hexdigest()[:8]
