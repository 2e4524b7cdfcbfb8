"""Parsing server-sent events, whose bytes may be split into chunks at any point."""

import re

from msgspec import Struct

# A run is a series of Chat or Messages events that are equal but for a piece of text, and for the
# padding that hides its length. Reading one event that has all the text tells as much as the run.
_STRING = rb'[^"\\\n]*+(?:\\.[^"\\\n]*+)*+'
_NO_NEWS = rb'"\w++": ?(?:null|""|"assistant"|"text_delta"|"thinking_delta")'
_FIELD = rb'"(?:content|reasoning_content|reasoning|text|thinking)": ?"'
_OPENING = rb'"delta": ?\{(?:%b, ?)*+%b' % (_NO_NEWS, _FIELD)
_HEAD = rb'(?:event: content_block_delta\n)?data: (?>[^\n]*?(?="delta"))' + _OPENING
_TAIL = rb'"(?:, ?%b)*+\}[^\n{]{0,400}?' % _NO_NEWS
_END = rb'(?:\}|,"obfuscation":"\w*+"\}| {1,64}+\})\n\n'
_RUN = rb"(%b)%b(%b)(%b)(?:\1%b\2%b)++" % (_HEAD, _STRING, _TAIL, _END, _STRING, _END)


class Event(Struct, gc=False):
    data: bytes  # Empty for a comment.
    raw: bytes  # With "\n" line ends, and the blank line that closed it. Or a whole run.
    name: bytes = b""


class Parser:
    def __init__(self) -> None:
        self._open = bytearray()  # The event that has not ended yet.
        self._after_cr = False
        self.joins = False  # Whether to give a run of events as one.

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
        if self.joins:
            return self._joined(chunk)
        *blocks, rest = chunk.split(b"\n\n")
        self._open[:] = rest
        return [_event(lines) for block in blocks if (lines := block.lstrip(b"\n"))]

    def _joined(self, chunk: bytes) -> list[Event]:
        events, at = [], 0
        while (end := chunk.find(b"\n\n", at)) >= 0:
            if end + 2 < len(chunk) and (run := re.compile(_RUN).match(chunk, at)):
                events.append(_as_one(run))
                at = run.end()
                continue
            if lines := chunk[at:end].lstrip(b"\n"):
                events.append(_event(lines))
            at = end + 2
        self._open[:] = chunk[at:]
        return events

    def end(self) -> list[Event]:
        """The last event, if the server closed without a blank line."""
        lines = bytes(self._open).strip(b"\n")
        self._open.clear()
        return [_event(lines)] if lines else []


def _as_one(run: re.Match[bytes]) -> Event:
    raw, head, tail = run[0], run[1], run[2] + run[3]
    lines = raw.replace(tail + head, b"")[:-2]
    if b"\n" in lines[len(head) :]:  # The padding varies.
        texts = re.findall(b"%b(%b)" % (_OPENING, _STRING), raw)
        lines = b"".join((head, *texts, tail[:-2]))
    event = _event(lines)
    event.raw = raw
    return event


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
