"""Narrowing a search in SQL, so that few of the traces that lack its words are read."""

import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import Any

from evalship.tracing.engine import AMONG, IS_SPLIT, TEXTS, Connection, json_list
from evalship.tracing.words import Word, outline_of

_WORDS, _LETTERS = 3, 24  # Only the starts of the longest words are looked for.


def is_id_start(word: str) -> bool:
    """A shorter word would begin some id by chance."""
    return bool(re.fullmatch("[0-9a-f]{6,32}", word))


def narrowed(db: Connection, traces: Sequence[Any], words: Sequence[Word]) -> Sequence[Any]:
    """The traces that have all these words, and some others. Each is (id, shelf, trace_id)."""
    for word in words[:_WORDS]:
        found, is_id = set[str](), is_id_start(word)
        for shelf, ids in _text_ids(db, traces).items():
            named = (id for id in ids if id.rpartition("/")[2].startswith(word)) if is_id else ()
            found.update(id.partition("/")[0] for id in (*named, *_may_hold(db, shelf, ids, word)))
        traces = [it for it in traces if it[0] in found or (it[2] or "").startswith(word)]
    return traces


def _text_ids(db: Connection, traces: Sequence[Any]) -> dict[int, list[str]]:
    """By partition, the ids of the texts of these traces and of their steps."""
    ids = defaultdict(list)
    for id, shelf, _ in traces:
        ids[shelf].append(id)
    if trees := [id for id, _, trace_id in traces if trace_id]:
        query = f"SELECT trace || '/' || id, shelf FROM steps WHERE trace {AMONG}"
        for id, shelf in db.execute(query, [json_list(trees)]).fetchall():
            ids[shelf].append(id)
    return ids


def _may_hold(db: Connection, shelf: int, ids: Collection[str], word: Word) -> list[str]:
    if not db.has_partition(shelf):
        return []
    part = db.partition(TEXTS, shelf)
    # SQL cannot read a text that is in pieces.
    tests = [IS_SPLIT, *(db.may_hold(it, "word", "outline") for it in ("text", "note", "judges"))]
    query = f"""SELECT id
        FROM (SELECT CAST(? AS TEXT) AS word, CAST(? AS TEXT) AS outline) AS wanted
        CROSS JOIN {part.table} WHERE {part.rows} AND id {AMONG} AND ({" OR ".join(tests)})"""
    outline = outline_of(start := word[:_LETTERS])
    values = ["" if outline == f"%{start}%" else Word(start), outline, json_list(sorted(ids))]
    return [id for (id,) in db.execute(query, values).fetchall()]
