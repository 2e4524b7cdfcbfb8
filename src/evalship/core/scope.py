"""evalship's only context variable: whether code runs for production, an eval or a judge.

A request takes the scope that it is made in. An eval sets one for each case, so the calls that an
app makes at any depth are charged to that case, while real traffic beside it stays production.
"""

import os
from collections.abc import Mapping, MutableSequence
from contextvars import ContextVar, Token
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from evalship.core.steps import Step

# How a scope reaches an app in another process, and how that app reports back.
EVAL_HEADER = "x-evalship-eval"
EVAL_VARIABLE = "EVALSHIP_EVAL"
FALLBACK_HEADER = "x-evalship-fallback"
MODEL_VARIABLE = "EVALSHIP_EVAL_MODEL"
SUITE_VARIABLE = "EVALSHIP_EVAL_SUITE"
SESSION_VARIABLE = "EVALSHIP_SESSION"
REPORT_VARIABLE = "EVALSHIP_EVAL_REPORT"  # A file, to which a program adds its steps as it exits.


class Scope(Struct, frozen=True):
    source: Literal["production", "eval", "judge", "shadow"] = "production"
    fresh: bool = False  # No cache may answer or keep a reply: ours, or one further upstream.
    repeat: int = 0  # Each repeat of a case has a cache of its own.
    caller: str = ""  # Each caller of a gateway also has a cache of its own.
    step: Step | None = None  # The parent of the steps that begin here.
    steps: MutableSequence[Step] | None = None  # Where those steps are collected, if anywhere.
    trace: str | None = None  # The id of the trace that they belong to, if it has begun.
    user: str | None = None
    session: str | None = None
    key: str | None = None  # The name of the caller's gateway key.
    model: str | None = None  # From `--model`, for a target's own clients.
    suite: str | None = None  # The file under test, for those clients, if it extends another.

    @property
    def is_live(self) -> bool:
        """Whether a request is handled as a user's. A shadow's must be, to be a fair trial."""
        return self.source in ("production", "shadow")

    def with_headers(self, headers: Mapping[str, str]) -> "Scope":
        """This scope, obeying the headers of an HTTP request. Their names are in lower case."""
        scope = self
        if "no-store" in headers.get("cache-control", "").lower():
            scope = replace(scope, fresh=True)
        return replace(scope, source="eval") if EVAL_HEADER in headers else scope

    def for_judge(self) -> "Scope":
        """The scope for a judge's calls, which are not recorded as steps of the graded run."""
        return Scope("judge", self.fresh, self.repeat, user=self.user, session=self.session)


def _process_scope() -> Scope:
    """Production, unless this process is an eval's `command` target."""
    if EVAL_VARIABLE not in os.environ:
        return Scope()
    return Scope(
        "eval",
        fresh=os.environ[EVAL_VARIABLE] == "fresh",
        steps=[] if REPORT_VARIABLE in os.environ else None,
        session=os.environ.get(SESSION_VARIABLE),
        model=os.environ.get(MODEL_VARIABLE) or None,
        suite=os.environ.get(SUITE_VARIABLE) or None,
    )


_scope = ContextVar("evalship.scope", default=_process_scope())  # noqa: B039 - it is frozen.
current_scope = _scope.get
enter_scope = _scope.set


def leave_scope(token: Token[Scope]) -> None:
    try:  # noqa: SIM105 - `suppress` is slower.
        _scope.reset(token)
    except ValueError:  # A coroutine that was abandoned is closed from another context.
        pass


class InScope:
    """`with InScope(scope):` makes it the present one."""

    def __init__(self, scope: Scope) -> None:
        self._scope = scope

    def __enter__(self) -> None:
        self._token = enter_scope(self._scope)

    def __exit__(self, *error: object) -> None:
        leave_scope(self._token)
