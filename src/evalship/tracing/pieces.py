"""Storing repeated text once: a long trace is split into pieces, which a partition's traces share.

Each call of a chat repeats the calls before it. So a long trace's JSON is split at every message
and every long string, each distinct piece is stored once, and the trace keeps their numbers.
Joining the pieces gives back the same bytes, so a poor split can only waste space.

Pieces are masked already, and are never shared between partitions. They expire with theirs.
"""

import re
import zlib
from collections import Counter
from collections.abc import Callable, Sequence
from hashlib import sha256
from itertools import accumulate
from operator import sub

import msgspec

from evalship.tracing.engine import AMONG, IS_SPLIT, PIECES, TEXTS, Connection, json_list
from evalship.tracing.words import fold

DAMAGE = (KeyError, ValueError, zlib.error)  # What reading a damaged text may raise.
_LONG_STRING = 64  # Sharing a shorter one on its own would cost more than it saves.
_BOUNDARY = re.compile(
    rb""" " (?<!\\") (
        (?: [^"]{%d} | (?=[^"]*+(?<=\\)") (?:[^"]|(?<=\\)"){%d} )  # The start of a long string,
        [^"]*+ (?: (?<=\\)" [^"]*+ )*+                             # and the rest of it.
        | (?=role") )"""
    % (_LONG_STRING, _LONG_STRING),
    re.VERBOSE,
)
# Of a request. A tool's or an app's step has no messages.
_SHORT_INPUT = re.compile(rb'\["([^"]{1,%d})",(?!{},\[\])' % (_LONG_STRING - 1))
_MOST_COMPARED = 8  # Strings at each end of a trace, in the search for a template's values.
_MOST_REMEMBERED = 200_000  # Pieces, during a search.
_PIECES_A_TURN = 6  # Two messages, of three pieces each. Stored lists depend on this number.
_NUMBERS = msgspec.json.Decoder(list[int])


def store_pieces(db: Connection, partition: int, texts: Sequence[str]) -> list[bytes]:
    """Store the pieces that are new. Returns each text's list of pieces, packed."""
    part = db.partition(PIECES, partition)
    distinct: dict[bytes, bytes] = {}  # A batch holds one copy of a piece, however often it comes.
    splits = [
        list(map(distinct.setdefault, split, split))
        for split in (_split(text.encode()) for text in texts)
    ]
    digests = {piece: sha256(piece).hexdigest()[:32] for piece in distinct}
    # As one row, since fetching each row gives up the GIL to the thread that serves requests.
    query = f"""SELECT group_concat('"' || digest || '":' || number) FROM {part.table}
        WHERE {part.rows} AND digest {AMONG}"""
    [(found,)] = db.execute(query, [json_list(digests.values())])
    known = msgspec.json.decode(f"{{{found or ''}}}")
    new = {digest: piece for piece, digest in digests.items() if digest not in known}
    known.update(zip(new, db.new_piece_numbers(part, len(new)), strict=True))
    rows = [(known[it], it, piece) for it, piece in new.items()]
    db.insert(part, "number, digest, piece", rows)
    numbers = {piece: known[digest] for piece, digest in digests.items()}
    return [_pack([numbers[piece] for piece in split]) for split in splits]


def join_pieces(db: Connection, partition: int, packed: bytes) -> str:
    """The text that `store_pieces` was given."""
    numbers = _unpack(packed)
    pieces = dict(_read(db, partition, set(numbers)))
    return b"".join([pieces[number] for number in numbers]).decode()


def rewrite_pieces(
    db: Connection, partition: int, packed: bytes, change: Callable[[bytes], bytes]
) -> bytes:
    """Change a text's pieces in place, so that none of the old is left for another text to hold.

    Returns its list of pieces, which is a new one if a change ran across two of them.
    """
    numbers = _unpack(packed)
    pieces = dict(_read(db, partition, set(numbers)))
    for number, piece in pieces.items():
        if (new := change(piece)) != piece:
            pieces[number] = new
            part = db.partition(PIECES, partition)
            query = f"UPDATE {part.table} SET piece = ? WHERE {part.rows} AND number = ?"
            db.execute(query, (new, number))
    text = b"".join([pieces.get(number, b"") for number in numbers])  # A damaged one lacks some.
    new = change(text)
    return packed if new == text else store_pieces(db, partition, [new.decode()])[0]


def delete_unused(db: Connection, partition: int) -> None:
    """Delete the pieces that no text of a partition uses."""
    texts, pieces = (db.partition(kind, partition, by_key=False) for kind in (TEXTS, PIECES))
    stored = db.execute(f"SELECT number FROM {pieces.table} WHERE {pieces.rows}")
    unused = {number for (number,) in stored}
    for (text,) in db.execute(f"SELECT text FROM {texts.table} WHERE {texts.rows} AND {IS_SPLIT}"):
        unused.difference_update(_unpack(db.stored_text(text)))
    part = db.partition(PIECES, partition)
    db.execute(
        f"DELETE FROM {part.table} WHERE {part.rows} AND number {AMONG}", [json_list(unused)]
    )


class PieceSearch:
    """Looks for one phrase in many texts, and reads each shared piece only once."""

    def __init__(self, phrase: str) -> None:
        self._wanted = fold(phrase.encode())
        self._excerpts: dict[int, dict[int, bytes]] = {}  # By partition, and then by number.

    def contains(self, db: Connection, partition: int, text: str | bytes | None) -> bool:
        if not isinstance(text, bytes):
            return self._wanted in fold((text or "").encode())
        wanted, numbers = self._wanted, _unpack(text)
        if sum(map(len, self._excerpts.values())) > _MOST_REMEMBERED:
            self._excerpts.clear()
        excerpts = self._excerpts.setdefault(partition, {})
        for number, piece in _read(db, partition, set(numbers).difference(excerpts)):
            excerpts[number] = _excerpt(fold(piece), wanted)
        return wanted in b"".join([excerpts[number] for number in numbers])


def _excerpt(piece: bytes, wanted: bytes) -> bytes:
    """All of a piece that matters to a search. A match may run on into the next piece."""
    if wanted in piece:
        return wanted
    reach = len(wanted)
    return piece if len(piece) <= 2 * reach else piece[:reach] + b"\n" + piece[-reach:]


def _split(text: bytes) -> list[bytes]:
    pieces = _BOUNDARY.split(text)
    # The pattern takes the quote before a boundary, since looking behind for it is slower.
    pieces[:-1:2] = [piece + b'"' for piece in pieces[:-1:2]]
    # A prompt template puts the input, which opens a trace, inside a message near its end.
    strings = [piece for piece, count in Counter(filter(None, pieces[1::2])).items() if count == 1]
    firsts = strings[:_MOST_COMPARED]
    # A short input that comes a third time may be in a chunk, which is best kept in one piece.
    if (short := _SHORT_INPUT.match(text)) and text.count(short[1]) == 2:
        firsts.append(short[1])
    firsts.sort(key=len, reverse=True)
    for message in strings[-_MOST_COMPARED:]:
        for value in firsts:
            if len(value) < len(message) and (parts := message.partition(value))[1]:
                at = pieces.index(message)
                pieces[at : at + 1] = parts
                break
    return list(filter(None, pieces))


def _read(db: Connection, partition: int, numbers: set[int]) -> list[tuple[int, bytes]]:
    if not numbers:
        return []
    part = db.partition(PIECES, partition)
    query = f"SELECT number, piece FROM {part.table} WHERE {part.rows} AND number {AMONG}"
    return db.execute(query, [json_list(numbers)]).fetchall()


def _pack(numbers: list[int]) -> bytes:
    """A chat's numbers rise evenly from turn to turn, so their differences compress to little."""
    differences = map(sub, numbers, [0] * _PIECES_A_TURN + numbers)
    return zlib.compress(msgspec.json.encode(list(differences)))


def _unpack(packed: bytes) -> list[int]:
    numbers = _NUMBERS.decode(zlib.decompress(packed))
    for start in range(_PIECES_A_TURN):
        numbers[start::_PIECES_A_TURN] = accumulate(numbers[start::_PIECES_A_TURN])
    return numbers
