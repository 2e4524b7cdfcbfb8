"""Who is calling."""

import os
from collections.abc import Mapping
from hashlib import sha256

from evalship.core.errors import UsageError
from evalship.core.secrets import remember
from evalship.gateway.refusals import Refusal


class Keys:
    """The keys in EVALSHIP_API_KEYS. With none, anyone may call."""

    def __init__(self) -> None:
        listed = os.environ.get("EVALSHIP_API_KEYS", "")
        keys = [key.strip() for key in listed.split(",") if key.strip()]
        if listed and not keys:
            raise UsageError("EVALSHIP_API_KEYS is set but holds no key. Add one, or unset it.")
        for key in keys:
            remember(key)
        # Hashes are compared, so the time that it takes says nothing about a key.
        self._known = frozenset(map(_digest, keys))
        self.required = bool(keys)

    def caller(self, headers: Mapping[str, str]) -> str:
        """A name for the key that a request bears. Even unchecked keys keep their caches apart."""
        scheme, _, key = headers.get("Authorization", "").partition(" ")
        if scheme.lower() != "bearer":
            key = headers.get("x-api-key", "")
        caller = _digest(key.strip()) if key else ""
        if self.required and caller not in self._known:
            refusal = Refusal(
                "This gateway needs one of its own keys, as `Authorization: Bearer KEY`.",
                401,
                "invalid_api_key",
            )
            refusal.headers["WWW-Authenticate"] = "Bearer"
            raise refusal
        return caller


def _digest(key: str) -> str:
    return sha256(key.encode(errors="surrogateescape")).hexdigest()
