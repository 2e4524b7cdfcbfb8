"""The API keys and passwords that this process has seen, to mask in all it stores or prints."""

import os
from typing import Any

from msgspec.json import decode

from evalship.core.jsontext import encode

VIEW_KEY = "EVALSHIP_VIEW_KEY"
_known: tuple[str, ...] = ()


def remember(secret: str) -> None:
    """Have `scrub` mask this value from now on."""
    global _known
    # Shorter values are placeholders such as "ollama", and masking them would garble ordinary text.
    shortest = 8 if secret.isalpha() or secret.isdigit() else 6
    if len(secret) >= shortest and secret not in _known:
        _known = tuple(sorted((*_known, secret), key=len, reverse=True))


def forget(secret: str) -> None:
    """Stop masking a value, such as a token that has been replaced."""
    global _known
    _known = tuple(known for known in _known if known != secret)


def known_secrets() -> tuple[str, ...]:
    """What `scrub` masks now. It is the same object until a secret is added or forgotten."""
    return _known


def is_secret_name(variable: str) -> bool:
    return variable.upper().endswith(("_API_KEY", "_ACCESS_KEY", "_TOKEN", "_SECRET"))


def remember_environment() -> None:
    for name, value in os.environ.items():
        has_login = name == "EVALSHIP_TRACES_URL" and ("@" in value or "password=" in value)
        if has_login or is_secret_name(name):
            remember(value.strip())


def scrub(text: str) -> str:
    """The text with each remembered secret replaced by "[secret]"."""
    for secret in _known:
        text = text.replace(secret, "[secret]")
    return text


def scrub_data(data: Any, depth: int = 100) -> Any:
    """A copy of any value as JSON data that can be stored, with `scrub` run on all its text."""
    if isinstance(data, str):
        return scrub(data if data.isascii() else data.encode(errors="replace").decode())
    if data is None or isinstance(data, int | float):
        return data
    if not depth:
        return "[cut]"
    if isinstance(data, dict):
        return {scrub_data(str(key)): scrub_data(item, depth - 1) for key, item in data.items()}
    if isinstance(data, list | tuple):
        return [scrub_data(item, depth - 1) for item in data]
    try:
        return scrub_data(decode(encode(data)), depth - 1)
    except Exception:  # An app's own object can fail in any way.
        return f"<{type(data).__name__}>"
