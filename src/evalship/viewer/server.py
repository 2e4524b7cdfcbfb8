"""The viewer's HTTP server, and its routes."""

import asyncio
from collections.abc import Awaitable, Callable

from aiohttp import web

from evalship.core.errors import EvalshipError, UsageError
from evalship.core.listener import Listener
from evalship.core.store import StoreUnavailable
from evalship.reports.html.page import POLICY
from evalship.viewer import audit, review, rollout, runs, traces
from evalship.viewer.auth import KeyAuth, TokenAuth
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


_Route = tuple[Callable[..., web.RouteDef], str, Callable[[PageRequest], Page]]

# These read only the trace store, whose text is masked. Runs and audits are not.
_FLEET_ROUTES: list[_Route] = [
    (web.get, "/failures", traces.failures_page),
    (web.get, "/rollout", rollout.rollout_page),
    (web.get, "/traces", traces.traces_page),
    (web.get, "/traces/{id}", traces.trace_page),
]
_TEAM_ROUTES: list[_Route] = [(web.get, "/", traces.failures_page)]
_OWNER_ROUTES: list[_Route] = [
    (web.get, "/", runs.history_page),
    (web.get, "/runs/{id}", runs.run_page),
    (web.get, "/compare", runs.compare_page),
    (web.post, "/traces/{id}", traces.promote_trace),
    (web.get, "/review", review.review_page),
    (web.post, "/review", review.review_page),
    (web.get, "/audit", audit.audit_page),
    (web.post, "/audit", audit.audit_page),
]


class Viewer:
    """The server: `Viewer(Project([]), 8788).serve()`. With a `host` it is a team's, and read-only.

    Creating one binds the port, so `url` can be opened before `serve` is called.
    """

    def __init__(
        self, project: Project, port: int | None, host: str | None = None, any_user: bool = False
    ) -> None:
        self._project, self._is_team = project, host is not None
        key = KeyAuth() if self._is_team else None
        self._listener = _listen(host, port)
        self._auth = auth = key or TokenAuth(self._listener.port, any_user=any_user)
        self.url = f"{self._listener.url}/" + (f"?token={auth.token}" if auth.token else "")

    def serve(self) -> None:
        """Serve until Ctrl-C or SIGTERM."""
        routes = _FLEET_ROUTES + (_TEAM_ROUTES if self._is_team else _OWNER_ROUTES)
        routes.append((web.get, "/{id:.*}", _not_found))
        app = web.Application()
        app.add_routes([method(path, self._handler(make)) for method, path, make in routes])
        socket = self._listener.socket
        web.run_app(app, sock=socket, print=None, access_log=None, shutdown_timeout=1)

    def _handler(
        self, make: Callable[[PageRequest], Page]
    ) -> Callable[[web.Request], Awaitable[web.Response]]:
        async def handle(request: web.Request) -> web.Response:
            if (refusal := self._auth.refusal(request)) is not None:
                refusal.headers.update(_HEADERS)
                return refusal
            try:
                form = {k: v for k, v in (await request.post()).items() if isinstance(v, str)}
            except (ValueError, LookupError):
                return web.Response(text="This is not a form.\n", status=400, headers=_HEADERS)
            query = {k: v for k, v in request.query.items() if k != "token"}
            id = request.match_info.get("id", "")
            asked = PageRequest(self._project, id, query, form, self._is_team)
            if self._is_team:
                return await asyncio.to_thread(_answer, make, asked)
            # This blocks the loop on purpose: there is one user, and writes never overlap.
            return self._auth.add_cookie(_answer(make, asked))

        return handle


def _answer(make: Callable[[PageRequest], Page], request: PageRequest) -> web.Response:
    try:
        return _response(make(request))
    except EvalshipError as error:
        status, title = 400, "This cannot be shown"
        if isinstance(error, NotFound):
            status, title = 404, "Not found"
        elif isinstance(error, StoreUnavailable):
            status, title = 503, "The trace store is not answering"
        values = {"title": title, "message": str(error), "read_only": request.read_only}
        return _response(page("error.html", status, **values))


def _response(result: Page) -> web.Response:
    return web.Response(
        text="".join(result.html),
        status=result.status,
        content_type="text/html",
        headers=_HEADERS | ({"Location": result.location} if result.location else {}),
    )


def _listen(host: str | None, port: int | None) -> Listener:
    try:
        return Listener(_HOST if host is None else host, _DEFAULT_PORT if port is None else port)
    except UsageError:
        if host is None and port is None:  # A team needs an address that stays the same.
            return Listener(_HOST, 0)
        raise
