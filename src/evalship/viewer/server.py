"""The viewer's addresses, who may use them, and the server behind them."""

import os
import secrets
import socket
from collections.abc import Awaitable, Callable

from aiohttp import web

from evalship.core.browsers import foreign_page
from evalship.core.errors import EvalshipError, UsageError
from evalship.reports.html.page import POLICY
from evalship.viewer import audit, runs, traces
from evalship.viewer.pages import Answer, NotFound, PageRequest, Project, page

HOST = "127.0.0.1"
PORT = 8788

_HEADERS = {
    "Content-Security-Policy": f"{POLICY}; frame-ancestors 'none'",
    "Cache-Control": "no-store",
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",  # With "no-referrer", a form would send "Origin: null".
    "X-Content-Type-Options": "nosniff",
    "X-Frame-Options": "DENY",
}


class Access:
    """The token comes in the first address, and in a cookie from then on."""

    def __init__(self, port: int, *, any_user: bool) -> None:
        self.token = None if any_user else secrets.token_hex(24)
        self._cookie = f"evalship-{port}"  # A browser shares its cookies among a host's ports.

    def refusal(self, request: web.Request) -> str | None:
        headers = request.headers.copy()
        reads = request.method in ("GET", "HEAD")
        in_address = self._is_token(request.query.get("token", ""))
        if reads and in_address:  # A browser counts the file that opens the viewer as another site.
            headers.popall("Sec-Fetch-Site", None)
        reason = foreign_page(headers)
        if self.token and not (in_address or self._is_token(request.cookies.get(self._cookie, ""))):
            reason = reason or "it lacks this viewer's token"
        if reason:
            return f"{reason}. Paste the address that `evalship view` printed into the address bar"
        if not reads and "Origin" not in headers:
            return "only the viewer's own pages may change anything"
        return None

    def remember(self, response: web.Response) -> web.Response:
        """Give the cookie to a browser that was not refused."""
        if self.token:
            response.set_cookie(self._cookie, self.token, httponly=True, samesite="Strict")
        return response

    def _is_token(self, given: str) -> bool:
        return bool(self.token and given.isascii() and secrets.compare_digest(given, self.token))


# Pages are made one at a time on the event loop: there is one user, and no two writes can meet.
def _nowhere(visit: PageRequest) -> Answer:
    raise NotFound("The viewer has no page at this address.")


_PAGES: list[tuple[Callable[..., web.RouteDef], str, Callable[[PageRequest], Answer]]] = [
    (web.get, "/", runs.history),
    (web.get, "/runs/{id}", runs.one),
    (web.get, "/compare", runs.two),
    (web.get, "/failures", traces.failures),
    (web.get, "/traces", traces.listing),
    (web.get, "/traces/{id}", traces.one),
    (web.post, "/traces/{id}", traces.promoted),
    (web.get, "/audit", audit.show),
    (web.post, "/audit", audit.grade),
    (web.get, "/{id:.*}", _nowhere),
]


class Viewer:
    """Making one takes the port, so that the address works as soon as it is known."""

    def __init__(self, project: Project, port: int | None, *, any_user: bool) -> None:
        self._project = project
        self._socket = _listen(port)
        port = self._socket.getsockname()[1]
        self._access = access = Access(port, any_user=any_user)
        self.url = f"http://{HOST}:{port}/" + (f"?token={access.token}" if access.token else "")

    def serve(self) -> None:
        """Until Ctrl-C or SIGTERM."""
        app = web.Application()
        app.add_routes([method(path, self._handler(make)) for method, path, make in _PAGES])
        web.run_app(app, sock=self._socket, print=None, access_log=None, shutdown_timeout=1)

    def _handler(
        self, make: Callable[[PageRequest], Answer]
    ) -> Callable[[web.Request], Awaitable[web.Response]]:
        async def handle(request: web.Request) -> web.Response:
            if reason := self._access.refusal(request):
                return web.Response(text=f"Refused: {reason}.\n", status=403, headers=_HEADERS)
            try:
                form = {k: v for k, v in (await request.post()).items() if isinstance(v, str)}
            except (ValueError, LookupError):
                return web.Response(text="This is not a form.\n", status=400, headers=_HEADERS)
            query = {k: v for k, v in request.query.items() if k != "token"}
            try:
                answer = make(
                    PageRequest(self._project, request.match_info.get("id", ""), query, form)
                )
                response = _response(answer)
            except EvalshipError as error:
                lost = isinstance(error, NotFound)
                status, title = (404, "Not found") if lost else (400, "This cannot be shown")
                response = _response(page("error.html", status, title=title, message=str(error)))
            return self._access.remember(response)

        return handle


def _response(answer: Answer) -> web.Response:
    return web.Response(
        text="".join(answer.pieces),
        status=answer.status,
        content_type="text/html",
        headers=_HEADERS | ({"Location": answer.location} if answer.location else {}),
    )


def _listen(port: int | None) -> socket.socket:
    try:
        return socket.create_server((HOST, PORT if port is None else port))
    except (OSError, OverflowError) as error:
        if port is None:
            return _listen(0)
        cause = os.strerror(error.errno or 0) if isinstance(error, OSError) else "no such port"
        raise UsageError(f"cannot listen on port {port}: {cause}. Choose another --port.") from None
