"""Runs on disk, under runs/ in the home folder, with a folder for each suite.

A run is two files. RUN.jsonl is its journal, which gets a line as each case finishes. RUN.json says
what was run and, at the end, how it went.
"""

import logging
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from hashlib import sha256
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, overload

import msgspec
from msgspec import Struct
from msgspec.structs import asdict

from evalship.core.errors import UsageError
from evalship.core.files import replacing
from evalship.core.jsontext import encode
from evalship.core.store import StoreError, home, make_private
from evalship.evals.gate_result import GateResult
from evalship.evals.result import CaseResult, SuiteResult, Summary

_line = msgspec.json.Decoder(tuple[int, CaseResult]).decode


# Format 1 lacks only the outcome `no_steps` and fields with defaults, so it reads as is.
FORMAT = 2
KEPT_RUNS = 50  # For each suite, and fewer if together they pass KEPT_BYTES.
KEPT_BYTES = 512 * 2**20


class Journal(Sequence[CaseResult]):
    """A run's results in the order of its cases. Memory holds only where each is in the file."""

    def __init__(self, path: Path | None, *, hold: bool = False) -> None:
        self._path = path
        self._hold = hold
        self._file: BinaryIO | None = None
        self._is_torn = False  # Whether a crash left the last line without its end.
        # By index: a result's offset in the file, or the result itself if it is held or unsaved.
        self._places: dict[int, int | CaseResult] = {}
        self._order: list[int] = []  # Its sorted keys, kept so that indexing in a loop is linear.

    def recover(self) -> "Journal":
        """Take in the lines already in the file, less any that is damaged or cut short."""
        assert self._path is not None
        with suppress(FileNotFoundError), self._path.open("rb") as file:
            place = 0
            for line in file:
                with suppress(ValueError, RecursionError):
                    self._places[_line(line)[0]] = place
                place += len(line)
                self._is_torn = not line.endswith(b"\n")
        return self

    def forget_unanswered(self) -> None:
        """Drop the unanswered results, so that resuming runs those cases again."""
        for index, case in zip(sorted(self._places), self, strict=True):
            if not case.answered:
                del self._places[index]
        self._order = []

    def has(self, index: int) -> bool:
        return index in self._places

    def add(self, results: dict[int, CaseResult]) -> None:
        """Store results, by their indexes, in one write."""
        self._places.update(results)
        if self._path is None:
            return
        data, starts = bytearray(), {}
        for index, result in results.items():
            try:
                line = encode((index, result))
            except (TypeError, ValueError, RecursionError):  # A Python input with no JSON form.
                continue
            starts[index] = len(data)
            data += line + b"\n"
        try:
            if self._file is None:
                self._path.touch(mode=0o600)
                self._file = self._path.open("ab", buffering=0)
                if self._is_torn:
                    self._file.write(b"\n")
            if self._file.write(data) != len(data):
                raise OSError(0, "No space left on device")
        except OSError as error:
            self.close()
            self._places.update(zip(sorted(self._places), list(self), strict=True))
            self._path = None
            warn_unsaved(error)
            return
        # The offset comes from the file, since another process may be appending to it.
        if not self._hold:
            offset = self._file.tell() - len(data)
            self._places.update({index: offset + start for index, start in starts.items()})

    def close(self) -> None:
        if self._file is not None:
            self._file.close()
            self._file = None

    def __len__(self) -> int:
        return len(self._places)

    def __iter__(self) -> Iterator[CaseResult]:
        return self._read(sorted(self._places))

    @overload
    def __getitem__(self, at: int) -> CaseResult: ...
    @overload
    def __getitem__(self, at: slice) -> list[CaseResult]: ...
    def __getitem__(self, at: int | slice) -> CaseResult | list[CaseResult]:
        if len(self._order) != len(self._places):
            self._order = sorted(self._places)
        found = self._order[at]
        return list(self._read(found)) if isinstance(found, list) else next(self._read([found]))

    def _read(self, indexes: list[int]) -> Iterator[CaseResult]:
        is_on_disk = any(isinstance(self._places[index], int) for index in indexes)
        with (self._path if self._path and is_on_disk else Path(os.devnull)).open("rb") as file:
            for index in indexes:
                place = self._places[index]
                if isinstance(place, int):
                    file.seek(place)
                    place = _line(file.readline())[1]
                yield place


def warn_unsaved(error: Exception) -> None:
    logging.getLogger("evalship").warning("evalship: this run is not being saved: %s", error)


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


def history(
    name: str = "", suite: Path | None = None
) -> tuple[list[SuiteResult], list[StoreError]]:
    """Every stored run, newest first and without its cases, and why any other cannot be read.

    With a suite's name and path, it gives only that suite's runs.
    """
    found, errors = [], []
    files = _folder(name, suite).glob("*.json") if name else (home() / "runs").glob("*/*.json")
    for path in sorted(files, key=lambda p: p.name, reverse=True):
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
    from evalship.evals.judges.agreement import Trust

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
