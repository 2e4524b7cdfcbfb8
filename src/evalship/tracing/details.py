"""Masking security codes, dates of birth, street addresses and names, by the words around them.

Every repeat in these patterns is bounded, so the time is linear in the text.
"""

import re
from functools import cache, lru_cache
from itertools import groupby

_START = r"(?:(?<![a-z])|(?-i:(?<=[a-z])(?=[A-Z])))"  # Of a word, in camelCase too.
_CODE = r"""(?: cv[vcn]2? | cv2 | pin | otp
    | (?:security|verification|sec|card|access|auth|2fa|one.time) [\ _-]? code )"""
_BIRTH = r"(?: born | birth (?:[\ _-]?(?:day|date))? | dob | d\.o\.b )"
_ADDRESS = r"""(?<!mail.) (?<!mail) (?<!ip.) (?<!\bip) (?<!mac.) (?<!web.) (?<!wallet.) (?<!server.)
    address (?: [\ _-]?line[\ _-]?\d | _?\d )?"""
_NAME = r"""(?: first | last | full | middle | given | family | maiden | sur | customer | patient
    | passenger | guest | contact | recipient | legal | holder | cardholder ) [\ _-]? name"""
_IS = r"""\\?["']? \ ? (?: [:=] | \bis\b:? ) \s{0,6} \\?["']?"""

_MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]{0,6}\.?"
_DAY = r"\d\d?(?:st|nd|rd|th)?"
_DATE = rf"""(?: \d{{1,4}}[-/.]\d\d?[-/.]\d{{1,4}} | \d\d\ \d\d\ \d{{4}} | \d{{8}}
    | {_DAY} [\ .-]{{0,2}} (?:of\ )? {_MONTH} ,?[\ -]?\d{{2,4}}
    | {_MONTH}\ {_DAY} ,?\ \d{{4}} )"""

_CAPITALISED = r"(?-i: (?!I\b) [A-ZÀ-ÞĀ-ŽΑ-ΩА-Я] (?: \.(?=\ ) | [\w'’-]{0,30}+ ) )"
# A word in lower case is taken for part of a name, unless it is one of these common words.
_LOWER_CASE = r"""(?! (?: a | an | and | but | or | the | of | on | in | at | to | for | from | by
    | with | per | each | is | was | i | my | not | so | please | wrong | missing | incorrect
    | (?:mis)?spel+(?:ed|t) | still | also | already | different | showing | listed | required
    | null | none | mile | km | meter | metre | foot | lane | way | car | hour | minute | day )s?\b)
    [^\W\d][\w'’-]{0,30}+"""
_PERSON = rf"""(?:(?:dr|mr|mrs|ms|mx|prof)\.?\ )? (?: {_CAPITALISED}
    (?:\ (?:(?:van|von|de|der|da|di|la|bin)\ ){{0,2}}{_CAPITALISED}){{0,3}}
    | {_LOWER_CASE} (?:\ {_LOWER_CASE})? )"""

_STREET = "street|road|avenue|boulevard|lane|rd|ave|blvd|st"
# These are everyday words too, so they count only when they are capitalised, and not before a
# plural, as in "2 Hard Drive units".
_PLACE = """drive|dr|way|court|ct|place|pl|square|sq|terrace|close|crescent|gardens|grove|mews|row
    |circle|parkway|pkwy|highway|hwy|ln|trail|alley|plaza|loop"""
_STREET_ENDINGS = (
    *("straße", "strasse", "str.", "gasse", "weg", "platz", "allee", "straat", "laan"),
    *("gatan", "vägen", "gade", "vej", "veien", "katu", "ntie"),
)
_HOUSE = r"(?=\d) (?<![\w$€£.,:/-]) (?<!top\ ) \d{1,6} (?:-\d{1,4})? [a-z]?"
_STREET_ADDRESS = rf"""
    (?: {_HOUSE},?\ (?: (?:(?:{_CAPITALISED}|{_DAY})\.?\ ){{1,4}}
                        (?: {_STREET}
                          | (?-i:(?=[A-Z]))(?:{_PLACE})(?!\ (?!thanks)[a-z]{{4,20}}s\b) )
                      | (?:{_LOWER_CASE}\ ){{1,2}} (?:{_STREET})
                      | rue\ (?:(?:de|du|des|la)\ |[dl]['’]){{0,2}} {_PERSON} )
      | \b (?: (?=\w++\.?\ \d) \w{{0,30}}(?:{"|".join(map(re.escape, _STREET_ENDINGS))})
             | p\.?\ ?o\.?\ box )
        \ {_HOUSE} )
    \b (?: \.?,?\s{{1,4}} (?:apt|apartment|suite|unit|flat) \.?\ ?\#? \d{{1,5}}[a-z]?\b )?"""

# Each pattern's first group is its label, which is kept. Looking ahead for the letters that a label
# may start with makes a search about three times as fast.
_RULES = {
    "[secret]": rf"""(?=[acdopsv2]) ( (?: {_START}{_CODE}(?![a-z]) | digits\ on\ the\ back )
        (?: [^\w$€£] | _
          | \b(?:code|number|no|is|was|to|it|s|as|be|of|on|for|my|the|card|back|are)\b
        ){{0,16}}? ) (?: \d{{3,8}} | \d(?:[\ -]\d){{2,5}} ) (?![-.,]?\d)""",
    "[date]": rf"(?=[bd]) ( {_START}{_BIRTH}(?![a-z]) \D{{0,20}}? ) \b{_DATE}(?!\d)",
    "[address]": rf"""(?=ad) ( {_ADDRESS}(?:{_IS}|\ to\ |\ with\ ) ) (?=[^\n\d\[@.?!"]{{0,30}}\d)
        (?=\d|{_LOWER_CASE}) (?=[\w,]{{1,30}}\ ) (?: [^\n"\\.?!;\[] | \.(?=\ ?\d) ){{5,120}} (?<!\ )
        | {_STREET_ADDRESS}""",
    "[name]": rf"""(?=[cfghlmnprs][aeiouy]) ( \bmy\ (?:[a-z]{{1,9}}\ )?name(?:\ is:?|['’]s|:)[ ]
        | {_NAME}{_IS} | (?m:^)name:\ ? ) {_PERSON}""",
}
_FIELDS = {
    "[secret]": rf"{_CODE} (?:[\ _-]?(?:code|number))?",
    "[date]": _BIRTH,
    "[address]": rf"{_ADDRESS} | street",
    "[name]": _NAME,
}
_FULL_NAME = rf"{_CAPITALISED}(?:\ {_CAPITALISED}){{1,3}}"

NAME_HINT = re.compile(r"""name(?:['~:=]|\\?"|\ ?is|\ [:=])""", re.VERBOSE)


@cache
def _compiled(source: str) -> re.Pattern[str]:
    return re.compile(source, re.VERBOSE | re.IGNORECASE)


@cache
def hints(has_digits: bool) -> dict[re.Pattern[str], str]:
    """Cheap patterns, each with the mask of the rule that is worth trying where it matches.

    They read a text's outline, which is in lower case with every digit as 0. Each starts with a
    literal, which is the fastest kind of pattern to search for.
    """
    words = {"[name]": [NAME_HINT.pattern]}
    if has_digits:
        # An outline has one ~ for an accented letter in a text, and two for one in JSON.
        endings = {re.sub("[ßä]", mark, word) for word in _STREET_ENDINGS for mark in ("~", "~~")}
        after = "|".join(rf"(?<={re.escape(word)}\ 0)" for word in sorted({*endings, "box"}))
        last = "".join(sorted({word[-1] for word in (*endings, "box")}))
        kinds = _by_first_letter(re.findall(r"\w+", f"{_STREET}|{_PLACE}|rue"))
        before = rf"[a-z]?+,?+\ (?:[a-z0_~'.-]{{1,31}}+\ ){{0,4}}? (?:{kinds})\b"
        words["[address]"] = ["address", rf"0(?: (?<=[{last}]\ 0)(?:{after}) | {before} )"]
        words["[date]"] = ["born", "birth", "dob", r"d\.o\.b"]
        words["[secret]"] = ["cv[vcn0]", "pin(?![ekgt])", "otp", "code", r"the\ back\b"]
    return {re.compile(word, re.VERBOSE): mask for mask in words for word in words[mask]}


def _by_first_letter(words: list[str]) -> str:
    """A pattern for any of the words, which rules most of them out at one look."""
    groups = groupby(sorted(words), key=lambda word: word[0])
    return "|".join(f"{first}(?:{'|'.join(it[1:] for it in group)})" for first, group in groups)


@cache
def _hints_by_start(has_digits: bool) -> list[tuple[str, re.Pattern[str], str]]:
    return [(re.split(r"\W", it.pattern)[0], it, mask) for it, mask in hints(has_digits).items()]


def has_hint(outline: str) -> bool:
    for start, hint, _ in _hints_by_start("0" in outline):
        if start in outline and hint.search(outline):  # `in` is several times faster.
            return True
    return False


def _hinted_rules(outline: str) -> list[tuple[re.Pattern[str], str]]:
    known = _hints_by_start("0" in outline)
    hinted = {mask for start, hint, mask in known if start in outline and hint.search(outline)}
    return [(_compiled(_RULES[mask]), mask) for mask in _RULES if mask in hinted]


def mask_details(text: str, outline: str) -> str:
    for pattern, mask in _hinted_rules(outline):
        text = pattern.sub(rf"\1{mask}", text)
    return text


def find_details(text: str, outline: str) -> dict[str, str]:
    """The details in a text, without their labels, each with its mask."""
    return {
        found[0].removeprefix(found[1] or ""): mask
        for pattern, mask in _hinted_rules(outline)
        for found in pattern.finditer(text)
    }


def field_mask(name: str, value: object) -> str | None:
    """The mask for a field's whole value, if its name says that it is a personal detail."""
    if name.lower() == "name":  # Tools and products have names too, but seldom of this shape.
        return "[name]" if _compiled(_FULL_NAME).fullmatch(str(value)) else None
    return _mask_for(name)


@lru_cache(maxsize=1024)
def _mask_for(name: str) -> str | None:
    for mask, source in _FIELDS.items():
        if _compiled(rf"{_START}(?:{source})$").search(name):
            return mask
    return None
