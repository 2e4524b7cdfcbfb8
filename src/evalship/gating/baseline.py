"""What a baseline holds, and its file: one sorted line a case, for a pull request's diff."""

import re
import shlex
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from itertools import islice
from pathlib import Path
from statistics import median

import msgspec
from msgspec import Struct

from evalship.core.errors import UsageError
from evalship.core.files import read_text, refuse_newer, replacing, suite_name
from evalship.evals import CaseResult
from evalship.gating.noise import Typical, pool, typical
from evalship.gating.tally import CaseRun, Tally, parse_tally, tally
from evalship.suite import Suite, is_suite, namesakes, whole_name

FORMAT = 3
SUFFIX = ".baseline.json"


class Fingerprint(Struct, forbid_unknown_fields=True, omit_defaults=True):
    """Hashes of all that a result depends on, apart from the cases."""

    feature: dict[str, str] = {}  # The prompt, the models and so on.
    checks: dict[str, str] = {}
    judges: dict[str, str] = {}
    version: str = ""  # The suite's. Formats 1 and 2 have none.
    version_parts: dict[str, str] = {}


class Record(Struct, forbid_unknown_fields=True, omit_defaults=True, gc=False):
    """One case, and one line of the file."""

    id: str
    digest: str  # A hash of the case, to tell whether it has been edited.
    passed: Tally
    checks: dict[str, Tally] = {}
    crashes: int = 0  # Runs that gave no output to check.
    cost: Typical | None = None
    latency: Typical | None = None


class Baseline(Struct):
    fingerprint: Fingerprint
    cases: dict[str, Record]
    columns: list[str] | None = None  # Those that the digests cover. Format 1 covered them all.
    served_models: dict[str, list[str]] = {}  # For each model, what its provider called it.
    reasons: list[str] = []  # Each --reason that was given, oldest first.
    failing_critical: list[str] = []  # Here too, since production may not have the cases.

    def shared(self, digests: Mapping[str, str]) -> list[Record]:
        """The cases that are still in the suite as they were measured, in the suite's order."""
        found = ((self.cases.get(id), digest) for id, digest in digests.items())
        return [record for record, digest in found if record and record.digest == digest]

    def served_changes(self, cases: Iterable[CaseResult]) -> dict[str, tuple[str, str]]:
        """For each model that answered under a name that is new: its old name, and the new one."""
        before = self.served_models
        return {
            model: (", ".join(before[model]), ", ".join(new))
            for model, names in (served_models(cases) if before else {}).items()
            if model in before and (new := [name for name in names if name not in before[model]])
        }


def served_models(
    cases: Iterable[CaseResult], earlier: Mapping[str, list[str]] | None = None
) -> dict[str, list[str]]:
    """The names under which each model answered these cases, added to any earlier ones."""
    names = {model: set(known) for model, known in (earlier or {}).items()}
    for case in cases:
        if case.model and case.served_model:
            names.setdefault(case.model, set()).add(case.served_model)
    return {model: sorted(names[model]) for model in sorted(names)}


def record(id: str, digest: str, runs: Sequence[CaseRun], *, cost: bool, latency: bool) -> Record:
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
    """A case's record with today's runs added."""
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


class Damaged(UsageError):
    """A baseline that no version of evalship could read, which `--accept` may replace."""


class Conflicted(Damaged):
    """A baseline with git's conflict markers in it, which `--update` resolves."""


class _File(Struct, forbid_unknown_fields=True):
    format: int
    fingerprint: Fingerprint
    cases: list[Record]
    columns: list[str] | None = None
    served_models: dict[str, list[str]] = {}
    reasons: list[str] = []
    failing_critical: list[str] = []


_encode = msgspec.json.Encoder(enc_hook=lambda tally: tally.text).encode
_decode = msgspec.json.Decoder(_File, dec_hook=lambda _, text: parse_tally(str(text))).decode


def baseline_path(suite: Suite) -> Path:
    """Where a suite's baseline is written: a.en.eval.yaml has a.en.baseline.json."""
    assert suite.path is not None
    return suite.folder / f"{whole_name(suite.path)}{SUFFIX}"


def short_path(suite: Suite) -> Path:
    """Where format 1 wrote it. The name ended at its first dot, so suites could share one."""
    return suite.folder / f"{suite.name}{SUFFIX}"


def is_baseline(path: Path) -> bool:
    return path.name.endswith(SUFFIX) and not path.name.startswith(".")


def find_baseline(suite: Suite) -> Path | None:
    """The file that holds this suite's baseline, and can be no other suite's."""
    path, others = baseline_path(suite), namesakes(suite)
    for other in others:
        if f"{whole_name(other)}{SUFFIX}" == path.name:
            raise UsageError(
                f"this suite and {other} would share {path}. Rename one.", suite.where()
            )
    if path.exists():
        return path
    short = short_path(suite)
    is_own = not others and short.exists() and read_baseline(short).columns is None
    return short if is_own else None


def require_suite(baseline: Path, suites: Iterable[Path]) -> None:
    """Refuse a baseline with no suite, since that means a feature has dropped out of the gate."""
    stem = baseline.name.removesuffix(SUFFIX)
    for suite in suites:
        own = suite.with_name(f"{whole_name(suite)}{SUFFIX}")
        name = whole_name(suite) if own.exists() else suite_name(suite)
        if name == stem and suite.parent.samefile(baseline.parent):
            return
    alike = re.compile(rf"(?i){re.escape(stem)}\W.*ya?ml.*")
    files = sorted(baseline.parent.iterdir())
    near = [file.name for file in files if alike.fullmatch(file.name) and not is_suite(file)]
    raise UsageError(
        f"this baseline has no suite, so nothing is gated against it. Rename "
        f"{near[0] if near else 'its suite'} to {stem}.eval.yaml, or delete the baseline.",
        str(baseline),
    )


def command_line(name: str, path: str, models: Sequence[str] = ()) -> str:
    """A command to suggest, with the same `--model` options as this run."""
    return shlex.join(["evalship", name, path, *(f"--model={model}" for model in models)])


def encode_baseline(baseline: Baseline) -> bytes:
    # The fingerprint has one line, so that two branches which each record a change conflict.
    head = b'{"format":%d,\n"fingerprint":%b,"columns":%b,"served_models":%b,\n'
    head %= FORMAT, *map(_encode, (baseline.fingerprint, baseline.columns, baseline.served_models))
    if baseline.failing_critical:
        head += b'"failing_critical":%b,\n' % _encode(baseline.failing_critical)
    if baseline.reasons:
        head += b'"reasons":[\n%b\n],\n' % b",\n".join(map(_encode, baseline.reasons))
    lines = [_encode(baseline.cases[id]) for id in sorted(baseline.cases)]
    return b'%b"cases":[\n%b\n]}\n' % (head, b",\n".join(lines))


def write_baseline(path: Path, baseline: Baseline) -> None:
    with replacing(path) as file:
        file.write(encode_baseline(baseline))


def read_baseline(path: Path) -> Baseline:
    return parse_baseline(read_text(path), str(path))


def parse_baseline(text: str, name: str) -> Baseline:
    try:
        refuse_newer(text, FORMAT, "this baseline", name)
        file = _decode(text)
    except (msgspec.DecodeError, RecursionError) as error:
        if conflict := re.search(r"(?m)^(<{7}|={7}|>{7})", text):
            raise Conflicted(
                "this baseline has a merge conflict. `evalship baseline --update` resolves it, by "
                "measuring the merged feature.",
                _place(name, text, conflict.start()),
            ) from None
        cause, _, path = str(error).partition(" - at ")
        raise _damaged(cause, _place(name, text, _offset(text, cause, path))) from None
    cases = {record.id: record for record in file.cases}
    if not cases:
        raise _damaged("it has no cases", name)
    if len(cases) < len(file.cases):
        [(id, _)] = Counter(record.id for record in file.cases).most_common(1)
        place = _place(name, text, text.rfind(f'"id":{_encode(id).decode()}'))
        raise _damaged(f'case "{id}" is there twice', place)
    return Baseline(
        file.fingerprint,
        cases,
        file.columns,
        file.served_models,
        file.reasons,
        file.failing_critical,
    )


def _damaged(cause: str, where: str) -> Damaged:
    return Damaged(
        f"this is not a baseline as evalship wrote it: {cause}. Restore it from git, or record "
        "it anew with `evalship baseline --accept`.",
        where,
    )


def _offset(text: str, cause: str, path: str) -> int:
    """Where in the text msgspec's complaint points, or -1."""
    if byte := re.search(r"\(byte (\d+)\)", cause):
        return len(text.encode()[: int(byte[1])].decode(errors="ignore"))
    if index := re.match(r"`\$\.cases\[(\d+)", path):
        case = next(islice(re.finditer(r'\{\s*"id"', text), int(index[1]), None), None)
        return case.start() if case else -1
    return -1


def _place(name: str, text: str, offset: int) -> str:
    line = text.count("\n", 0, offset) + 1
    return f"{name}:{line}" if offset >= 0 else name
