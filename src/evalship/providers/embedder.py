"""Texts as vectors, for the `similar` check and the semantic cache."""

import os
import threading
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple
from zlib import crc32

from evalship.core.errors import CannotMeasure, require

if TYPE_CHECKING:
    from evalship.providers.encoder import Encoder


class Published(NamedTuple):
    """A model on Hugging Face. Stored vectors and fitted weights hold only for this revision."""

    name: str
    revision: str
    layers: tuple[int, ...]


EMBEDDER = Published(
    "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
    "e8f8c211226b894fcb81acc59f3b34ba3efd5f42",
    layers=(12,),
)

_EXTRA = "faiss huggingface_hub onnx onnxruntime py3langid safetensors tokenizers"
_FILES = ("config.json", "tokenizer.json", "model.safetensors")
_WINDOW = 126  # With its two special tokens, the longest text that the model was trained on.

_loaded: dict[Published, "Encoder"] = {}
_loading: dict[int, threading.Lock] = {}  # By process id, since a fork may copy a held lock.


def require_embedder() -> None:
    """Raise UsageError unless the `semantic` extra is installed. Loads nothing."""
    for module in _EXTRA.split():
        if find_spec(module) is None:
            require(module, "semantic")


def load(model: Published = EMBEDDER) -> "Encoder":
    """A model, downloaded and loaded once. Blocks. Raises CannotMeasure if it cannot be had."""
    if model not in _loaded:
        require_embedder()
        from evalship.providers.encoder import Encoder

        with _loading.setdefault(os.getpid(), threading.Lock()):
            if model not in _loaded:
                _loaded[model] = Encoder(download(model), model.layers)
    return _loaded[model]


def embed(texts: Sequence[str]) -> list[list[float]]:
    """A vector of length 1 for each text. A long text is read in windows, so all of it counts."""
    encoder = load()
    import numpy as np

    vectors = []
    for text in texts:
        first, *tokens, last = encoder.tokens(text)
        starts = range(0, len(tokens) or 1, _WINDOW)
        windows = ([first, *tokens[start : start + _WINDOW], last] for start in starts)
        total: Any = sum(encoder.read([window])[0][0].sum(axis=0) for window in windows)
        if unread := sum(token in encoder.unknown for token in tokens):
            # The model reads all unknown characters as one token, so different texts made of
            # them would match. Noise that is seeded by the text keeps them apart.
            noise = np.random.default_rng(crc32(text.encode())).normal(size=len(total))
            total = _unit(total) + _unit(noise) * 3 * unread / len(tokens)
        vectors.append(_unit(total).tolist())
    return vectors


def _unit(vector: Any) -> Any:
    return vector / (vector @ vector) ** 0.5


def download(model: Published, files: Sequence[str] = _FILES) -> Path:
    """The folder that holds these files. Once it does, this needs no network."""
    from huggingface_hub import hf_hub_download

    try:
        paths = [hf_hub_download(model.name, file, revision=model.revision) for file in files]
    except Exception as error:
        cause = str(error).strip().partition("\n")[0].rstrip(".")
        raise CannotMeasure(
            f"cannot download {model.name}: {cause}. "
            "Check the connection to Hugging Face, or set HF_HOME to a folder that has the model."
        ) from error
    return Path(paths[0]).parent
