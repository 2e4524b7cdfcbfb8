"""The credentials that this process knows, so that no text it keeps or prints holds one."""

import os
from typing import Any

_known: tuple[str, ...] = ()


def remember(secret: str) -> None:
    global _known
    # Shorter values are placeholders such as "ollama", and masking them would garble ordinary text.
    shortest = 8 if secret.isalpha() or secret.isdigit() else 6
    if len(secret) >= shortest and secret not in _known:
        _known = tuple(sorted((*_known, secret), key=len, reverse=True))


def forget(secret: str) -> None:
    global _known
    _known = tuple(known for known in _known if known != secret)


def is_secret_name(variable: str) -> bool:
    return variable.upper().endswith(("_API_KEY", "_ACCESS_KEY", "_TOKEN", "_SECRET"))


def remember_environment() -> None:
    for name, value in os.environ.items():
        if is_secret_name(name):
            remember(value.strip())


def scrub_data(data: Any) -> Any:
    if isinstance(data, dict):
        return {key: scrub_data(value) for key, value in data.items()}
    if isinstance(data, list):
        return [scrub_data(item) for item in data]
    return scrub(data) if isinstance(data, str) else data


def scrub(text: str) -> str:
    for secret in _known:
        text = text.replace(secret, "[secret]")
    return text
