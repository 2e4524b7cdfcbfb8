"""Who may use the viewer: its own pages, in a browser that has been given its token."""

import secrets

from aiohttp import web

from evalship.core.browsers import foreign_page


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
