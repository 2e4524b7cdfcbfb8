"""Runs on disk, under runs/ in the home folder, with a folder for each suite.

A run is two files. RUN.jsonl is its journal, which gets a line as each case finishes. RUN.json says
what was run and, at the end, how it went.
"""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from hashlib import sha256
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
from msgspec import Struct
from msgspec.structs import asdict

from evalship.core.errors import UsageError
from evalship.core.files import replacing
from evalship.core.jsontext import encode
from evalship.core.store import StoreError, home, make_private
from evalship.evals.journal import Journal, warn_unsaved
from evalship.evals.result import SuiteResult, Summary

FORMAT = 1
KEPT_RUNS = 50  # For each suite, and fewer if together they pass KEPT_BYTES.
KEPT_BYTES = 512 * 2**20


class _Header(Struct):
    format: int
    digest: str  # Of all that --resume needs to be unchanged.
    summary: Summary
    trust: Any = None
    gate: Any = None


class Stored(NamedTuple):
    summary: Summary
    digest: str
    journal: Journal  # Empty until its `recover` is called.


def begin(summary: Summary, digest: str, *, hold: bool = False) -> Journal:
    """Start a run's files. If they cannot be written, its results stay in memory."""
    path = _path(summary)
    try:
        make_private(home())
        make_private(path.parent)
        _write(path, _Header(FORMAT, digest, summary))
        _prune(path.parent)
    except (OSError, UsageError) as error:
        warn_unsaved(error)
        return Journal(None)
    return Journal(path.with_suffix(".jsonl"), hold=hold)


def save(result: SuiteResult) -> None:
    """Bring a stored run's summary up to date, with its gate's verdict if it has one."""
    fields = asdict(result)
    summary = Summary(**{name: fields[name] for name in Summary.__struct_fields__})
    path = _path(summary)
    with suppress(StoreError, UsageError):  # `begin` or the journal has warned of it.
        _write(path, _Header(FORMAT, _header(path).digest, summary, result.trust, result.gate))


def of_suite(name: str, path: Path | None) -> Iterator[Stored]:
    """A suite's runs, newest first."""
    for file in sorted(_folder(name, path).glob("*.json"), reverse=True):
        header = _header(file)
        yield Stored(header.summary, header.digest, Journal(file.with_suffix(".jsonl")))


def history() -> tuple[list[SuiteResult], list[StoreError]]:
    """Every stored run, newest first and without its cases, and why any other cannot be read."""
    found, errors = [], []
    for path in sorted((home() / "runs").glob("*/*.json"), key=lambda p: p.name, reverse=True):
        try:
            found.append(_result(path))
        except StoreError as error:
            errors.append(error)
    return found, errors


def load(run_id: str) -> SuiteResult | None:
    if not re.fullmatch("[0-9a-f]+", run_id):
        return None
    for path in (home() / "runs").glob(f"*/{run_id}.json"):
        result = _result(path)
        result.cases = Journal(path.with_suffix(".jsonl")).recover()
        return result
    return None


def _result(path: Path) -> SuiteResult:
    from evalship.evals.audit.agreement import Trust
    from evalship.evals.gate.verdict import GateResult

    header = _header(path)
    with _reading(path):
        trust = msgspec.convert(header.trust or [], list[Trust])
        gate = msgspec.convert(header.gate, GateResult) if header.gate else None
    return SuiteResult(**asdict(header.summary), trust=trust, gate=gate)


def _folder(name: str, path: Path | str | None) -> Path:
    # Two suites in different folders may share a name.
    place = os.path.relpath(path, home()) if path else ""
    return home() / "runs" / sha256(os.fsencode(f"{name}\n{place}")).hexdigest()[:12]


def _path(summary: Summary) -> Path:
    return _folder(summary.name, summary.path) / f"{summary.run_id}.json"


def _write(path: Path, header: _Header) -> None:
    with replacing(path) as file:
        file.write(encode(header))


def _header(path: Path) -> _Header:
    with _reading(path):
        data = msgspec.json.decode(path.read_bytes(), type=dict)
        if isinstance(data.get("format"), int) and data["format"] > FORMAT:
            raise StoreError(f"{path} was written by a newer evalship. Upgrade evalship.")
        return msgspec.convert(data, _Header)


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StoreError(f"cannot read {path}: {error.strerror}.") from error
    except (ValueError, msgspec.DecodeError, RecursionError) as error:
        raise StoreError(f"{path} is damaged ({error}). Delete it.") from error


def _prune(folder: Path) -> None:
    size = 0
    for age, header in enumerate(sorted(folder.glob("*.json"), reverse=True)):
        journal = header.with_suffix(".jsonl")
        with suppress(FileNotFoundError):
            size += journal.stat().st_size
        if age >= KEPT_RUNS or (age > 2 and size > KEPT_BYTES):
            header.unlink(missing_ok=True)
            journal.unlink(missing_ok=True)
