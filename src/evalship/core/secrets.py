"""The credentials that this process knows, so that no text it keeps or prints holds one."""

# Shorter values are placeholders such as "none", and masking them would garble ordinary words.
_SHORTEST = 8

_known: tuple[str, ...] = ()


def remember(secret: str) -> None:
    global _known
    if len(secret) >= _SHORTEST and secret not in _known:
        _known = tuple(sorted((*_known, secret), key=len, reverse=True))


def scrub(text: str) -> str:
    for secret in _known:
        text = text.replace(secret, "[secret]")
    return text
