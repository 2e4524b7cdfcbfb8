"""What a suite is made of today, in the terms that a baseline keeps, and which case is which.

A case is its input, its files, its own checks, and the columns that something reads. Its id is only
a name, and a column that nothing reads is a note: neither decides whether it has been edited.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import lru_cache
from unicodedata import normalize

from msgspec.structs import replace

from evalship.cases import Case, snake_case
from evalship.checks import Check
from evalship.core.jsontext import Json, as_text, parse_json
from evalship.evals import Edit, Runner
from evalship.gating.baseline import Baseline, Fingerprint, Record
from evalship.suite import Suite
from evalship.suite.fingerprint import feature_fingerprints
from evalship.suite.version import digest as _hash
from evalship.suite.version import stable_bytes

_snake_case = lru_cache(maxsize=1024)(snake_case)


def fingerprint_of(suite: Suite, judges: Mapping[str, str] | None = None) -> Fingerprint:
    return Fingerprint(
        {part: _hash(value) for part, value in feature_fingerprints(suite).items()},
        dict(sorted((check.name, _hash(check.fingerprint)) for check in suite.checks)),
        {name: _hash(value) for name, value in sorted((judges or {}).items())},
        suite.version,
        suite.version_parts(),
    )


class Inventory:
    def __init__(self, runner: Runner) -> None:
        self._cases, self._case_runner = runner.cases, runner.case_runner
        self._suite = suite = runner.suite
        self.fingerprint = fingerprint_of(
            suite, runner.judges.fingerprints if runner.judges else None
        )
        self.columns = self._read_columns()
        self.digests: dict[str, str] = {}  # In the order of the file.
        self.critical: list[str] = []
        for case in runner.cases:
            self.digests[case.id] = self.digest(case, self.columns)
            if case.critical:
                self.critical.append(case.id)

    def _read_columns(self) -> list[str]:
        suite, target = self._suite, self._case_runner.target
        names = {*target.reads, *_read_by(suite.checks)}
        if judges := self._case_runner.judges:
            names.update(["expect", "context"], *(judge.reads for judge in judges.by_name.values()))
        if target.takes_input:  # A case with no input is handed over as all of its variables.
            for case in self._cases:
                if case.input is None:
                    names.update(name for name, value in case.vars.items() if value != "")
        return sorted(set(map(_snake_case, names)) - {"input"})

    def _own_checks(self, case: Case) -> list[Check]:
        return self._case_runner.checks.own(case) if case.checks or case.turns else []

    def digest(self, case: Case, columns: Collection[str]) -> str:
        """Two hashes: of the input, files and own checks, and of the values in these columns."""
        cells = {_snake_case(k): value for k, value in case.vars.items() if k not in case.inferred}
        cells["expect"] = case.expect
        if case.has_script:
            cells["expect"] = [_spelling(it) for it in case.expects]
        if recorded := self._suite.recorded:
            # Outputs, and the chunks that were recorded with them, are what is being gated.
            cells.pop(_snake_case(recorded), None)
        elif case.context:
            cells["context"] = case.context
        if own := self._own_checks(case):
            columns = {*columns, *map(_snake_case, _read_by(own))}
        # The names are left out of the hash, so that a column can be renamed.
        values = sorted(filter(None, [_spelling(cells.get(name)) for name in columns]))
        checks = sorted(_hash(check.fingerprint) for check in own)
        files = [file.digest for file in case.files]
        return f"{_hash((_spelling(case.input), files, checks))}.{_hash(values)}"

    def match(self, baseline: Baseline) -> Baseline:
        """The baseline, with today's id and digest on the record of each case that is unedited."""
        pairs = _Pairs(baseline.cases)
        then = baseline.columns
        if then is None:
            pairs.add(self._keyed(lambda case: [self._format_1_digest(case, case.vars)], pairs))
            pairs.add(self._keyed(self._format_1_guesses, pairs))
        else:
            if then != self.columns:  # So that no edit to a prompt or check changes a case.
                pairs.add(self._keyed(lambda case: [self.digest(case, then)], pairs))
            pairs.add({id: [digest] for id, digest in self.digests.items()})
            # A column that is no longer read may have been deleted or renamed.
            if not set(then) <= set(self.columns):
                inputs = {id: [_first_half(digest)] for id, digest in self.digests.items()}
                pairs.add(inputs, _first_half, only_if_unique=True)
        cases = {}
        for id, record in pairs.left.items():  # Another case may have this id by now.
            id = f"{id} (old)" if id in pairs.found else id
            cases[id] = replace(record, id=id)
        for id, record in pairs.found.items():
            cases[id] = replace(record, id=id, digest=self.digests[id])
        return replace(baseline, cases=dict(sorted(cases.items())))

    def _keyed(
        self, keys: Callable[[Case], Iterable[str]], pairs: "_Pairs"
    ) -> dict[str, list[str]]:
        cases = self._cases if pairs.left else ()
        return {case.id: list(keys(case)) for case in cases if case.id not in pairs.found}

    def with_notes(self, ids: Collection[str]) -> list[str]:
        """Those of these cases that have a column which nothing reads."""
        return [case.id for case in self._cases if case.id in ids and self._notes(case)]

    def _notes(self, case: Case) -> list[str]:
        if self._suite.recorded:  # Format 1 left these out already.
            return []
        read = {*self.columns, *map(_snake_case, _read_by(self._own_checks(case)))}
        return [name for name in dict.fromkeys(map(_snake_case, case.vars)) if name not in read]

    def _format_1_digest(self, case: Case, vars: Json) -> str:
        """Format 1 hashed every column, read or not."""
        vars = {name: value for name, value in vars.items() if name not in case.inferred}
        expect = None if "expect" in case.inferred else case.expect
        context = () if "context" in case.inferred else case.context
        if self._suite.recorded:
            read = {
                name for check in self._case_runner.checks_for(case) for name in check.variables
            }
            vars = {name: vars[name] for name in read & vars.keys() - {self._suite.recorded}}
            context = ()
        own = [check.fingerprint for check in self._own_checks(case)]
        return _hash((case.input, expect, vars, context, [f.digest for f in case.files], own))

    def _format_1_guesses(self, case: Case) -> Iterator[str]:
        """The digests that a case had if one of its notes, or its last few, were added later."""
        notes = self._notes(case)
        for at, note in enumerate(notes):
            for new in {note}, set(notes[at:]):
                older = {name: v for name, v in case.vars.items() if _snake_case(name) not in new}
                yield self._format_1_digest(case, older)
                yield self._format_1_digest(case, dict.fromkeys(case.vars, "") | older)


class _Pairs:
    """Records paired with today's cases, each at most once."""

    def __init__(self, records: Mapping[str, Record]) -> None:
        self.left = dict(records)
        self.found: dict[str, Record] = {}  # By today's id.

    def add(
        self,
        keys: Mapping[str, list[str]],
        key_of: Callable[[str], str] = str,
        *,
        only_if_unique: bool = False,
    ) -> None:
        """Pair each case with a record whose digest is among its keys, of its own id if it can."""
        for id in (keys.keys() - self.found.keys()) & self.left.keys():
            if key_of(self.left[id].digest) in keys[id]:
                self.found[id] = self.left.pop(id)
        records, cases = defaultdict(list), defaultdict(list)
        for id, record in self.left.items():
            records[key_of(record.digest)].append(id)
        for id in keys:
            for key in dict.fromkeys(keys[id]) if id not in self.found else ():
                cases[key].append(id)
        for key, ids in cases.items():
            if not only_if_unique or len(ids) == len(records[key]) == 1:
                waiting = [id for id in ids if id not in self.found]
                for id, old in zip(waiting, records[key], strict=False):
                    self.found[id] = self.left.pop(old)


def edits(before: Mapping[str, str], now: Mapping[str, str]) -> dict[str, Edit]:
    """For each name whose hash has changed: whether it was added, removed or edited."""
    return {
        name: "added" if name not in before else "removed" if name not in now else "edited"
        for name in {**before, **now}
        if before.get(name) != now.get(name)
    }


def _read_by(checks: Iterable[Check]) -> Iterator[str]:
    for check in checks:
        yield from check.variables
        if "context" in check.kind.needs:
            yield "context"


def _spelling(value: object) -> str:
    """A value as text that is the same in every format of file, and blank if it is absent."""
    if isinstance(value, str) and value.lstrip().startswith(("{", "[")):
        with suppress(ValueError):
            value = parse_json(value)
    is_data = isinstance(value, dict | list | tuple)
    return normalize("NFC", stable_bytes(value).decode() if is_data else as_text(value).strip())


def _first_half(digest: str) -> str:
    return digest.partition(".")[0]
