"""The vectors of stored questions in memory, where FAISS finds the nearest.

The search is exhaustive. Even for a full store that costs far less than verifying one pair, and
unlike a graph index it misses nothing and takes no time to build at start-up.
"""

import time
from collections.abc import Sequence
from functools import cache

import faiss
import numpy as np
from numpy.typing import NDArray

from evalship.semantic.store import MAX_QUESTIONS, PAGE_SIZE, Entry, Questions

_NEIGHBOURS = 16


def pack(vector: Sequence[float]) -> bytes:
    return np.array(vector, "<f2").tobytes()


def cosine(first: bytes, second: bytes) -> float:
    a, b = _unpack([first, second])
    return float(a @ b)


def _unpack(vectors: list[bytes]) -> NDArray[np.float32]:
    return np.frombuffer(b"".join(vectors), "<f2").reshape(len(vectors), -1).astype(np.float32)


class _PartitionIndex:
    """The entries of one partition, oldest first."""

    def __init__(self, width: int) -> None:
        self.cursor = "0"
        self.keys: list[bytes] = []
        self._expiries: list[float] = []
        self._vectors = faiss.IndexScalarQuantizer(
            width, faiss.ScalarQuantizer.QT_fp16, faiss.METRIC_INNER_PRODUCT
        )

    def extend(self, entries: list[Entry]) -> None:
        if entries:
            self._vectors.add(_unpack([entry.vector for entry in entries]))
            self.keys += [entry.key for entry in entries]
            self._expiries += [entry.expires for entry in entries]

    def trim(self) -> None:
        """Remove the oldest entries, while they are expired or there are too many."""
        now, old = time.time(), max(0, len(self.keys) - MAX_QUESTIONS)
        while old < len(self.keys) and self._expiries[old] <= now:
            old += 1
        if old:
            self._vectors.remove_ids(faiss.IDSelectorRange(0, old))
            del self.keys[:old], self._expiries[:old]

    def nearest(self, query: NDArray[np.float32], min_cosine: float) -> list[bytes]:
        (cosines,), (places,) = self._vectors.search(query, _NEIGHBOURS)
        return [self.keys[place] for place in places[cosines >= min_cosine]]


class QuestionIndex:
    """Each partition is indexed apart, so a search never crosses into another. Not thread-safe."""

    def __init__(self, questions: Questions) -> None:
        self._questions = questions
        self._partitions: dict[bytes, _PartitionIndex] = {}  # The least recently used is first.
        self._size = 0

    def near(self, partition: bytes, vector: bytes, min_cosine: float) -> dict[bytes, str]:
        """The keys and texts of the questions that are at least this similar, nearest first."""
        faiss.omp_set_num_threads(1)  # For this thread only. OpenMP's pool hangs after a fork.
        query = _unpack([vector])
        index = self._take(partition) or _PartitionIndex(query.shape[1])
        while True:
            entries, index.cursor = self._questions.since(partition, index.cursor)
            index.extend(entries)
            if len(entries) < PAGE_SIZE:
                break
        index.trim()
        if not index.keys:
            return {}
        self._put(partition, index)
        keys = index.nearest(query, min_cosine)
        texts = self._questions.texts(keys) if keys else {}
        return {key: texts[key] for key in keys if key in texts}

    def _take(self, partition: bytes) -> _PartitionIndex | None:
        index = self._partitions.pop(partition, None)
        self._size -= len(index.keys) if index else 0
        return index

    def _put(self, partition: bytes, index: _PartitionIndex) -> None:
        while self._size + len(index.keys) > MAX_QUESTIONS:
            self._take(next(iter(self._partitions)))
        self._partitions[partition] = index
        self._size += len(index.keys)


index_of = cache(QuestionIndex)
