"""BERT and DeBERTa-v3 text encoders on ONNX Runtime, straight from their published weights.

The graph is written out here because the models that do this job best are published for PyTorch,
which is many times the size of everything else. A plain NumPy pass took twice as long.
"""

import ctypes
import json
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, cast

import numpy as np
import onnx
from numpy.typing import NDArray
from safetensors import safe_open
from tokenizers import Tokenizer

# ONNX Runtime reports to its maker unless it finds this as it is imported.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
import onnxruntime  # type: ignore[import-untyped]

onnxruntime.disable_telemetry_events()  # In case the application imported it first.

Floats = NDArray[np.float32]

# DeBERTa tells distances apart exactly up to here, and this graph has no buckets for longer ones.
MOST_TOKENS = 131


class Encoder:
    """Gives the states of the tokens of a text after each of `layers`. Safe across threads."""

    def __init__(self, folder: Path, layers: Sequence[int]) -> None:
        config = json.loads((folder / "config.json").read_bytes())
        self._heads: int = config["num_attention_heads"]
        self._middle: int = config.get("position_buckets", 0)  # The row of distance 0; BERT: none.
        self._tokenizer = Tokenizer.from_file(folder / "tokenizer.json").compile()
        self._file = cast(Any, safe_open(folder / "model.safetensors", "numpy"))
        self._prefix = "deberta." if self._middle else ""
        # Most of a multilingual model is this table. Left on disk, it costs no memory.
        self._words = self._file.get_slice(f"{self._prefix}embeddings.word_embeddings.weight")
        self._session = _Graph(config, self._weight).compile(layers)
        if sys.platform == "linux":  # Loading makes copies, which would double the memory.
            with suppress(AttributeError):
                ctypes.CDLL(None).malloc_trim(0)
        self.unknown = {self._tokenizer.token_to_id(name) for name in ("[UNK]", "<unk>")}

    def tokens(self, text: str | tuple[str, str]) -> list[int]:
        """The token ids of a whole text or pair. A special token typed in the text stays text."""
        return self._tokenizer.encode(
            text, encode_special_tokens=True, padding=None, truncation=None
        ).ids

    def read(self, rows: Sequence[Sequence[int]]) -> list[Floats]:
        """For rows of one length: an array [row, token, feature] for each layer."""
        length = len(rows[0])
        assert length <= MOST_TOKENS
        words = [[self._words[token : token + 1][0] for token in row] for row in rows]
        feed: dict[str, Any] = {"words": np.array(words, np.float32)}
        if self._middle:
            places = np.arange(length)
            apart = np.tile(places[:, None] - places + length, (len(rows), self._heads, 1, 1))
            feed |= {"ahead": apart, "behind": apart.swapaxes(2, 3).copy()}
            feed |= {"first": [self._middle - length], "last": [self._middle + length]}
        else:
            feed |= {"first": [0], "last": [length]}
        return self._session.run(None, feed)  # type: ignore[no-any-return]

    def _weight(self, name: str) -> Floats:
        return np.asarray(self._file.get_tensor(self._prefix + name), np.float32)


class _Graph:
    """Writes an encoder in ONNX's text syntax. Each method adds steps and names their result."""

    def __init__(self, config: dict[str, Any], weight: Callable[[str], Floats]) -> None:
        self._config = config
        self._read = weight
        self._relative = "position_buckets" in config
        self._steps: list[str] = []
        self._weights: dict[str, Floats] = {}

    def compile(self, layers: Sequence[int]) -> Any:
        states = list(self._layers(max(layers)))
        inputs = "float[rows, n, width] words, int64[1] first, int64[1] last"
        if self._relative:
            inputs += ", int64[rows, heads, n, n] ahead, int64[rows, heads, n, n] behind"
        outputs = ", ".join(f"float[rows, n, width] {states[layer - 1]}" for layer in layers)
        model = onnx.parser.parse_model(
            f'<ir_version: 9, opset_import: ["": 20]> encoder ({inputs}) => ({outputs})'
            f" {{ {' '.join(self._steps)} }}"
        )
        for name, weight in self._weights.items():
            # Only declared here and handed over below, which saves two copies of each.
            tensor = model.graph.initializer.add(
                name=name, dims=weight.shape, data_type=onnx.TensorProto.FLOAT
            )
            tensor.data_location = onnx.TensorProto.EXTERNAL
            tensor.external_data.add(key="location", value="memory")
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1  # Leaves the other cores to requests, and survives a fork.
        values = [onnxruntime.OrtValue.ortvalue_from_numpy(w) for w in self._weights.values()]
        options.add_external_initializers(list(self._weights), values)
        return onnxruntime.InferenceSession(
            model.SerializeToString(), options, ["CPUExecutionProvider"]
        )

    def _layers(self, count: int) -> Iterator[str]:
        state, distances = "words", ""
        if self._relative:
            table = self._constant(self._read("encoder.rel_embeddings.weight")[None])
            distances = self._norm(table, "encoder")
        else:
            places = self._read("embeddings.position_embeddings.weight")
            table = self._constant(
                places + self._read("embeddings.token_type_embeddings.weight")[0]
            )
            state = self._step("Add", state, self._step("Slice", table, "first", "last"))
        state = self._norm(state, "embeddings")
        for number in range(count):
            layer = f"encoder.layer.{number}"
            seen = self._attend(state, distances, f"{layer}.attention.self")
            state = self._merge(state, seen, f"{layer}.attention.output")
            wide = self._step("Gelu", self._linear(state, f"{layer}.intermediate.dense"))
            state = self._merge(state, wide, f"{layer}.output")
            yield state

    def _attend(self, state: str, distances: str, name: str) -> str:
        suffix = "_proj" if self._relative else ""
        heads = self._config["num_attention_heads"]

        def project(source: str, part: str, order: list[int]) -> str:
            flat = self._linear(source, f"{name}.{part}{suffix}")
            split = self._step("Reshape", flat, self._ints(0, 0, heads, -1))
            return self._step(f"Transpose <perm = {order}>", split)

        def by_distance(tokens: str, part: str, index: str) -> str:
            table = project(distances, part, across)  # Constant, so it is worked out once.
            near = self._step("Slice", table, "first", "last", self._ints(3))
            return self._step(
                "GatherElements <axis = 3>", self._step("MatMul", tokens, near), index
            )

        down, across, flip = [0, 2, 1, 3], [0, 2, 3, 1], "Transpose <perm = [0, 1, 3, 2]>"
        query, key, value = (project(state, part, down) for part in ("query", "key", "value"))
        terms = [self._step("MatMul", query, self._step(flip, key))]
        if self._relative:
            terms.append(by_distance(query, "key", "ahead"))
            terms.append(self._step(flip, by_distance(key, "query", "behind")))
        scale = (len(terms) * self._config["hidden_size"] / heads) ** -0.5
        scores = self._step(
            "Mul", self._step("Sum", *terms), self._step(f"Constant <value_float = {scale:e}>")
        )
        mixed = self._step("MatMul", self._step("Softmax", scores), value)
        mixed = self._step(f"Transpose <perm = {down}>", mixed)
        return self._step("Reshape", mixed, self._ints(0, 0, -1))

    def _merge(self, state: str, update: str, name: str) -> str:
        return self._norm(self._step("Add", state, self._linear(update, f"{name}.dense")), name)

    def _linear(self, source: str, name: str) -> str:
        product = self._step("MatMul", source, self._weight(f"{name}.weight"))
        return self._step("Add", product, self._weight(f"{name}.bias"))

    def _norm(self, source: str, name: str) -> str:
        return self._step(
            f"LayerNormalization <epsilon = {self._config['layer_norm_eps']:e}>",
            source,
            self._weight(f"{name}.LayerNorm.weight"),
            self._weight(f"{name}.LayerNorm.bias"),
        )

    def _weight(self, name: str) -> str:
        return self._constant(self._read(name).T)

    def _constant(self, weight: Floats) -> str:
        name = f"weight{len(self._weights)}"
        self._weights[name] = np.ascontiguousarray(weight)
        return name

    def _ints(self, *values: int) -> str:
        return self._step(f"Constant <value_ints = {list(values)}>")

    def _step(self, operator: str, *inputs: str) -> str:
        name = f"step{len(self._steps)}"
        self._steps.append(f"{name} = {operator} ({', '.join(inputs)})")
        return name
