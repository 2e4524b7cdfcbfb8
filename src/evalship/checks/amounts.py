"""Reading numbers as people and models write them.

A number is read in two steps: its digits give its value, and the words around it say whether it is
an amount, a part of a range or expression (which is not evaluated), or a year, citation or name.
"""

import re
from collections import deque
from collections.abc import Iterator
from decimal import Context, Decimal
from enum import Enum, auto
from itertools import pairwise
from typing import NamedTuple

from evalship.checks.text import UNSPACED, compiled, unemphasised, unify_characters
from evalship.checks.values import CheckFailed, preview

ARITHMETIC = Context(prec=60, traps=[])
_MAX_NUMBERS = 200  # How far back from the end of a reply its answer is looked for.

_SCALES = {
    word: Decimal(10) ** power
    for power, words in {
        -4: "bps",
        -3: "‰",
        -2: "%|percent|per cent|pct|prozent|pour cent|por ciento|por cento",
        2: "hundred",
        3: "thousand|k|千|тыс",
        4: "万|萬|만",
        5: "lakh|hundred thousand",
        6: "million|millionen|millones|milhões|milioni|mio|mn|mm|m|百万|百萬|млн",
        7: "crore|千万|千萬",
        8: "亿|億|억",
        9: "billion|milliard|milliarde|milliarden|mrd|bn|b|十亿|млрд",
        12: "trillion|tn|t|万亿|兆",
    }.items()
    for word in words.split("|")
}
_ALSO_UNITS = ("k", "m", "mm", "b", "t")  # 5 m is a length, and $5m is five million.
_CURRENCY = r"(?:(?:US|[ACR])?[$€£¥₹₩]|\b(?:USD|EUR|GBP|Rs\.?))"
_MONTH = (
    r"\b(?:jan(?:uary)?|feb(?:ruary)?|mar(?:ch)?|apr(?:il)?|(?-i:May)|june?|july?|aug(?:ust)?"
    r"|sep(?:t|tember)?|oct(?:ober)?|nov(?:ember)?|dec(?:ember)?)\b\.?"
)
_YEAR = r"(?:19|20)\d\d"
_UP_TO = r"(?: [ ]?-[ ]? | [ ] (?:to|and|through|vs\.?) [ ] )"
_NO_PLURAL = r"(?! [ ] [a-z]{3,}s \b )"  # "In 2000 cases" counts cases.
_DIGITS = r"""
    (?: \d{1,3} (?: [ '] \d{3} ){1,6}+ (?![ ]?\d) | \d+ | (?<![\w.]) \.\d+ ) (?: [.,] \d+ )*
"""
_GROUPS = (
    r"(?!0)\d{1,3}(?:(?:,\d\d)*(?:(?P<mark>,)\d{3})+(?:\.\d+)?"
    r"|(?:(?P<space>[ '])\d{3})+(?:[.,]\d+)?|(?:\.\d{3})+(?:,\d+|\.\d{3}))"
)
_POWER = (
    r"(?: (?:\^|\*\*) (?: [-+]?\d{1,3} | [{(] [-+]?\d{1,3} [})] ) (?!\.?\d) | ⁻?[⁰¹²³⁴-⁹]{1,3} )"
)
_NUMBER = rf"""
    (?=[\d.]) (?: (?P<whole> \d{{1,3}} ) [ ] (?:and[ ])? (?= \d{{1,2}} / \d{{1,3}} (?![\d/]) ) )?
    (?P<digits> {_DIGITS} )
    (?: [eE] (?P<exponent> [-+]? \d{{1,3}} ) (?![0-9A-Za-z])
      | [ ]? [×x*·⋅] [ ]? 10 (?P<tens> {_POWER} )
      | (?P<power> {_POWER} )
      | / (?P<divisor> \d++ (?:,\d{{3}})*+ (?:\.\d+)?+ ) (?! /\d | ,\d )
    )?
"""
_POWER_DIGITS = str.maketrans("⁰¹²³⁴⁵⁶⁷⁸⁹⁻", "0123456789-", "^*{}()")
_BOX = r"\\boxed ?\{((?:[^{}]|\{(?:[^{}]|\{[^{}]{0,200}\}){0,200}+\}){0,400}+)\}"
_LATEX = (
    (r"\{([,.])\}", r"\1"),
    (r"\\([$%])|\\(?:!|left\b|right\b|displaystyle\b)", r"\1"),
    (r"\\[,;: \[\]()]|\\q?quad\b", " "),
    (r"\\(?:text|math|box)[a-z]{0,4} ?\{([^{}]{0,200})\}", r"\1"),
    (r"\\(?:times|cdot)(?![a-z])", "×"),
    (r"\^\{?\\circ\}?", "°"),
    (r"\\[dt]?frac ?(\d)(\d)", r"\\frac{\1}{\2}"),
    (r"(?<=\d) ?(?=\\[dt]?frac\{\d)", " "),
    (r"\\[dt]?frac\{(-?[\d.,]{1,40})\}\{([\d.,]{1,40})\}", r"\1/\2"),
)

# These match the text that ends where a number's digits begin, or that begins where they end.
SIGN = rf"""
    (?: (?<![^\W{UNSPACED}]) (?<![)\]}}%-]) - | (?<==[ ]) -[ ] | [负負] | 零下 | マイナス
      | (?<!\d[ ]) \b (?i:minus|negative) [ ] ) (?: {_CURRENCY} [ ]? )? \Z
    | (?<!\d) {_CURRENCY} - \Z
"""
_PRICED = rf"{_CURRENCY} [ ]? [-(]? \Z"
_SCALE = rf"""
    (?i: [$)]? [ -]? (?P<word> {"|".join(map(re.escape, sorted(_SCALES, key=len, reverse=True)))} )
    (?: (?<=[%‰{UNSPACED}만억]) (?![克米瓦卡]) | (?:(?<=[a-z]{{4}})s)? (?![^\W{UNSPACED}]) ) )
"""

# The rest match a number's surroundings, with the number itself between ⟦ and ⟧.
_ACCOUNTING_NEGATIVE = rf"""
    {_CURRENCY} [ ]? \( ⟦ [^⟧]* ⟧ \) (?!\$) | \( ⟦ [^⟧]* ⟧ \) (?: % | [ ] [mb]illion )
    | (?: ^ | [:=|] | \b (?:is|was|were|of) ) [ ]* \( (?: {_CURRENCY} ⟦ | ⟦ \d+,\d{{3}} )
      [^⟧]* ⟧ (?: [ ] [a-z]+ )? \)
"""
_LEAD = rf"[(\[{{]* -? (?: {_CURRENCY} [ ]? )? -? ⟦"
_OPERAND = r"(?: [\d)}%π²³] | (?<![\w']) [a-z] )"
_VARIABLE = r"(?: (?!a[ ]\w) (?-i:[abcknxyz]) (?![\w']) | [(\\√π] )"
_UNIT = rf"(?: % | [ ]? (?:[mb]illion|thousand) | [{UNSPACED}]{{1,2}} )"
_CHOICE = "a choice of numbers"
_NOT_ONE_NUMBER = {
    "a range": rf"""
        \d {_UNIT}? (?: [-~〜到至] | [ ][~〜][ ] ) (?: {_CURRENCY} )? ⟦
        | \b between [ ] \S*\d\S* (?: [ ] \w+ )? [ ] and [ ] {_LEAD}
        | (?: \b (?:rang|var|anywhere) \w* [ ] from | (?<!\bfrom) (?<!\bfrom[ ]about) ) (?:^|[ ])
          [^\s\d]{{0,3}} [\d.,]+ {_UNIT}? [ ] to [ ] {_LEAD}
    """,
    _CHOICE: rf"\d {_UNIT}? ,? [ ] or [ ] (?:maybe[ ]|perhaps[ ]|\w[ ]=[ ])? {_LEAD}",
    "a time, a ratio or a pair": r"\d : ⟦ | \( -?[\d.]+ ,[ ] -? ⟦ [^⟧]* ⟧ \)",
    "a sum of parts": r"""
        \d [ ]? (?:[mb]illion|thousand|hours?|h|feet|foot|ft) [ ] (?:and[ ])? ⟦
        | \d [万萬亿億千'hm] ⟦
    """,
    "a bound": rf"""
        (?: (?<!<) [<≤≥≠] =? [ ]? | (?: \w [ ] | (?<![\w<]) [a-z] ) > =? [ ]?
          | (?<![^\s(]) > (?: = [ ]? )? ) {_LEAD} (?! [^⟧]* ⟧ > )
    """,
    # A sentence may end in an exclamation mark, but a number alone is no sentence.
    "a factorial": r"^ [\s$]* ⟦ \d+ ⟧ ! (?![ ]\w) | ⟦ \d+ ⟧ ! (?: [.,$/*] | [ ] (?-i:[a-z]) )",
    "an expression": rf"""
        {_OPERAND} [ ]? [-+*] [ ]? {_LEAD} | \S [ ]? (?: [/×÷^±·⋅] | \*\* | [+*][ ] ) [ ]? {_LEAD}
        | \d [ ]? (?: x | plus | minus | times | divided[ ]by | mod | to[ ]the (?:[ ]power[ ]of)? )
          [ ]? {_LEAD}
        | (?: [√∛] | \\ (?:pm|div|[lgn]eq?) | \b (?:sqrt|root[ ]of|log\w*?|ln|sin|cos|tan|exp) )
          (?<!logs) [ ]? {_LEAD}
        | (?: \\[a-z]+ (?:\[\d\])? | [}}^] ) \{{ [^{{}}]* ⟦
        | ⟧ (?: \^ | [ ]? [-+*/×÷·] [ ]? {_VARIABLE} | [ ]? (?: [√π] | \\ (?:sqrt|pi|d?frac) ) )
        | ⟧ [ ]? (?: pi | squared | cubed ) \b | ⟦ \d+ ⟧ (?-i:[inxyz]) (?![a-z])
    """,
}
_NO_AMOUNT = r"""
    # A citation or a footnote, unless the brackets hold the answer.
    (?<!\[) (?<!\bis[ ]) (?<!=[ ]) (?<!answer:[ ]) [\[【] \^? (?:[a-z]+[ :]+)?
      (?: [\d,;: -]* | \d[^\[\]【】]*†[^\[\]【】]* ) ⟦ [\d,]+ ⟧ [\d,;: -]* [\]】†]
    | 【 [^】]* ⟦ | (?: https?:// | www\. ) \S* ⟦ | <su[pb]> ⟦ | (?: illion | % ) [ ]? \( ⟦ \d ⟧ \)
    # A unit's power, as in cm^2.
    | (?: [a-z]{2} | (?<![a-z]) [msgk] ) \^ [{(]? -? ⟦
    # A part of a name, as in Q2, FY21, CO2, COVID-19 or 10-K.
    | (?<![\\\da-z]) (?! (?:usd|eur|gbp|rs|rm|r|x) ⟦ ) [a-z]+ (?:_\{?)? ⟦
    | (?-i: [A-Z]{2} - ⟦ | ⟦ \d+ ⟧ -[A-Z] \b ) | ⟦ 10 ⟧ [kq] [ ] (?:filing|report)
    | ⟧ [ ] (?: decimal | significant | d\.?p\b )
"""
_RULED_OUT = rf"\b not [ ] {_LEAD}"
# Fiscal years, dates, spans of years, and places in a document.
_DATE_OR_PLACE = rf"""
    \b (?: fy | cy | fiscal | year(?:[ -]end)? | [qh][1-4] (?:[ ]of)? | since | during
         | (?:as|end|close|start|beginning|quarter|half) [ ] of | ended | ending | report
       ) [ ]? ⟦ {_YEAR} (?:/\d+)? ⟧
    | ⟦ \d\d? ⟧ [ ] (?:weeks|months) [ ] end(?:ed|ing)
    | (?: \b fy [ '] | \b in [ ] ' ) ⟦
    | {_MONTH} ,? [ ] (?: \d\d? (?:st|nd|rd|th)? ,? [ ] )? ⟦ (?: {_YEAR} ) ⟧
    | {_MONTH} [ ] ⟦ \d\d? ⟧ {_NO_PLURAL}
    | ⟦ \d\d? ⟧ (?:st|nd|rd|th)? [ ] (?:of[ ])? {_MONTH}
    | {_YEAR} {_UP_TO} ⟦ {_YEAR} ⟧ | {_YEAR} - ⟦ \d\d ⟧
    | ⟦ {_YEAR} ⟧ (?: {_UP_TO} (?:fy[ ]?)? {_YEAR} | -\d\d\b )
    | {_YEAR} -\d\d- ⟦ | ⟦ \d\d? ⟧ / \d\d? / \d\d | \d / ⟦ \d\d? / \d\d+ ⟧
    | ⟦ \d\d?\.\d\d?\.{_YEAR} ⟧
    | \b (?: pages? | pp?\. | note | item | section | table | figure | exhibit | source | chapter )
      [ ] (?: \d+ (?:-|,[ ]|[ ]and[ ]) )? ⟦ [\d.]+ ⟧ {_NO_PLURAL}
"""
# Plain years, what an amount is compared with, ordinals, the company 3M, and a list's numbers.
_MAYBE_NO_AMOUNT = rf"""
    \b (?: in | en | em | vs\.? | versus ) [ ]
      ⟦ (?:1\d|20)\d\d ⟧ {_NO_PLURAL}
    | (?: \( | \b (?:the|its|for|from|of|by) [ ] | 's[ ] ) ⟦ (?!\d\d00) {_YEAR} ⟧ {_NO_PLURAL}
    | ⟦ {_YEAR} ⟧ (?: 年 | 财年 | 년 | [ ] (?: fiscal | annual | 10-[kq] ) )
    | (?: \b (?:up|down) [ ] from | \b compared [ ] (?:to|with) | \b per | \d [ ] out [ ] of )
      [ ] {_LEAD}
    | 年 ⟦ \d\d? ⟧ 月 | 月 ⟦ \d\d? ⟧ [日号]
    | ⟦ \d+ ⟧ (?: -(?:year|month|week|day) | [ ]year[ ](?:average|period|cagr) )
    | ⟦ \d+ ⟧ (?:st|nd|rd|th) [ ] \w
    | (?<![$€£¥₹\d]) ⟦ \d ⟧ (?-i:M) \b | \n [ ]* ⟦ \d\d? ⟧ [.)] [ ] \w
"""
_TOTAL = r"\b (?: an? (?: [ ] \w+ ){1,2} | total | sum ) [ ] of [ ] ⟦"
# A year, date or page that says where or when an amount was reported, or is due.
_CITED = rf"""
    \( [^()]* ⟦ | ⟧ [ ] (?: fiscal | annual | 10-[kq] ) | ⟧ 财年 | \b by [ ] {_MONTH} [ ] ⟦
    | \b (?: (?: see | per | source | according | based | as [ ] (?:of|\w+ed|shown) | fiscal
               | end (?:ed|ing)? (?= [ ] (?: of | {_MONTH} | \d ) ) | report | filing | 10-[kq] ) \b
           | for[ ]the[ ]year | fy | cy | [qh][1-4] ) (?: (?! [.;] [ ] (?-i:[A-Z]) ) [^\n] )* ⟦
"""
# The words that tie a count to its year or date, as in "45 retail stores in 2021".
_ATTACHED = rf"""
    (?: (?: [ ] [\w-]+ (?: [ ] \w+s )? )? [ ] (?: in | on | during | since | en | em ) (?![^ ])
        (?: [ ] (?: the | year ) )* | st | nd | rd | th )?
    [ ,/.年月-]* (?: (?: {_MONTH} | pages? | pp?\. | to | and | of ) [ ,]* )*
"""
# A reply may correct itself after its last \boxed{} answer.
_CORRECTED = r"""
    (?: \b (?: wait | actually | correction | mistake | i [ ] meant? ) \b \D{0,200}
      | \b answer [ *]* (?: is | should [ ] be | : ) \D{0,20} ) \d
"""
_LIST = r"\d \D{0,20} (?: ,[ ] | ; | \b and \b ) \D{0,20} \d | \d,\d+,\d"
# The 11 in "Apollo 11 landed in 1969" is no reason to pass over the year.
_NAMED = r"""
    (?-i: \b (?! About|Around|Approx|Roughly|Nearly|Almost|Only|Just|Over|Some|Total|Answer|The\b )
    [A-Z][a-z]{3,} ) [ ] ⟦ \d+ ⟧
"""


class Amount(NamedTuple):
    figure: Decimal  # 1.2 in "$1.2 million", and 6.2 in "6.2%".
    scale: Decimal = Decimal(1)

    @property
    def value(self) -> Decimal:
        return ARITHMETIC.multiply(self.figure, self.scale)

    def __str__(self) -> str:
        word = next((word for word, scale in _SCALES.items() if scale == self.scale), "")
        return f"{self.figure}{' ' * word.isalpha()}{word}"


def last_amount(text: str) -> Amount:
    """The number that a reply gives as its answer. Raises CheckFailed if there is none."""
    text = _unboxed(text)
    mentions = _mentions(text)
    asides: dict[_Role, _Mention] = {}
    passed: list[_Mention] = []
    for mention in mentions:
        role = mention.role()
        if role is not _Role.AMOUNT:
            asides.setdefault(role, mention)
            if role is not _Role.NO_AMOUNT:
                passed.insert(0, mention)
            continue
        if not mention.is_marked:
            later = asides.get(_Role.MAYBE_ASIDE)
            if later and (
                re.search(r"[.!?]\s|[\n。]", mention.up_to(later)) or mention.is_part_of(_NAMED)
            ):
                break
            _require_unambiguous(mention, passed)
        return mention.amount(next(mentions, None) if " or " in mention.before else None)
    if aside := asides.get(_Role.MAYBE_ASIDE) or asides.get(_Role.ASIDE):
        return aside.amount()
    if asides and re.fullmatch(r"\[\d+\]", text.strip()):
        return asides[_Role.NO_AMOUNT].amount()
    raise CheckFailed("no number")


def only_amount(text: str) -> Amount | None:
    """The number in a text that holds just one."""
    if re.fullmatch(r"-?\d+(?:\.\d+)?", text):
        return Amount(Decimal(text))
    found = [mention for mention in _mentions(text) if mention.role() is not _Role.NO_AMOUNT]
    if len(found) != 1 or _ungrouped(found[0].match["digits"]).count(",") > 1:
        return None
    try:
        return found[0].amount()
    except CheckFailed:
        return None


def ungrouped(text: str) -> str:
    """A text with no marks between its numbers' thousands."""
    return compiled(rf"(?=[\d.]) {_DIGITS}").sub(lambda digits: _ungrouped(digits[0]), text)


def without_latex(text: str) -> str:
    """A text with LaTeX's spacing, fonts and plain fractions written out."""
    if "\\" in text or "{,}" in text:
        for pattern, replacement in _LATEX:
            text = re.sub(pattern, replacement, text)
    return text


class _Role(Enum):
    AMOUNT = auto()
    MAYBE_ASIDE = auto()  # As in "in 1969". It is the answer unless an amount is close before it.
    ASIDE = auto()  # A date or a page. It is the answer only if there is no amount.
    NO_AMOUNT = auto()


class _Mention:
    """A number in a text, with what stands around it."""

    def __init__(self, match: re.Match[str]) -> None:
        self.match = match
        text, (start, end) = match.string, match.span()
        self.before, self.after = text[max(start - 48, 0) : start], text[end : end + 32]
        self.is_priced = bool(compiled(_PRICED).search(self.before[-8:]))
        self.scale = Decimal(1)
        if found := compiled(_SCALE).match(self.after):
            word = found["word"].lower()
            if word not in _ALSO_UNITS or self.is_priced or found[0] in ("k", "K", "M", "B"):
                self.scale = _SCALES.get(word, self.scale)
        self._around = f"{self.before}⟦{match[0][:40]}⟧{self.after}"

    def is_part_of(self, pattern: str) -> bool:
        is_alone = not (self.before or self.after)
        return not is_alone and bool(compiled(pattern, re.IGNORECASE).search(self._around))

    @property
    def is_marked(self) -> bool:
        """Whether it has a currency, a scale word or more than digits, which a year never has."""
        return self.is_priced or self.scale != 1 or not self.match[0].isdecimal()

    def role(self) -> _Role:
        if not self.is_priced:
            if self.scale == 1 and self.is_part_of(_DATE_OR_PLACE):
                return _Role.ASIDE
            if self.is_part_of(_NO_AMOUNT):
                return _Role.NO_AMOUNT
        if self.is_part_of(_RULED_OUT):
            return _Role.NO_AMOUNT
        if self.is_part_of(_MAYBE_NO_AMOUNT) and not self.is_part_of(_TOTAL):
            return _Role.MAYBE_ASIDE
        return _Role.AMOUNT

    def up_to(self, later: "_Mention") -> str:
        return self.match.string[self.match.end() : later.match.start()]

    def amount(self, earlier: "_Mention | None" = None) -> Amount:
        """Raises CheckFailed unless it is one number. "1/2 or 0.5" is, given `earlier`."""
        amount = Amount(self._figure(), self.scale)
        for what, pattern in _NOT_ONE_NUMBER.items():
            if self.is_part_of(pattern):
                if what == _CHOICE and earlier and earlier.amount().value == amount.value:
                    continue
                raise self._unreadable(what)
        return amount

    def _figure(self) -> Decimal:
        match = self.match
        digits = _ungrouped(match["digits"])
        if digits.count(",") == 1 and "." not in digits:
            digits = digits.replace(",", ".")
        head, _, digits = digits.rpartition(",")  # Of a list such as 1,2,3, the last.
        if digits.count(".") > 1 or not digits.replace(".", "").isdecimal():
            raise self._unreadable("not one number")
        figure = Decimal(f"{digits}e{_whole(match['exponent'] or match['tens'] or '0')}")
        # A raised digit after a price is a footnote.
        if match["power"] and not (self.is_priced and match["power"][0] not in "^*"):
            figure = ARITHMETIC.power(figure, _whole(match["power"]))
        if match["divisor"]:
            figure = ARITHMETIC.divide(figure, Decimal(match["divisor"].replace(",", "")))
            figure = ARITHMETIC.add(figure, Decimal(match["whole"] or 0))
        if not figure.is_finite():
            raise self._unreadable("not one number")
        is_negative = (self.before and compiled(SIGN).search(self.before)) or (
            "(" in self.before and self.is_part_of(_ACCOUNTING_NEGATIVE)
        )
        return figure.copy_negate() if is_negative and not head else figure

    def _unreadable(self, what: str) -> CheckFailed:
        before = self.before.rpartition("\n")[2]
        before = before if len(before) <= 20 else before[-20:].split(" ", 1)[-1]
        after = self.after.partition(" ")[0].partition("\n")[0]
        return CheckFailed(f"{preview(before + self.match[0][:40] + after)}, which is {what}")


def _whole(power: str) -> int:
    return int(power.translate(_POWER_DIGITS))


def _ungrouped(digits: str) -> str:
    if not (groups := compiled(_GROUPS).fullmatch(digits)):
        return digits
    mark = groups["mark"] or groups["space"] or "."
    return digits.replace(mark, "").replace(",", ".")


def _mentions(text: str) -> Iterator[_Mention]:
    """A text's numbers, from the last one back."""
    text = without_latex(unemphasised(unify_characters(text))).replace("⟦", "[").replace("⟧", "]")
    return map(_Mention, reversed(deque(compiled(_NUMBER).finditer(text), maxlen=_MAX_NUMBERS)))


def _unboxed(text: str) -> str:
    """What a reply's last box holds, or what follows the box if that corrects it."""
    for box in deque(re.finditer(_BOX, text), maxlen=1) if "\\boxed" in text else ():
        if compiled(_CORRECTED, re.IGNORECASE).search(text, box.end()):
            return text[box.end() :]
        if compiled(_LIST).search(ungrouped(without_latex(box[1]))):
            raise CheckFailed(f"{preview(box[1])}, which is a list of numbers")
        return box[1]
    return text


def _require_unambiguous(count: _Mention, asides: list[_Mention]) -> None:
    """Fail if a bare number is followed by an unrelated year, date or page: either may be meant."""
    for earlier, aside in pairwise([count, *asides]):
        is_year = len(aside.match[0]) == 4 and not aside.is_marked
        if (
            (is_year or aside.role() is _Role.ASIDE)
            and not aside.is_part_of(_CITED)
            and not compiled(_ATTACHED, re.IGNORECASE).fullmatch(earlier.up_to(aside)[:200])
        ):
            raise CheckFailed(
                f"{count.match[0][:40]} and then {aside.match[0][:40]}, and either could be the "
                "answer; pick one with `extract`"
            )
