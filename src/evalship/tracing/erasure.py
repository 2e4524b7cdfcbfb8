"""Finding all that a trace store holds of one user, and erasing it."""

from collections.abc import Callable, Collection

import msgspec

from evalship.core.jsontext import encode
from evalship.core.store import empty_log
from evalship.tracing import spool, trees
from evalship.tracing.engine import AMONG, TEXTS, Connection, TraceStore, json_list
from evalship.tracing.identity import hash_keys, hashed
from evalship.tracing.retention import erase_texts, erase_traces
from evalship.tracing.sqlite import SqliteStore
from evalship.tracing.store import TraceRow, read_detail, read_text, stored_texts, writing
from evalship.tracing.text import WITHHELD, Text


class UsersTraces:
    """Those that have a step of this user's, of any source. `user` is an id or its hash."""

    def __init__(self, store: TraceStore, user: str) -> None:
        self.store, self._user = store, user
        spool.drain(store)
        self._keys = hash_keys(store)
        self.forms = forms = [user, *(hashed(user, key) for key in self._keys)]
        with store as db:
            own = db.execute(f'SELECT id FROM traces WHERE "user" {AMONG}', [json_list(forms)])
            found = {id for (id,) in own}
            # A trace is listed under its first user, but a step inside it may name another.
            found.update(it.stored_in for it in _steps_with(db, forms) if it.user in forms)
            # So may a span, and then the shadows of the run's requests do not know whose they are.
            shadows = f"""SELECT id FROM traces WHERE trial IS NOT NULL
                AND pair IN (SELECT id FROM steps WHERE trace {AMONG})"""
            found.update(id for (id,) in db.execute(shadows, [json_list(found)]))
            self.ids = sorted(found)
            self.receipts = [receipt for id in self.ids for receipt in trees.receipts(db, id)]

    def has_hash_of(self, owner: bytes) -> bool:
        """Whether the user was given as the hash of the id that has this `id_digest`."""
        keys = self._keys if self._user.startswith("h-") else ()
        return any(hashed(owner, key) == self._user for key in keys)

    def erase(self, is_theirs: Callable[[bytes], bool]) -> None:
        """`is_theirs` says if a semantic hit's receipt is for one of this user's questions."""
        with self.store as db:
            lone = db.execute("SELECT id, detail FROM traces WHERE cache = 'semantic'").fetchall()
            steps = [row for row in _steps_with(db, ["semantic"]) if row.cache == "semantic"]
        lone += [(id, it.detail) for it in steps for id in (it.id, f"{it.stored_in}/{it.id}")]
        receipts = {id: read_detail(it).receipt for id, it in lone}
        self._withhold_matches([id for id, it in receipts.items() if it and is_theirs(it)])
        erase_traces(self.store, self.ids)
        if isinstance(self.store, SqliteStore):
            with self.store as db:
                empty_log(db)

    def _withhold_matches(self, ids: Collection[str]) -> None:
        """The trace of a semantic hit quotes the earlier question, whoever asked it."""
        with self.store as db:
            partitions = db.partitions() if ids else []
        for partition in partitions:
            with writing(self.store) as db:
                rows = []
                for id in stored_texts(db, partition, ids):
                    old, note, judges = read_text(db, partition, id)
                    text = msgspec.json.decode(old or "[]", type=Text)
                    if text.matched not in (None, WITHHELD):
                        text.matched = WITHHELD
                        rows.append((id, encode(text).decode(), note, judges))
                if rows:
                    erase_texts(db, partition, [row[0] for row in rows])
                    db.insert(db.partition(TEXTS, partition), "id, text, note, judges", rows)


def _steps_with(db: Connection, values: list[str]) -> list[TraceRow]:
    """The steps that have one of these among their facts, and perhaps a few more."""
    test = " OR ".join(["instr(facts, ?) > 0"] * len(values))
    rows = db.execute(f"SELECT facts FROM steps WHERE {test}", [encode(v).decode() for v in values])
    return [msgspec.json.decode(facts, type=TraceRow) for (facts,) in rows]
