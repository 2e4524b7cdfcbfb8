"""The ids of users and sessions. One that is personal data is stored as a keyed hash.

The key is in the store, for which a request must not wait. So masking only takes a digest of such
an id, and the key is applied to that as the row is written.
"""

import hmac
from collections.abc import Iterable
from hashlib import sha256

from evalship.tracing.engine import TraceStore
from evalship.tracing.masker import Masker
from evalship.tracing.store import TraceRow

_LONGEST = 200
_UNKEYED = "\0"  # Marks a digest. An id that began with it would count as personal itself.


def is_personal(id: str, masker: Masker) -> bool:
    """Whether it must not be stored as it is. An id with a space in it is likely to be a name."""
    is_odd = len(id) > _LONGEST or " " in id or "@" in id or not id.isprintable()
    return is_odd or masker.text(id) != id


def hash_key(store: TraceStore) -> bytes:
    """It is in the store, so that all processes that share the store agree."""
    with store as db:
        key: bytes = db.execute("SELECT secret FROM hash_key").fetchone()[0]
    return key


def hash_keys(store: TraceStore) -> list[bytes]:
    """Its own, and those of the files that were moved into it."""
    with store as db:
        keys = db.execute("SELECT secret FROM hash_key UNION SELECT secret FROM old_hash_keys")
        return [key for (key,) in keys]


def store_id(store: TraceStore) -> str:
    """A random name for the store, on which all that share it agree."""
    return hashed("", hash_key(store))


def hashed(id: str | bytes, key: bytes) -> str:
    """What a row holds once it is written. It takes an id, or its `id_digest`."""
    return _keyed(digest(id), key)


def id_digest(id: str) -> bytes:
    text = id.lower() if "@" in id else id
    return sha256(text.encode(errors="replace")).digest()


def digest(id: str | bytes) -> str:
    """What a row holds until it is written. It takes an id, or its `id_digest`."""
    return _UNKEYED + (id_digest(id) if isinstance(id, str) else id).hex()


def apply_key(store: TraceStore, rows: Iterable[TraceRow]) -> None:
    """Replace the digests in these rows by keyed hashes."""
    key = b""
    for row in rows:
        if type(row.user) is str and row.user.startswith(_UNKEYED):
            row.user = _keyed(row.user, key := key or hash_key(store))
        if type(row.session) is str and row.session.startswith(_UNKEYED):
            row.session = _keyed(row.session, key := key or hash_key(store))


def _keyed(digest: str, key: bytes) -> str:
    return "h-" + hmac.digest(key, digest.encode(), "sha256")[:12].hex()
