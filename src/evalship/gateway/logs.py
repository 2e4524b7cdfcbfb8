"""What a gateway prints. A terminal that has gone away must not stop it."""

import sys
import time
from contextlib import suppress

from evalship.core.jsontext import encode
from evalship.core.secrets import scrub
from evalship.reports.text import harmless


def notify(message: str) -> None:
    """Print a message for the operator, on stderr."""
    with suppress(OSError):
        print(harmless(scrub(message)), file=sys.stderr, flush=True)


def log_request(**fields: object) -> None:
    """One request's line, in one write so that workers' lines do not mix."""
    line = encode({"time": round(time.time(), 3), **fields}).decode()
    with suppress(OSError):
        sys.stdout.write(scrub(line) + "\n")
        sys.stdout.flush()
