"""Filling in `${NAME}` from the environment, in addresses and headers."""

import os
import re

from evalship.core.errors import CannotMeasure
from evalship.core.secrets import remember

_REFERENCE = re.compile(r"\$\{(\w+)\}")


def expand(text: str, *, secret: bool = False) -> str:
    """Fill in environment variables. With `secret`, their values are masked from then on."""

    def value(match: re.Match[str]) -> str:
        found = os.environ.get(match[1], "").strip()
        if not found:
            raise CannotMeasure(f"{match[1]} is not set. The suite reads it as {match[0]}.")
        if secret:
            remember(found)
        return found

    return _REFERENCE.sub(value, text)
