"""Judging a share of production replies, in the background."""

import logging
import threading
from concurrent.futures import Future, wait
from copy import deepcopy
from importlib import import_module
from random import SystemRandom

from evalship.core import runtime
from evalship.core.errors import EvalshipError, WarnOnce
from evalship.core.reply import Reply
from evalship.core.request import Request
from evalship.core.runtime import flush_all, in_child
from evalship.core.scope import InScope
from evalship.core.transcript import Transcript
from evalship.evals.judges.judge import Judges
from evalship.pipeline import Pipeline
from evalship.suite import Suite

_MOST_PENDING = 64  # While a judge is slow or down, further samples are skipped.
_EXIT_SECONDS = 5

_pending: set[Future[None]] = set()
in_child(_pending.clear)
_random = SystemRandom().random  # An app that seeds `random` must not pick the same replies.


class Sampler:
    def __init__(self, suite: Suite, pipeline: Pipeline) -> None:
        self._judges = Judges(suite, live=True)
        self._pipeline = pipeline
        self._warn = WarnOnce()

    def offer(self, request: Request, reply: Reply) -> None:
        """Perhaps judge this reply, later and on another loop than the caller's."""
        draw = _random()  # One for all judges, so that some replies are seen by every judge.
        names = [name for name, share in self._judges.sampled.items() if draw < share]
        if names and len(_pending) < _MOST_PENDING:
            judging = runtime.submit(self._judge(names, *deepcopy((request, reply))))
            _pending.add(judging)
            judging.add_done_callback(_pending.discard)

    async def _judge(self, names: list[str], request: Request, reply: Reply) -> None:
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
                await self._pipeline.reject(request, reply)
        except EvalshipError as error:
            logging.getLogger("evalship").warning("evalship: cannot judge a reply: %s", error)
        else:
            self._pipeline.tracer.judged(request, reply, verdicts, spent, weight)


def wait_for_judges(seconds: float) -> None:
    wait(list(_pending), seconds)


def _finish() -> None:
    wait_for_judges(_EXIT_SECONDS)
    flush_all()


# `atexit` would be too late: threads and connections are gone by then. These hooks run in reverse
# order, and ours needs the thread pools, so their hook is registered first, by import.
import_module("concurrent.futures.thread")
threading._register_atexit(_finish)  # type: ignore[attr-defined]
