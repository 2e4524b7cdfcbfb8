"""Mending English typing errors, so that the models can take every other letter seriously."""

import json
import re
from collections.abc import Container, Iterator
from pathlib import Path
from string import ascii_lowercase

# Places in the vocabulary. One letter from a rare word is often another rare word, so only the
# common ones are mended toward. Its far end holds misspellings as well as words.
_COMMON = 30_000
_DOUBTFUL = 50_000

_PLAIN_WORD = re.compile(r"(?<!\S)[a-z]{3,20}(?=[?!.,]*(?:\s|$))")
_VOWELS = "aeiou"


class Speller:
    """Knows the whole words of a SentencePiece vocabulary, which lists the commonest first."""

    def __init__(self, tokenizer: Path) -> None:
        pieces = json.loads(tokenizer.read_bytes())["model"]["vocab"][:_DOUBTFUL]
        self._ranks: dict[str, int] = {}
        for rank, (piece, _) in enumerate(pieces):
            if piece.startswith("▁"):
                self._ranks.setdefault(piece[1:].lower(), rank)

    def mend(self, text: str, toward: Container[str] | None = None) -> str:
        """Each doubtful lower-case word becomes a common one, out of `toward`, a slip away."""

        def meant(found: re.Match[str]) -> str:
            word = found[0]
            if word in self._ranks or word in (toward or ()):
                return word
            near = [it for it in _slips(word) if self._ranks.get(it, _COMMON) < _COMMON]
            wanted = [it for it in near if toward is None or it in toward]
            return min(wanted, key=self._ranks.__getitem__, default=word)

        return _PLAIN_WORD.sub(meant, text)


def _slips(word: str) -> Iterator[str]:
    """Nothing comes off either end: "aperiodic" is not "periodic", nor "docx" "doc"."""
    for cut in range(1, len(word) + 1):
        before, letter, after = word[:cut], word[cut : cut + 1], word[cut + 1 :]
        yield from (before + missed + letter + after for missed in ascii_lowercase)
        if after:
            yield before + after
            yield before + after[0] + letter + after[1:]
            if letter in _VOWELS:
                yield from (before + vowel + after for vowel in _VOWELS)
