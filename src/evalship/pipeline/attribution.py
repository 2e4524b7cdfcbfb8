"""Tying an app's model calls to the eval that runs it: in this process, a child or a server."""

import atexit
import os
import sys
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

from msgspec import Struct

from evalship.core.outcomes import UNANSWERED, Outcome
from evalship.core.reply import Reply
from evalship.core.request import EVAL_HEADER, Request

EVAL_VARIABLE = "EVALSHIP_EVAL"  # Tells a command target's process that an eval runs it.
OUTAGE_PREFIX = "evalship: a model was unavailable: "  # A command's process answers on stderr.


class Tally(Struct):
    """The requests that one run of one case made."""

    repeat: int
    replies: list[Reply] = []


class Outage(NamedTuple):
    """How a request that met an outage ended. If a fallback answered it, that may be `ok`."""

    outcome: Outcome
    reason: str


tally: ContextVar[Tally | None] = ContextVar("evalship.tally", default=None)
# Whether this context is inside a request that is counted toward a case, or is the eval's own.
counted: ContextVar[bool] = ContextVar("evalship.counted", default=False)
# The latest requests of an eval that belong to no case, as those from an app's own threads.
strays: deque[Reply] = deque(maxlen=100)

# For each eval that is running, whether it forbids the cache. This holds for the whole process,
# since a user's own threads lose the context, and a baseline read from a cache has no noise.
_evals: list[bool] = []


@contextmanager
def evaluating(*, fresh: bool) -> Iterator[None]:
    _evals.append(fresh)
    try:
        yield
    finally:
        _evals.remove(fresh)


def attribute(request: Request, reply: Reply) -> None:
    if not _evals or request.source != "production":
        return
    request.source = "eval"
    request.fresh = request.fresh or any(_evals)
    if (current := tally.get()) is None:
        strays.append(reply)
    else:
        request.repeat = current.repeat
        current.replies.append(reply)


def obey(request: Request, headers: Mapping[str, str]) -> None:
    """Apply the headers of the HTTP request that this one serves. Names are in lower case."""
    request.fresh = request.fresh or "no-store" in headers.get("cache-control", "").lower()
    if EVAL_HEADER in headers:
        request.source = "eval"


def outage_in(replies: Iterable[Reply]) -> Outage | None:
    """An outage that these requests met, unless the same model answered a later one."""
    for reply in {reply.model: reply for reply in replies}.values():
        if reply.fallback or reply.outcome in UNANSWERED:
            return Outage(reply.outcome, reply.reason)
    return None


def _report_outage() -> None:
    if outage := outage_in(strays):
        print(f"\n{OUTAGE_PREFIX}{outage.outcome}: {outage.reason}", file=sys.stderr)


if EVAL_VARIABLE in os.environ:
    _evals.append(os.environ[EVAL_VARIABLE] == "fresh")
    atexit.register(_report_outage)
