"""What a store of questions does."""

from collections.abc import Hashable
from typing import NamedTuple, Protocol

MOST_QUESTIONS = 200_000
PAGE = 2000  # Entries in one answer of `since`.


class Entry(NamedTuple):
    """A question without its text."""

    key: bytes  # Of its reply in the exact cache.
    expires: float
    vector: bytes


class Questions(Hashable, Protocol):
    """For each scope, a log that every process appends to and catches up on. All of it blocks."""

    def add(self, scope: bytes, entry: Entry, text: str) -> None: ...

    def since(self, scope: bytes, cursor: str) -> tuple[list[Entry], str]:
        """A page of the entries after `cursor`, which starts at "0", and the next cursor."""

    def texts(self, keys: list[bytes]) -> dict[bytes, str]:
        """The questions that have not expired or been cleared."""

    def clear(self) -> int: ...
