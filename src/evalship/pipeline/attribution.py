"""Tying the model calls inside a user's function to the eval that runs it."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from msgspec import Struct

from evalship.core.reply import Reply
from evalship.core.request import Request


class Tally(Struct):
    """The requests that one run of one case made."""

    repeat: int
    replies: list[Reply] = []


tally: ContextVar[Tally | None] = ContextVar("evalship.tally", default=None)

# For each eval that is running, whether it forbids the cache. This holds for the whole process,
# since a user's own threads lose the context, and a baseline read from a cache has no noise.
# A command target's process learns it from the environment.
EVAL_VARIABLE = "EVALSHIP_EVAL"
_evals: list[bool] = [os.environ[EVAL_VARIABLE] == "fresh"] if EVAL_VARIABLE in os.environ else []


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
    if (current := tally.get()) is not None:
        request.repeat = current.repeat
        current.replies.append(reply)
