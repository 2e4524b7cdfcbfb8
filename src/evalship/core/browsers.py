"""Whether a request to a local server may have come from a web page that is not its own."""

from collections.abc import Mapping
from functools import lru_cache
from ipaddress import ip_address
from urllib.parse import urlsplit


def foreign_page(headers: Mapping[str, str], *, any_host: bool = False) -> str | None:
    """Why the request must be refused, or None. `headers` must ignore letter case.

    A site can point its own DNS name at 127.0.0.1, after which the browser sees one origin and
    only the Host header shows it. A server that needs keys can skip that check: `any_host`.
    """
    host = headers.get("Host", "")
    if not any_host and not _names_loopback(host):
        return "it was addressed to a name other than localhost or 127.0.0.1"
    origin = headers.get("Origin")
    if origin is not None and origin.lower() != f"http://{host.lower()}":
        return "it came from a web page"
    # Images, scripts and links carry no Origin. "none" is an address that the user typed.
    if headers.get("Sec-Fetch-Site", "none") not in ("none", "same-origin"):
        return "it came from a web page"
    return None


def is_loopback(name: str) -> bool:
    """Whether a host name or address means this machine alone, without asking DNS."""
    try:
        return name.lower() == "localhost" or ip_address(name).is_loopback
    except ValueError:
        return False


@lru_cache(maxsize=16)
def _names_loopback(host: str) -> bool:
    try:
        address = urlsplit(f"//{host}")
    except ValueError:
        return False
    return address.netloc == host and "@" not in host and is_loopback(address.hostname or "")
