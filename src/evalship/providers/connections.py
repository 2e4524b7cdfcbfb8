"""The connections under `http`: their proxy, whom they trust, and a pool for each event loop."""

import asyncio
import atexit
import os
import ssl
import sys
from collections.abc import AsyncGenerator
from contextlib import suppress
from contextvars import ContextVar
from functools import cache
from ipaddress import ip_address, ip_network
from typing import Any
from urllib.request import getproxies_environment, proxy_bypass_environment  # type: ignore[attr-defined]

import aiohttp
from yarl import URL

from evalship.core.errors import UsageError
from evalship.core.forks import in_child
from evalship.providers.address import Address, basic_login, split

_AUTHORITIES = ("SSL_CERT_FILE", "SSL_CERT_DIR", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE")


def proxy_for(address: Address) -> URL | None:
    """What the environment names for this address. aiohttp would look again on every call."""
    if address.is_loopback:
        return None
    scheme, _, server = address.origin.partition("://")
    # Not the system's settings: on macOS, reading them can crash a process that was forked.
    proxies = getproxies_environment()
    proxy = proxies.get(scheme) or proxies.get("all")
    if (
        not proxy
        or proxy_bypass_environment(server)
        or _in_ranges(address.host, proxies.get("no", ""))
    ):
        return None
    proxy = proxy if "://" in proxy else f"http://{proxy}"
    try:
        basic_login(split(proxy))  # To mask its password.
    except UsageError:
        raise UsageError(
            f"the proxy for {address.origin} must be an http:// or https:// address. "
            f"Set {scheme.upper()}_PROXY to one, or add {address.host} to NO_PROXY."
        ) from None
    return URL(proxy)


def _in_ranges(host: str, no_proxy: str) -> bool:
    for entry in no_proxy.split(","):
        with suppress(ValueError):  # One of the two is a name.
            if ip_address(host) in ip_network(entry.strip(), strict=False):
                return True
    return False


def trust() -> ssl.SSLContext:
    """The system's authorities, and those in the files and folders that the environment names."""
    return _context(*map(os.environ.get, _AUTHORITIES))


@cache
def _context(*authorities: str | None) -> ssl.SSLContext:
    import truststore

    context: ssl.SSLContext = truststore.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.set_alpn_protocols(["http/1.1"])
    for path, name in dict(zip(authorities, _AUTHORITIES, strict=True)).items():
        if path and name != "SSL_CERT_DIR":  # OpenSSL reads that one itself.
            try:
                context.load_verify_locations(path)
            except OSError as error:
                raise UsageError(
                    f"{name} is {path}, which holds no certificates ({error.strerror}). "
                    "Point it at a PEM file, or unset it."
                ) from None
    if sys.platform == "linux":
        # Here truststore only loads files into OpenSSL, but does so for every connection, which
        # holds up the loop for 30 ms. So keep the context that it has loaded once.
        return context.wrap_bio(ssl.MemoryBIO(), ssl.MemoryBIO(), server_hostname="any").context
    return context


connected: ContextVar[bool] = ContextVar("whether this call opened a connection")


class _Connector(aiohttp.TCPConnector):
    async def _create_connection(self, *args: Any, **kwargs: Any) -> Any:
        connected.set(True)
        return await super()._create_connection(*args, **kwargs)

    def __del__(self, _warnings: Any = None) -> None:
        """No warning: these live as long as their loop, and users have nothing to close."""


class Pool:
    """The connections of one event loop."""

    def __init__(self) -> None:
        self.session = self._session(force_close=False)
        self.unpooled = self._session(force_close=True)
        self.life = self._life()

    @staticmethod
    def _session(force_close: bool) -> aiohttp.ClientSession:
        return aiohttp.ClientSession(
            connector=_Connector(limit=0, force_close=force_close),
            cookie_jar=aiohttp.DummyCookieJar(),
            timeout=aiohttp.ClientTimeout(),  # None: the caller has one deadline for it all.
        )

    async def _life(self) -> AsyncGenerator[None, None]:
        # A loop's only hook for its own end: `asyncio.run` closes the generators left open.
        try:
            yield
        finally:
            if not self.session.closed:
                pools.pop(asyncio.get_running_loop(), None)
                await self.session.close()
                await self.unpooled.close()

    def abandon(self) -> None:
        """Let go without the loop, which has closed, is a parent's, or must not wake at exit."""
        self.session.detach()
        self.unpooled.detach()
        with suppress(StopIteration):
            self.life.aclose().send(None)


pools: dict[asyncio.AbstractEventLoop, Pool] = {}
_inherited: list[Pool] = []  # Kept, since freeing them would close the parent's connections.


async def open_pool() -> Pool:
    for loop in list(pools):
        if loop.is_closed() and (dead := pools.pop(loop, None)):
            dead.abandon()
    pool = pools[asyncio.get_running_loop()] = Pool()
    await anext(pool.life)
    return pool


@atexit.register
@in_child
def _abandon_pools() -> None:
    while pools:
        _inherited.append(pools.popitem()[1])
        _inherited[-1].abandon()
