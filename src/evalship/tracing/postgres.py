"""Traces in PostgreSQL, which the replicas of a fleet share. The tables are in a schema of ours.

All partitions of a kind are in one table, so nothing but a migration runs DDL.
"""

import re
import select
import sys
import threading
import time
from base64 import b64decode
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import chain, count
from pathlib import Path
from typing import Any
from weakref import WeakSet

import msgspec
import psycopg
from psycopg.adapt import Loader
from psycopg.conninfo import conninfo_to_dict

from evalship.core.errors import UsageError
from evalship.core.runtime import on_fork
from evalship.core.store import StoreError, StoreUnavailable
from evalship.tracing.engine import (
    AMONG,
    IS_SPLIT,
    PIECES,
    TEXTS,
    Cursor,
    JsonList,
    Partition,
    Rows,
)
from evalship.tracing.schema import MIGRATIONS
from evalship.tracing.words import Word, pattern_of

_CONNECT_SECONDS = 3
_WRITE_SECONDS = 15.0
_READ_SECONDS = 60.0
_MOST_CONNECTIONS = 4  # For each process.
_LOCK = int.from_bytes(b"evalship")
_TABLES = {TEXTS: "texts", PIECES: "pieces"}
_SESSION = f"""SET search_path = evalship; SET jit = off; SET client_min_messages = error;
    SET work_mem = '64MB'; SET default_transaction_isolation = 'read committed';
    SET statement_timeout = '{_READ_SECONDS}s';
    SET idle_in_transaction_session_timeout = '{_WRITE_SECONDS}s'"""
# What follows format 3 in a new database. A piece may be stored twice, so that writers never wait.
_OWN_TABLES = (
    "CREATE INDEX traces_by_expiry ON traces (expires)",
    """CREATE TABLE texts (
        shelf INTEGER, id TEXT, text TEXT, note TEXT, judges TEXT, PRIMARY KEY (id, shelf))""",
    "CREATE INDEX texts_by_shelf ON texts (shelf)",
    "CREATE TABLE pieces (shelf INTEGER, number INTEGER PRIMARY KEY, digest TEXT, piece BLOB)",
    "CREATE INDEX pieces_by_shelf ON pieces (shelf)",
    "CREATE INDEX pieces_by_digest ON pieces (digest, shelf)",
    "CREATE SEQUENCE piece_numbers",
    "CREATE TABLE format AS SELECT 0 AS version",
)
_SCHEMA_WORDS = {
    "TEXT": 'text COLLATE "C"',  # Ids are compared byte by byte.
    "REAL": "float8",
    "INTEGER": "bigint",
    "BLOB": "bytea",
    "WITHOUT ROWID": "",
    "randomblob(32)": "sha256(uuid_send(gen_random_uuid()) || uuid_send(gen_random_uuid()))",
}
# Bytes in a text column are base64, and that of a zlib stream begins with "e". No JSON does.
_QUERY_WORDS = {AMONG: "= ANY(?)", IS_SPLIT: "starts_with(text, 'e')", "instr(": "strpos("}
_GROUP_CONCAT = re.compile(r"group_concat\(((?:[^()]|\((?:[^()]|\([^()]*\))*\))*)\)")
_FROM_JSON = {"bytea": "decode({}, 'base64')", "int8": "({})::numeric", "float8": "({})::float8"}
_UNSTORABLE = re.compile("[\0\ud800-\udfff]")


class _Number(Loader):
    """Sums are numeric, which would be read as Decimal."""

    def load(self, data: Any) -> float:
        text = bytes(data)
        return int(text) if text.lstrip(b"-").isdigit() else float(text)


class _TimedConnection(psycopg.Connection[Any]):
    seconds = _WRITE_SECONDS

    def wait(self, gen: Any, interval: float = 0.1, timeout: float | None = None) -> Any:
        """No timeout of the server's ends a wait for a server that has stopped answering."""
        if "gevent.monkey" in sys.modules and hasattr(select, "poll"):
            # psycopg waits in C, which blocks every greenlet, if it was imported before the patch.
            return psycopg.waiting.wait_poll(gen, self.fileno(), interval, self.seconds)
        return super().wait(gen, interval, timeout or self.seconds)


class PostgresConnection:
    def __init__(self, options: dict[str, Any]) -> None:
        self.link = _TimedConnection.connect(
            **options, autocommit=True, prepare_threshold=None, cursor_factory=psycopg.RawCursor
        )
        self.link.adapters.register_loader("numeric", _Number)
        self.depth = 0  # How many `with` blocks are using it.
        self._types: dict[tuple[str, str], str] = {}

    def prepare(self, name: str) -> None:
        self.link.execute(_SESSION)
        encoding = self.link.info.parameter_status("server_encoding")
        if encoding not in ("UTF8", "SQL_ASCII"):
            raise StoreError(f"cannot use {name}: its encoding is {encoding}. Create it as UTF8.")
        if (version := self._version()) > len(MIGRATIONS):
            raise StoreError(
                f"{name} was written by a newer evalship (format {version}). Upgrade evalship."
            )
        if version < len(MIGRATIONS):
            self._migrate()
        query = """SELECT table_name, column_name, udt_name FROM information_schema.columns
            WHERE table_schema = 'evalship'"""
        self._types = {(table, column): kind for table, column, kind in self.execute(query)}

    def _version(self) -> int:
        query = "SELECT 1 FROM pg_tables WHERE schemaname = 'evalship' AND tablename = 'format'"
        if not self.execute(query).fetchone():
            return 0
        return int(self.execute("SELECT version FROM evalship.format").fetchone()[0])

    def _migrate(self) -> None:
        self.begin_writing(lone=False)
        version = self._version()  # Another replica may have been first.
        # IF NOT EXISTS would need the right to create a schema, even where there is one.
        if not self.execute("SELECT 1 FROM pg_namespace WHERE nspname = 'evalship'").fetchone():
            self.execute("CREATE SCHEMA evalship")
        for statement in chain(*MIGRATIONS[version:], () if version else _OWN_TABLES):
            self.link.execute(_replaced(statement, _SCHEMA_WORDS))
        self.execute("UPDATE format SET version = greatest(version, ?)", [len(MIGRATIONS)])
        self.execute("COMMIT")

    def is_alive(self) -> bool:
        """False if the server has closed it, as in a restart. It does not wait."""
        with suppress(psycopg.Error):
            self.link.pgconn.consume_input()  # The server's last words,
            self.link.pgconn.consume_input()  # and then the end.
            return True
        return False

    def execute(self, query: str, values: Sequence[Any] = (), /) -> Cursor:
        return self.link.execute(_translated(query), [*map(_parameter, values)] or None)

    def insert(
        self, table: str | Partition, columns: str, rows: Rows, on_conflict: str = ""
    ) -> None:
        """The rows go as one JSON value, which costs far less than a parameter for each field."""
        if not rows:
            return
        name = table if isinstance(table, str) else table.table
        kinds = (self._types.get((name, it.strip(' \n"')), "") for it in columns.split(","))
        fields = [_FROM_JSON.get(kind, "{}").format(f"r->>{at}") for at, kind in enumerate(kinds)]
        if isinstance(table, Partition):
            columns, fields = f"shelf, {columns}", [str(table.number), *fields]
            on_conflict = on_conflict.replace("CONFLICT (", "CONFLICT (shelf, ")
        query = f"""INSERT INTO {name} ({columns})
            SELECT {", ".join(fields)} FROM jsonb_array_elements($1) AS r {on_conflict}"""
        self.link.execute(query, [_as_json(rows)])

    def begin_writing(self, lone: bool) -> None:
        self.link.seconds = _WRITE_SECONDS
        self.link.execute(f"BEGIN; SELECT pg_advisory_xact_lock{'_shared' * lone}({_LOCK})")

    def partition(self, kind: str, number: int, *, by_key: bool = True) -> Partition:
        # The planner takes a new partition to be empty, and would read all of it to find an id.
        return Partition(_TABLES[kind], f"shelf {'+ 0 ' * by_key}= {number}", number)

    def partitions(self, kind: str = TEXTS) -> list[int]:
        first = f"SELECT min(shelf) FROM {_TABLES[kind]}"  # DISTINCT would read every row.
        query = f"""WITH RECURSIVE found (at) AS (({first}) UNION ALL
            SELECT ({first} WHERE shelf > at) FROM found WHERE at IS NOT NULL)
            SELECT at FROM found WHERE at IS NOT NULL ORDER BY at"""
        return [number for (number,) in self.execute(query)]

    def has_partition(self, number: int) -> bool:
        return True

    def may_hold(self, column: str, word: str, outline: str) -> str:
        # `lower` knows only ASCII here, and any more would depend on the server's locales.
        return f"CASE WHEN lower({column}) LIKE {outline} THEN {word} = '' OR {column} ~ {word} END"

    def new_piece_numbers(self, part: Partition, count: int) -> Sequence[int]:
        query = f"SELECT array_agg(nextval('piece_numbers')) FROM generate_series(1, {count})"
        return self.execute(query).fetchone()[0] or ()

    def stored_text(self, value: Any) -> Any:
        return b64decode(value) if value and value[0] == "e" else value

    def purge(self, kind: str, number: int) -> None:
        """That is left to autovacuum."""


def _replaced(sql: str, words: dict[str, str]) -> str:
    for word, ours in words.items():
        sql = sql.replace(word, ours)
    return sql


@lru_cache(256)
def _translated(query: str) -> str:
    query = _GROUP_CONCAT.sub(r"string_agg((\1)::text, ',')", _replaced(query, _QUERY_WORDS))
    numbers = count(1)
    return re.sub(r"'[^']*'|(\?)", lambda it: f"${next(numbers)}" if it[1] else it[0], query)


def _parameter(value: object) -> object:
    if isinstance(value, JsonList):
        return f"{{{value[1:-1]}}}"
    if isinstance(value, Word):
        return pattern_of(value)
    if isinstance(value, str):
        return _UNSTORABLE.sub("\ufffd", value)
    return int(value) if isinstance(value, bool) else value


def _as_json(rows: Rows) -> str:
    """PostgreSQL cannot store a NUL in a name. In a text it is escaped already, and so is kept."""
    with suppress(UnicodeError):
        if b"\\u0000" not in (json := msgspec.json.encode(rows)):
            return json.decode()
    return msgspec.json.encode([[*map(_parameter, row)] for row in rows]).decode()


class PostgresStore:
    """A few connections. Each thread or greenlet has its own while it is in a `with` block."""

    is_shared = True

    def __init__(self, url: str, path: Path, setting: str) -> None:
        self.path = path
        self._idle: list[PostgresConnection] = []
        self._busy: dict[int, PostgresConnection | None] = {}
        try:
            given = conninfo_to_dict(url)
        except (psycopg.Error, UnicodeError):
            given = None  # Its message quotes the URL.
        if given is None or not re.fullmatch(r"[\d,]*", str(given.get("port", ""))):
            raise UsageError(f"{setting} is not a URL that PostgreSQL can read. Check its options.")
        port = f":{given['port']}" if "port" in given else ""
        self.name = f"postgresql://{given.get('host', '')}{port}/{given.get('dbname', '')}"
        defaults = {"connect_timeout": _CONNECT_SECONDS, "application_name": "evalship"}
        self._options: dict[str, Any] = defaults | given | {"client_encoding": "UTF8"}
        _stores.add(self)

    def __enter__(self) -> PostgresConnection:
        me = threading.get_ident()
        if not (db := self._busy.get(me)):
            try:
                db = self._busy[me] = self._take(me)
            except BaseException as error:
                self._busy.pop(me, None)
                self._explain(error)
                raise
            is_background = threading.current_thread().name == "evalship"
            db.link.seconds = _WRITE_SECONDS if is_background else _READ_SECONDS
        db.depth += 1
        return db

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if db := self._busy.get(me := threading.get_ident()):
            db.depth -= 1
            if error is not None:
                db.link.close()  # Rolls back.
            if not db.depth:
                self._idle += [] if db.link.closed else [db]
                del self._busy[me]
        self._explain(error)

    def _take(self, me: int) -> PostgresConnection:
        deadline = time.monotonic() + _WRITE_SECONDS
        while len(self._busy) >= _MOST_CONNECTIONS:  # A lock may be older than gevent's patch.
            if time.monotonic() > deadline:
                raise StoreUnavailable(f"cannot use {self.name}: it is slow to answer.")
            time.sleep(0.005)
        self._busy[me] = None
        with suppress(IndexError):
            while not (db := self._idle.pop()).is_alive():
                db.link.close()
            return db
        db = PostgresConnection(self._options)
        try:
            db.prepare(self.name)
        except BaseException:
            db.link.close()
            raise
        return db

    def _explain(self, error: BaseException | None) -> None:
        """Raise a StoreError in place of psycopg's, which is left out of any traceback."""
        if not isinstance(error, psycopg.Error):
            return
        cause = error.diag.message_primary or str(error).strip().partition("\n")[0]
        cause = re.sub(r"^connection .*failed: +(FATAL: +)?", "", cause) or "it does not answer"
        if password := self._options.get("password"):
            cause = re.sub(rf'(?<=["/@:]){re.escape(password)}\b', "[secret]", cause)
        message = f"cannot use {self.name}: {cause.rstrip('.')}."
        if isinstance(error, psycopg.errors.InsufficientPrivilege):
            message += ' Its role must own the schema "evalship", or be allowed to create it.'
        passing = (
            psycopg.OperationalError,
            psycopg.InterfaceError,
            psycopg.errors.ReadOnlySqlTransaction,
            psycopg.errors.IdleInTransactionSessionTimeout,
        )
        # Class 54 is a value that is too large, which psycopg counts as operational.
        if not isinstance(error, passing) or (error.sqlstate or "").startswith("54"):
            raise StoreError(message) from None
        self.close()  # Or each idle connection would wait for a silent server in its turn.
        raise StoreUnavailable(message) from None

    def exists(self) -> bool:
        return True

    def close(self) -> None:
        # As Python exits, this runs after the module's own names are gone.
        try:
            while True:
                self._idle.pop().link.close()
        except IndexError:  # Another thread may take the last one.
            return

    __del__ = close


_stores: WeakSet[PostgresStore] = WeakSet()
_inherited: list[object] = []


def _leave_to_parent() -> None:
    """Closing an inherited connection would end the parent's session, so it is only set aside."""
    for store in _stores:
        _inherited.append((store._idle, store._busy))
        store._idle, store._busy = [], {}


on_fork(after_in_child=_leave_to_parent)
