"""Picks requests that are new to a suite and unlike each other, so that rare kinds are seen."""

import heapq
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from hashlib import blake2b
from itertools import chain
from math import sqrt
from typing import Any
from unicodedata import normalize
from zlib import crc32

from evalship.cases import Case
from evalship.core.errors import UsageError
from evalship.core.jsontext import Json, canonical
from evalship.core.messages import is_chat, text_of
from evalship.production.replay import chat_or_text, without_instructions
from evalship.review.queue import Item, Queue
from evalship.suite import Suite
from evalship.suite.append import has_cases_file

POOL = 5_000  # Distinct requests are drawn at random down to this many, and then compared.
MAX_SAMPLE = 2_000
_MOST_EARLIER = 500  # Of the cases and queued items, how many a new one should also be unlike.
_BITS = 4096
_COMPARED = 1_000  # Characters at each end of a long text.
# Numbers, ids, email addresses, spaces and punctuation.
_NOT_WORDS = re.compile(r"(?:(?<![a-z])[a-z]*+[\d@][a-z\d.@-]*+|[\s!-/:-?])++")


class Sampler:
    """`sample(items, n)` takes masked items. `skipped` counts those left out, by reason."""

    def __init__(self, queue: Queue) -> None:
        self.suite = suite = queue.suite
        self.skipped: Counter[str] = Counter()
        self.read = 0
        self.first_case: Case | None = None
        self._names = suite.variable_names - suite.prompt.aliases - {"context", "expect"}
        self._known: dict[str, str] = {}
        self._earlier: list[str] = []
        self._queued = queue.items()
        for item in chain(self._cases(), self._queued):
            reason = "already in the queue" if item.source else "already a case"
            self._known.setdefault(self.id_of(item.input, item.vars), reason)
            self._earlier.append(_text(item))
            del self._earlier[:-_MOST_EARLIER]

    def _cases(self) -> Iterator[Item]:
        for case in existing_cases(self.suite):
            self.first_case = self.first_case or case
            yield Item("", case.input, vars=self._asked(case.input, case.vars))

    def _asked(self, input: Any, vars: Json) -> Json:
        """The variables that make a request what it is. A column of notes does not."""
        if input is None and self.suite.settings.target:
            return {name: it for name, it in vars.items() if name != self.suite.recorded}
        return {name: it for name, it in vars.items() if name in self._names}

    def plain(self, input: Any) -> Any:
        """A chat without instructions that the prompt replaces, and as text if it is only one."""
        if not is_chat(input) or self.suite.settings.target:
            return input
        chat = without_instructions(input) if self.suite.prompt.instructs else input
        return chat_or_text(chat) or None

    def id_of(self, input: Any, vars: Json) -> str:
        """Equal for requests that differ only in letter case or spacing."""
        input = self.plain(input)
        text = input if type(input) is str else canonical(input).decode()
        if vars and (asked := self._asked(input, vars)):
            text += canonical({name: str(value) for name, value in asked.items()}).decode()
        plain = " ".join(normalize("NFC", text).casefold().split())
        # A spreadsheet would take an id such as 12e45 for a number, hence the letter.
        return "r" + blake2b(plain.encode(errors="replace"), digest_size=6).hexdigest()[:11]

    def pool(self, items: Iterable[Item]) -> list[Item]:
        """Up to POOL distinct new requests at random, in one pass. Repeats gain no weight.

        Those that differ from another only in ids or punctuation get what room is left, or a
        million of "Where is order 123?" would crowd out the rest.
        """
        salt = len(self._queued).to_bytes(8)  # So that the next sample is from another pool.
        heap: list[tuple[bool, bytes, str]] = []
        kept: dict[str, Item] = {}
        wordings: set[bytes] = set()
        for item in items:
            id = item.id = self.id_of(item.input, item.vars)
            if id in self._known:
                self.skipped[self._known[id]] += 1
            elif id in kept:
                if not kept[id].output:
                    kept[id] = item
            else:
                words = _NOT_WORDS.sub("", _text(item).casefold())
                rank = blake2b(words.encode(errors="replace"), digest_size=8, salt=salt).digest()
                is_first = rank not in wordings
                wordings.add(rank)
                kept[id] = item
                heapq.heappush(heap, (is_first, rank if is_first else id.encode(), id))
                if len(heap) > POOL:
                    _, rank, id = heapq.heappop(heap)
                    wordings.discard(rank)
                    del kept[id]
        return [kept[id] for *_, id in sorted(heap, reverse=True)]

    def sample(self, items: Iterable[Item], wanted: int) -> list[Item]:
        pool = [item for item in self.pool(items) if self._fits(item)]
        return [pool[at] for at in _farthest_first([*map(_text, pool)], wanted, self._earlier)]

    def _fits(self, item: Item) -> bool:
        """Whether the prompt can be made of it, so that nobody reviews what cannot be a case."""
        try:
            if not self.suite.settings.target:
                self.suite.request(item.input, item.vars, item.context or None, is_case=True)
        except UsageError as error:
            self.skipped[f"without what the prompt reads ({error.message.rstrip('.')})"] += 1
            return False
        return True


def existing_cases(suite: Suite) -> Iterator[Case]:
    """Unlike `suite.cases()`, it takes a suite that has none yet."""
    try:
        yield from suite.cases() if has_cases_file(suite) else ()
    except UsageError as error:
        if not error.message.startswith("there are no cases"):
            raise


def _farthest_first(texts: Sequence[str], wanted: int, earlier: Sequence[str] = ()) -> list[int]:
    """The indexes of `wanted` texts, each the least like any that was picked before it.

    Likeness is the cosine of sets of character trigrams, so it needs no spaces between words.
    """
    sets = [*map(_trigrams, texts)]
    picked = [*map(_trigrams, earlier)]
    # Likeness to the picked only grows, so a text is compared again only when it reaches the top.
    heap = [(0.0, at, 0) for at in range(len(texts))]
    chosen: list[int] = []
    while heap and len(chosen) < wanted:
        likeness, at, compared = heapq.heappop(heap)
        bits, size = sets[at]
        if compared == len(picked):
            chosen.append(at)
            picked.append(sets[at])
        else:
            nearest = max((bits & other).bit_count() / its for other, its in picked[compared:])
            heapq.heappush(heap, (max(likeness, nearest / size), at, len(picked)))
    return chosen


def _trigrams(text: str) -> tuple[int, float]:
    """The set, hashed into the bits of a number, and the square root of its size."""
    text = f" {_NOT_WORDS.sub(' ', text.casefold()).strip()} "
    bits = 0
    for at in range(max(len(text) - 2, 1)):
        bits |= 1 << crc32(text[at : at + 3].encode(errors="replace")) % _BITS
    return bits, sqrt(bits.bit_count())


def _text(item: Item) -> str:
    """What the user wrote. Instructions and the assistant's turns are much the same in all."""
    text = item.asked
    if is_chat(item.input):
        text = " ".join(text_of(it.get("content")) for it in item.input if it["role"] == "user")
    return text if len(text) <= 2 * _COMPARED else text[:_COMPARED] + text[-_COMPARED:]
