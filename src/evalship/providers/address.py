"""A URL and headers as a user wrote them: checked, filled in, and their credentials masked."""

import re
from base64 import b64encode
from collections.abc import Mapping
from ipaddress import ip_address
from urllib.parse import SplitResult, unquote, unquote_plus, urlsplit

from evalship.core.environment import expand
from evalship.core.errors import UsageError
from evalship.core.secrets import remember

_SECRET_NAME = re.compile(r"(?i)auth|key|token|secret|pass|cookie|credential|^sig|^code$")
_HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)
_CONTROL = re.compile(r"[\x00-\x08\x0a-\x1f\x7f]")


class Address:
    """Raises UsageError if either is malformed, and CannotMeasure for an unset `${NAME}`."""

    def __init__(self, url: str, headers: Mapping[str, str]) -> None:
        parts = split(expand(url).strip())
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


def split(url: str) -> SplitResult:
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
