"""The language that two questions share."""

from collections import defaultdict
from functools import cache
from typing import Any

# Those that the embedder was trained on, less the few that the verifier has seen little of.
_KNOWN = (
    "ar bg ca cs da de el en es et fa fi fr gl he hi hr hu id it ja ko lt lv mk mr ms nl no pl pt "
    "ro ru sk sl sr sv th tr uk ur vi zh"
)

# Short text is often taken for a close relative of its language.
_RELATIVES = {
    "pcm": "en", "ary": "ar", "arz": "ar", "wuu": "zh", "yue": "zh", "ext": "es", "an": "es",
    "nn": "no", "bs": "hr", "hbo": "he", "grc": "el",
}  # fmt: skip
_ENGLISH_ODDS = 10  # A few words of jargon look like no language, and are most likely English.
_LEAST_OVERLAP = 0.45
_LEAST_SHARE = 0.3


@cache
def identifier() -> Any:
    from py3langid.langid import MODEL_FILE, LanguageIdentifier  # type: ignore[import-untyped]

    return LanguageIdentifier.from_model_file(MODEL_FILE, norm_probs=True)


def shared_language(first: str, second: str) -> str | None:
    """None if they differ, since the answer would be in the wrong one, or if it is not known."""
    a, b = _chances(first), _chances(second)
    both = {code: (a[code] * b[code]) ** 0.5 for code in a}
    if sum(both.values()) < _LEAST_OVERLAP:
        return None
    both["en"] *= _ENGLISH_ODDS
    likeliest = max(both, key=both.__getitem__)
    is_clear = both[likeliest] >= _LEAST_SHARE * sum(both.values())
    return likeliest if is_clear and likeliest in _KNOWN.split() else None


def _chances(text: str) -> dict[str, float]:
    chances: defaultdict[str, float] = defaultdict(float)
    for code, chance in identifier().rank(text):
        chances[_RELATIVES.get(code, code)] += chance
    return chances
