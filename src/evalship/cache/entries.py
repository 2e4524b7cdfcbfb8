"""The format of a cache entry: a request hashed into a key, and a reply packed into bytes."""

from hashlib import sha256
from zlib import crc32

import msgspec
from msgspec import Raw, Struct
from msgspec.structs import replace

from evalship.core.jsontext import Json, canonical, encode
from evalship.core.messages import parse_arguments
from evalship.core.reply import Completion, Reply
from evalship.core.request import Request
from evalship.core.secrets import scrub

REMEDY = "Run `evalship cache clear` to start a new one."
WRITE_QUEUE = "cached replies"  # The name of each backend's queue of background writes.

DIGEST_BYTES = 4
REJECTED_SECONDS = 30 * 86400  # How long a rejected answer is kept out of the cache.

Digests = tuple[bytes, ...]

_MAX_ENTRY_BYTES = 8 * 2**20

# An entry that a known user caused begins with this byte, which msgpack never uses, and a mark.
_OWNED = b"\xc1"
OWNER_BYTES = 33

# The Responses API, llama.cpp and vLLM repeat the request in these fields of a reply. The cache
# must not store requests, so each is replaced by an empty value.
_ECHOES = {
    **dict.fromkeys(("instructions", "input", "prompt", "text", "metadata"), Raw(b"null")),
    **dict.fromkeys(("user", "safety_identifier", "prompt_cache_key"), Raw(b"null")),
    **dict.fromkeys(("__verbose", "prompt_logprobs", "prompt_token_ids"), Raw(b"null")),
    "tools": Raw(b"[]"),
}

_fields = msgspec.json.Decoder(dict[str, Raw]).decode
_pack = msgspec.msgpack.Encoder().encode
_unpack = msgspec.msgpack.Decoder(Completion).decode


class Stats(Struct):
    """What a cache holds."""

    location: str
    entries: int = 0
    bytes: int = 0


class Lookup(Struct, gc=False):
    """The result of looking up a request. `completion` is None on a miss."""

    completion: Completion | None = None
    rejected: Digests = ()  # The answers to this request that were flagged or failed a judge.


def answer_digest(reply: Reply) -> bytes:
    """A short hash of a reply's text and tool calls. It ignores reasoning and tool call ids."""
    said = reply.text.strip()
    for call in reply.tool_calls:
        try:  # Spacing and the order of keys make no difference.
            said += canonical([call["function"]["name"], parse_arguments(call)]).decode()
        except (LookupError, TypeError, ValueError, RecursionError):
            said += str(call.get("function") or call.get("custom"))
    # CRC32, since this runs on every request and a collision only leaves one answer uncached.
    return crc32(said.encode("utf-8", "replace")).to_bytes(DIGEST_BYTES)


def request_key(identity: bytes, request: Request, *, extra: Json | None = None) -> bytes:
    """A hash of the models' `identity`, the request, its caller and repeat, and any `extra`."""
    scope = request.scope
    parts = (extra or {}, request.body, request.native, scope.caller, scope.repeat)
    try:
        whole = canonical(parts)
    except (TypeError, ValueError):  # Numbers as keys, as in logit_bias, or half a surrogate pair.
        whole = ascii(parts).encode()
    return sha256(identity + whole).digest()


def pack(completion: Completion) -> bytes | None:
    """A reply as it is stored, or None if it must not be."""
    try:
        if completion.raw:
            completion = replace(completion, raw=_masked(_without_echoes(completion.raw)))
        value = _pack(completion)
    except (TypeError, ValueError, OverflowError, RecursionError):
        return None
    # Masking a key in the answer itself would change it, so such a reply is not kept at all.
    if len(value) > _MAX_ENTRY_BYTES or _masked(value) != value:
        return None
    return value + _checksum(value)


def unpack(value: bytes) -> Completion | None:
    """A new copy of a stored reply. A blank or damaged entry is a miss."""
    try:
        value = value[OWNER_BYTES:] if value[:1] == _OWNED else value
        return _unpack(value[:-4]) if _checksum(value[:-4]) == value[-4:] else None
    except (TypeError, ValueError):
        return None


def owner_mark(key: bytes, owner: bytes | None) -> bytes:
    """What goes before a packed reply. `owner` is a SHA-256 of the user's id."""
    return _OWNED + _scrambled(key, owner) if owner else b""


def owner_of(key: bytes, start: bytes) -> bytes | None:
    """From the first OWNER_BYTES of an entry."""
    return _scrambled(key, start[1:]) if start[:1] == _OWNED else None


def _scrambled(key: bytes, owner: bytes) -> bytes:
    """It is its own inverse. No two entries have one mark, and none has the id's plain hash."""
    return (int.from_bytes(owner) ^ int.from_bytes(sha256(key).digest())).to_bytes(32)


def _checksum(value: bytes) -> bytes:
    # SQLite has no checksums of its own, so it could return damaged bytes as an answer.
    return crc32(value).to_bytes(4)


def _without_echoes(body: bytes) -> bytes:
    fields = _fields(body)
    if _ECHOES.keys().isdisjoint(fields):
        return body
    return encode({name: _ECHOES.get(name, value) for name, value in fields.items()})


def _masked(data: bytes) -> bytes:
    return scrub(data.decode("latin-1")).encode("latin-1")  # One character for each byte.
