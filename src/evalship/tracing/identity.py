"""The ids of users and sessions. One that is personal data is stored as a keyed hash."""

import hmac

from evalship.tracing.masker import Masker
from evalship.tracing.store import TraceStore

_LONGEST = 200


def is_personal(id: str, masker: Masker) -> bool:
    """Whether it must not be stored as it is. An id with a space in it is likely to be a name."""
    is_odd = len(id) > _LONGEST or " " in id or "@" in id or not id.isprintable()
    return is_odd or masker.text(id) != id


def hash_key(store: TraceStore) -> bytes:
    """It is in the store, so that all processes that share the store agree."""
    with store as db:
        key: bytes = db.execute("SELECT secret FROM hash_key").fetchone()[0]
    return key


def store_id(store: TraceStore) -> str:
    """A random name for the store, on which all that share it agree."""
    return hashed("", hash_key(store))


def hashed(id: str, key: bytes) -> str:
    text = id.lower() if "@" in id else id
    return "h-" + hmac.digest(key, text.encode(errors="replace"), "sha256")[:12].hex()
