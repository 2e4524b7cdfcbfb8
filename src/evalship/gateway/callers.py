"""Who is calling: the gateway key, and the user, session and trace that a request names."""

import os
import re
from collections.abc import Mapping
from functools import lru_cache
from hashlib import sha256

from msgspec import Struct
from msgspec.structs import replace

from evalship.core.authorization import read_authorization
from evalship.core.errors import UsageError
from evalship.core.jsontext import Json
from evalship.core.scope import Scope
from evalship.core.secrets import VIEW_KEY, remember
from evalship.core.steps import Step
from evalship.wires.server import GatewayError

_NAMED = "EVALSHIP_KEY_"
_TRACEPARENT = re.compile(r"(?!ff)[0-9a-f]{2}-(?!0{32})([0-9a-f]{32})-(?!0{16})([0-9a-f]{16})-\w\w")
_LONGEST_ID = 4096  # Enough for a signed token, which may differ from others only at its end.
_RECENT_KEYS = 256


class Caller(Struct, frozen=True):
    """The holder of one key."""

    digest: str = ""  # It separates callers' caches, even on a gateway that needs no key.
    name: str = ""  # From EVALSHIP_KEY_<NAME>.
    label: str | None = None  # What traces show: the name, or else the start of the digest.


_ANYONE = Caller()


class ApiKeys:
    """The keys in EVALSHIP_API_KEYS and each EVALSHIP_KEY_<NAME>. With none, anyone may call."""

    def __init__(self) -> None:
        # Looking up hashes, and not keys, defeats timing attacks.
        self._known: dict[str, Caller] = {}
        if os.environ.get("EVALSHIP_API_KEYS"):
            self._add("EVALSHIP_API_KEYS", "")
        for variable in sorted(os.environ):
            if variable.startswith(_NAMED):
                self._add(variable, variable.removeprefix(_NAMED).lower())
        self.required = bool(self._known)
        self.names = sorted({caller.name for caller in self._known.values()} - {""})
        self._holder = lru_cache(_RECENT_KEYS)(self._find_holder)

    def _add(self, variable: str, name: str) -> None:
        keys = [key.strip() for key in os.environ[variable].split(",") if key.strip()]
        if not keys:
            raise UsageError(f"{variable} is set but holds no key. Add one, or unset it.")
        for key in keys:
            remember(key)
            if key == os.environ.get(VIEW_KEY, "").strip():
                raise UsageError(
                    f"{variable} has the same key as {VIEW_KEY}, so an app could read everyone's "
                    "traces. Give each its own."
                )
            digest = _digest(key)
            if (other := self._known.get(digest, _ANYONE).name) not in ("", name):
                raise UsageError(
                    f"{variable} has the same key as {_NAMED}{other.upper()}, so their requests "
                    "could not be told apart. Give each its own."
                )
            self._known[digest] = Caller(digest, name, name or digest[:8])

    def caller(self, headers: Mapping[str, str]) -> Caller:
        """Whose key a request has. Raises GatewayError if one is needed and it has none of ours."""
        return self._holder(headers.get("Authorization", ""), headers.get("x-api-key", ""))

    def _find_holder(self, authorization: str, api_key: str) -> Caller:
        scheme, key = read_authorization(authorization)
        # Langfuse's SDK sends its secret key as a Basic password, but a proxy's login is Basic too.
        if scheme != "bearer" and (api_key or not self.required):
            key = api_key.strip()
        if not self.required:
            return Caller(_digest(key)) if key else _ANYONE
        if caller := self._known.get(_digest(key)):
            return caller
        refusal = GatewayError(
            "This gateway needs one of its own keys, as `Authorization: Bearer KEY`.",
            401,
            "invalid_api_key",
        )
        refusal.headers["WWW-Authenticate"] = "Bearer"
        raise refusal


def _digest(key: str) -> str:
    return sha256(key.encode(errors="surrogateescape")).hexdigest()


def scope_for(scope: Scope, caller: Caller, headers: Mapping[str, str], body: Json) -> Scope:
    """The scope of a caller's request. A `traceparent` that is not valid is ignored."""
    user = body.get("user") or body.get("safety_identifier")
    if not user and type(metadata := body.get("metadata")) is dict:
        user = metadata.get("user_id")
    session = headers.get("x-session-id")
    if caller.digest or user or session:
        user, session = user and _as_id(user), session and _as_id(session)
        scope = replace(
            scope,
            caller=caller.digest,
            key=caller.label,
            user=user or None,
            session=session or None,
        )
    if (header := headers.get("traceparent")) and (ids := _TRACEPARENT.match(header)):
        # The export reads the header again, for whether the caller samples this trace.
        scope = replace(scope, trace=ids[1], step=Step(ids[2], 0.0, "app", input=ids[0]))
    return scope.with_headers(headers)


def _as_id(value: object) -> str:
    text = str(value) if type(value) in (str, int) else ""
    return text[:_LONGEST_ID].encode(errors="replace").decode()
