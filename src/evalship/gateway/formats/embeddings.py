"""OpenAI's embeddings, which are only ever passed through."""

from typing import NoReturn

from evalship.core.request import Json
from evalship.gateway.formats.chat import error
from evalship.gateway.formats.format import Format, Lost
from evalship.gateway.refusals import Refusal


def _untranslatable(*_: object) -> NoReturn:
    raise Refusal("This model does not serve OpenAI's embeddings API.")


def _to_chat(body: Json, lost: Lost) -> Json:
    """Never sent. It tells the cache that the same input has the same answer."""
    return {"messages": [], "temperature": 0}


EMBEDDINGS = Format("embeddings", _to_chat, _untranslatable, _untranslatable, error)
