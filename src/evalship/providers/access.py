"""Which server a model's calls go to, and which key may go with them."""

import asyncio
import re
import time
from collections import deque
from collections.abc import Callable

from msgspec import Struct

from evalship.core.errors import CallFailed, CannotMeasure, UsageError
from evalship.core.request import Wire
from evalship.core.secrets import forget, remember
from evalship.core.settings import ModelSettings
from evalship.core.usercode import Crashed, call
from evalship.providers.address import Address
from evalship.providers.failures import brief
from evalship.providers.presets import PRESETS, Api, Preset, setting

_CALL_PATH = re.compile(r"/(chat/completions|responses|messages)$")
_A_KEY = re.compile(r"\W|(?=.*[a-z])[^\W_]{20}")  # What no variable's name looks like.
_API_PATH = re.compile(r"^(/v1)?$|(/openai|/anthropic){1,2}(/v1)?$")
_TOKEN_LIFE = 60  # Seconds. Libraries renew a token some minutes before it expires.
_TOKEN_TIMEOUT = 30
_TOKENS_MASKED = 64  # Each one that is masked slows every trace a little.


class Access(Struct):
    wire: Wire
    address: Address | None = None
    vendor: Preset | None = None  # The provider that owns the host, if we know it.
    missing: str | None = None
    advice: str = ""  # What to check if the server refuses us.


def find_access(settings: ModelSettings, preset: Preset) -> Access:
    try:
        address = _address(settings.base_url, preset, preset.headers | settings.headers)
    except CannotMeasure as error:
        reason = str(error).partition(" ")[0] + f" is not set, and {settings.id} needs it."
        return Access(preset.wire, missing=reason)
    vendor = next((p for p in PRESETS.values() if re.fullmatch(p.hosts, address.host)), None)
    access, key_header = Access(preset.wire, address, vendor), preset.key_header
    if api := _api(settings, preset, address):
        access.wire, key_header = api.wire, api.key_header
        address.path = _API_PATH.sub("", address.path) + api.path
        address.headers = api.headers | address.headers
    elif vendor and preset.wire != "chat":  # As when `anthropic:` names a model on Azure.
        key_header = next((a.key_header for a in vendor.apis if a.wire == preset.wire), key_header)

    if settings.token_function is not None:
        if settings.api_key_env:
            raise UsageError(f"{settings.id} has both api_key_env and token_function. Keep one.")
        access.advice = "Check the token that its token_function returns."
        return access
    if settings.api_key_env:
        if not setting(settings.api_key_env) and _A_KEY.search(settings.api_key_env):
            remember(settings.api_key_env)
            raise UsageError("api_key_env takes a variable's bare name, such as MY_KEY, not a key.")
        names: tuple[str, ...] = (settings.api_key_env,)
    elif key_header.lower() in address.headers:
        return access
    else:
        names = preset.keys if _is_home(address, vendor, settings, preset) else ()

    if key := setting(*names):
        name = next(filter(setting, names))
        remember(key)
        if not (key.isascii() and key.isprintable()):
            access.missing = f"{name} holds a line break or a character that no key has."
        else:
            bearer = key_header == "Authorization"
            address.set(key_header, f"Bearer {key}" if bearer else key)
            access.advice = f"Check {name}."
    elif names:
        access.advice = f"No key was sent: set {names[-1]}."
        signed = address.query or settings.headers.keys() - preset.headers.keys()
        if settings.api_key_env or (preset.hosts and not address.is_loopback and not signed):
            access.missing = f"{names[-1]} is not set, and {settings.id} needs it."
    else:
        access.advice = (
            f"{preset.keys[-1]} is not sent to {address.host}: "
            "name the variable that holds its key in the model's api_key_env."
        )
        if vendor and not settings.headers and not address.query:
            access.missing = access.advice
    return access


def _address(base_url: str | None, preset: Preset, headers: dict[str, str]) -> Address:
    from_environment = not base_url and setting(preset.url_env)
    try:
        address = Address(base_url or from_environment or preset.url, headers)
    except UsageError as error:
        raise error.at(preset.url_env if from_environment else "") from None
    path = _CALL_PATH.sub("", address.path.rstrip("/"))
    if not re.search(r"/v\d\w*$|/deployments/|/publishers/", path):
        path = path.removesuffix(preset.path.rpartition("/")[0]) + preset.path
    address.path = path
    return address


def _api(settings: ModelSettings, preset: Preset, address: Address) -> Api | None:
    """Where the provider serves this model. A path that is not the provider's own is kept."""
    if not _API_PATH.search(address.path):
        return None
    name = settings.id.partition(":")[2].lower()
    for api in preset.apis:
        if re.search(api.models, name) and re.match(api.hosts, address.host):
            return api if api.wire == "chat" or not settings.api else None
    return None


def _is_home(
    address: Address, vendor: Preset | None, settings: ModelSettings, preset: Preset
) -> bool:
    """Whether the provider's usual key belongs to this server. A suite alone cannot say so."""
    if not settings.base_url or address.is_loopback or vendor is preset:
        return True
    if vendor is None and not preset.hosts:
        return True
    return f"{setting(preset.url_env).lower()}/".startswith(f"{address.origin}/")


class Tokens:
    """The short-lived tokens that a model's `token_function` gives."""

    def __init__(self, function: Callable[[], object]) -> None:
        self._function = function
        self._recent: deque[str] = deque()
        self._until = 0.0
        self._renewal: asyncio.Task[str | CallFailed] | None = None

    async def get(self, refused: str = "") -> str:
        """The current token, renewed if it is old or is the one that a server has `refused`."""
        if time.time() < self._until and self._recent[-1] != refused:
            return self._recent[-1]
        loop, renewal = asyncio.get_running_loop(), self._renewal
        if renewal is None or renewal.done() or renewal.get_loop() is not loop:
            renewal = self._renewal = loop.create_task(self._renew())
        token = await asyncio.shield(renewal)  # Other requests may be waiting for it too.
        if isinstance(token, CallFailed):
            raise token
        return token

    async def _renew(self) -> str | CallFailed:
        """A failure is returned, since asyncio logs one that is raised when nobody waits."""
        try:
            token = await asyncio.wait_for(call(self._function), _TOKEN_TIMEOUT)
        except Crashed as crash:
            return CallFailed("auth", brief(f"the token_function raised {crash}"))
        except TimeoutError:
            return CallFailed("auth", f"the token_function took over {_TOKEN_TIMEOUT} s.")
        token = token.strip().removeprefix("Bearer ") if isinstance(token, str) else ""
        if not (token and token.isascii() and token.isprintable()):
            return CallFailed("auth", "the token_function must return the token as a line of text.")
        remember(token)
        self._recent.append(token)
        if len(self._recent) > _TOKENS_MASKED and (old := self._recent.popleft()) != token:
            forget(old)
        self._until = time.time() + _TOKEN_LIFE
        return token
