"""The viewer's HTTP server: its routes, and who may use them."""

import os
import secrets
import socket
from collections.abc import Awaitable, Callable

from aiohttp import web

from evalship.core.browsers import foreign_page
from evalship.core.errors import EvalshipError, UsageError
from evalship.reports.html.page import POLICY
from evalship.viewer import audit, runs, traces
from evalship.viewer.pages import NotFound, Page, PageRequest, Project, page

_HOST = "127.0.0.1"
_DEFAULT_PORT = 8788

_HEADERS = {
    "Content-Security-Policy": f"{POLICY}; frame-ancestors 'none'",
    "Cache-Control": "no-store",
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",  # With "no-referrer", a form would send "Origin: null".
    "X-Content-Type-Options": "nosniff",
    "X-Frame-Options": "DENY",
}


def _not_found(request: PageRequest) -> Page:
    raise NotFound("The viewer has no page at this address.")


_ROUTES: list[tuple[Callable[..., web.RouteDef], str, Callable[[PageRequest], Page]]] = [
    (web.get, "/", runs.history_page),
    (web.get, "/runs/{id}", runs.run_page),
    (web.get, "/compare", runs.compare_page),
    (web.get, "/failures", traces.failures_page),
    (web.get, "/traces", traces.traces_page),
    (web.get, "/traces/{id}", traces.trace_page),
    (web.post, "/traces/{id}", traces.promote_trace),
    (web.get, "/audit", audit.audit_page),
    (web.post, "/audit", audit.save_grade),
    (web.get, "/{id:.*}", _not_found),
]


class Viewer:
    """The server: `Viewer(Project([]), 8788, any_user=False).serve()`.

    Creating one binds the port, so `url` can be opened before `serve` is called.
    """

    def __init__(self, project: Project, port: int | None, *, any_user: bool) -> None:
        self._project = project
        self._socket = _listen(port)
        port = self._socket.getsockname()[1]
        self._auth = auth = _TokenAuth(port, any_user=any_user)
        self.url = f"http://{_HOST}:{port}/" + (f"?token={auth.token}" if auth.token else "")

    def serve(self) -> None:
        """Serve until Ctrl-C or SIGTERM."""
        app = web.Application()
        app.add_routes([method(path, self._handler(make)) for method, path, make in _ROUTES])
        web.run_app(app, sock=self._socket, print=None, access_log=None, shutdown_timeout=1)

    def _handler(
        self, make: Callable[[PageRequest], Page]
    ) -> Callable[[web.Request], Awaitable[web.Response]]:
        async def handle(request: web.Request) -> web.Response:
            if reason := self._auth.refusal(request):
                return web.Response(text=f"Refused: {reason}.\n", status=403, headers=_HEADERS)
            try:
                form = {k: v for k, v in (await request.post()).items() if isinstance(v, str)}
            except (ValueError, LookupError):
                return web.Response(text="This is not a form.\n", status=400, headers=_HEADERS)
            query = {k: v for k, v in request.query.items() if k != "token"}
            id = request.match_info.get("id", "")
            try:
                # This blocks the loop on purpose: there is one user, and writes never overlap.
                response = _response(make(PageRequest(self._project, id, query, form)))
            except EvalshipError as error:
                missing = isinstance(error, NotFound)
                status, title = (404, "Not found") if missing else (400, "This cannot be shown")
                response = _response(page("error.html", status, title=title, message=str(error)))
            return self._auth.add_cookie(response)

        return handle


class _TokenAuth:
    """Keeps out other users of this machine, and other web sites that are open in the browser.

    The first request has the token in its address. Later ones have it in a cookie.
    """

    def __init__(self, port: int, *, any_user: bool) -> None:
        self.token = None if any_user else secrets.token_hex(24)
        self._cookie = f"evalship-{port}"  # A browser shares its cookies among a host's ports.

    def refusal(self, request: web.Request) -> str | None:
        """Why this request is refused, or None if it is allowed."""
        headers = request.headers.copy()
        reads = request.method in ("GET", "HEAD")
        in_address = self._is_token(request.query.get("token", ""))
        # `evalship view` opens the browser through a local file, which counts as another site.
        if reads and in_address:
            headers.popall("Sec-Fetch-Site", None)
        reason = foreign_page(headers)
        if self.token and not (in_address or self._is_token(request.cookies.get(self._cookie, ""))):
            reason = reason or "it lacks this viewer's token"
        if reason:
            return f"{reason}. Paste the address that `evalship view` printed into the address bar"
        if not reads and "Origin" not in headers:
            return "only the viewer's own pages may change anything"
        return None

    def add_cookie(self, response: web.Response) -> web.Response:
        """Give the cookie to a browser that was not refused."""
        if self.token:
            response.set_cookie(self._cookie, self.token, httponly=True, samesite="Strict")
        return response

    def _is_token(self, given: str) -> bool:
        return bool(self.token and given.isascii() and secrets.compare_digest(given, self.token))


def _response(result: Page) -> web.Response:
    return web.Response(
        text="".join(result.html),
        status=result.status,
        content_type="text/html",
        headers=_HEADERS | ({"Location": result.location} if result.location else {}),
    )


def _listen(port: int | None) -> socket.socket:
    try:
        return socket.create_server((_HOST, _DEFAULT_PORT if port is None else port))
    except (OSError, OverflowError) as error:
        if port is None:
            return _listen(0)
        cause = os.strerror(error.errno or 0) if isinstance(error, OSError) else "no such port"
        raise UsageError(f"cannot listen on port {port}: {cause}. Choose another --port.") from None
