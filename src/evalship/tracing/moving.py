"""Copying a traces.db into the shared store, with its texts, flags and verdicts."""

import shutil
import sqlite3
import time
from contextlib import closing
from pathlib import Path
from tempfile import TemporaryDirectory

from evalship.core.errors import UsageError
from evalship.core.store import StoreError
from evalship.tracing import spool
from evalship.tracing.engine import AMONG, Connection, TraceStore, json_list
from evalship.tracing.identity import store_id
from evalship.tracing.pieces import DAMAGE
from evalship.tracing.sqlite import SqliteStore
from evalship.tracing.store import (
    URL_VARIABLE,
    insert_texts,
    move_text,
    read_state,
    read_text,
    save_state,
    writing,
)

_TRACES_A_STEP = 200
_CHARACTERS_A_WRITE = 8_000_000


def copy_traces(file: Path, store: TraceStore) -> tuple[int, int]:
    """Returns how many traces were copied, and how many had expired or been copied before."""
    if not store.is_shared:
        raise UsageError(f"there is no database to copy to. Set {URL_VARIABLE}, or trace.url.")
    # It works on a copy, so that the release that wrote the file can still open it.
    with TemporaryDirectory(prefix="evalship-") as folder:
        source = SqliteStore(Path(folder, "traces.db"))
        _snapshot(file, source.path)
        try:
            spool.drain(source)
            mark = f"copied from {store_id(source)}"
        except StoreError as error:
            raise UsageError(str(error).replace(str(source.path), str(file))) from None
        with closing(source), source as old:
            return _copy(old, store, mark)


def _snapshot(file: Path, to: Path) -> None:
    if not file.is_file():
        raise UsageError("there is no such file. It is traces.db, in EVALSHIP_HOME.", str(file))
    try:
        with (
            closing(sqlite3.connect(f"{file.resolve().as_uri()}?mode=ro", uri=True)) as old,
            closing(sqlite3.connect(to)) as new,
        ):
            old.execute("SELECT id, shelf FROM traces LIMIT 1")
            old.backup(new)
        for path in file.parent.glob("traces.spool*") if file.name == to.name else ():
            shutil.copy(path, to.parent)
    except (sqlite3.Error, OSError) as error:
        raise UsageError(f"cannot read traces from it: {error}.", str(file)) from None


def _copy(old: Connection, store: TraceStore, mark: str) -> tuple[int, int]:
    """`mark` names how far this file has got, so that what was erased since does not come back."""
    with writing(store) as new:
        _copy_keys(old, new)
        known = set(new.execute("SELECT time, suite, count FROM drops"))
        drops = set(old.execute("SELECT time, suite, count FROM drops")) - known
        new.insert("drops", "time, suite, count", list(drops))
        last = read_state(new, mark) or ""
    query = f"SELECT id FROM traces WHERE id > ? AND expires > ? ORDER BY id LIMIT {_TRACES_A_STEP}"
    copied = 0
    while ids := [id for (id,) in old.execute(query, [last, int(time.time() * 1000)])]:
        last = ids[-1]
        with writing(store) as new:
            there = new.execute(f"SELECT id FROM traces WHERE id {AMONG}", [json_list(ids)])
            wanted = set(ids).difference(id for (id,) in there)
            _copy_rows(old, new, json_list(wanted))
            save_state(new, "", {mark: last})
        copied += len(wanted)
    return copied, old.execute("SELECT count(*) FROM traces").fetchone()[0] - copied


def _copy_keys(old: Connection, new: Connection) -> None:
    """A hash cannot be made anew, so searches go on using each key that made any."""
    hashes = """SELECT 1 FROM traces WHERE "user" LIKE 'h-%' OR session LIKE 'h-%' LIMIT 1"""
    if not old.execute(hashes).fetchone():
        return
    [(key,)] = old.execute("SELECT secret FROM hash_key")
    keep = "INSERT INTO old_hash_keys {} ON CONFLICT DO NOTHING"
    new.execute(keep.format("VALUES (?)"), [key])
    if not new.execute("SELECT 1 FROM traces LIMIT 1").fetchone():  # Users then keep their hashes.
        new.execute(keep.format("SELECT secret FROM hash_key"))
        new.execute("UPDATE hash_key SET secret = ?", [key])


def _copy_rows(old: Connection, new: Connection, ids: str) -> None:
    for table, owner in (("traces", "id"), ("steps", "trace")):
        names = old.execute(f"SELECT name FROM pragma_table_info('{table}')")
        columns = ", ".join(f'"{name}"' for (name,) in names)
        rows = old.execute(f"SELECT {columns} FROM {table} WHERE {owner} {AMONG}", [ids])
        new.insert(table, columns, rows.fetchall())
    places = f"""SELECT id, shelf FROM traces WHERE id {AMONG}
        UNION ALL SELECT trace || '/' || id, shelf FROM steps WHERE trace {AMONG}"""
    texts, size = [], 0
    for id, shelf in old.execute(places, [ids, ids]).fetchall():
        try:
            text, note, judges = read_text(old, shelf, id)
        except DAMAGE:
            continue
        if note or judges:
            move_text(new, id, shelf, shelf, text, note, judges)
        elif text:
            texts.append((id, text, shelf, shelf))
            if (size := size + len(text)) > _CHARACTERS_A_WRITE:
                insert_texts(new, texts)
                texts, size = [], 0
    insert_texts(new, texts)
