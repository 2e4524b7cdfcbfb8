from wires.conftest import ask, client, streams, vendor

__all__ = ["ask", "client", "streams", "vendor"]
