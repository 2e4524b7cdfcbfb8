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
from collections.abc import Iterator
from functools import cache
from itertools import product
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

_FOCUS = 6  # How much more a token counts for having no counterpart in the other question.

# A typo is only corrected to a common word, because rare words often differ by one letter.
_COMMON_RANK = 30_000
_PLAIN_WORD = re.compile(r"(?<!\S)[a-z]{3,20}(?=[?!.,]*(?:\s|$))")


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
    # Guessing at words would make any language look like English.
    language = _shared_language(*correct_pair(first, second, guess=False))
    model = ENGLISH if language == "en" else MULTILINGUAL
    pair = correct_pair(first, second) if language == "en" else (first, second)
    if language is None or _one_letter_apart(*pair) or (seen := features(model, *pair)) is None:
        return 0.0
    bias, weights = _regression(model)
    return 0.5 + math.tanh((bias + weights @ seen) / 2) / 2


def features(model: Published, first: str, second: str) -> Floats | None:
    """The regression's input, equal for both orders. None if the model cannot read the pair."""
    encoder = load(model)
    rows = [encoder.tokens((first, second)), encoder.tokens((second, first))]
    cuts = [row.index(row[-1]) for row in rows]  # At 1 if a question has no tokens.
    if 1 in cuts or len(rows[0]) > MOST_TOKENS or not encoder.unknown.isdisjoint(rows[0]):
        return None
    return np.sort(list(map(_summary, *encoder.read(rows), cuts)), axis=0).ravel()


def _summary(middle: Floats, last: Floats, cut: int) -> Floats:
    """What the model made of the second question, whose tokens follow the separator at `cut`.

    Each token is set against its nearest in the first question, and one that has no near token
    weighs most. In a plain mean, one changed word would be lost among the greetings.
    """
    first, second = slice(1, cut), slice(cut + 1, -1)
    unit = middle - middle.mean(axis=0)
    unit /= np.linalg.norm(unit, axis=1, keepdims=True)
    cosines = unit[second] @ unit[first].T
    new = np.average(middle[second], axis=0, weights=np.exp(-_FOCUS * cosines.max(axis=1)))
    gaps = np.abs(middle[second] - middle[first][cosines.argmax(axis=1)])
    peaks = [layer[second].max(axis=0) for layer in (middle, last)]
    return np.hstack([last[0], last[cut + 1 :].mean(axis=0), new, gaps.mean(axis=0), *peaks])


@cache
def _regression(model: Published) -> tuple[float, Floats]:
    bias, *weights = json.loads(WEIGHTS.read_bytes())[f"{model.name}@{model.revision}"]
    return bias, np.array(weights, np.float32)


def _normalise(text: str) -> list[str]:
    return text.casefold().strip(" \n?!.¿¡。？！").split()


def _words(text: str) -> list[str]:
    return re.findall(r"\w+", text.casefold())


def _one_letter_apart(first: str, second: str) -> bool:
    """Whether two words differ as "clean" and "clear" do, which the models tend to overlook."""
    ours, theirs = set(_words(first)), set(_words(second))
    return any(
        len(a) == len(b) > 3 and sum(map(str.__ne__, a, b)) == 1
        for a, b in product(ours - theirs, theirs - ours)
    )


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
        self._ranks: dict[str, int] = {}
        for rank, (piece, _) in enumerate(json.loads(tokenizer.read_bytes())["model"]["vocab"]):
            if piece.startswith("▁"):
                self._ranks.setdefault(piece[1:].lower(), rank)

    def correct(self, text: str, other: str = "", *, guess: bool = True) -> str:
        """Replace each unknown lower-case word by a common one that is one edit away.

        A word of the `other` text comes first. Without `guess`, no other word will do.
        """
        given = _words(other)

        def meant(found: re.Match[str]) -> str:
            word = found[0]
            if word in self._ranks or word in given:
                return word
            near = [it for it in _edits(word) if self._ranks.get(it, _COMMON_RANK) < _COMMON_RANK]
            # A typo more often has the right letters, swapped or doubled, than a wrong one.
            near.sort(key=lambda it: (it not in given, len({*it} ^ {*word}), self._ranks[it]))
            return near[0] if near and (guess or near[0] in given) else word

        return _PLAIN_WORD.sub(meant, text)


@cache
def speller() -> Speller:
    return Speller(download(ENGLISH, ["tokenizer.json"]) / "tokenizer.json")


def correct_pair(first: str, second: str, *, guess: bool = True) -> tuple[str, str]:
    """Both questions with their typos corrected, each in the light of the other."""
    correct = speller().correct
    return correct(first, second, guess=guess), correct(second, first, guess=guess)


def _edits(word: str) -> Iterator[str]:
    """Words one edit away. The first letter stays: "aperiodic" is no typo of "periodic"."""
    for cut in range(1, len(word) + 1):
        before, letter, after = word[:cut], word[cut : cut + 1], word[cut + 1 :]
        yield before + after[:1] + letter + after[1:]
        for typed in ("", *ascii_lowercase):
            yield from (before + typed + letter + after, before + typed + after)
