"""Masking of secrets and personal identifiers, in time linear in the text.

Patterns are slow and most text holds nothing to mask, so each has a cheap test before it. Every
repeat is bounded, or possessive and anchored at the start of a token, so none can backtrack far.
"""

import re
from collections.abc import Callable, Iterator
from functools import cache, lru_cache
from string import ascii_letters, ascii_lowercase, ascii_uppercase, digits

from evalship.core.secrets import scrub
from evalship.tracing import details

# The cheap tests read two simplified copies of the text, called outlines. `plain` is in lower case,
# with every digit as 0 and anything but ASCII as ~. `tokens` has an "a" for each character that a
# key may hold, so a long key shows as a long run.
_PLAIN = bytes.maketrans(
    (ascii_uppercase + digits).encode() + b"?" + bytes(range(128, 256)),
    (ascii_lowercase + "0" * 10 + "~" * 129).encode(),
)
_TOKENS = bytes.maketrans((ascii_letters + digits + "_-+/").encode(), b"a" * 66)
_LONG_TOKEN = "a" * 16
_NUMBER_HINT = re.compile(r"0[0 ~./()-]{6}")
_IPV6_HINT = re.compile(r":[0a-f]{0,4}:")
_SECRET_HINTS = ("key", "pass", "token", "secret", "bearer", "pwd", "authoriz")
_WORD_HINTS = ("@", *_SECRET_HINTS)
_REACH = 240  # How far from a hint the rest of its match, or a word that explains it, may be.
_BLOCK = 4096  # Characters whose hints are remembered together.

SECRET_NAME = (
    r"(?:pass(?:word|wd|phrase|code)|pwd|secret|token|(?:api|access|private|secret)[ _-]?key"
    r"|secret_key_base|authorization)"
)
_PRIVATE_KEY = (
    r"-----BEGIN [A-Z ]{0,20}PRIVATE KEY[A-Z ]{0,9}-----[^-]*+(?:-(?!----END)[^-]*+)*+"
    r"(?:-----END [A-Z ]{0,40}-----)?"
)
_KEY = (
    r"(?<![\w-])(?:(?:[sprw]k|gsk|gh[pousr]|github_pat|glpat|xox[a-z]|xai|hf|npm|pypi|whsec|pplx)"
    r"[-_](?=[a-z_-]*+[A-Z\d])[\w-]{13,}+|(?:AKIA|ASIA)[A-Z\d]{16}|AIza[\w-]{20,}+"
    r"|eyJ[\w-]{10,}+(?:\.[\w-]*+){0,4})"
)
# A long token that mixes both cases with digits, of any vendor. Hashes and UUIDs have one case.
_RANDOM = r"(?<![\w+/-])[\w+/-]{32,}+={0,2}"
_CHANGES = r"[a-z][A-Z\d]|[A-Z]\d|\d[A-Za-z]"
_NAMED = (
    r"(?i)(?=[abpst?&][acekoprwu])"  # Its first two letters, since that is quicker to search for.
    rf"({SECRET_NAME}\\?[\"']? {{0,3}}(?:=|:|(?<=word )is:?|(?:is|'s|-)(?= \S{{0,40}}\d))"
    r" {0,3}(?:\\?([\"']))?(?:bearer |basic )?|bearer (?=[a-z]*+[\w.~+/-]{8})|[?&]key=)"
    r"((?(2)[^\"'\\\n]{1,200}+|[^\s\"'\\&,;\[{}]{4,}+))"
)
_LOGIN = r"(://[^\s/:@]{0,100}+:)[^\s/@]{1,200}+@"
_LETTER = r"A-Za-z0-9\xc0-\u052f"  # Not `\w`: Chinese and Japanese put no space around an address.
_LOCAL = rf"[{_LETTER}_.%+-]"
_EMAIL = (
    rf"(?<!{_LOCAL})(?:{_LOCAL}{{1,9}}')?{_LOCAL}++@(?:[{_LETTER}-]{{1,63}}+\.){{1,8}}"
    rf"(?!\d)[{_LETTER}]{{2,24}}"
)
_IBAN = r"(?<![A-Za-z\d])[A-Za-z]{2}\d\d(?:[ \xa0-]?[A-Za-z\d]){11,30}"
_IPV6 = r"(?<![\w:])(?:[\da-fA-F]{0,4}:){2,7}[\da-fA-F]{0,4}(?![\w(]|\.\d)"
_INSURANCE = r"\b[A-CEGHJ-PR-TW-Z]{2} ?\d\d ?\d\d ?\d\d ?[A-D]\b"  # The United Kingdom's.
_RESIDENT = r"(?a)(?<![^\W_])\d{6}(?:19|20)\d\d[01]\d[0-3]\d{4}[\dXx](?![^\W_])"  # China's.
# Chinese and Japanese keyboards type full-width forms, and a long vowel mark for a dash.
_WIDE = r"[\uff0b\uff0d\uff0e\uff10-\uff19\uff20-\uff3a\uff3f\uff41-\uff5a]|\u30fc(?<=\d.)(?=\d)"
_WIDE_HINT = re.compile(rb"\xef\xbc[\x90-\x99\xa0]")  # A digit or an @, in UTF-8.
_ESCAPE = r"\\[nrt]|\\u(?![dD][89a-fA-F]|00[01]|0022|005[cC])([\da-fA-F]{4})|%(40|2[0Bb])"
_BREAK = "\uffff"  # Marks the end of an escape. It is a noncharacter, so no text holds it.

# Patterns are compiled on first use: compiling them all takes longer than a small run does.
_compiled: Callable[[str], re.Pattern[str]] = cache(re.compile)


def may_be_sensitive(data: bytes) -> bool:
    """A quick test of JSON. If it is False, `redact` would mask only what `scrub` does."""
    plain = data.translate(_PLAIN).decode()
    if "0" in plain and (_NUMBER_HINT.search(plain) or "%0" in plain or "\\u" in plain):
        return True
    for word in _WORD_HINTS:
        if word in plain:
            return True
    if "~" in plain and _WIDE_HINT.search(data):
        return True
    return details.has_hint(plain) or _LONG_TOKEN in _tokens(data) or bool(_IPV6_HINT.search(plain))


def _tokens(data: bytes) -> str:
    return data.translate(_TOKENS).decode("latin-1")


def redact(text: str) -> str:
    """The text with secrets, addresses and identifying numbers replaced by their kind.

    redact("Write to pat@example.org")  # "Write to [email]"
    """
    text = scrub(text)
    if not text.isascii() and _WIDE_HINT.search(text.encode(errors="replace")):
        narrow = _compiled(_WIDE).sub(_narrow, text)
        return text if (masked := redact(narrow)) == narrow else masked
    if "\\" not in text and "%" not in text:
        return _mask(text)
    # The text may hold JSON or a URL. There `%40` hides an @, and the n of `\n` looks like the
    # start of the next word, so escapes are decoded before masking.
    decoded = scrub(_compiled(_ESCAPE).sub(_unescape, text))
    masked = _mask(decoded)
    unchanged = masked == decoded and decoded.count("[secret]") == text.count("[secret]")
    return text if unchanged else masked.replace(_BREAK, "")


@lru_cache(maxsize=256)  # A chat's earlier turns come again with each request.
def details_in(text: str) -> dict[str, str]:
    """The personal details that a text states, each with its mask."""
    return details.find_details(text, text.encode("ascii", "replace").translate(_PLAIN).decode())


def _narrow(match: re.Match[str]) -> str:
    return "-" if match[0] == "\u30fc" else chr(ord(match[0]) - 0xFEE0)


def _unescape(match: re.Match[str]) -> str:
    code = match[1] or match[2]
    return chr(int(code, 16)) if code else match[0] + _BREAK


def _mask(text: str) -> str:
    if "-" in text and "PRIVATE KEY" in text:
        text = _compiled(_PRIVATE_KEY).sub("[secret]", text)
    if len(text) <= 2 * _REACH:
        return _mask_passage(text)
    pieces, done = [], 0
    for start, end in _passages(text):
        mask = _mask_known_passage if end - start <= 2 * _BLOCK else _mask_passage
        pieces += [text[done:start], mask(text[start:end])]
        done = end
    return "".join(pieces) + text[done:]


def _outlines(text: str) -> tuple[str, str]:
    data = text.encode("ascii", "replace")  # One byte for each character.
    return data.translate(_PLAIN).decode(), _tokens(data)


def _blocks(text: str) -> Iterator[tuple[int, str]]:
    """Parts of a text, with their offsets. They overlap, so that one holds each hint and its digit.

    They begin at paragraphs or sentences, so a template's blocks do not shift with its values.
    A long text's last ones are short, since that is where a value is most often put.
    """
    start, size = 0, _BLOCK
    while (left := len(text) - start - 2 * _REACH) > (_BLOCK // 8 if start else _BLOCK):
        while size >= left:
            size //= 2
        end = start + size
        for gap in ("\n\n", "\n", ". "):
            if (found := text.rfind(gap, start + size // 2, end)) >= 0:
                end = found
                break
        yield start, text[start : end + 2 * _REACH]
        start = end
    yield start, text[start:]


@lru_cache(maxsize=256)  # A long prompt is mostly a template, which comes again with each request.
def _hints_in(block: str) -> list[tuple[int, int]]:
    plain, tokens = _outlines(block)
    hints = [
        found.span() for hint in (_IPV6_HINT, details.NAME_HINT) for found in hint.finditer(plain)
    ]
    for near in _near_digits(plain):
        patterns = _NUMBER_HINT, *details.hints(has_digits=True)
        hints += [found.span() for hint in patterns for found in hint.finditer(plain, *near)]
    for outline, word in (*((plain, word) for word in _WORD_HINTS), (tokens, _LONG_TOKEN)):
        at = outline.find(word)
        while at >= 0:
            hints.append((at, at + _REACH // 2))
            at = outline.find(word, at + _REACH // 2)
    return hints


def _passages(text: str) -> list[list[int]]:
    """Where the patterns need to look in a long text: whole words around each hint."""
    hints = [(at + a, at + b) for at, block in _blocks(text) for a, b in _hints_in(block)]
    passages: list[list[int]] = []
    reached = 0
    for start, end in sorted(hints):
        if not passages or start - _REACH > reached:
            start = max(reached, text.rfind(" ", reached, max(0, start - _REACH)))
            passages.append([start, reached])
        if end + _REACH > reached:
            space = text.find(" ", end + _REACH)
            reached = passages[-1][1] = space if space >= 0 else len(text)
    return passages


def _near_digits(plain: str) -> Iterator[tuple[int, int]]:
    """The stretches of a long text that are within reach of a digit. Most prose has few."""
    first = plain.find("0")
    while first >= 0:
        last = first
        while (further := plain.rfind("0", last + 1, last + 2 * _REACH)) >= 0:
            last = further
        yield max(0, first - _REACH), last + _REACH
        first = plain.find("0", last + 1)


def _mask_passage(text: str) -> str:
    plain, tokens = _outlines(text)
    if _LONG_TOKEN in tokens:
        text = _compiled(_KEY).sub("[secret]", text)
        text = _compiled(_RANDOM).sub(_mask_random, text)
    if any(map(plain.__contains__, _SECRET_HINTS)):
        text = _compiled(_NAMED).sub(r"\1[secret]", text)
    if "@" in plain:
        text = _compiled(_LOGIN).sub(r"\1[secret]@", text)
        text = _compiled(_EMAIL).sub("[email]", text)
    if _IPV6_HINT.search(plain):
        text = _compiled(_IPV6).sub(_mask_ipv6, text)
    if _NUMBER_HINT.search(plain):
        from evalship.tracing.digits import mask_numbers

        text = _compiled(_IBAN).sub(_mask_iban, text)
        if "0" * 17 in plain:
            text = _compiled(_RESIDENT).sub(_mask_resident, text)
        text = mask_numbers(_compiled(_INSURANCE).sub("[id]", text))
    return details.mask_details(text, plain)


_mask_known_passage = lru_cache(maxsize=256)(_mask_passage)


def _mask_random(match: re.Match[str]) -> str:
    token = match[0]
    mixed = token not in (token.lower(), token.upper()) and any(map(str.isdigit, token[:200]))
    # Random text switches between upper case, lower case and digits far more often than names do.
    changes = len(_compiled(_CHANGES).findall(token, 0, 200))
    return "[secret]" if mixed and changes * 5.5 >= min(len(token), 200) else token


def _mask_ipv6(match: re.Match[str]) -> str:
    address = match[0]
    whole = address.count(":") == 7 or ("::" in address and len(address) > 6)
    return "[ip]" if whole and any(map(str.isdigit, address)) else address


def _mask_resident(match: re.Match[str]) -> str:
    # The checksum weighs digits by powers of 2 modulo 11, as base 13 does, and X stands for ten.
    return "[id]" if int(match[0].lower().replace("x", "a"), 13) % 11 == 1 else match[0]


def _mask_iban(match: re.Match[str]) -> str:
    # The pattern may have run on into the next words, so try each place where a word ends.
    for word in reversed(list(re.finditer(r"[A-Za-z0-9]+", match[0]))):
        code = "".join(filter(str.isalnum, match[0][: word.end()]))
        if len(code) >= 15 and int("".join(str(int(c, 36)) for c in code[4:] + code[:4])) % 97 == 1:
            return "[iban]" + match[0][word.end() :]
    return match[0]
