"""Which server a model's calls go to, and which key may go with them."""

import re

from msgspec import Struct

from evalship.core.errors import CannotMeasure, UsageError
from evalship.core.secrets import remember
from evalship.core.settings import ModelSettings
from evalship.providers.address import Address
from evalship.providers.presets import PRESETS, Preset, setting

_CALL_PATH = re.compile(r"/(chat/completions|responses|messages)$")
_A_KEY = re.compile(r"\W|(?=.*[a-z])[^\W_]{20}")  # What no variable's name looks like.


class Access(Struct):
    address: Address | None = None
    vendor: Preset | None = None  # The provider that owns the host, if we know it.
    missing: str | None = None
    advice: str = ""  # What to check if the server refuses us.


def find_access(settings: ModelSettings, preset: Preset) -> Access:
    try:
        address = _address(settings.base_url, preset, preset.headers | settings.headers)
    except CannotMeasure as error:
        reason = str(error).partition(" ")[0] + f" is not set, and {settings.id} needs it."
        return Access(missing=reason)
    vendor = next((p for p in PRESETS.values() if re.fullmatch(p.hosts, address.host)), None)
    access = Access(address, vendor)
    if settings.api_key_env:
        if not setting(settings.api_key_env) and _A_KEY.search(settings.api_key_env):
            remember(settings.api_key_env)
            raise UsageError("api_key_env takes a variable's bare name, such as MY_KEY, not a key.")
        names: tuple[str, ...] = (settings.api_key_env,)
    elif preset.key_header.lower() in address.headers:
        return access
    else:
        names = preset.keys if _is_home(address, vendor, settings, preset) else ()

    if key := setting(*names):
        name = next(filter(setting, names))
        remember(key)
        if not (key.isascii() and key.isprintable()):
            access.missing = f"{name} holds a line break or a character that no key has."
        else:
            bearer = preset.key_header == "Authorization"
            address.set(preset.key_header, f"Bearer {key}" if bearer else key)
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


def _is_home(
    address: Address, vendor: Preset | None, settings: ModelSettings, preset: Preset
) -> bool:
    """Whether the provider's usual key belongs to this server. A suite alone cannot say so."""
    if not settings.base_url or address.is_loopback or vendor is preset:
        return True
    if vendor is None and not preset.hosts:
        return True
    return f"{setting(preset.url_env).lower()}/".startswith(f"{address.origin}/")
