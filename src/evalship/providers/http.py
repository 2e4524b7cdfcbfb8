"""The one HTTP client, with its proxies and pools. Import this late: aiohttp is slow to load.

It uses aiohttp's connector, writer and parser without a ClientSession, which would rebuild the
request for every call and so double its cost. aiohttp does not promise to keep those parts as they
are, so only the minor version that was tested is allowed. To allow a later one, run tests/providers
on it, also with its `speedups` extra, which may connect without `SSLContext.wrap_bio`.
"""

import asyncio
import atexit
import os
from collections.abc import AsyncGenerator, Mapping
from contextlib import suppress
from ipaddress import ip_address, ip_network
from string import punctuation
from typing import Any
from urllib.parse import quote
from urllib.request import getproxies_environment, proxy_bypass_environment  # type: ignore[attr-defined]
from weakref import WeakSet

from multidict import CIMultiDict
from yarl import URL

from evalship.core.errors import CallFailed, UsageError
from evalship.core.runtime import in_child
from evalship.providers.access import Address, basic_login, split_url
from evalship.providers.authorities import loading_on_first_use, tls_context
from evalship.wires import StaleConnection, brief, broken_reply, cache_hit, error_from_http
from evalship.wires.sse import Event, Parser

with loading_on_first_use():
    import aiohttp
    from aiohttp.connector import Connection
    from aiohttp.http import HttpProcessingError, RawResponseMessage, StreamWriter

__all__ = ["Endpoint", "Response", "drain", "events", "read", "refuse_cached"]

_MAX_REPLY_BYTES = 64 * 2**20  # Bytes, after decompression, of a body or a whole stream.
_MAX_ERROR_BYTES = 2**16
_OPENING_BYTES = 2048  # Parsed apart, since they show whether the parser may join later events.
_NETWORK = (aiohttp.ClientError, HttpProcessingError, OSError)
_DROPPED = (aiohttp.ServerDisconnectedError, OSError)
_NO_TIMEOUT = aiohttp.ClientTimeout()  # The caller has one deadline for the whole call.


def _proxy_for(address: Address) -> URL | None:
    """The proxy that the environment sets. aiohttp's `trust_env` would look it up on each call."""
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
        basic_login(split_url(proxy))  # To mask its password.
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


class _Connector(aiohttp.TCPConnector):
    def __del__(self, _warnings: Any = None) -> None:
        """No warning: these live as long as their loop, and users have nothing to close."""


class _Pool:
    """The connections of one event loop."""

    def __init__(self) -> None:
        self.loop = asyncio.get_running_loop()
        self.pooled = _Connector(limit=0)
        self.unpooled = _Connector(limit=0, force_close=True)
        self.used: WeakSet[object] = WeakSet()  # The connections that have carried a request.
        self.closer = self._close_with_loop()

    async def _close_with_loop(self) -> AsyncGenerator[None, None]:
        # A loop has no shutdown hook, but `asyncio.run` closes any async generator left open.
        try:
            yield
        finally:
            if _pools.get(self.loop) is self:
                del _pools[self.loop]
                await self.pooled.close()
                await self.unpooled.close()

    def abandon(self) -> None:
        """End a pool that has left `_pools`: after its loop closed, after a fork, or at exit."""
        with suppress(StopIteration):
            self.closer.aclose().send(None)


_pools: dict[asyncio.AbstractEventLoop, _Pool] = {}
_inherited: list[_Pool] = []  # Kept, since freeing them would close the parent's connections.


async def _open_pool() -> _Pool:
    for loop in list(_pools):
        if loop.is_closed() and (dead := _pools.pop(loop, None)):
            dead.abandon()
    pool = _pools[asyncio.get_running_loop()] = _Pool()
    await anext(pool.closer)
    return pool


@atexit.register
@in_child
def _abandon_pools() -> None:
    while _pools:
        _inherited.append(_pools.popitem()[1])
        _inherited[-1].abandon()


class Response:
    """A reply's status and headers. Its body is for `read` or `events`, which release it."""

    __slots__ = ("_connection", "content", "headers", "status")

    def __init__(
        self, connection: Connection, head: RawResponseMessage, content: aiohttp.StreamReader
    ) -> None:
        self._connection = connection
        self.status = head.code
        self.headers: Mapping[str, str] = head.headers
        self.content = content

    @property
    def content_type(self) -> str:
        return self.headers.get("content-type", "").partition(";")[0].strip().lower()

    def release(self) -> None:
        """Give the connection back to its pool, which closes it if the body has not ended."""
        self._connection.release()

    def __del__(self) -> None:
        try:  # noqa: SIM105 (`suppress` would add to the cost of every call.)
            self.release()
        except RuntimeError:  # Its loop has closed.
            pass


class Endpoint:
    """A place to post JSON. Its proxy and certificates are found once, here (or UsageError)."""

    def __init__(self, address: Address, path: str = "") -> None:
        self.origin = address.origin
        path = address.path.rstrip("/") + path if path else address.path
        query = address.query.replace("?", "&", 1) if "?" in path else address.query
        # As written, since a signature in the query covers its exact escapes.
        self.url = URL(f"{URL(address.origin + path)}{quote(query, punctuation)}", encoded=True)
        own = {"content-type": "application/json", "user-agent": "evalship"}
        self._headers = own | address.headers
        self.proxy = _proxy_for(address)
        uses_tls = any(url and url.scheme == "https" for url in (self.url, self.proxy))
        self._tls = tls_context() if uses_tls else True
        self._request: aiohttp.ClientRequest | None = None  # Made late, since it needs a loop.

    async def post(
        self, body: bytes, headers: Mapping[str, str] | None = None, *, reuse: bool = False
    ) -> Response:
        """A response with a 2xx status, for `read` or `events`. Raises CallFailed.

        With `reuse`, it may raise StaleConnection, so the caller must be able to send again.
        """
        pool = _pools.get(asyncio.get_running_loop()) or await _open_pool()
        request = self._request = self._request or self._request_to(self.url)
        connector, followed = pool.pooled if reuse else pool.unpooled, False
        while True:
            is_reused = False
            try:
                connection = await connector.connect(request, [], _NO_TIMEOUT)
                if not (is_reused := connection.protocol in pool.used):
                    pool.used.add(connection.protocol)
                sent = request.headers.copy()  # Only now, since `connect` adds a proxy's login.
                if headers:
                    sent.update(headers)
                if not reuse:
                    sent.setdefault("Connection", "close")
                response = await _exchange(connection, request, sent, body)
            except _NETWORK as error:
                raise self._unreachable(error, is_reused) from None
            except ValueError as error:
                raise CallFailed("bad_request", brief(f"cannot be sent: {error}")) from None
            if response.status < 300:
                return response
            if response.status >= 400:
                raise await _refusal(response)
            request, followed = self._request_to(self._redirect(response, followed)), True

    def _request_to(self, url: URL) -> aiohttp.ClientRequest:
        """What all posts to a URL share: where to connect, and the usual headers."""
        return aiohttp.ClientRequest(
            "POST", url, headers=self._headers, proxy=self.proxy, ssl=self._tls
        )

    def _redirect(self, response: Response, followed: bool) -> URL:
        """Where to post instead. It must be the same server, because the key is sent again."""
        response.release()
        place = "nowhere"
        with suppress(KeyError, ValueError):
            url = self.url.join(URL(response.headers["location"]))
            if response.status in (307, 308) and url.origin() == self.url.origin() and not followed:
                return url.with_user(None)
            place = f"{url.origin()}{url.path}"
        raise CallFailed(
            "bad_request",
            brief(f"{self.origin} redirects to {place}. If that is right, put it in the suite."),
            status=response.status,
        )

    def _unreachable(self, error: Exception, is_reused: bool) -> CallFailed:
        if isinstance(error, aiohttp.ClientConnectorCertificateError):
            cause = getattr(error.certificate_error, "verify_message", error.certificate_error)
            return CallFailed(
                "provider_error",
                f"the certificate of {self.origin} is not trusted ({cause}). "
                "For a private authority, set SSL_CERT_FILE to its certificate.",
            )
        if isinstance(error, aiohttp.ClientHttpProxyError):
            return error_from_http(error.status, {}, f"the proxy refused {self.origin}".encode())
        through = f" through the proxy {self.proxy.origin()}" if self.proxy else ""
        if isinstance(error, aiohttp.ClientConnectorError):
            reason = f"cannot connect to {self.origin}{through}: {_cause(error.os_error)}"
            return CallFailed("provider_error", brief(reason), retry=True)
        is_stale = is_reused and isinstance(error, _DROPPED)
        reason = f"no reply from {self.origin}{through}: {_cause(error)}"
        return broken_reply(reason, StaleConnection if is_stale else CallFailed)


async def _exchange(
    connection: Connection, request: aiohttp.ClientRequest, headers: CIMultiDict[str], body: bytes
) -> Response:
    """Send one request, and wait for the head of its reply."""
    protocol, url = connection.protocol, request.url
    assert protocol is not None
    try:
        # A proxy needs the whole URL, unless the request goes through it in a tunnel.
        target = url if request.proxy and url.scheme == "http" else url.raw_path_qs
        headers["Content-Length"] = str(len(body))
        protocol.set_response_params(read_until_eof=True)
        writer = StreamWriter(protocol, asyncio.get_running_loop())
        await writer.write_headers(f"POST {target} HTTP/1.1", headers)
        await writer.write(body, drain=False)  # A server may refuse before it has read it all.
        head, content = await protocol.read()
        while head.code // 100 == 1 and head.code != 101:  # Interim, such as 103 Early Hints.
            head, content = await protocol.read()
    except BaseException:
        protocol.abort()  # `close` would go on sending a call that was cancelled.
        connection.close()
        raise
    if protocol.writing_paused:  # The next call would wait behind the rest of this body.
        protocol.force_close()
    return Response(connection, head, content)


def refuse_cached(response: Response) -> None:
    """Fail if a gateway or CDN answered from its cache, since an eval needs a fresh reply."""
    if header := cache_hit(response.headers):
        response.release()
        raise CallFailed("cached_reply", f"the reply came from a cache ({header})")


async def read(response: Response) -> bytes:
    """The whole body. Raises CallFailed."""
    content, parts, size = response.content, [], 0
    try:
        while not content.at_eof():
            parts.append(await content.readany())
            size += len(parts[-1])
            if size > _MAX_REPLY_BYTES:
                raise _too_large()
    except _NETWORK as error:
        raise broken_reply(f"the reply was cut short: {_cause(error)}") from None
    finally:
        response.release()
    return b"".join(parts)


async def events(
    response: Response, parser: Parser | None = None
) -> AsyncGenerator[list[Event], None]:
    """A stream's events, in the batches in which they arrive. Raises CallFailed."""
    parser, size = parser or Parser(), 0
    try:
        while chunk := await response.content.readany():
            size += len(chunk)
            if size > _MAX_REPLY_BYTES:
                raise _too_large()
            if size == len(chunk) > _OPENING_BYTES:
                yield parser.feed(chunk[:_OPENING_BYTES])
                chunk = chunk[_OPENING_BYTES:]
            yield parser.feed(chunk)
        yield parser.end()
    except _NETWORK as error:
        raise broken_reply(f"the stream was cut short: {_cause(error)}") from None
    finally:
        response.release()


async def drain(response: Response) -> None:
    """After a stream's last event, give the server a moment to end it, to keep the connection."""
    if not response.content.is_eof():
        with suppress(*_NETWORK):  # TimeoutError is an OSError.
            async with asyncio.timeout(0.05):
                await response.content.wait_eof()


async def _refusal(response: Response) -> CallFailed:
    body = b""
    try:
        with suppress(*_NETWORK):  # The status says enough if the body breaks off.
            while len(body) < _MAX_ERROR_BYTES and (chunk := await response.content.readany()):
                body += chunk
    finally:
        response.release()
    return error_from_http(response.status, response.headers, body)


def _too_large() -> CallFailed:
    reason = f"the reply is larger than {_MAX_REPLY_BYTES >> 20} MiB, the most that evalship reads."
    return CallFailed("provider_error", reason, billed=True)


def _cause(error: BaseException) -> str:
    """A network error in a few words. `str` would show the URL, which may hold a key."""
    if isinstance(error, (aiohttp.ClientResponseError, HttpProcessingError)):
        return "it did not answer in HTTP"
    if isinstance(error, (aiohttp.ServerDisconnectedError, aiohttp.ClientPayloadError)):
        return "the connection closed early or the body is damaged"
    if isinstance(error, ConnectionError) and error.errno:
        return os.strerror(error.errno)
    return getattr(error, "strerror", None) or type(error).__name__
