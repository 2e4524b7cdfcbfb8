"""Starting a gateway."""

import os
import sys
from collections.abc import Sequence
from contextlib import suppress

from evalship.core.browsers import is_loopback
from evalship.core.errors import UsageError
from evalship.gateway.app import Gateway
from evalship.gateway.catalog import Catalog
from evalship.gateway.keys import Keys
from evalship.gateway.listener import Listener
from evalship.gateway.logs import say
from evalship.gateway.metrics import Counts
from evalship.gateway.service import serve
from evalship.gateway.workers import Supervisor


def start(
    paths: Sequence[str], allowed: Sequence[str], *, host: str, port: int, workers: int, log: bool
) -> int:
    """Serve until a signal says to stop, and return the exit code."""
    keys = Keys()
    if not keys.required and not is_loopback(host):
        raise UsageError(
            f"with --host {host}, anyone who can reach this machine could spend on your provider "
            "keys. Set EVALSHIP_API_KEYS to the keys that callers must send, with commas between."
        )
    if workers > 1 and not hasattr(os, "fork"):
        raise UsageError("this system cannot run --workers. Start several gateways instead.")
    _allow_many_connections()
    listener = Listener(host, port)
    with listener.socket:
        first = Catalog(paths, allowed, listener, workers)
        counts = [Counts() for _ in range(workers)]

        def work(catalog: Catalog, number: int = 0, orders: int | None = None) -> int:
            def ready() -> None:
                if number == 0:
                    say(_banner(catalog, listener, keys))

            counts[number].resume()
            gateway = Gateway(catalog, keys, counts[number], counts, log)
            return serve(gateway, listener, ready, orders)

        return work(first) if workers == 1 else Supervisor(first, listener, work).run(workers)


def _allow_many_connections() -> None:
    # Each stream holds two sockets, and the usual soft limit is 1,024 or even 256.
    if sys.platform != "win32":
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        most = 65536 if hard == resource.RLIM_INFINITY else hard
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, most), hard))


def _banner(catalog: Catalog, listener: Listener, keys: Keys) -> str:
    others = "any provider:name, or an OpenAI model's name" if catalog.is_open else "none"
    rows = {
        "suites": ", ".join(catalog.suites) or "none",
        "not served": catalog.skipped and f'{", ".join(catalog.skipped)} (no "model")',
        "other models": ", ".join(catalog.allowed) or others,
        "keys": "required" if keys.required else "not required (this machine only)",
    }
    lines = [f"  {name:<13} {value}" for name, value in rows.items() if value]
    return "\n".join([f"Serving on {listener.url}/v1", *lines])
