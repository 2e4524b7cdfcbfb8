"""The requests that wait for a person's verdict, in $EVALSHIP_HOME/review.db."""

import os
import sqlite3
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any, Literal, get_args

import msgspec
from msgspec import Struct

from evalship.cases import Case
from evalship.core.jsontext import Json, as_text, encode
from evalship.core.messages import function_of, is_chat, text_of
from evalship.core.request import Chunk, listed
from evalship.core.store import Store, empty_log, home
from evalship.suite import Suite

ItemVerdict = Literal["ok", "wrong", "drop"]
VERDICTS: tuple[ItemVerdict, ...] = get_args(ItemVerdict)

_MIGRATIONS = [["CREATE TABLE items (suite TEXT, id TEXT, item TEXT, PRIMARY KEY (suite, id))"]]


class Item(Struct, omit_defaults=True):
    """One real request and its answer, both masked."""

    id: str
    input: Any = None
    output: str = ""
    vars: Json = {}
    context: tuple[Chunk, ...] = ()
    tool_calls: list[Json] = []
    source: str = ""  # "logs.csv:12" or "trace ID".
    owners: list[str] = []  # Its trace's id and its users' hashes, by which it is erased.
    verdict: ItemVerdict | None = None
    decided: float = 0  # When it got that verdict.
    expect: Any = None  # The person's correction.
    note: str = ""
    loaded: tuple[str, str, str] | None = None  # Its verdict, expect and note in the last sheet.
    case: Json | None = None  # What its verdict added to the suite, which another takes back.
    where: str = ""  # "file:line" of its case.
    labels: int = 0  # How many its verdict added to NAME.audit.jsonl.

    @property
    def asked(self) -> str:
        """The input and the variables, as one text for a person."""
        lines = [f"{name}: {as_text(value)}" for name, value in self.vars.items()]
        if is_chat(self.input):
            lines += [f"{turn['role']}: {_turn_text(turn)}" for turn in self.input]
        elif self.input is not None:
            lines.append(as_text(self.input))
        return "\n".join(lines)


class Queue:
    """One suite's items. The file is made when the first is added."""

    def __init__(self, suite: Suite) -> None:
        self.suite = suite
        self._store = _open()
        # Two suites may have one name, and a project may be moved together with its home.
        path = suite.path.resolve() if suite.path else suite.name
        self._key = os.path.relpath(path, home().resolve()).encode(errors="replace").decode()

    @cached_property
    def needs_expect(self) -> bool:
        """Whether a case needs a right answer. If not, the suite's answers are free text."""
        return self.suite.needs.expect(Case(""))

    @property
    def allowed_answers(self) -> Sequence[str]:
        """The labels that an answer must be one of, if a check lists any."""
        return next((check.labels for check in self.suite.checks if check.labels), ())

    def shows_calls(self, item: Item) -> bool:
        """Whether this item's log records tool calls, so that none means that none was made."""
        return _log_of(item) in self._logs_with_calls

    @cached_property
    def _logs_with_calls(self) -> set[str]:
        return {_log_of(item) for item in self.items() if item.tool_calls}

    def items(self) -> list[Item]:
        return self._select("ORDER BY rowid")

    def waiting(self) -> list[Item]:
        return [item for item in self.items() if not item.verdict]

    def get(self, id: str) -> Item | None:
        return next(iter(self._select("AND id = ?", id)), None)

    def add(self, items: Iterable[Item]) -> int:
        """Returns how many were new."""
        rows = [(self._key, item.id, encode(item).decode()) for item in items]
        if not rows:
            return 0
        vars(self).pop("_logs_with_calls", None)
        with self.writing() as db:
            return db.executemany("INSERT OR IGNORE INTO items VALUES (?, ?, ?)", rows).rowcount

    def save(self, item: Item) -> None:
        with self._store as db:
            values = (encode(item).decode(), self._key, item.id)
            db.execute("UPDATE items SET item = ? WHERE suite = ? AND id = ?", values)

    @contextmanager
    def writing(self) -> Iterator[sqlite3.Connection]:
        """A transaction. Another process that wants to write waits for it."""
        with self._store as db:
            db.execute("BEGIN IMMEDIATE")
            yield db
            db.execute("COMMIT")

    def _select(self, rest: str, *values: str) -> list[Item]:
        if not self._store.path.exists():
            return []
        with self._store as db:
            rows = db.execute(
                f"SELECT item FROM items WHERE suite = ? {rest}", [self._key, *values]
            )
            return [msgspec.json.decode(item, type=Item) for (item,) in rows]


def _log_of(item: Item) -> str:
    """Its file, or "" for traces."""
    return item.source.rpartition(":")[0]


def _turn_text(turn: Json) -> str:
    calls = [f"calls {as_text(function_of(call))}" for call in listed(turn.get("tool_calls"))]
    return " ".join(filter(None, [text_of(turn.get("content")), *calls]))


def cases_by_file(items: Iterable[Item]) -> Counter[str]:
    """How many cases these items have put in each file."""
    return Counter(item.where.rpartition(":")[0] for item in items if item.where)


def erase_items(owners: Collection[str]) -> int:
    """Delete the items of every suite that came from these traces or users. Returns how many."""
    store = _open()
    if not store.path.exists():
        return 0
    query = """DELETE FROM items WHERE EXISTS (SELECT 1 FROM json_each(item, '$.owners')
        WHERE value IN (SELECT value FROM json_each(?)))"""
    with store as db:
        erased = db.execute(query, [encode(list(owners)).decode()]).rowcount
        db.execute("VACUUM")
        empty_log(db)
    return erased


def _open() -> Store:
    remedy = "Delete it to start a new queue. The cases that were approved are kept."
    return Store(home() / "review.db", _MIGRATIONS, remedy=remedy, wait=30, secure_delete=True)
