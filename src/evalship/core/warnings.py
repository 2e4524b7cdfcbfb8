"""Telling of trouble that fails no request."""

import logging

from evalship.core.secrets import scrub

log = logging.getLogger("evalship")


def warn(message: str) -> None:
    log.warning("evalship: %s", scrub(message))


class WarnOnce:
    """For trouble that would otherwise be told of on every request."""

    def __init__(self) -> None:
        self.warned = False

    def __call__(self, message: str) -> None:
        if not self.warned:
            self.warned = True
            warn(message)
