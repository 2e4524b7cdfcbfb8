"""Who may use the viewer: its owner, by a token, or a team, by a key."""

import os
import secrets

from aiohttp import web

from evalship.core.authorization import read_authorization
from evalship.core.browsers import foreign_page
from evalship.core.errors import UsageError
from evalship.core.secrets import VIEW_KEY, remember


class TokenAuth:
    """Keeps out other users of this machine, and other web sites that are open in the browser.

    The first request has the token in its address. Later ones have it in a cookie.
    """

    def __init__(self, port: int, *, any_user: bool) -> None:
        self.token = None if any_user else secrets.token_hex(24)
        self._cookie = f"evalship-{port}"  # A browser shares its cookies among a host's ports.

    def refusal(self, request: web.Request) -> web.Response | None:
        reason = self._reason(request)
        return web.Response(text=f"Refused: {reason}.\n", status=403) if reason else None

    def _reason(self, request: web.Request) -> str | None:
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


class KeyAuth:
    """Lets in whoever has the team's key. A browser asks for it, and sends it as a password."""

    token = None

    def __init__(self) -> None:
        if not (key := os.environ.get(VIEW_KEY, "").strip()):
            raise UsageError(
                f"--host shows users' traces to others, so it needs a key. Set {VIEW_KEY} to a "
                "long random one, such as `openssl rand -hex 24` prints."
            )
        remember(key)
        self._key = os.fsencode(key)

    def refusal(self, request: web.Request) -> web.Response | None:
        _, given = read_authorization(request.headers.get("Authorization", ""))
        if secrets.compare_digest(os.fsencode(given), self._key):
            return None
        return web.Response(
            text="Sign in with any name, and this viewer's key as the password.\n",
            status=401,
            headers={"WWW-Authenticate": 'Basic realm="evalship", charset="UTF-8"'},
        )

    def add_cookie(self, response: web.Response) -> web.Response:
        return response
