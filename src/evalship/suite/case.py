"""One golden case."""

from typing import Any

from msgspec import Struct

from evalship.core.request import Chunk, Json


class Attachment(Struct, frozen=True):
    """An image or PDF that goes with a case. It is read only when the case runs."""

    path: str
    media_type: str
    digest: str


class Header(Struct, frozen=True):
    """The columns of a case's row, for messages."""

    names: tuple[str, ...] = ()
    fields: dict[str, str] = {}  # The column that each field is read from.
    is_table: bool = False


_NO_HEADER = Header()


class Case(Struct):
    id: str
    input: Any = None  # Text, chat messages or a mapping of variables.
    expect: Any = None
    vars: Json = {}  # Every other column.
    context: tuple[Chunk, ...] = ()
    files: tuple[Attachment, ...] = ()
    tags: tuple[str, ...] = ()
    critical: bool = False
    checks: tuple[Any, ...] = ()  # As written.
    where: str = ""  # "file:line", for messages.
    semicolons: bool = False  # From a table that has them, so 1,250 may be one and a quarter.
    # What was worked out and not read under its own name: "input", "expect" or "context" from
    # another tool's column, and each variable out of a JSON `input` cell. No id depends on these.
    inferred: tuple[str, ...] = ()
    header: Header = _NO_HEADER

    @property
    def given(self) -> Any:
        """The input, or the variables of a case that has none."""
        return self.vars if self.input is None else self.input
