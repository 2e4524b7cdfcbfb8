"""Standard streams that a closed pipe cannot break. It imports little, since `--help` needs it."""

import io
import os

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, TextIO


class Pipe(io.FileIO):
    """Drops output once its reader, such as `head`, has gone, so the command can still finish."""

    def write(self, data: "Any", /) -> int:
        try:
            return super().write(data)
        except BrokenPipeError:
            discard(self.fileno())
            return len(data)


def safe_stream(given: "Any", descriptor: int) -> "TextIO":
    """A standard stream that neither a closed pipe nor an unencodable character can break."""
    if given is None:  # It was closed from the start, as by `>&-`.
        discard(descriptor)
    elif given.isatty():
        given.reconfigure(errors="replace")
        return given  # type: ignore[no-any-return]
    return io.TextIOWrapper(
        io.BufferedWriter(Pipe(descriptor, "w", closefd=False)),
        encoding=given and given.encoding,
        errors="replace",
        line_buffering=bool(given and (given.line_buffering or given.write_through)),
    )


def discard(descriptor: int) -> None:
    """Send all later output on this descriptor to the null device."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)
