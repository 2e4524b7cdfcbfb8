"""Asking a candidate what a user has already been answered, where nobody waits for it."""

from collections.abc import Awaitable, Callable
from copy import deepcopy

from msgspec.structs import replace

from evalship.core.background import Background
from evalship.core.reply import Reply
from evalship.core.request import Request
from evalship.core.scope import InScope
from evalship.pipeline import Pipeline
from evalship.rollout.candidate import Candidate

JudgeReply = Callable[[Pipeline, Request, Reply], Awaitable[None]]

_MOST_SHADOWS = 256

shadows = Background(_MOST_SHADOWS, exit_seconds=2)


def start_shadow(
    candidate: Candidate, request: Request, present: Reply, judge: JudgeReply | None
) -> None:
    """Send the candidate's request, now that the `present` reply has ended. It never raises."""
    split, scope, assignment = candidate.split, request.scope, request.assignment
    # Repeating a cached reply's request would cost money, and be no new evidence.
    if not (split and assignment) or split.watch.stopped or present.cached:
        return
    if shadows.is_full:
        split.skip("queue_full", f"come while {_MOST_SHADOWS} shadows are in progress.")
        return

    async def ask(request: Request) -> None:
        pipeline = split.pipeline
        try:
            if pipeline.router.choose(request).uses_provider_tools(request):
                split.skip("provider_tools", "let the provider run tools, which would act twice.")
                return
            await candidate.prepare()
            if candidate.split:
                with InScope(request.scope):
                    reply = await pipeline.send(request)
                    if judge and reply.outcome == "ok":
                        await judge(pipeline, request, reply)
        except Exception as error:
            split.skip("crashed", f"it cannot finish: {error}")

    # It is a trace of its own, so that it cannot change the outcome or the cost of the app's run.
    apart = replace(scope, source="shadow", step=None, steps=None, trace=None)
    paired = replace(assignment, pair=present.id, in_run=bool(scope.trace))
    try:  # A copy, since the app may change its messages once it has the reply.
        shadows.start(ask(deepcopy(replace(request, scope=apart, assignment=paired))))
    except Exception as error:
        split.skip("crashed", f"it cannot start: {error}")
