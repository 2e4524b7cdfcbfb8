"""Searches for one readable `when` condition that picks the requests needing the large model."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from hashlib import sha256
from math import sqrt
from statistics import fmean
from typing import get_args

from msgspec import Struct

from evalship.core.jsontext import as_text
from evalship.core.messages import estimate_tokens
from evalship.core.request import Request
from evalship.core.settings import Feature, When
from evalship.pipeline import matcher

_MIN_CASES = 3  # On each side of a condition.
_MAX_CHOICES = 5  # Words or values in one condition, so that it can be read at a glance.
_MAX_VALUE_LENGTH = 40
_CUTS = 50  # About how many token counts are tried as a threshold.

_FEATURES = {feature: matcher(When(has=feature)) for feature in get_args(Feature)}
_PATTERNS = {
    regex: re.compile(regex) for regex in (r"\d", r"\d\.\d", r"%", r"\?", r"```", r"[^ -~\s]")
}
_WORD = re.compile(r"\b[^\W\d]{3,20}\b")


class RequestFeatures(Struct):
    """Everything about a request that a condition could test."""

    tokens: int
    words: tuple[str, ...]
    patterns: list[str]
    features: list[Feature]
    vars: dict[str, str]
    # Splits the cases into a half to fit and a half to test. It is a hash of the text, so that a
    # repeated input never lands in both.
    split_key: int


def features_of(request: Request, variables: Collection[str]) -> RequestFeatures:
    text = request.user_text
    return RequestFeatures(
        tokens=estimate_tokens(request.body),
        words=tuple(set(_WORD.findall(text.lower()))),
        patterns=[regex for regex, pattern in _PATTERNS.items() if pattern.search(text)],
        features=[feature for feature, has in _FEATURES.items() if has(request)],
        vars={name: as_text(request.vars[name]) for name in variables if name in request.vars},
        split_key=int.from_bytes(sha256(text.encode(errors="replace")).digest()[:6]),
    )


def fit(cases: Sequence[RequestFeatures], gains: Sequence[int]) -> tuple[When, set[int]] | None:
    """The condition whose cases gain most from the large model, and the indexes of those cases.

    A gain is 1 if only the large model passed the case, -1 if only the small one did, or else 0.
    """
    search = _Search(gains)
    best = max(search.conditions(cases), key=lambda found: search.score(found[1]), default=None)
    return best if best and search.score(best[1]) > 0 else None


class _Search:
    def __init__(self, gains: Sequence[int]) -> None:
        mean = fmean(gains)
        self._gains = [gain - mean for gain in gains]

    def score(self, chosen: set[int]) -> float:
        """How much more these cases gain than the rest, scaled like a z-score."""
        others = len(self._gains) - len(chosen)
        if min(len(chosen), others) < _MIN_CASES:
            return 0.0
        # Rounded, so that a tie goes to the simpler condition, which comes first.
        return round(sum(self._gains[at] for at in chosen) / sqrt(len(chosen) * others), 9)

    def conditions(self, cases: Sequence[RequestFeatures]) -> Iterator[tuple[When, set[int]]]:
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
        for regex in _PATTERNS:
            yield When(matches=regex), {at for at, c in enumerate(cases) if regex in c.patterns}

    def _any_of(self, options: Sequence[Sequence[str]]) -> tuple[list[str], set[int]]:
        """Greedily pick a few words or values. Returns them, and the cases that have any."""
        holders: dict[str, set[int]] = defaultdict(set)
        for at, held in enumerate(options):
            for option in held:
                if 0 < len(option) <= _MAX_VALUE_LENGTH:
                    holders[option].add(at)
        ranked = sorted(holders, key=lambda option: (-self.score(holders[option]), option))
        names: list[str] = []
        chosen: set[int] = set()
        for option in ranked[:50]:
            wider = chosen | holders[option]
            enough = len(wider) - len(chosen) >= _MIN_CASES and len(names) < _MAX_CHOICES
            if enough and self.score(wider) > self.score(chosen):
                names.append(option)
                chosen = wider
        return names, chosen
