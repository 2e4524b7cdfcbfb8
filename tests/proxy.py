"""A loopback proxy before a test's own database, which fails as a network does."""

import socket
import threading
from contextlib import closing, suppress
from urllib.parse import urlsplit

import pytest


class Proxy:
    """`mode` is "up", "refuses" or "hangs". A connection that has hung never recovers."""

    def __init__(self, url):
        self.mode = "up"
        self.acks_to_lose = 0  # The next commits succeed, and their writers are cut off instead.
        self.password = urlsplit(url).password
        self._port = urlsplit(url).port
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._sockets = []
        self.url = url.replace(f":{self._port}", f":{self._listener.getsockname()[1]}")
        threading.Thread(target=self._accept, daemon=True).start()

    def close(self):
        for one in (self._listener, *self._sockets):
            _end(one)

    def _accept(self):
        with suppress(OSError):
            while True:
                near = self._listener.accept()[0]
                far = socket.create_connection(("127.0.0.1", self._port))
                for one in (near, far):
                    one.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    self._sockets.append(one)
                for pair in ((near, far), (far, near)):
                    threading.Thread(target=self._forward, args=pair, daemon=True).start()

    def _forward(self, source, target):
        with suppress(OSError):
            while (data := source.recv(65536)) and self.mode != "refuses":
                if self.mode == "hangs":
                    return
                if self.acks_to_lose and data.startswith(b"C\0\0\0\x0bCOMMIT"):
                    self.acks_to_lose -= 1
                    break
                target.sendall(data)
        _end(source)
        _end(target)


def _end(one):
    with suppress(OSError):
        one.shutdown(socket.SHUT_RDWR)
    one.close()


@pytest.fixture
def proxy(postgres):
    with closing(Proxy(postgres.url)) as proxy:
        yield proxy
