"""Rules that tell two questions apart by details that models overlook, such as a number."""

import re
from collections import Counter
from collections.abc import Iterator
from itertools import combinations, groupby, pairwise, product
from unicodedata import category, name, normalize

# Only so that "3" may match "three". Numbers that both sides spell out are the verifier's job.
_NUMERALS = {
    word: step * place
    for step, words in (
        (1, "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen "
            "fifteen sixteen seventeen eighteen nineteen"),
        (1, "zeroth first second third fourth fifth sixth seventh eighth ninth tenth eleventh "
            "twelfth thirteenth fourteenth fifteenth sixteenth seventeenth eighteenth nineteenth "
            "twentieth"),
        (10, "zero ten twenty thirty forty fifty sixty seventy eighty ninety"),
    )
    for place, word in enumerate(words.split())
}  # fmt: skip
_SCALES = {"dozen": 12, "hundred": 100, "thousand": 1000, "million": 10**6}

_UNSPACED = "\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff"  # Thai, Lao, kana and Chinese characters.
_PUNCTUATION = r"!-/:-@\[-`{-~¡¿‘-‟、。؟،"
_ARITHMETIC = r"[+*/<>=^]+|(?<![^\W\d])-(?![^\W\d])"  # But no hyphen in a word.
_WORD = re.compile(rf"[{_UNSPACED}]|\d+|{_ARITHMETIC}|[^\s\d{_UNSPACED}{_PUNCTUATION}]+")
_NUMBER = re.compile(r"(?:(?<![\w.])[-−.])?\d+(?:[.,:/]\d+)*")
_THOUSANDS = re.compile(r"(?<=\d),(?=\d{3}\b)")
_CODE = re.compile(r"(?a)[\w-]+(?:[._@/\\][\w-]+)+|\b[a-z]+-?\d\w*")
_MINUS = r"(?<![^\W\d]{2}\s)-(?!\s[^\W\d]{2})"  # Beside a word, a dash is punctuation.
_SYMBOL = re.compile(
    rf"[!+-]?[=<>]+|[*#&|^]+|(?<=[\s\d)])(?:/|{_MINUS})(?=[\s(])"
    r"|(?<=[\d)])!|(?<!\S)(?:--?|\.)[A-Za-z][\w-]*"  # As in 5!, --force and .env.
)
_FORMULA = re.compile(r"[\w)] ?[+*/^×÷−] ?[\w(]|[\d)] ?- ?[\d(]")
_QUOTED = re.compile(r"""["“„«「`](.+?)["”“»」`]|(?<!\w)['‘](.+?)['’](?!\w)""", re.DOTALL)
_UNIT = re.compile(r"\d ?([a-z]*[A-Z][A-Za-z]*)")
_NAME = re.compile(r"(?<=[\w,] )[A-Z][^\W\d_]*")


def difference(first: str, second: str) -> str | None:
    """The kind of detail in which two questions differ, such as "number", or None."""
    a, b = _QuestionDetails(first), _QuestionDetails(second)
    if a.scripts != b.scripts:
        return "script"
    if not (set(a.numbers - b.numbers) <= b.spelt and set(b.numbers - a.numbers) <= a.spelt):
        return "number"
    if any(x != y and x.lower() == y.lower() for x, y in product(a.units - b.units, b.units)):
        return "unit"  # Such as Mb and MB.
    if a.symbols != b.symbols:
        return "symbol"
    if not (all(it in b.folded for it in a.literals) and all(it in a.folded for it in b.literals)):
        return "code or quotation"
    if a.names - {*b.names, *b.words} and b.names - {*a.names, *a.words}:
        return "name or sign"
    if _swapped(a.words, b.words):
        return "swap"
    return None


class _QuestionDetails:
    """The details of a question that `difference` compares."""

    def __init__(self, text: str) -> None:
        text = normalize("NFKC", text.replace("²", "^2").replace("³", "^3"))
        self.folded = text.casefold()
        self.words: list[str] = _WORD.findall(self.folded)
        self.scripts = {_script(letter) for letter in text if letter.isalpha()}
        self.numbers = Counter(_NUMBER.findall(_THOUSANDS.sub("", text)))
        self.spelt = set(map(str, _spelt(self.words)))
        self.units = set(_UNIT.findall(text))
        signs = {kind: [it for it in text if category(it) == kind] for kind in ("Sm", "Sc", "So")}
        self.symbols = sorted(signs["Sm"] + _SYMBOL.findall(text))
        if "(" in text and _FORMULA.search(text):  # Then it matters where the brackets stand.
            self.symbols += re.findall(r"[()+*/^×÷−-]", text)
        quoted = ("".join(groups) for groups in _QUOTED.findall(self.folded))
        self.literals = {*_CODE.findall(self.folded), *quoted}
        # Like a name, a currency or an emoji only counts when the other question has another.
        self.names = {*map(str.casefold, _NAME.findall(text)), *signs["Sc"], *signs["So"]} - {"i"}


def _spelt(words: list[str]) -> Iterator[int]:
    """The numbers that English words spell, such as "two hundred and five"."""
    words = [b for a, b in pairwise(["", *words]) if not (a in _SCALES and b == "and")]
    for is_number, run in groupby(words, lambda word: word in _NUMERALS or word in _SCALES):
        if is_number:
            total = part = 0
            for word in run:
                if word in _NUMERALS and part % 10 ** len(str(_NUMERALS[word])):
                    yield total + part  # "The first ten" is two numbers, and not eleven.
                    total = part = 0
                part = (part or 1) * _SCALES[word] if word in _SCALES else part + _NUMERALS[word]
                if part >= 1000 and word != "hundred":
                    total, part = total + part, 0
            yield total + part


def _script(letter: str) -> str:
    script = name(letter, "").partition(" ")[0]
    return "CJK" if script.startswith(("HIRAGANA", "KATAKANA", "IDEOGRAPHIC")) else script


def _swapped(a: list[str], b: list[str]) -> bool:
    """Whether two parts have changed places, as in "from Oslo to Rome" and "from Rome to Oslo"."""
    start = end = 0
    while start < min(len(a), len(b)) and a[start] == b[start]:
        start += 1
    while end < min(len(a), len(b)) - start and a[-1 - end] == b[-1 - end]:
        end += 1
    x, y = a[start : len(a) - end], b[start : len(b) - end]
    if sorted(x) == sorted(y):
        for i, j in combinations(range(1, len(x)), 2):
            if y == x[j:] + x[i:j] + x[:i]:
                return True
    # With other changes too: two words have traded the words before them.
    before_a, before_b = dict(zip(a[1:], a, strict=False)), dict(zip(b[1:], b, strict=False))
    moves = {(before_a[word], before_b[word]) for word in before_a.keys() & before_b.keys()}
    return any(old != new and (new, old) in moves for old, new in moves)
