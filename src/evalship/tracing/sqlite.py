"""Traces in a SQLite file, which all suites and processes of one home share.

Each partition is a table. Deleting rows would not erase text, even securely, because SQLite leaves
stale copies behind when it moves the rows that stay. A table that is dropped whole leaves nothing.
"""

import math
import sqlite3
from collections.abc import Sequence
from pathlib import Path
from typing import Any, cast

from evalship.core.store import Store, insert_rows
from evalship.tracing.engine import PIECES, TEXTS, Partition, Rows
from evalship.tracing.schema import MIGRATIONS
from evalship.tracing.words import fold

_COLUMNS = {
    TEXTS: "id TEXT PRIMARY KEY, text, note, judges",
    PIECES: "number INTEGER PRIMARY KEY, digest UNIQUE, piece",
}


class SqliteConnection(sqlite3.Connection):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.create_function("holds", 2, lambda text, word: word in fold(text), deterministic=True)
        try:
            self.execute("SELECT floor(0)")
        except sqlite3.OperationalError:  # It was built without its math functions.
            self.create_function("floor", 1, math.floor, deterministic=True)

    def insert(
        self, table: str | Partition, columns: str, rows: Rows, on_conflict: str = ""
    ) -> None:
        name = table if isinstance(table, str) else table.table
        insert_rows(self, f"INSERT INTO {name} ({columns})", rows, on_conflict)

    def begin_writing(self, lone: bool) -> None:
        self.execute("PRAGMA secure_delete = ON")
        self.execute("BEGIN IMMEDIATE")

    def partition(self, kind: str, number: int, *, by_key: bool = True) -> Partition:
        # Even one that stays empty has a use: its time tells a sweep when there is work to do.
        self.execute(f"CREATE TABLE IF NOT EXISTS {kind}{number} ({_COLUMNS[kind]})")
        return Partition(f"{kind}{number}", "true", number)

    def partitions(self, kind: str = TEXTS) -> list[int]:
        query = f"SELECT group_concat(name) FROM sqlite_schema WHERE name GLOB '{kind}*'"
        names = self.execute(query).fetchone()[0]
        return sorted(map(int, names.replace(kind, "").split(","))) if names else []

    def has_partition(self, number: int) -> bool:
        query = "SELECT 1 FROM pragma_table_info(?)"
        return bool(self.execute(query, [f"{TEXTS}{number}"]).fetchall())

    def may_hold(self, column: str, word: str, outline: str) -> str:
        holds = f"holds(CAST({column} AS BLOB), CAST({word} AS BLOB))"  # Even if it is damaged.
        return f"CASE WHEN {column} LIKE {outline} THEN iif({word} = '', 1, {holds}) END"

    def new_piece_numbers(self, part: Partition, count: int) -> Sequence[int]:
        [(last,)] = self.execute(f"SELECT coalesce(max(number), 0) FROM {part.table}")
        return range(last + 1, last + 1 + count)

    def stored_text(self, value: Any) -> Any:
        return value

    def purge(self, kind: str, number: int) -> None:
        self.execute(f"CREATE TABLE kept ({_COLUMNS[kind]})")
        self.execute(f"INSERT INTO kept SELECT * FROM {kind}{number}")
        self.execute(f"DROP TABLE {kind}{number}")
        self.execute(f"ALTER TABLE kept RENAME TO {kind}{number}")


class SqliteStore(Store):
    is_shared = False
    connection_class = SqliteConnection

    def __init__(self, path: Path) -> None:
        # With small pages, writing a long prompt would be mostly system calls.
        super().__init__(path, MIGRATIONS, remedy="Move it away to start anew.", page_size=16384)
        self.name = str(path.parent)

    def __enter__(self) -> SqliteConnection:
        return cast(SqliteConnection, super().__enter__())

    def exists(self) -> bool:
        return self.path.exists()
