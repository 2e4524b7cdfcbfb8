"""Who may use the viewer: its own pages, in the hands of the user who started it."""

import os
import socket
import sys
from contextlib import suppress
from pathlib import Path

from aiohttp import web

from evalship.core.browsers import foreign_page

Address = tuple[str, int]

_TABLES = [("tcp", ""), ("tcp6", "::ffff:")]  # An IPv6 socket can reach an IPv4 address.


def refusal(request: web.Request, *, any_user: bool) -> str | None:
    if reason := foreign_page(request.headers):
        return f"{reason}. Paste the address that `evalship view` printed into the address bar"
    if request.method not in ("GET", "HEAD") and "Origin" not in request.headers:
        return "only the viewer's own pages may change anything"
    if not any_user:
        ends = [request.get_extra_info(name) for name in ("peername", "sockname")]
        if None in ends or _owner(*ends) not in (0, os.getuid()):  # Root can read the store anyway.
            return "it is not from the user who runs `evalship view`, which lacks --any-user"
    return None


def can_tell_users(listening: Address) -> bool:
    """Linux says who owns each socket. Other systems, and some sandboxes, do not."""
    return sys.platform == "linux" and _owner(listening, ("0.0.0.0", 0)) == os.getuid()


def _owner(local: Address, remote: Address) -> int | None:
    # A table that changes while it is read may skip a row, so a miss gets two more looks.
    for table, prefix in 3 * _TABLES:
        ends = [_spelled(prefix + host, port) for host, port in (local, remote)]
        with suppress(OSError), Path("/proc/net", table).open(encoding="ascii") as rows:
            for row in map(str.split, rows):
                # A socket that its program has closed has no inode, and may be listed as root's.
                if row[1:3] == ends and row[9] != "0":
                    return int(row[7])
    return None


def _spelled(host: str, port: int) -> str:
    packed = socket.inet_pton(socket.AF_INET6 if ":" in host else socket.AF_INET, host)
    return "".join(f"{word:08X}" for word in memoryview(packed).cast("I")) + f":{port:04X}"
