"""The `python` check: a user's own function."""

import inspect
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from evalship.checks.subject import Subject
from evalship.checks.values import shown
from evalship.core.errors import UsageError, unknown
from evalship.core.request import Json
from evalship.core.usercode import call


class Function:
    """`names` are what it asks for after the output, and `required` those with no default."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self.name: str = getattr(function, "__name__", "python").replace("<lambda>", "python")
        try:
            signature = inspect.signature(function)
            signature.bind_partial("output")
        except TypeError:
            raise UsageError(f"{self.name}() must take the output as its first argument.") from None
        except ValueError:  # A built-in function may have no signature.
            signature = inspect.Signature()
        rest = list(signature.parameters.values())[1:]
        named = [p for p in rest if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]
        self.names = frozenset(p.name for p in named)
        self.required = frozenset(p.name for p in named if p.default is p.empty)

    @property
    def source(self) -> str:
        """Its own code. Not the whole file's, which often holds the app under test as well."""
        with suppress(OSError, TypeError):
            return inspect.getsource(self._function)
        return self.name

    def arguments(self, subject: Subject) -> Json:
        known = subject.variables() if self.names else {}
        for name in sorted(self.required - known.keys()):
            raise UsageError(unknown("variable", name, known))
        return {name: known[name] for name in self.names & known.keys()}

    async def test(self, value: Any, subject: Subject) -> str | None:
        result = await call(self._function, value, **self.arguments(subject))
        passed, reason = result if isinstance(result, tuple) and len(result) == 2 else (result, "")
        # Truthiness would pass "FAIL" and a score of 0.1. NumPy has a bool of its own.
        if type(passed).__name__ not in ("bool", "bool_"):
            raise UsageError(f"returned {shown(result)}. Return True, False or (passed, reason).")
        return None if passed else str(reason or f"{self.name}() returned False")
