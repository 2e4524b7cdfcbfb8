"""The vectors of stored questions in memory, where FAISS finds the nearest.

The search is exhaustive. Among as many questions as a store holds it costs far less than verifying
one, and unlike a graph it misses nothing and takes no time to build at start-up.
"""

import time
from collections.abc import Sequence
from functools import cache

import faiss
import numpy as np
from numpy.typing import NDArray

from evalship.semantic.store import MOST_QUESTIONS, PAGE, Entry, Questions

_NEIGHBOURS = 16


def pack(vector: Sequence[float]) -> bytes:
    return np.array(vector, "<f2").tobytes()


def cosine(first: bytes, second: bytes) -> float:
    a, b = _unpack([first, second])
    return float(a @ b)


def _unpack(vectors: list[bytes]) -> NDArray[np.float32]:
    return np.frombuffer(b"".join(vectors), "<f2").reshape(len(vectors), -1).astype(np.float32)


class _Shelf:
    """One scope's entries, oldest first."""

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
        now, old = time.time(), max(0, len(self.keys) - MOST_QUESTIONS)
        while old < len(self.keys) and self._expiries[old] <= now:
            old += 1
        if old:
            self._vectors.remove_ids(faiss.IDSelectorRange(0, old))
            del self.keys[:old], self._expiries[:old]

    def nearest(self, query: NDArray[np.float32], least: float) -> list[bytes]:
        (cosines,), (places,) = self._vectors.search(query, _NEIGHBOURS)
        return [self.keys[place] for place in places[cosines >= least]]


class Index:
    """Each scope has a shelf of its own, so no search can see another's. For one thread."""

    def __init__(self, questions: Questions) -> None:
        self._questions = questions
        self._shelves: dict[bytes, _Shelf] = {}  # The least recently used is first.
        self._held = 0

    def near(self, scope: bytes, vector: bytes, least: float) -> dict[bytes, str]:
        """The keys and texts of a scope's questions whose cosine is at `least`, nearest first."""
        faiss.omp_set_num_threads(1)  # For this thread only. OpenMP's pool hangs after a fork.
        query = _unpack([vector])
        shelf = self._take(scope) or _Shelf(query.shape[1])
        while True:
            entries, shelf.cursor = self._questions.since(scope, shelf.cursor)
            shelf.extend(entries)
            if len(entries) < PAGE:
                break
        shelf.trim()
        if not shelf.keys:
            return {}
        self._put(scope, shelf)
        keys = shelf.nearest(query, least)
        texts = self._questions.texts(keys) if keys else {}
        return {key: texts[key] for key in keys if key in texts}

    def _take(self, scope: bytes) -> _Shelf | None:
        shelf = self._shelves.pop(scope, None)
        self._held -= len(shelf.keys) if shelf else 0
        return shelf

    def _put(self, scope: bytes, shelf: _Shelf) -> None:
        while self._held + len(shelf.keys) > MOST_QUESTIONS:
            self._take(next(iter(self._shelves)))
        self._shelves[scope] = shelf
        self._held += len(shelf.keys)


index_of = cache(Index)
