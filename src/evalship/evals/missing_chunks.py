"""Traces keep `[chunk ID]` in place of a chunk's text. No model or judge may be sent that."""

import re
from collections.abc import Iterable

from evalship.cases import Case
from evalship.core.errors import UsageError
from evalship.core.request import Chunk
from evalship.tracing import chunk_mark

PROMOTED_TAG = "promoted"

_PLACEHOLDER = re.compile(r"\[chunk [^\]\n]{1,2000}\]")
_REQUEST_ID = re.compile("[0-9a-f]{24}")


def require_chunks(context: Iterable[Chunk]) -> None:
    for chunk in context:
        text = chunk.text.strip()
        if text == chunk_mark(chunk.id) or _PLACEHOLDER.fullmatch(text):
            raise _missing(text)


def require_no_placeholder(case: Case) -> None:
    require_chunks(case.context)
    # In a case that no trace gave, "[chunk 1]" is the author's own label for the text after it.
    is_promoted = PROMOTED_TAG in case.tags or _REQUEST_ID.fullmatch(case.id)
    if is_promoted and (found := _PLACEHOLDER.search(str([case.input, case.vars]))):
        raise _missing(found[0])


def _missing(placeholder: str) -> UsageError:
    return UsageError(
        f"{placeholder} is a placeholder, as traces keep no chunk's text. "
        "Replace it with the text, or remove it."
    )
