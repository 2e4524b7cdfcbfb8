"""The local verifier: how sure we are that two questions want the same answer.

An entailment model reads the pair in both orders. Its own verdict is no use here: it was trained
on statements, and accepts "can I" for "should I" but not "please, how do I" for "how do I". Its
hidden states do show the difference, so a logistic regression reads those. The regression's
weights are in weights.json, which benchmarks/fit_verifier.py writes.
"""

import json
import math
import re
from collections import defaultdict
from collections.abc import Container, Iterator
from functools import cache
from itertools import pairwise, product
from pathlib import Path
from string import ascii_lowercase
from typing import Any

import numpy as np

from evalship.providers.embedder import Published, download, load
from evalship.providers.encoder import MOST_TOKENS, Floats

ENGLISH = Published(
    "MoritzLaurer/DeBERTa-v3-base-mnli-fever-anli",
    "6f5cf0a2b59cabb106aca4c287eed12e357e90eb",
    layers=(10, 12),
)
MULTILINGUAL = Published(
    "MoritzLaurer/mDeBERTa-v3-base-xnli-multilingual-nli-2mil7",
    "b5113eb38ab63efdd7f280f8c144ea8b13f978ce",
    layers=(10, 12),
)
WEIGHTS = Path(__file__).with_name("weights.json")

# The languages that the embedder was trained on, except a few that the verifier knows poorly.
_LANGUAGES = (
    "ar bg ca cs da de el en es et fa fi fr gl he hi hr hu id it ja ko lt lv mk mr ms nl no pl pt "
    "ro ru sk sl sr sv th tr uk ur vi zh"
)

# Short text is often taken for a close relative of its language.
_RELATIVES = {
    "pcm": "en", "ary": "ar", "arz": "ar", "wuu": "zh", "yue": "zh", "ext": "es", "an": "es",
    "nn": "no", "bs": "hr", "hbo": "he", "grc": "el",
}  # fmt: skip
_ENGLISH_ODDS = 10  # A few words of jargon look like no language, and are most likely English.
_MIN_OVERLAP = 0.55
_MIN_SHARE = 0.3

# Ranks in the vocabulary. A typo is only corrected to a common word, because rare words often
# differ from each other by one letter. Past the second rank, the vocabulary includes misspellings.
_COMMON_RANK = 30_000
_LAST_RANK = 50_000

_PLAIN_WORD = re.compile(r"(?<!\S)[a-z]{3,20}(?=[?!.,]*(?:\s|$))")
_VOWELS = "aeiou"

_TENSES = ({"is", "are", "am", "do", "does"}, {"was", "were", "did"})
_MODALS = ({"can", "may"}, {"should"}, {"must"})


@cache
def prepare() -> None:
    """Download both models and load the English one. The other is loaded on first use. Blocks."""
    load(ENGLISH)
    download(MULTILINGUAL)
    _identifier()


def confidence(first: str, second: str) -> float:
    """From 0 to 1. It is 0 for whatever the models cannot be trusted to read. Blocks."""
    if _normalise(first) == _normalise(second):
        return 1.0
    corrected = correct_pair(first, second)
    language = _shared_language(*corrected)
    model, pair = (ENGLISH, corrected) if language == "en" else (MULTILINGUAL, (first, second))
    if language is None or _differ_subtly(*map(_words, pair)):
        return 0.0
    if (seen := features(model, *pair)) is None:
        return 0.0
    bias, weights = _regression(model)
    return 0.5 + math.tanh((bias + weights @ seen) / 2) / 2


def features(model: Published, first: str, second: str) -> Floats | None:
    """The regression's input, equal for both orders. None if the model cannot read the pair."""
    encoder = load(model)
    rows = [encoder.tokens((first, second)), encoder.tokens((second, first))]
    if len(rows[0]) > MOST_TOKENS or not encoder.unknown.isdisjoint(rows[0]):
        return None
    middle, last = encoder.read(rows)
    return np.sort(np.hstack([last[:, 0], middle.mean(axis=1)]), axis=0).ravel()


@cache
def _regression(model: Published) -> tuple[float, Floats]:
    bias, *weights = json.loads(WEIGHTS.read_bytes())[f"{model.name}@{model.revision}"]
    return bias, np.array(weights, np.float32)


def _normalise(text: str) -> list[str]:
    return text.casefold().strip(" \n?!.¿¡。？！").split()


def _words(text: str) -> list[str]:
    return re.findall(r"\w+", text.casefold())


# Languages


@cache
def _identifier() -> Any:
    from py3langid.langid import MODEL_FILE, LanguageIdentifier  # type: ignore[import-untyped]

    return LanguageIdentifier.from_model_file(MODEL_FILE, norm_probs=True)


def _shared_language(first: str, second: str) -> str | None:
    """The language of both questions. None if they differ, or it is unclear or unsupported."""
    a, b = _chances(first), _chances(second)
    both = {code: (a[code] * b[code]) ** 0.5 for code in a}
    if sum(both.values()) < _MIN_OVERLAP:
        return None
    likeliest = max(both, key=both.__getitem__)
    is_clear = both[likeliest] >= _MIN_SHARE * sum(both.values())
    return likeliest if is_clear and likeliest in _LANGUAGES.split() else None


def _chances(text: str) -> dict[str, float]:
    chances: defaultdict[str, float] = defaultdict(float)
    for code, chance in _identifier().rank(text):
        chances[_RELATIVES.get(code, code)] += chance
    chances["en"] *= _ENGLISH_ODDS
    total = sum(chances.values())
    return {code: chance / total for code, chance in chances.items()}


# Typos


class Speller:
    """Knows the whole words of a SentencePiece vocabulary, which lists the commonest first."""

    def __init__(self, tokenizer: Path) -> None:
        pieces = json.loads(tokenizer.read_bytes())["model"]["vocab"][:_LAST_RANK]
        self._ranks: dict[str, int] = {}
        for rank, (piece, _) in enumerate(pieces):
            if piece.startswith("▁"):
                self._ranks.setdefault(piece[1:].lower(), rank)

    def correct(self, text: str, toward: Container[str] | None = None) -> str:
        """Replace each unknown lower-case word by a common one, from `toward`, one edit away."""

        def meant(found: re.Match[str]) -> str:
            word = found[0]
            if word in self._ranks or word in (toward or ()):
                return word
            near = [it for it in _edits(word) if self._ranks.get(it, _COMMON_RANK) < _COMMON_RANK]
            wanted = [it for it in near if toward is None or it in toward]
            return min(wanted, key=self._ranks.__getitem__, default=word)

        return _PLAIN_WORD.sub(meant, text)


@cache
def speller() -> Speller:
    return Speller(download(ENGLISH, ["tokenizer.json"]) / "tokenizer.json")


def correct_pair(first: str, second: str) -> tuple[str, str]:
    """Both questions, with typos corrected where the other question has the right spelling."""
    return speller().correct(first, _words(second)), speller().correct(second, _words(first))


def _edits(word: str) -> Iterator[str]:
    """Words one edit away. The ends are never removed: "aperiodic" is no typo of "periodic"."""
    for cut in range(1, len(word) + 1):
        before, letter, after = word[:cut], word[cut : cut + 1], word[cut + 1 :]
        yield from (before + missed + letter + after for missed in ascii_lowercase)
        if after:
            yield before + after
            yield before + after[0] + letter + after[1:]
            if letter in _VOWELS:
                yield from (before + vowel + after for vowel in _VOWELS)


# Differences that the entailment model misses


def _differ_subtly(first: list[str], second: list[str]) -> bool:
    """Whether the questions differ in a tense, a modal verb, or one letter of a word."""

    def own(words: list[str], other: list[str]) -> set[tuple[str, str]]:
        return {pair for pair in pairwise([*words, ""]) if pair[0] not in other}

    return any(
        _look_alike(a, b) or (after_a == after_b and _opposed(a, b))
        for (a, after_a), (b, after_b) in product(own(first, second), own(second, first))
    )


def _opposed(a: str, b: str) -> bool:
    return any(sum(a in kind or b in kind for kind in kinds) == 2 for kinds in (_TENSES, _MODALS))


def _look_alike(a: str, b: str) -> bool:
    """One letter apart, as "alkane" and "alkene" or "llega" and "llegó" are."""
    return len(a) == len(b) > 3 and sum(x != y for x, y in zip(a, b, strict=True)) == 1
