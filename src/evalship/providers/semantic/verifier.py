"""The local verifier: how sure we are that two questions want the same answer.

An entailment model reads the pair in both orders. Its own verdict is about statements, and takes
"can I" for "should I" but not "please, how do I" for "how do I". Its inner states do know the
difference, so a logistic regression reads those: weights.json, from benchmarks/fit_verifier.py.
"""

import json
import math
import re
from functools import cache
from pathlib import Path

import numpy as np

from evalship.providers.semantic.blindspots import overlooked
from evalship.providers.semantic.embedder import Published, download, load
from evalship.providers.semantic.encoder import MOST_TOKENS, Floats
from evalship.providers.semantic.language import identifier, shared_language
from evalship.providers.semantic.spelling import Speller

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


@cache
def prepare() -> None:
    """Blocks. The multilingual model takes no memory until a pair needs it."""
    load(ENGLISH)
    download(MULTILINGUAL)
    identifier()


@cache
def speller() -> Speller:
    return Speller(download(ENGLISH, ["tokenizer.json"]) / "tokenizer.json")


def confidence(first: str, second: str) -> float:
    """From 0 to 1. It is 0 for whatever the models cannot be trusted to read. Blocks."""
    if _tidy(first) == _tidy(second):
        return 1.0
    mended = mend(first, second)
    language = shared_language(*mended)
    model, pair = (ENGLISH, mended) if language == "en" else (MULTILINGUAL, (first, second))
    if language is None or overlooked(*map(_words, pair)):
        return 0.0
    if (seen := features(model, *pair)) is None:
        return 0.0
    bias, weights = _regression(model)
    return 0.5 + math.tanh((bias + weights @ seen) / 2) / 2


def mend(first: str, second: str) -> tuple[str, str]:
    """Both, without the typing errors in words that the other spells right."""
    return speller().mend(first, _words(second)), speller().mend(second, _words(first))


def features(model: Published, first: str, second: str) -> Floats | None:
    """The same for either order. None if the pair is too long, or has a sign the model lacks."""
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


def _tidy(text: str) -> list[str]:
    return text.casefold().strip(" \n?!.¿¡。？！").split()


def _words(text: str) -> list[str]:
    return re.findall(r"\w+", text.casefold())
