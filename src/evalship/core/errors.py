"""The errors that evalship raises, the messages they share, and its warnings.

EvalshipError
├── UsageError       a wrong command, suite or data file (exit 2)
├── CannotMeasure    a missing key or a stopped run (exit 3)
├── StoreError       a cache or trace store cannot be used (exit 2); in core/store.py
├── RequestFailed    no model gave a reply that passes
└── CallFailed       one call failed; never leaves the pipeline or the runner
"""

import logging
import re
from collections.abc import Iterable
from importlib import import_module
from types import ModuleType

import msgspec

from evalship.core.outcomes import Outcome
from evalship.core.reply import Reply
from evalship.core.secrets import scrub

log = logging.getLogger("evalship")


class EvalshipError(Exception):
    """The base of every error that evalship raises. Catch it to handle them all."""

    exit_code = 2


class UsageError(EvalshipError):
    """Something that the user wrote is wrong. The message gives the cause, then the remedy."""

    def __init__(self, message: str, where: str = "") -> None:
        super().__init__(message, where)
        self.message = message
        self.where = where

    def at(self, where: str) -> "UsageError":
        """This error with a place ("file:line"), unless it has one."""
        return UsageError(self.message, self.where or where)

    def __str__(self) -> str:
        return scrub(f"{self.where}: {self.message}" if self.where else self.message)


class CannotMeasure(EvalshipError):
    """The suite is valid, but a run gave no reliable result, as when an API key is missing."""

    exit_code = 3


class RequestFailed(EvalshipError):
    """No model gave a reply that passes. `attempts` says why, for each call.

    Example:
        try:
            reply = client.ask("When is my refund due?")
        except evalship.RequestFailed as error:
            print(error.outcome, error.reason)
    """

    def __init__(self, reply: Reply) -> None:
        # Erase the rejected text, so that an app cannot show it to a user by mistake.
        reply.text, reply.completion = "", None
        super().__init__(reply)
        self.outcome = reply.outcome
        self.reason = reply.reason
        self.attempts = reply.attempts
        self.request_id = reply.request_id

    def __str__(self) -> str:
        return f"{self.outcome}: {self.reason}"


class CallFailed(EvalshipError):
    """One call to a model or a target did not return a complete reply."""

    def __init__(
        self,
        outcome: Outcome,
        reason: str,
        *,
        status: int | None = None,
        retry: bool = False,
        retry_after: float | None = None,
        billed: bool = False,
    ) -> None:
        self.outcome = outcome
        self.reason = scrub(reason)
        self.status = status
        self.retry = retry  # The same call may succeed later.
        self.retry_after = retry_after
        self.billed = billed  # The model may have done work, so the cost is unknown, not 0.
        super().__init__(self.reason)


def unknown(kind: str, name: object, known: Iterable[str], *, list_known: bool = True) -> str:
    """The message for a name that does not exist, with the nearest one that does."""
    from difflib import get_close_matches

    names = {option.lower(): option for option in known}
    near = get_close_matches(str(name).lower(), names, n=1)
    if near:
        return f'unknown {kind} "{name}". Did you mean "{names[near[0]]}"?'
    if not list_known:
        return f'unknown {kind} "{name}".'
    return f'unknown {kind} "{name}". Known: {", ".join(sorted(names.values())) or "none"}.'


def require(module: str, extra: str) -> ModuleType:
    """Import a module of an optional extra, or say how to install it."""
    try:
        return import_module(module)
    except ImportError as error:
        raise UsageError(
            f'this needs the "{extra}" extra ({error}). Run: {install_command(extra)}'
        ) from error


def source() -> str | None:
    """The git or wheel URL that evalship was installed from, less any login. None for a clone."""
    from importlib.metadata import distributions

    found = next(iter(distributions(name="evalship")), None)
    origin = msgspec.json.decode((found and found.read_text("direct_url.json")) or "{}")
    url = re.sub(r"^(https?://)[^/]*@", r"\1", origin.get("url", ""))
    if "vcs_info" in origin:
        return f"git+{url}@{origin['vcs_info']['commit_id']}"
    return url if "archive_info" in origin else None


def install_command(extra: str) -> str:
    """The pip command that adds an extra to this installation."""
    if url := source():
        return f'pip install "evalship[{extra}] @ {url}"'
    return f'pip install ".[{extra}]"   # in your clone of evalship'


def warn(message: str) -> None:
    log.warning("evalship: %s", scrub(message))


class WarnOnce:
    """Logs only the first warning it is given, for a problem that recurs on every request."""

    def __init__(self) -> None:
        self.warned = False

    def __call__(self, message: str) -> None:
        if not self.warned:
            self.warned = True
            warn(message)
