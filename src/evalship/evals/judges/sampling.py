"""Judging a share of production replies, in the background."""

import logging
from copy import deepcopy
from random import SystemRandom

from msgspec.structs import replace

from evalship.core.background import Background
from evalship.core.errors import EvalshipError, WarnOnce
from evalship.core.reply import Reply
from evalship.core.request import Request
from evalship.core.scope import InScope
from evalship.core.transcript import Transcript
from evalship.evals.judges.judge import Judges
from evalship.pipeline import Pipeline
from evalship.suite import Suite

# While a judge is slow or down, further samples are skipped.
_judging = Background(64, exit_seconds=5)
_random = SystemRandom().random  # An app that seeds `random` must not pick the same replies.


class JudgeSampler:
    def __init__(self, suite: Suite) -> None:
        self._judges = Judges(suite, live=True)
        self._warn = WarnOnce()

    def draw(self) -> list[str]:
        """The names of the judges that are to grade a reply. Usually there are none."""
        draw = _random()  # One for all judges, so that some replies are seen by every judge.
        names = [name for name, share in self._judges.sampled.items() if draw < share]
        return [] if _judging.is_full else names

    def start(self, names: list[str], pipeline: Pipeline, request: Request, reply: Reply) -> None:
        """`judge`, later and on another loop than the caller's."""
        # The step may hold objects of the app's that cannot be copied.
        request = replace(request, scope=replace(request.scope, step=None), for_candidate=None)
        try:
            _judging.start(self.judge(names, pipeline, *deepcopy((request, reply))))
        except Exception as error:  # The reply is good, and must reach its caller.
            self._warn(f"cannot judge a reply: {error}")

    async def judge(
        self, names: list[str], pipeline: Pipeline, request: Request, reply: Reply
    ) -> None:
        """Grade a reply that this pipeline gave, and add the verdicts to its trace."""
        shares = self._judges.sampled
        # A reply that only some judges saw would make the estimate of wrong answers too low.
        weight = 1 / min(shares.values()) if len(names) == len(shares) else 0.0
        reply.input = request.input  # A judge never sees the prompt around it.
        transcript = Transcript.of_reply(request, reply)
        if reply.tool_calls:  # The run goes on, and the request that ends it will hold all of it.
            names = [name for name in names if not self._judges.by_name[name].grades_run]
        if skipped := [
            name for name in names if self._judges.by_name[name].lacks_context(transcript)
        ]:
            self._warn(f'judge "{skipped[0]}" skips replies whose request has no context.')
        if not (names := [name for name in names if name not in skipped]):
            return
        try:
            with InScope(request.scope):
                verdicts, spent = await self._judges.grade(transcript, names)
            if not (verdicts := [it for it in verdicts if it.outcome != "no_steps"]):
                return
            # A judge that could not be reached says nothing about the reply.
            if any(not it.passed and it.outcome != "judge_error" for it in verdicts):
                await pipeline.reject(request, reply)
        except EvalshipError as error:
            logging.getLogger("evalship").warning("evalship: cannot judge a reply: %s", error)
        else:
            pipeline.tracer.judged(request, reply, verdicts, spent, weight)


def wait_for_judges(seconds: float) -> None:
    _judging.wait(seconds)
