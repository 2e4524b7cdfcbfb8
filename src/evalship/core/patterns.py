"""Users' regular expressions, which run under a time limit because they can backtrack."""

from typing import TYPE_CHECKING, Any

from evalship.core.errors import UsageError

if TYPE_CHECKING:
    from regex import Pattern

# Pass this to every search as `**LIMIT`, and handle the TimeoutError. The library counts the whole
# process's CPU time, so a search that let other threads run would be charged for their work.
REGEX_SECONDS = 1.0
LIMIT: dict[str, Any] = {"timeout": REGEX_SECONDS, "concurrent": False}


def compile_pattern(pattern: str) -> "Pattern[str]":
    import regex

    try:
        return regex.compile(pattern)
    except (regex.error, RecursionError) as error:
        raise UsageError(
            f"'{pattern}' is not a regular expression: {error}. "
            "Put a backslash before any character that is meant as itself."
        ) from error
