"""Users' regular expressions, which run under a time limit because they can backtrack."""

from typing import TYPE_CHECKING

from evalship.core.errors import UsageError

if TYPE_CHECKING:
    from regex import Pattern

# Pass this as `timeout=` to every search, and handle the TimeoutError.
REGEX_SECONDS = 1.0


def compile_pattern(pattern: str) -> "Pattern[str]":
    import regex

    try:
        return regex.compile(pattern)
    except (regex.error, RecursionError) as error:
        raise UsageError(
            f"'{pattern}' is not a regular expression: {error}. "
            "Put a backslash before any character that is meant as itself."
        ) from error
