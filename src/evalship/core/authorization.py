"""The key in a request's Authorization header, for the gateway and the viewer."""

from base64 import b64decode


def read_authorization(header: str) -> tuple[str, str]:
    """The scheme in lower case, and the key, which is "" if there is none.

    In Basic the key is the password, or the name if there is no password, as in `curl -u KEY:`.
    """
    scheme, _, given = header.partition(" ")
    scheme = scheme.lower()
    if scheme == "basic":
        try:
            name, _, password = b64decode(given).decode().partition(":")
        except ValueError:
            return scheme, ""
        return scheme, (password or name).strip()
    return scheme, given.strip() if scheme == "bearer" else ""
