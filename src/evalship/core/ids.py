"""Names for requests and runs."""

import os


def new_id(now: float) -> str:
    """24 hex digits that sort by time and cannot be guessed."""
    return f"{int(now * 1000):012x}{os.urandom(6).hex()}"
