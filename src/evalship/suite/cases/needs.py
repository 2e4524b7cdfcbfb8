"""What a suite takes from its cases."""

import re
from collections.abc import Callable
from typing import Literal

from msgspec import Struct

from evalship.suite.case import Case
from evalship.suite.cases.columns import ASKED


class Needs(Struct, frozen=True):
    """A column such as `ground_truth` or `query` may be a field or only a variable, and which it
    is depends on the suite. The defaults are for reading a file without one."""

    receiver: Literal["model", "app"] | None = None  # None if the outputs are recorded.
    shown: frozenset[str] = frozenset()  # The variables that the prompt reads.
    preset: frozenset[str] = frozenset()  # The suite's own variables.
    sends_input: bool = False  # Whether the app or the model is given a case's input.
    expect: Callable[[Case], bool] = lambda _: True  # Whether a check or judge compares with it.
    is_read: Callable[[str], bool] = lambda _: True  # Whether anything may read a variable.
    templates: tuple[str, ...] = ()  # The prompt's, if it gives the input a place.

    def allows_blank(self, name: str) -> bool:
        """Whether the prompt asks if a variable is blank, as `{% if input %}` does."""
        name = re.escape(name)
        test = rf"\b(?:if|elif|and|or|not) +{name}\b(?! *(?:[.\[]|\| *length|in\b))"
        fallback = rf"\b{name} *(?:or\b|\| *default\b)"
        tags = (tag for text in self.templates for tag in re.findall(r"\{[{%][^{}]*", text))
        return any(re.search(f"{test}|{fallback}", tag) for tag in tags)

    def lacks_input(self, case: Case) -> bool:
        """Whether the prompt needs an input that the case does not have."""
        if self.receiver != "model" or case.input is not None or case.files:
            return False
        if asked := self.shown & ASKED:
            return bool(asked - self.preset - case.vars.keys())
        # A prompt that reads none of the case is followed by the input.
        fixed = self.shown <= self.preset | {"context"} and self.shown.isdisjoint(case.vars)
        return fixed and self.sends_input
