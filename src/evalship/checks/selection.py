"""The `at` and `extract` options, which pick the part of a reply to check."""

from collections import deque
from typing import TYPE_CHECKING, Any

from evalship.checks.text import plain, plain_pattern, unemphasised
from evalship.checks.values import Excerpt, Fails, reply_json
from evalship.core.errors import UsageError
from evalship.core.jsontext import as_text
from evalship.core.patterns import REGEX_SECONDS, compile_pattern

if TYPE_CHECKING:
    from regex import Pattern

_NULL = "\0null"


class At:
    def __init__(self, path: str) -> None:
        import jmespath

        self.path = path
        try:
            self._expression = jmespath.compile(path)
        except (ValueError, RecursionError):
            raise UsageError(
                f'`at: {path}` is not a JMESPath. Write it as in items[0].price, with "double '
                'quotes" around a name that has spaces, hyphens or accents.'
            ) from None

    def __call__(self, reply: Any) -> Any:
        try:
            value = self._expression.search(data := reply_json(reply))
            # JMESPath gives null for a missing field too, and a mistyped path must not pass.
            if value is None and self._expression.search(_mark_nulls(data)) != _NULL:
                raise Fails(f'has nothing at "{self.path}"')
        except (ValueError, TypeError) as error:
            raise Fails(f'has nothing at "{self.path}": {str(error)[:100]}') from None
        return value


def _mark_nulls(data: Any) -> Any:
    if isinstance(data, dict):
        return {key: _mark_nulls(value) for key, value in data.items()}
    if isinstance(data, list):
        return [_mark_nulls(item) for item in data]
    return _NULL if data is None else data


class Extract:
    """`verbatim` is for the checks that look at each character, and not only at the words."""

    def __init__(self, source: str, *, verbatim: bool) -> None:
        self._pattern = compile_pattern(source)
        self._plain = None if verbatim else plain_pattern(source)

    def __call__(self, value: Any) -> str:
        text = as_text(value)
        found = _last_group(self._pattern, text)
        # Straightening the quotes in JSON would break it, or mend it.
        if self._plain and not (found or "").lstrip().startswith(("{", "[")):
            bare = unemphasised(plain(text))
            if bare != text or self._plain.pattern != self._pattern.pattern:
                found = _last_group(self._plain, bare) or (found and unemphasised(found))
        if found is None:
            raise Fails(f"nothing matches /{self._pattern.pattern}/")
        return Excerpt(found)


def _last_group(pattern: "Pattern[str]", text: str) -> str | None:
    matches = pattern.finditer(text, timeout=REGEX_SECONDS)
    # A pattern such as (.*) also matches the nothing at the end of the text.
    for last in deque((match for match in matches if match[0]), maxlen=1):
        return next((group for group in last.groups() or (last[0],) if group is not None), "")
    return None
