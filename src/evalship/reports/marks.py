"""Diffs of two texts, by word and by line, in bounded time and memory however long they are."""

import re
from bisect import bisect
from collections.abc import Sequence
from itertools import groupby, pairwise
from typing import Literal

from evalship.reports.numbers import count
from evalship.reports.text import harmless

MOST_CHARS = 10_000  # Of one text. Only what is shown is compared.

Pieces = list[tuple[Literal["same", "differs", "cut"], str]]

# Chinese and Japanese have no spaces, so each of their characters is a word.
_WORD = re.compile(r"\s*(?:[^\W\u3040-\u9fff]+|\S)\s*|\s+")
_LEAD_IN = 300  # Characters shown before the first difference.
_FEW = 6  # Texts of up to this many words are marked even if they have none in common.
_MOST_LINES = 2000  # That are compared, from the first that differs.
_MOST_ROWS = 24
_LINE_CHARS = 200


def clipped(text: str, most: int = MOST_CHARS) -> Pieces:
    """A text, without its middle if it is too long."""
    if len(text) <= most:
        return [("same", text)]
    half = most // 2
    return [("same", text[:half]), *_cut(len(text) - 2 * half), ("same", text[-half:])]


def marked(left: str, right: str) -> tuple[Pieces, Pieces]:
    """Both texts, with the words that differ marked. Long ones start near the first difference."""
    if left == right:
        return clipped(left), clipped(right)
    start = 0
    if max(len(left), len(right)) > MOST_CHARS:
        start = max(0, _shared(left, right) - _LEAD_IN)
    end = start + MOST_CHARS
    a, b = _WORD.findall(left[start:end]), _WORD.findall(right[start:end])
    in_a, in_b = common([word.strip() for word in a], [word.strip() for word in b])
    longest = max(len(a), len(b))
    if not start and longest > _FEW and 4 * len(in_a) < longest:  # Nearly all words differ.
        return clipped(left), clipped(right)
    return (
        [*_cut(start), *_pieces(a, in_a), *_cut(len(left) - end)],
        [*_cut(start), *_pieces(b, in_b), *_cut(len(right) - end)],
    )


def changed_lines(old: str, new: str) -> list[str]:
    """Harmless rows, as in `git diff` with one line of context. A long diff counts its rest."""
    a, b = old.splitlines(), new.splitlines()
    start = max(0, _shared(a, b) - 1)
    end = _shared(a[start:][::-1], b[start:][::-1]) - 1
    a, b = (lines[start : len(lines) - max(0, end)] for lines in (a, b))
    in_a, in_b = common(a[:_MOST_LINES], b[:_MOST_LINES])
    kept = [*zip(sorted(in_a), sorted(in_b), strict=True), (len(a), len(b))]
    rows: list[str] = []
    for (i, j), (next_i, next_j) in pairwise([(-1, -1), *kept]):
        gone, added = a[i + 1 : next_i], b[j + 1 : next_j]
        # An edit deep inside a long paragraph must not be cut away.
        skip = max(0, _shared(gone[0], added[0]) - _LINE_CHARS // 4) if gone and added else 0
        for sign, lines in ("-", gone), ("+", added):
            rows += [_row(sign, text, 0 if at else skip) for at, text in enumerate(lines)]
        rows += [_row(" ", text, 0) for text in a[next_i : next_i + 1]]
    near = {at + by for at, row in enumerate(rows) if row[0] != " " for by in (-1, 0, 1)}
    rows = [row if at in near else "  …" for at, row in enumerate(rows) if {at, at - 1} & near]
    if hidden := sum(row[0] != " " for row in rows[_MOST_ROWS:]):
        return [*rows[:_MOST_ROWS], f"  … and {count(hidden, 'more changed line')}"]
    return rows[:_MOST_ROWS]


def _row(sign: str, text: str, skip: int) -> str:
    skip = skip if len(text) > _LINE_CHARS else 0
    shown = harmless(text[skip : skip + _LINE_CHARS])
    return f"{sign} {'…' * bool(skip)}{shown}{'…' * (len(text) > skip + _LINE_CHARS)}"


def _shared(left: Sequence[str], right: Sequence[str]) -> int:
    """The length of the opening that both have."""
    sizes = range(min(len(left), len(right)) + 1)
    return bisect(sizes, False, key=lambda size: left[:size] != right[:size]) - 1


def common(a: list[str], b: list[str]) -> tuple[set[int], set[int]]:
    """The places in each list of a longest common subsequence.

    A row of the usual table is one integer (Crochemore and others, 2001), whose bit i is 0 where
    the row rises. `difflib` can take cubic time on a model that repeats itself.
    """
    places: dict[str, int] = {}
    for at, word in enumerate(a):
        places[word] = places.get(word, 0) | 1 << at
    rows = [row := (1 << len(a)) - 1]
    for word in b:
        hits = row & places.get(word, 0)
        rows.append(row := (row + hits | row - hits) & rows[0])
    in_a, in_b, i, j = set(), set(), len(a) - 1, len(b) - 1
    while i >= 0 and j >= 0:
        if rows[j + 1] >> i & 1:
            i -= 1
            continue
        if a[i] == b[j]:
            in_a.add(i)
            in_b.add(j)
            i -= 1
        j -= 1
    return in_a, in_b


def _pieces(words: list[str], kept: set[int]) -> Pieces:
    pieces: Pieces = []
    for same, places in groupby(range(len(words)), kept.__contains__):
        text = "".join(map(words.__getitem__, places))
        bare = "" if same else text.rstrip()
        if bare:
            pieces.append(("differs", bare))
        if rest := text[len(bare) :]:
            pieces.append(("same", rest))
    return pieces


def _cut(characters: int) -> Pieces:
    return [("cut", f"{count(characters, 'character')} left out")] if characters > 0 else []
