"""Masking of secrets and personal identifiers, in time linear in the text.

Patterns are slow and most text holds nothing to mask, so each has a cheap test before it. Every
repeat is bounded, or possessive and anchored at the start of a token, so none can backtrack far.
"""

import re
from collections.abc import Callable
from functools import cache
from string import ascii_letters, ascii_lowercase, ascii_uppercase, digits

from evalship.core.secrets import scrub

# The cheap tests read two outlines of the text: one in lower case with every digit as 0 and all
# that is not ASCII as a space, and one that shows only where the unbroken tokens are.
_PLAIN = bytes.maketrans(
    (ascii_uppercase + digits).encode() + bytes(range(128, 256)),
    (ascii_lowercase + "0" * 10 + " " * 128).encode(),
)
_TOKENS = bytes.maketrans((ascii_letters + digits + "_-+/").encode(), b"a" * 66)
_LONG_TOKEN = b"a" * 16
_NUMBER_HINT = re.compile(r"0[0 ./()-]{6}").search
_IPV6_HINT = re.compile(r":[0a-f]{0,4}:").search

SECRET_NAME = (
    r"(?:pass(?:word|wd|phrase|code)|pwd|secret|token|(?:api|access|private|secret)[ _-]?key"
    r"|authorization)"
)
_SECRETS = (
    r"-----BEGIN [A-Z ]{0,20}PRIVATE KEY[A-Z ]{0,9}-----[^-]*+(?:-(?!----END)[^-]*+)*+"
    r"(?:-----END [A-Z ]{0,40}-----)?"
    r"|(?<![\w-])(?:(?:[sprw]k|gsk|gh[pousr]|github_pat|glpat|xox[a-z]|xai|hf|npm|pypi|whsec|pplx)"
    r"[-_](?=[a-z_-]*+[A-Z\d])[\w-]{13,}+|(?:AKIA|ASIA)[A-Z\d]{16}|AIza[\w-]{20,}+"
    r"|eyJ[\w-]{10,}+(?:\.[\w-]*+){0,4})"
)
# A long token that mixes both cases with digits, of any vendor. Hashes and UUIDs have one case.
_RANDOM = r"(?<![\w+/-])[\w+/-]{32,}+={0,2}"
_CHANGES = r"[a-z][A-Z\d]|[A-Z]\d|\d[A-Za-z]"
_NAMED = (
    rf"(?i)({SECRET_NAME}\\?[\"']? {{0,3}}(?:=|:|(?<=word )is:?) {{0,3}}(?:\\?([\"']))?"
    r"(?:bearer |basic )?|bearer (?=[a-z]*+[\w.~+/-]{8})|[?&]key=)"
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
_ESCAPE = r"\\[nrt]|\\u(?![dD][89a-fA-F]|00[01]|0022|005[cC])([\da-fA-F]{4})|%(40|2[0Bb])"
_BREAK = "\uffff"  # Not a character, so no text holds it.

# Compiling them all takes longer than a small run, which often needs none.
_compiled: Callable[[str], re.Pattern[str]] = cache(re.compile)


def may_be_sensitive(data: bytes) -> bool:
    """False only if `redact` would change no text or number in this JSON."""
    plain = data.translate(_PLAIN).decode()
    return (
        "@" in plain
        or ("0" in plain and bool(_NUMBER_HINT(plain) or "%00" in plain or "\\u" in plain))
        or _names_a_secret(plain)
        or data.translate(_TOKENS).find(_LONG_TOKEN) >= 0
        or _IPV6_HINT(plain) is not None
    )


def _names_a_secret(plain: str) -> bool:
    return (
        "key" in plain
        or "pass" in plain
        or "token" in plain
        or "secret" in plain
        or "bearer" in plain
        or "pwd" in plain
        or "authoriz" in plain
    )


def redact(text: str) -> str:
    """The text with secrets, addresses and identifying numbers replaced by their kind."""
    text = scrub(text)
    if "\\" not in text and "%" not in text:
        return _mask(text)
    # In JSON or a URL inside the text, an escape hides a character or joins the word after it.
    opened = scrub(_compiled(_ESCAPE).sub(_unescape, text))
    masked = _mask(opened)
    unchanged = masked == opened and opened.count("[secret]") == text.count("[secret]")
    return text if unchanged else masked.replace(_BREAK, "")


def _unescape(match: re.Match[str]) -> str:
    code = match[1] or match[2]
    return chr(int(code, 16)) if code else match[0] + _BREAK


def _mask(text: str) -> str:
    data = text.encode("utf-8", "replace")
    plain = data.translate(_PLAIN).decode()
    has_token = data.translate(_TOKENS).find(_LONG_TOKEN) >= 0
    if has_token or "-----begin" in plain:
        text = _compiled(_SECRETS).sub("[secret]", text)
        text = _compiled(_RANDOM).sub(_mask_random, text)
    if _names_a_secret(plain):
        text = _compiled(_NAMED).sub(r"\1[secret]", text)
    if "@" in plain:
        text = _compiled(_LOGIN).sub(r"\1[secret]@", text)
        text = _compiled(_EMAIL).sub("[email]", text)
    if _IPV6_HINT(plain):
        text = _compiled(_IPV6).sub(_mask_ipv6, text)
    if _NUMBER_HINT(plain):
        from evalship.tracing.digits import mask_numbers

        text = _compiled(_IBAN).sub(_mask_iban, text)
        text = mask_numbers(_compiled(_INSURANCE).sub("[id]", text))
    return text


def _mask_random(match: re.Match[str]) -> str:
    token = match[0]
    mixed = token not in (token.lower(), token.upper())
    # Names and paths change between cases and digits rarely; random text does so all the time.
    changes = len(_compiled(_CHANGES).findall(token, 0, 200))
    return "[secret]" if mixed and changes * 5.5 >= min(len(token), 200) else token


def _mask_ipv6(match: re.Match[str]) -> str:
    address = match[0]
    whole = address.count(":") == 7 or ("::" in address and len(address) > 6)
    return "[ip]" if whole and any(map(str.isdigit, address)) else address


def _mask_iban(match: re.Match[str]) -> str:
    # The pattern may have run on into the next words, so try each place where a word ends.
    for word in reversed(list(re.finditer(r"[A-Za-z0-9]+", match[0]))):
        code = "".join(filter(str.isalnum, match[0][: word.end()]))
        if len(code) >= 15 and int("".join(str(int(c, 36)) for c in code[4:] + code[:4])) % 97 == 1:
            return "[iban]" + match[0][word.end() :]
    return match[0]
