"""A run's results on disk. Each is one unbuffered write, so not even `kill -9` loses one."""

import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO, overload

import msgspec

from evalship.core.jsontext import encode
from evalship.evals.result import CaseResult

_line = msgspec.json.Decoder(tuple[int, CaseResult]).decode


class Journal(Sequence[CaseResult]):
    """A run's results in the order of its cases. Memory holds only where each is in the file."""

    def __init__(self, path: Path | None, *, hold: bool = False) -> None:
        self._path = path
        self._hold = hold
        self._file: BinaryIO | None = None
        self._is_torn = False  # Whether a crash left the last line without its end.
        self._places: dict[int, int | CaseResult] = {}  # A result itself, if it is not on disk.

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
        """An outage is a usual reason to stop a run, so resuming asks those cases again."""
        for index, case in zip(sorted(self._places), self, strict=True):
            if not case.answered:
                del self._places[index]

    def has(self, index: int) -> bool:
        return index in self._places

    def add(self, index: int, result: CaseResult) -> None:
        self._places[index] = result
        if self._path is None:
            return
        try:
            line = encode((index, result)) + b"\n"
        except (TypeError, ValueError, RecursionError):  # An input from Python with no JSON form.
            return
        try:
            if self._file is None:
                self._path.touch(mode=0o600)
                self._file = self._path.open("ab", buffering=0)
                if self._is_torn:
                    self._file.write(b"\n")
            if self._file.write(line) != len(line):
                raise OSError(0, "No space left on device")
        except OSError as error:
            self.close()
            self._places.update(zip(sorted(self._places), list(self), strict=True))
            self._path = None
            warn_unsaved(error)
            return
        if not self._hold:  # By asking the file, since another process may be resuming it too.
            self._places[index] = self._file.tell() - len(line)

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
        found = sorted(self._places)[at]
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
