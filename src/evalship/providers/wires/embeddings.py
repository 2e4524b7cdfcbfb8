"""OpenAI's embeddings. They pass through as they are; only their usage is read."""

from typing import Any, NoReturn

import msgspec

from evalship.core.reply import Completion, Usage
from evalship.core.request import Json
from evalship.providers.failures import reported
from evalship.providers.wires import cannot
from evalship.providers.wires.chatjson import assistant, count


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
    return Completion(assistant((), []), usage=usage, wire="embeddings", raw=raw)


def Stream() -> NoReturn:
    raise cannot("a stream", "the embeddings API")
