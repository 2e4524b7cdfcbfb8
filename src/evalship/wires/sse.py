"""Parsing server-sent events, whose bytes may be split into chunks at any point."""

from msgspec import Struct


class Event(Struct, gc=False):
    data: bytes  # Empty for a comment.
    raw: bytes  # With "\n" line ends, and the blank line that closed it.
    name: bytes = b""


class Parser:
    def __init__(self) -> None:
        self._open = bytearray()  # The event that has not ended yet.
        self._after_cr = False

    def feed(self, chunk: bytes) -> list[Event]:
        """The events that this chunk completes."""
        if not chunk:
            return []
        if self._after_cr:
            chunk = chunk.removeprefix(b"\n")
        self._after_cr = chunk.endswith(b"\r")
        if b"\r" in chunk:
            chunk = chunk.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
        if self._open:
            # Only new bytes are searched, so an event that never ends takes linear time.
            ends = b"\n\n" in self._open[-1:] + chunk
            self._open += chunk
            if not ends:
                return []
            chunk = bytes(self._open)
        *blocks, rest = chunk.split(b"\n\n")
        self._open[:] = rest
        return [_event(lines) for block in blocks if (lines := block.lstrip(b"\n"))]

    def end(self) -> list[Event]:
        """The last event, if the server closed without a blank line."""
        lines = bytes(self._open).strip(b"\n")
        self._open.clear()
        return [_event(lines)] if lines else []


def _event(lines: bytes) -> Event:
    raw = lines + b"\n\n"
    if lines.startswith(b"data: ") and b"\n" not in lines:
        return Event(lines[6:], raw)
    data, name = [], b""
    for line in lines.removeprefix(b"\xef\xbb\xbf").split(b"\n"):
        field, _, value = line.partition(b":")
        if field == b"data":
            data.append(value.removeprefix(b" "))
        elif field == b"event":
            name = value.strip()
    return Event(b"\n".join(data), raw, name)
