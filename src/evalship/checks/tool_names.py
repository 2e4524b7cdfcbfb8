"""Finds a misspelt tool in `never_calls` or `tools`, where it would match no call and so pass.

A check may rightly name a tool that is never seen, so only a near miss of a known name counts.
"""

import re
from collections.abc import Collection, Iterable
from functools import lru_cache

from evalship.core.errors import UsageError

_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[^\W\dA-Z_]+|\d+")


class ToolNames:
    """The tools that a check names. Those that the suite offers are known to be spelt right."""

    def __init__(self, names: Iterable[str], offered: Collection[str], similar_names: bool) -> None:
        self._names = dict.fromkeys(names)
        self._doubted = [] if similar_names else [it for it in self._names if it not in offered]
        self.compare(offered, "does not fit `params.tools`", plurals=True)

    def compare(self, known: Iterable[str], opening: str, *, plurals: bool = False) -> None:
        """Raise UsageError if a name is not among `known`, and is nearly one of them.

        `get_user` and `get_users` are often two tools, so a plural counts only with `plurals`.
        """
        seen = dict.fromkeys(known)
        for name in (it for it in self._doubted if it not in seen):
            for other in (it for it in seen if it not in self._names):
                if _is_near(name, other, plurals):
                    raise UsageError(
                        f'{opening}: the check names the tool "{name}". Did you mean "{other}"? '
                        "Spell them alike or, if they are two tools, add `similar_names: true`."
                    )


@lru_cache(maxsize=4096)
def _is_near(name: str, other: str, plurals: bool) -> bool:
    """Whether they differ only in letter case and separators, or by one slip within a word."""
    ours, theirs = ([word.lower() for word in _WORD.findall(it)] for it in (name, other))
    if "".join(ours) == "".join(theirs):
        return True
    if len(ours) != len(theirs):
        return False
    changed = [pair for pair in zip(ours, theirs, strict=True) if pair[0] != pair[1]]
    return len(changed) == 1 and _is_slip(*sorted(changed[0], key=len), plurals=plurals)


def _is_slip(short: str, long: str, *, plurals: bool) -> bool:
    """Whether a letter is missing or wrong, or two are swapped.

    Another first letter, or another letter in a short word, tends to make a real word: `get` and
    `set`, `card` and `cart`.
    """
    at = next((at for at, letter in enumerate(short) if letter != long[at]), len(short))
    if not at or short.isdecimal():
        return False
    if long == f"{short}s":
        return plurals
    is_missing = short[at:] == long[at + 1 :] and len(long) > 3
    is_wrong = short[at + 1 :] == long[at + 1 :] and len(long) > 5
    is_swapped = short[at:] == long[at : at + 2][::-1] + long[at + 2 :]
    return is_missing or is_wrong or is_swapped
