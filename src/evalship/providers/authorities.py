"""The certificate authorities that calls trust, and when they are loaded, which is slow."""

import os
import ssl
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from threading import get_ident
from typing import Any

from evalship.core.errors import UsageError

_AUTHORITIES = ("SSL_CERT_FILE", "SSL_CERT_DIR", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE")


def tls_context() -> ssl.SSLContext:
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


@contextmanager
def loading_on_first_use() -> Iterator[None]:
    """TLS contexts that this thread makes here load the system's authorities when first used.

    Importing aiohttp loads them into two default contexts, which takes nearly half of its time.
    evalship uses neither, but a Python target may, so the loading is delayed and not skipped.
    Only the `evalship` command does this: as a library, it leaves its host's TLS alone.
    """
    if "evalship.cli.main" not in sys.modules:
        yield
        return
    kind: Any = ssl.SSLContext
    load, thread = kind.set_default_verify_paths, get_ident()

    def delay(context: Any) -> None:
        def wrap_bio(*args: Any, **options: Any) -> Any:  # An event loop calls this to connect.
            load(context)
            vars(context).pop("wrap_bio", None)
            return context.wrap_bio(*args, **options)

        if get_ident() == thread:
            context.wrap_bio = wrap_bio
        else:
            load(context)

    kind.set_default_verify_paths = delay
    try:
        yield
    finally:
        kind.set_default_verify_paths = load
