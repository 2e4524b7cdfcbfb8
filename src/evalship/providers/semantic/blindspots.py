"""Small changes of word that the verifier's models are known to overlook."""

from itertools import pairwise, product

_TENSES = ({"is", "are", "am", "do", "does"}, {"was", "were", "did"})
_MODALS = ({"can", "may"}, {"should"}, {"must"})


def overlooked(first: list[str], second: list[str]) -> bool:
    """Whether a word that only one question has stands against a word that only the other has."""

    def own(words: list[str], other: list[str]) -> set[tuple[str, str]]:
        return {pair for pair in pairwise([*words, ""]) if pair[0] not in other}

    return any(
        _look_alike(a, b) or (after_a == after_b and _opposed(a, b))
        for (a, after_a), (b, after_b) in product(own(first, second), own(second, first))
    )


def _opposed(a: str, b: str) -> bool:
    return any(sum(a in kind or b in kind for kind in kinds) == 2 for kinds in (_TENSES, _MODALS))


def _look_alike(a: str, b: str) -> bool:
    """One letter apart, as "alkane" and "alkene" or "llega" and "llegó" are."""
    return len(a) == len(b) > 3 and sum(x != y for x, y in zip(a, b, strict=True)) == 1
