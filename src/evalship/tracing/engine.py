"""What the trace store needs of a database. `sqlite` and `postgres` each provide it.

Queries are written once, in the SQL that both accept. Placeholders are `?`, a condition is never a
number, and a subquery has an alias. `postgres` translates the few words that differ.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import msgspec

# The two things that are kept in partitions. Format 1 chose the word "shelf".
TEXTS, PIECES = "shelf_", "pieces_"
AMONG = "IN (SELECT value FROM json_each(?))"  # Its parameter comes from `json_list`.
IS_SPLIT = "typeof(text) = 'blob'"  # Such a text is a list of its pieces.

Rows = Sequence[Sequence[object]]


class JsonList(str):
    """A JSON list of ids or numbers."""


def json_list(values: Iterable[str | int]) -> JsonList:
    return JsonList(msgspec.json.encode(list(values)).decode())


class Partition(NamedTuple):
    """Where a partition is: `SELECT ... FROM {table} WHERE {rows}`."""

    table: str
    rows: str
    number: int


class Cursor(Protocol):
    @property
    def rowcount(self) -> int: ...
    def __iter__(self) -> Iterator[Any]: ...
    def fetchone(self) -> Any: ...
    def fetchall(self) -> list[Any]: ...


class Connection(Protocol):
    def execute(self, query: str, values: Sequence[Any] = (), /) -> Cursor: ...

    def insert(
        self, table: str | Partition, columns: str, rows: Rows, on_conflict: str = ""
    ) -> None:
        """Insert many rows. In a partition, `ON CONFLICT (id)` means that id in that partition."""

    def begin_writing(self, lone: bool) -> None: ...

    def partition(self, kind: str, number: int, *, by_key: bool = True) -> Partition:
        """The TEXTS or PIECES that expire at this time. It is created if need be.

        A query that reads all of it, and names no ids, must say so with `by_key=False`.
        """

    def partitions(self, kind: str = TEXTS) -> list[int]:
        """Those that exist. The first to expire comes first."""

    def has_partition(self, number: int) -> bool:
        """False if reading its texts would have to create it."""

    def may_hold(self, column: str, word: str, outline: str) -> str:
        """A condition that is true if a text has a `words.Word`, and seldom otherwise.

        All are SQL. The word is empty if its outline, for LIKE, says all there is to say.
        """

    def new_piece_numbers(self, part: Partition, count: int) -> Sequence[int]: ...

    def stored_text(self, value: Any) -> Any:
        """The column `text` as it was inserted."""

    def purge(self, kind: str, number: int) -> None:
        """Leave no stale copy of the rows that were deleted from a partition."""


class TraceStore(AbstractContextManager[Connection], Protocol):
    """`with store as db: ...` connects if need be. Any failure in it is a StoreError."""

    path: Path  # Of this home's traces.db, even if the traces are elsewhere.
    name: str  # To show to people. It has no password.
    is_shared: bool  # Whether it is a server, which may be slow or down.

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None: ...
    def exists(self) -> bool: ...
    def close(self) -> None: ...
