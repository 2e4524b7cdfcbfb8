"""OpenAI's embeddings. They pass through as they are; only their usage is read."""

from typing import Any, NoReturn

import msgspec

from evalship.core.jsontext import Json
from evalship.core.messages import assistant_message
from evalship.core.reply import Completion, Usage
from evalship.wires.chat.server import error
from evalship.wires.client import WireClient, token_count, unsupported
from evalship.wires.errors import error_from_json
from evalship.wires.server import GatewayError, Untranslated, WireServer


class _EmbeddingsBody(msgspec.Struct):
    data: list[msgspec.Raw] | None = None  # The vectors are never decoded.
    usage: Json | None = None
    error: Any = None


def _path(model: str, streams: bool) -> str:
    return "/embeddings"


def _parse(raw: bytes) -> Completion:
    body = msgspec.json.decode(raw, type=_EmbeddingsBody)
    if body.error:
        raise error_from_json(body.error)
    if not body.data:
        raise ValueError("no vectors")
    tokens = token_count(body.usage, "prompt_tokens") or token_count(body.usage, "total_tokens")
    usage = Usage(tokens) if tokens else None
    return Completion(assistant_message((), []), usage=usage, wire="embeddings", raw=raw)


def _never_translated(*_: object) -> NoReturn:
    raise unsupported("a chat request or a stream", "the embeddings API")


def _never_rendered(*_: object) -> NoReturn:
    raise GatewayError("This model does not serve OpenAI's embeddings API.")


def _to_chat(body: Json, lost: Untranslated) -> Json:
    """A placeholder that is never sent. Its temperature of 0 lets the cache store the reply."""
    return {"messages": [], "temperature": 0}


CLIENT = WireClient(_path, _never_translated, _parse, _never_translated)
EMBEDDINGS = WireServer("embeddings", _to_chat, _never_rendered, _never_rendered, error)
