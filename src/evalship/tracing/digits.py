"""Which runs of digits identify a person, and which are dates, prices and order numbers.

A run is judged by its checksum, then by the words before it, then by how it is grouped.
"""

import re

# Spaces and dashes as keyboards, word processors and web pages write them.
_GAPS = str.maketrans("\xa0\u2009\u202f\u2010\u2011\u2012\u2013\u2212", "   -----")
_GAP = r"[ ./\-\xa0\u2009\u202f\u2010-\u2013\u2212]"

# Dates, times and amounts come first, so that they neither start a run nor join the next one.
_DAY, _YEAR = r"(?:[0-2]?\d|3[01])", r"[12]\d{3}"
_ORDINARY = (
    rf"(?:{_YEAR}[-/.]{_DAY}[-/.]{_DAY}|{_DAY}[-/.]{_DAY}[-/.]{_YEAR}|\d\d?:\d\d(?::\d\d[.\d]*+)?"
    r"|\d{1,3}(?:,\d{3})++(?:\.\d++)?|\d{1,3}(?:\.\d{3})++,\d\d)(?![-.]?\d)"
)
_RUN = re.compile(
    rf"(?=[\d+(])(?:{_ORDINARY}|(?P<run>(?:\(?\+(?:(?<!\d \+) )?|\((?=\d{{1,5}}\)))?\d++"
    rf"(?:(?:\){_GAP}?\(?|{_GAP}?\((?=\d{{1,5}}\))| - |{_GAP})(?!{_ORDINARY})\d++){{0,24}}+)"
    r"(?: ?(?:x|ext\.? ?)\d{1,6}\b)?)",
    re.ASCII,
)
_GROUP = re.compile(r"[0-9]+")
_OCTET = r"(?:25[0-5]|2[0-4]\d|[01]?\d?\d)"
_IP = re.compile(rf"(?<![\d.]){_OCTET}(?:\.{_OCTET}){{3}}(?!\.?\d)")
_SSN = re.compile(r"\d{3}([- .])\d\d\1\d{4}")
_NORTH_AMERICAN = re.compile(r"(?:1[-. ])?\d{3}[-. ]\d{3}[-. ]\d{4}")
_ISSUED = re.compile(r"[2-6]\d{15}|3[47]\d{13}")
_QUANTITY = re.compile(
    rf"\d+\.\d+|[1-9]\d?(?:\.\d{{3}})+|[1-9]\d{{0,2}}(?: \d00)+(?:\.\d\d)?|\d+00 ?- ?\d+00"
    rf"|{_YEAR} ?[-/ ] ?{_YEAR}|\d{{5}}-\d{{4}}|1[5-9]\d{{8}}|\d+\.\d\d ?[-/ ] ?\d+\.\d\d"
    r"|\d(?: \d\d?)+|[1-9][\d.]*(?:(?: - |/)[\d.]+)+"
    r"|[1-9][\d ]* 000 ?- ?[\d ]+ 000|[1-9]\d{0,3}\.\d(?:\.\d+)+"  # A range of sums, and a version.
)

_CUE = re.compile(
    r"(?<![a-z])(?:"
    r"(?P<id>ssn|social(?:[ _]security)?|(?:national|tax)[ _]?(?:id|insurance)|passport|nhs"
    r"|licen[sc]e)"
    r"|(?P<card>card|visa|mastercard|amex)"
    r"|(?P<bank>account|acct|routing|sort[ _]code|aba)"
    r"|(?P<phone>(?:tele|cell)?phone|tel|mobile|cell|fax|call(?:ed|ing)?|dial|whatsapp|sms"
    r"|my number)"
    r"|(?P<reference>order|invoice|inv\.?|ticket|tracking|parcel|shipment|ref\.?|reference|booking"
    r"|confirmation|receipt|transaction|sku|isbn|serial|version|build|case|item|product|po|balance)"
    r")s?(?:_?(?:id|no|number))?(?![a-z])(?=(?P<gap>\D*)\Z)"
)
_LABEL = re.compile(r"(?!\.)(?:[^\w,;!?]|_|number|num|no|id|is|was|code)*+")
_AMOUNT_BEFORE = re.compile(r"(?:[$€£¥₹]|\b(?:usd|eur|gbp|chf)) ?\Z")
_AMOUNT_AFTER = re.compile(r"(?i) ?(?:[$€£¥₹%=]|(?:usd|eur|gbp|chf|dollars|euros|kr|bytes)\b)")
_CODE_BEFORE = re.compile(r"(?:[a-z][-_]?|#)\Z")
_CODE_AFTER = re.compile(r"[A-Za-z]|-[A-Z]+(?![a-z])")
_DOUBLED = str.maketrans("0123456789", "0246813579")


def mask_numbers(text: str) -> str:
    return _RUN.sub(_mask_run, text)


def _mask_run(match: re.Match[str]) -> str:
    if len(match["run"] or "") < 7:
        return match[0]
    start, end = match.span()
    before, after = match.string[max(0, start - 40) : start].lower(), match.string[end : end + 9]
    run = match["run"].translate(_GAPS)
    if before.endswith(("v", "version ")) and _IP.fullmatch(run):
        return match[0]
    if kind := _kind(run, before, after):
        return f"[{kind}]"
    # A run may hold several numbers with only spaces between, such as a card and its expiry date.
    masked = _IP.sub("[ip]", _mask_cards(run) if " " in run else run)
    if " " in masked:
        masked = _NORTH_AMERICAN.sub("[phone]", _SSN.sub("[id]", masked))
    if masked == run and sum(map(str.isdigit, run)) > 15:  # Too long for one number.
        for gap in "/ ":
            masked = gap.join(_mask_part(part, before) for part in masked.split(gap))
    return match[0] if masked == run else masked + match[0][len(run) :]


def _mask_part(part: str, before: str) -> str:
    kind = None if "[" in part else _kind(part, before, "")
    return f"[{kind}]" if kind else part


def _kind(run: str, before: str, after: str) -> str | None:
    digits = "".join(_GROUP.findall(run))
    if _IP.fullmatch(run):
        return "ip"
    if not 7 <= len(digits) <= 19:
        return None
    fits_a_card = len(digits) >= 12 and run[0] not in "+(" and run.count(".") != 1
    cue = _cue(before, fits_a_card)
    coded = _CODE_BEFORE.search(before) or _CODE_AFTER.match(after)
    valid = fits_a_card and _luhn(digits)
    # One long number in ten passes the checksum by chance.
    if valid and (_ISSUED.fullmatch(digits) or not (coded or cue == "reference")):
        return "card"
    if _SSN.fullmatch(run):
        return "id"
    if run[0] in "+(" and ")" in run:
        return "phone"
    if _AMOUNT_BEFORE.search(before) or _AMOUNT_AFTER.match(after):
        return None
    if cue in ("id", "bank", "card"):  # Even with a bad checksum: it may be a real one mistyped.
        return cue
    if len(digits) > 15:
        return None
    is_international = run[0] == "+" and run.count(".") != 1
    if cue == "phone" or is_international or _NORTH_AMERICAN.fullmatch(run.replace(" - ", "-")):
        return "phone"
    if cue == "reference" or coded or _QUANTITY.fullmatch(run) or _IP.search(run):
        return None
    is_dialled = len(digits) in (10, 11) or (run[0] == "0" and len(digits) >= 9)
    return "phone" if run != digits or is_dialled else None


def _cue(before: str, fits_a_card: bool) -> str | None:
    """The kind of number that the nearest keyword before it suggests, such as "phone"."""
    for match in reversed(list(_CUE.finditer(before))):
        kind = next(name for name, word in match.groupdict().items() if word)
        if kind == "card" and not fits_a_card:
            continue
        # "Order 123" names the number, but "about my order, ring 123" does not.
        if _LABEL.fullmatch(match["gap"]) or (kind != "reference" and len(match["gap"]) <= 20):
            return kind
    return None


def _mask_cards(run: str) -> str:
    groups = list(_GROUP.finditer(run))
    for first, group in enumerate(groups):
        digits = ""
        for last in groups[first : first + 4]:
            digits += last[0]
            if len(group[0]) >= 4 and _ISSUED.fullmatch(digits) and _luhn(digits):
                return f"{run[: group.start()]}[card]{_mask_cards(run[last.end() :])}"
    return run


def _luhn(digits: str) -> bool:
    return sum(map(int, digits[::-2] + digits[-2::-2].translate(_DOUBLED))) % 10 == 0
