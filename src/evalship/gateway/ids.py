"""The id in the body of a reply, and finding the request that a caller means by an id."""

import msgspec
from msgspec import Struct

from evalship.tracing import Tracer, reply_ids


class _WithId(Struct):
    id: str = ""
    # The first event of a Messages or Responses stream has the reply inside it.
    message: "_WithId | None" = None
    response: "_WithId | None" = None


_decode = msgspec.json.Decoder(_WithId).decode


def id_in(raw: bytes) -> str:
    """The reply's id in a provider's body or event, or "" if it has none."""
    try:
        named = _decode(raw[raw.find(b"{") :])
    except (ValueError, RecursionError):
        return ""
    return (named.message or named.response or named).id


def with_id(raw: bytes, old: str, new: str) -> bytes:
    """A provider's body or events with another id, and every other byte as it was."""
    field = b'"id":"%b"' if b'"id":"' in raw else b'"id": "%b"'
    return raw.replace(field % old.encode(), field % new.encode(), raw.count(b"\n\n") or 1)


def find_request(tracer: Tracer, id: str, key: str | None) -> tuple[str, str]:
    """The request's own id, and its suite's name."""
    tracer.require_store()
    request_id = reply_ids.request_id(tracer.store, id, key)
    return request_id, tracer.flags.suite_of(request_id)
