"""Searching for one legible condition that picks out the requests which need the large model."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from hashlib import sha256
from math import sqrt
from statistics import fmean
from typing import Literal, get_args

from msgspec import Struct

from evalship.core.jsontext import as_text
from evalship.core.messages import estimate_tokens
from evalship.core.request import Request
from evalship.core.settings import When
from evalship.pipeline import matcher

_FEWEST_CASES = 3  # On each side of a condition.
_MOST_CHOICES = 5  # Words or values in one condition, so that it can be read at a glance.
_LONGEST_VALUE = 40
_CUTS = 50

Feature = Literal["tools", "images", "context"]

_FEATURES = {feature: matcher(When(has=feature)) for feature in get_args(Feature)}
_SIGNS = {sign: re.compile(sign) for sign in (r"\d", r"\d\.\d", r"%", r"\?", r"```", r"[^ -~\s]")}
_WORD = re.compile(r"\b[^\W\d]{3,20}\b")


class Traits(Struct):
    """All that a rule could know of a request."""

    tokens: int
    words: tuple[str, ...]
    signs: list[str]
    features: list[Feature]
    vars: dict[str, str]
    lot: int  # Decides its half. Drawn from the text, so a repeated input is never in both.


def traits_of(request: Request, variables: Collection[str]) -> Traits:
    text = request.user_text
    return Traits(
        tokens=estimate_tokens(request.body),
        words=tuple(set(_WORD.findall(text.lower()))),
        signs=[sign for sign, pattern in _SIGNS.items() if pattern.search(text)],
        features=[feature for feature, has in _FEATURES.items() if has(request)],
        vars={name: as_text(request.vars[name]) for name in variables if name in request.vars},
        lot=int.from_bytes(sha256(text.encode(errors="replace")).digest()[:6]),
    )


def fit(cases: Sequence[Traits], gains: Sequence[int]) -> tuple[When, set[int]] | None:
    """The condition whose cases gain most from the large model, and which cases those are."""
    search = _Search(gains)
    best = max(search.conditions(cases), key=lambda found: search.merit(found[1]), default=None)
    return best if best and search.merit(best[1]) > 0 else None


class _Search:
    def __init__(self, gains: Sequence[int]) -> None:
        mean = fmean(gains)
        self._gains = [gain - mean for gain in gains]

    def merit(self, chosen: set[int]) -> float:
        """How far these cases gain more than the rest, in proportion to what chance would give."""
        others = len(self._gains) - len(chosen)
        if min(len(chosen), others) < _FEWEST_CASES:
            return 0.0
        # Rounded, so that a tie goes to the plainer condition, which comes first.
        return round(sum(self._gains[at] for at in chosen) / sqrt(len(chosen) * others), 9)

    def conditions(self, cases: Sequence[Traits]) -> Iterator[tuple[When, set[int]]]:
        for feature in _FEATURES:
            yield When(has=feature), {at for at, c in enumerate(cases) if feature in c.features}
        for name in sorted({name for case in cases for name in case.vars}):
            options = [[case.vars.get(name, "")] for case in cases]
            values, chosen = self._any_of(options)
            yield When(vars={name: values}), chosen
        sizes = sorted(case.tokens for case in cases)
        for size in sorted(set(sizes[:: max(len(sizes) // _CUTS, 1)]) - {sizes[-1]}):
            longer = {at for at, case in enumerate(cases) if case.tokens > size}
            # Midway to the next size, so that new requests on either side have the most room.
            cut = (size + min(cases[at].tokens for at in longer)) // 2
            yield When(tokens_over=cut), longer
            yield When(tokens_under=cut + 1), set(range(len(cases))) - longer
        words, chosen = self._any_of([case.words for case in cases])
        yield When(matches=rf"(?i)\b({'|'.join(words)})\b"), chosen
        for sign in _SIGNS:
            yield When(matches=sign), {at for at, case in enumerate(cases) if sign in case.signs}

    def _any_of(self, options: Sequence[Sequence[str]]) -> tuple[list[str], set[int]]:
        """A few of the cases' options, each added only if it makes the choice better."""
        holders: dict[str, set[int]] = defaultdict(set)
        for at, held in enumerate(options):
            for option in held:
                if 0 < len(option) <= _LONGEST_VALUE:
                    holders[option].add(at)
        ranked = sorted(holders, key=lambda option: (-self.merit(holders[option]), option))
        names: list[str] = []
        chosen: set[int] = set()
        for option in ranked[:50]:
            wider = chosen | holders[option]
            enough = len(wider) - len(chosen) >= _FEWEST_CASES and len(names) < _MOST_CHOICES
            if enough and self.merit(wider) > self.merit(chosen):
                names.append(option)
                chosen = wider
        return names, chosen
