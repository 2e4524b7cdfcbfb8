"""What the cache keeps: a key that stands for a request, and a reply packed into bytes."""

from hashlib import sha256
from zlib import crc32

import msgspec
from msgspec import Raw, Struct
from msgspec.structs import replace

from evalship.core.jsontext import Json, canonical, encode
from evalship.core.reply import Completion, Reply
from evalship.core.request import Request
from evalship.core.secrets import scrub

REMEDY = "Run `evalship cache clear` to start a new one."

DIGEST_BYTES = 4
REJECTED_SECONDS = 30 * 86400

Digests = tuple[bytes, ...]

_LARGEST_ENTRY = 8 * 2**20

# The fields in which the Responses API, llama.cpp and vLLM repeat the request, and their blanks.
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
    """What a cache knows of one request."""

    completion: Completion | None = None
    rejected: Digests = ()  # Of the answers that were found to be wrong.


def answer_digest(reply: Reply) -> bytes:
    """Equal for replies that say the same, whatever their reasoning and their calls' ids."""
    said = reply.text.strip()
    for call in reply.tool_calls:
        said += str(call.get("function") or call.get("custom"))
    # Every request pays for this, and a collision only keeps one good answer out of the cache.
    return crc32(said.encode("utf-8", "replace")).to_bytes(DIGEST_BYTES)


def request_key(identity: bytes, request: Request, *, unseen: Json | None = None) -> bytes:
    """A hash of all that can change the reply, of whose reply it is, and of anything `unseen`."""
    scope = request.scope
    parts = (unseen or {}, request.body, request.native, scope.caller, scope.repeat)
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
    if len(value) > _LARGEST_ENTRY or _masked(value) != value:
        return None
    return value + _checksum(value)


def unpack(value: bytes) -> Completion | None:
    """A new copy of a stored reply. A blank or damaged entry is a miss."""
    try:
        return _unpack(value[:-4]) if _checksum(value[:-4]) == value[-4:] else None
    except (TypeError, ValueError):
        return None


def _checksum(value: bytes) -> bytes:
    # SQLite checks its structure but not its values, so a damaged page would pass for an answer.
    return crc32(value).to_bytes(4)


def _without_echoes(body: bytes) -> bytes:
    fields = _fields(body)
    if _ECHOES.keys().isdisjoint(fields):
        return body
    return encode({name: _ECHOES.get(name, value) for name, value in fields.items()})


def _masked(data: bytes) -> bytes:
    return scrub(data.decode("latin-1")).encode("latin-1")  # One character for each byte.
