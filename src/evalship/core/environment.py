"""Filling in `${NAME}` from the environment, in addresses and headers."""

import os
import re

from evalship.core.errors import CannotMeasure
from evalship.core.secrets import remember

_REFERENCE = re.compile(r"\$\{(\w+)\}")


class UnsetVariable(CannotMeasure):
    def __init__(self, name: str) -> None:
        super().__init__(name)
        self.name = name

    def __str__(self) -> str:
        return f"{self.name} is not set. The suite reads it as ${{{self.name}}}."


def references(text: str) -> list[str]:
    """The variables that a text reads."""
    return _REFERENCE.findall(text)


def expand(text: str, *, secret: bool = False) -> str:
    """Fill in environment variables. With `secret`, their values are masked from then on."""

    def value(match: re.Match[str]) -> str:
        found = os.environ.get(match[1], "").strip()
        if not found:
            raise UnsetVariable(match[1])
        if secret:
            remember(found)
        return found

    return _REFERENCE.sub(value, text)
