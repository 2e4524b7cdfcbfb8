"""OpenAI's embeddings. They pass through as they are; only their usage is read."""

from typing import Any, NoReturn

import msgspec

from evalship.core.jsontext import Json
from evalship.core.messages import assistant_message
from evalship.core.reply import Completion, Usage
from evalship.wires.bodies import Refusal
from evalship.wires.chat.server import error
from evalship.wires.chatjson import count
from evalship.wires.errors import reported
from evalship.wires.serving import Format, Lost
from evalship.wires.wire import cannot


class _Body(msgspec.Struct):
    data: list[msgspec.Raw] | None = None  # The vectors are never decoded.
    usage: Json | None = None
    error: Any = None


def path(model: str, streams: bool) -> str:
    return "/embeddings"


def parse(raw: bytes) -> Completion:
    body = msgspec.json.decode(raw, type=_Body)
    if body.error:
        raise reported(body.error)
    if not body.data:
        raise ValueError("no vectors")
    tokens = count(body.usage, "prompt_tokens") or count(body.usage, "total_tokens")
    usage = Usage(tokens) if tokens else None
    return Completion(assistant_message((), []), usage=usage, wire="embeddings", raw=raw)


def Stream() -> NoReturn:
    raise cannot("a stream", "the embeddings API")


def _untranslatable(*_: object) -> NoReturn:
    raise Refusal("This model does not serve OpenAI's embeddings API.")


def _to_chat(body: Json, lost: Lost) -> Json:
    """Never sent. It tells the cache that the same input has the same answer."""
    return {"messages": [], "temperature": 0}


EMBEDDINGS = Format("embeddings", _to_chat, _untranslatable, _untranslatable, error)
