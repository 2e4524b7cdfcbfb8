"""The API keys and passwords that this process has seen, to mask in all it stores or prints."""

import os
from typing import Any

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


def is_secret_name(variable: str) -> bool:
    return variable.upper().endswith(("_API_KEY", "_ACCESS_KEY", "_TOKEN", "_SECRET"))


def remember_environment() -> None:
    for name, value in os.environ.items():
        if is_secret_name(name):
            remember(value.strip())


def scrub(text: str) -> str:
    """The text with each remembered secret replaced by "[secret]"."""
    for secret in _known:
        text = text.replace(secret, "[secret]")
    return text


def scrub_data(data: Any) -> Any:
    """`scrub` for every string value in JSON data."""
    if isinstance(data, dict):
        return {key: scrub_data(value) for key, value in data.items()}
    if isinstance(data, list):
        return [scrub_data(item) for item in data]
    return scrub(data) if isinstance(data, str) else data
