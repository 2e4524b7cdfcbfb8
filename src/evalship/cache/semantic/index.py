"""The vectors of stored questions in memory, where the nearest can be found.

The search is exhaustive. Among as many questions as a store holds, it costs less than verifying
one, and unlike a graph it misses nothing and takes no time to build at start-up.
"""

import time
from collections.abc import Sequence
from functools import cache

import numpy as np
from usearch.index import MetricKind, search

from evalship.cache.semantic.questions import MOST_QUESTIONS, PAGE, Entry, Questions

_NEIGHBOURS = 16


def pack(vector: Sequence[float]) -> bytes:
    """A byte for each number. That keeps the direction, which is all that a cosine sees."""
    numbers = np.asarray(vector)
    return np.rint(numbers * 127 / abs(numbers).max()).astype(np.int8).tobytes()


def nearest(vectors: bytes | bytearray, vector: bytes, least: float) -> list[int]:
    """The places of the few packed vectors that are nearest, if their cosine is at `least`."""
    rows = np.frombuffer(vectors, np.int8).reshape(-1, len(vector))
    count = min(_NEIGHBOURS, len(rows))
    query = np.frombuffer(vector, np.int8)
    found = search(rows, query, count, MetricKind.Cos, exact=True, threads=1)
    return [int(place) for place in found.keys[found.distances <= 1 - least]]


class _Shelf:
    """One scope's entries, oldest first."""

    def __init__(self) -> None:
        self.cursor = "0"
        self.keys: list[bytes] = []
        self.expiries: list[float] = []
        self.vectors = bytearray()

    def extend(self, entries: list[Entry]) -> None:
        for key, expires, vector in entries:
            self.keys.append(key)
            self.expiries.append(expires)
            self.vectors += vector

    def trim(self, width: int) -> None:
        now, old = time.time(), max(0, len(self.keys) - MOST_QUESTIONS)
        while old < len(self.keys) and self.expiries[old] <= now:
            old += 1
        del self.keys[:old], self.expiries[:old], self.vectors[: old * width]


class Index:
    """Each scope has a shelf of its own, so no search can see another's. For one thread."""

    def __init__(self, questions: Questions) -> None:
        self._questions = questions
        self._shelves: dict[bytes, _Shelf] = {}  # The least recently used is first.
        self._held = 0

    def near(self, scope: bytes, vector: bytes, least: float) -> dict[bytes, str]:
        """The keys and texts of the nearest questions in a scope, nearest first."""
        shelf = self._take(scope)
        while True:
            entries, shelf.cursor = self._questions.since(scope, shelf.cursor)
            shelf.extend(entries)
            if len(entries) < PAGE:
                break
        shelf.trim(len(vector))
        if not shelf.keys:
            return {}
        self._put(scope, shelf)
        keys = [shelf.keys[place] for place in nearest(shelf.vectors, vector, least)]
        texts = self._questions.texts(keys) if keys else {}
        return {key: texts[key] for key in keys if key in texts}

    def _take(self, scope: bytes) -> _Shelf:
        shelf = self._shelves.pop(scope, None) or _Shelf()
        self._held -= len(shelf.keys)
        return shelf

    def _put(self, scope: bytes, shelf: _Shelf) -> None:
        while self._held + len(shelf.keys) > MOST_QUESTIONS:
            self._take(next(iter(self._shelves)))
        self._shelves[scope] = shelf
        self._held += len(shelf.keys)


index_of = cache(Index)
