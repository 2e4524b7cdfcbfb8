"""Which server a model's calls go to, and which key may go with them."""

import asyncio
import re
import time
from base64 import b64encode
from collections import deque
from collections.abc import Callable, Mapping
from ipaddress import ip_address
from urllib.parse import SplitResult, unquote, unquote_plus, urlsplit

from msgspec import Struct

from evalship.core.environment import UnsetVariable, expand
from evalship.core.errors import CallFailed, UsageError
from evalship.core.request import Wire
from evalship.core.secrets import forget, remember
from evalship.core.settings import ModelSettings
from evalship.core.usercode import Crashed, call
from evalship.providers.presets import PRESETS, Api, Preset, setting
from evalship.wires import brief

_SECRET_NAME = re.compile(r"(?i)auth|key|token|secret|pass|cookie|credential|^sig|^code$")
_HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)
_CONTROL = re.compile(r"[\x00-\x08\x0a-\x1f\x7f]")
_CALL_PATH = re.compile(r"/(chat/completions|responses|messages)$")
_LOOKS_LIKE_A_KEY = re.compile(r"\W|(?=.*[a-z])[^\W_]{20}")  # And not like a variable's name.
_API_PATH = re.compile(r"^(/v1)?$|(/openai|/anthropic){1,2}(/v1)?$")
_TOKEN_LIFE = 60  # Seconds. Libraries renew a token some minutes before it expires.
_TOKEN_TIMEOUT = 30
_TOKENS_MASKED = 64  # Only the latest are masked, since each slows every trace a little.


class Address:
    """A server's URL and the headers to send it. Any secrets in them are masked from here on.

    Raises UsageError if either is malformed, and CannotMeasure for an unset `${NAME}`.
    """

    def __init__(self, url: str, headers: Mapping[str, str]) -> None:
        parts = split_url(expand(url).strip())
        self.host = parts.hostname or ""
        self.origin = f"{parts.scheme}://{parts.netloc.rpartition('@')[2].lower()}"
        self.path = parts.path
        self.query = f"?{parts.query}" if parts.query else ""
        self.headers: dict[str, str] = {}
        for pair in parts.query.split("&"):
            name, _, value = pair.partition("=")
            _mask_if_secret(name, value)
            _mask_if_secret(name, unquote_plus(value))
        if login := basic_login(parts):
            self.set("Authorization", login)
        for name, value in headers.items():
            self.set(name, expand(value, secret=True))

    def set(self, name: str, value: str) -> None:
        value = value.strip()
        if not _HEADER_NAME.fullmatch(name):
            raise UsageError(f'"{name}" cannot be a header\'s name. Use letters, digits and "-".')
        if _CONTROL.search(value):
            raise UsageError(f"the {name} header holds a line break or control character.")
        _mask_if_secret(name, value.rpartition(" ")[2])  # Servers echo it without "Bearer".
        self.headers[name.lower()] = value

    @property
    def is_loopback(self) -> bool:
        try:
            address = ip_address(self.host)
        except ValueError:
            return self.host == "localhost" or self.host.endswith(".localhost")
        return address.is_loopback or address.is_unspecified


def split_url(url: str) -> SplitResult:
    """The parts of an HTTP URL. Raises UsageError, which never shows a password or a query."""
    try:
        parts = urlsplit(url)
        host = (parts.hostname or "").encode("idna")
        if parts.scheme in ("http", "https") and host and parts.port != 0 and b" " not in host:
            return parts
    except ValueError:
        pass
    shown = re.sub(r"(?<=//).*@|^[^/]*@|\?.*", "", url, flags=re.DOTALL)
    raise UsageError(f'"{shown}" is not an HTTP address. Write it as http://localhost:8000/v1.')


def basic_login(parts: SplitResult) -> str | None:
    """The header for the `user:password@` of a URL."""
    if not parts.username and not parts.password:
        return None
    login = f"{unquote(parts.username or '')}:{unquote(parts.password or '')}"
    token = b64encode(login.encode()).decode()
    secret = parts.password or parts.username or ""
    for form in (secret, unquote(secret), token):
        remember(form)
    return f"Basic {token}"


def _mask_if_secret(name: str, value: str) -> None:
    # Masking every value would blank words such as "production" wherever a trace holds them.
    looks_random = len(value) >= 16 and not value.isalpha() and "://" not in value
    if _SECRET_NAME.search(name) or (
        looks_random and not re.search(r"(?i)version|type|beta", name)
    ):
        remember(value)


class ProviderAccess(Struct):
    """How to reach one model: its API, and its address with the key among the headers."""

    wire: Wire
    address: Address | None = None
    vendor: Preset | None = None  # The provider that owns the host, if we know it.
    missing: str | None = None  # Why it cannot be called, such as a key that is not set.
    advice: str = ""  # What to check if the server refuses us.


def find_access(settings: ModelSettings, preset: Preset) -> ProviderAccess:
    try:
        address = _address(settings.base_url, preset, preset.headers | settings.headers)
    except UnsetVariable as error:
        reason = f"{error.name} is not set, and {settings.id} needs it."
        return ProviderAccess(preset.wire, missing=reason)
    vendor = next((p for p in PRESETS.values() if re.fullmatch(p.hosts, address.host)), None)
    access, key_header = ProviderAccess(preset.wire, address, vendor), preset.key_header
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
        if not setting(settings.api_key_env) and _LOOKS_LIKE_A_KEY.search(settings.api_key_env):
            remember(settings.api_key_env)
            raise UsageError("api_key_env takes a variable's bare name, such as MY_KEY, not a key.")
        names: tuple[str, ...] = (settings.api_key_env,)
    elif key_header.lower() in address.headers:
        return access
    else:
        names = preset.keys if _may_send_default_key(address, vendor, settings, preset) else ()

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


def _may_send_default_key(
    address: Address, vendor: Preset | None, settings: ModelSettings, preset: Preset
) -> bool:
    """Whether the provider's usual key may go to this server.

    A suite's `base_url` is not enough, or an edit to the suite could send the key anywhere.
    """
    if not settings.base_url or address.is_loopback or vendor is preset:
        return True
    if vendor is None and not preset.hosts:
        return True
    return f"{setting(preset.url_env).lower()}/".startswith(f"{address.origin}/")


class TokenSource:
    """Gets short-lived tokens from a model's `token_function`, and reuses each for a while."""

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
        """Returns a failure and does not raise it, since asyncio logs errors that nobody awaits."""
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
