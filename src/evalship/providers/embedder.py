"""Texts as vectors, for the `similar` check and the semantic cache."""

from functools import cache
from typing import Any

from evalship.core.errors import require


def require_embedder() -> None:
    """Raise UsageError unless the `semantic` extra is installed. Downloads nothing."""
    for module in ("numpy", "tokenizers", "huggingface_hub", "onnxruntime"):
        require(module, "semantic")


@cache
def _load() -> Any:
    require_embedder()
    hub, name = require("huggingface_hub", "semantic"), "Xenova/all-MiniLM-L6-v2"
    tokenizer = require("tokenizers", "semantic").Tokenizer.from_file(
        hub.hf_hub_download(name, "tokenizer.json")
    ).compile()
    runtime = require("onnxruntime", "semantic")
    return tokenizer, runtime.InferenceSession(hub.hf_hub_download(name, "onnx/model.onnx"))


def embed(texts: list[str]) -> list[list[float]]:
    """One vector of length 1 for each text. Blocks; the first call downloads the model."""
    tokenizer, session = _load()
    vectors = []
    for text in texts:
        read = tokenizer.encode(text)
        feed = {
            "input_ids": [read.ids],
            "attention_mask": [read.attention_mask],
            "token_type_ids": [read.type_ids],
        }
        vector = session.run(None, feed)[0][0][: sum(read.attention_mask)].mean(0)
        vectors.append((vector / (vector @ vector) ** 0.5).tolist())
    return vectors
