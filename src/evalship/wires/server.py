"""Answering a caller: what each API's `server` module offers, and the code that they share."""

from collections.abc import Callable, Container
from re import Pattern
from typing import Any, Protocol

from msgspec import Struct

from evalship.core.jsontext import Json, encode
from evalship.core.reply import Delta, Reply
from evalship.core.request import Wire
from evalship.core.secrets import scrub

_KINDS = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    504: "timeout_error",
}
_MAX_MESSAGE_CHARS = 2000


class GatewayError(Exception):
    """An error for the caller. `code` is an outcome, or says why no model was asked."""

    def __init__(self, message: str, status: int = 400, code: str = "bad_request") -> None:
        super().__init__(message)
        self.message = scrub(message)[:_MAX_MESSAGE_CHARS]
        self.status = status
        self.code = code
        # The pipeline has already retried, and an SDK's own retries would multiply the calls.
        self.headers = {"x-should-retry": "false"}

    @property
    def kind(self) -> str:
        usual = "invalid_request_error" if self.status < 500 else "api_error"
        return _KINDS.get(self.status, usual)


class StreamWriter(Protocol):
    """Writes one reply as an API's event stream. Each method returns the bytes to send."""

    closing: Pattern[bytes]  # Matches the provider's events that say that the reply is complete.
    ending: bytes  # Follows the provider's own last event.

    def forward(self, raw: bytes) -> bytes:
        """One of the provider's own events, or a run of them, when it speaks the caller's API."""

    def delta(self, delta: Delta) -> bytes:
        """A piece of a reply that came in another format."""

    def finish(self, whole: Json) -> bytes:
        """The rest of the reply, after what `delta` has sent. For a cached reply, all of it."""

    def fail(self, refusal: GatewayError) -> bytes:
        """The last event of a stream that failed."""


class WireServer(Struct, frozen=True):
    """How to answer a caller in one API."""

    wire: Wire
    to_chat: Callable[[Json, "Untranslated"], Json]
    render: Callable[[Reply], Json]
    stream_writer: Callable[[Reply, Json], StreamWriter]  # The second argument is `stream_options`.
    error: Callable[[GatewayError], Json]


class Untranslated(list[str]):
    """The features of a request that Chat JSON cannot carry. Malformed parts count as such."""

    def kind(self, what: str, item: object) -> None:
        """Add an item of an unknown type."""
        kind = item.get("type") if isinstance(item, dict) else None
        self.append(f'{what} of type "{kind}"' if isinstance(kind, str) else f"a malformed {what}")

    def fields(self, data: Json, known: Container[str], prefix: str = "") -> None:
        """Add each field that is set and is not among the `known`."""
        self.extend(f"`{prefix}{key}`" for key in data if key not in known and data[key])


def pick(data: Json, *keys: str) -> Json:
    """Those of the keys that have a value."""
    return {key: data[key] for key in keys if data.get(key) is not None}


def text_or_parts(parts: list[Json]) -> str | list[Json]:
    """Content as plain text where it can be, since many servers take nothing else."""
    texts = [part["text"] for part in parts if part["type"] == "text"]
    return "\n\n".join(texts) if len(texts) == len(parts) else parts


def named_event(kind: str, **fields: Any) -> bytes:
    return b"event: %b\ndata: %b\n\n" % (kind.encode(), encode({"type": kind, **fields}))
