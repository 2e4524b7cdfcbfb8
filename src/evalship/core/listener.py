"""A server's own address."""

import os
import socket
from ipaddress import ip_address
from urllib.parse import urlsplit

from evalship.core.errors import UsageError

BACKLOG = 4096


class Listener:
    """A bound socket, which all workers share."""

    def __init__(self, host: str, port: int) -> None:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        try:
            self.socket = socket.create_server((host, port), family=family, backlog=BACKLOG)
        except (OSError, OverflowError, TypeError) as error:
            errno = getattr(error, "errno", None) or 0
            cause = os.strerror(errno) if errno > 0 else "no such address"
            raise UsageError(
                f"cannot listen on {host}:{port}: {cause}. Choose another --port or --host."
            ) from None
        self._host, self.port = self.socket.getsockname()[:2]
        shown = f"[{self._host}]" if family == socket.AF_INET6 else self._host
        self.url = f"http://{shown}:{self.port}"
        self.name = f"{socket.gethostname()}:{self.port}"  # It tells replicas apart.

    def is_at(self, url: str) -> bool:
        """Whether a call to this URL would come back here."""
        try:
            parts = urlsplit(url)
            if (parts.port or {"http": 80, "https": 443}.get(parts.scheme)) != self.port:
                return False
            found = socket.getaddrinfo(parts.hostname, None, self.socket.family)
        except (OSError, ValueError):
            return False
        return any(self._accepts(str(address[0])) for *_, address in found)

    def _accepts(self, address: str) -> bool:
        if address == self._host or ip_address(address).is_unspecified:
            return True
        return ip_address(self._host).is_unspecified and ip_address(address).is_loopback
