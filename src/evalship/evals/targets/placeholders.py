"""Placeholder keys, under which an app that makes an SDK's client on import can be imported."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from evalship.core.secrets import is_secret_name
from evalship.providers.presets import PRESETS

_PLACEHOLDER = "placeholder"
# Azure's client needs more than a key.
_SETTINGS = {"AZURE_OPENAI_ENDPOINT": "https://example.invalid", "OPENAI_API_VERSION": _PLACEHOLDER}
_KNOWN = {key: _PLACEHOLDER for preset in PRESETS.values() for key in preset.keys} | _SETTINGS


@contextmanager
def placeholder_keys() -> Iterator[dict[str, str]]:
    """Inside, `os.environ` has a placeholder for any key that is not set. Yields those read."""
    used: dict[str, str] = {}
    real: Any = type(os.environ)

    # A subclass answers for names that no list could foresee, and leaves nothing in the real
    # environment for a child process to inherit.
    class Placeholders(real):  # type: ignore[misc]
        def __getitem__(self, name: str) -> Any:
            if not (name in _KNOWN or is_secret_name(name) or name.endswith("API_KEY")):
                return super().__getitem__(name)
            try:
                if value := super().__getitem__(name):
                    return value
            except KeyError:
                pass
            return used.setdefault(name, _KNOWN.get(name, _PLACEHOLDER))

        def __iter__(self) -> Iterator[str]:  # Settings libraries copy the whole environment.
            return iter(dict.fromkeys([*super().__iter__(), *_KNOWN]))

    os.environ.__class__ = Placeholders
    try:
        yield used
    finally:
        os.environ.__class__ = real
