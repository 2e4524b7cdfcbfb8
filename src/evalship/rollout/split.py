"""Dividing a suite's production requests between it and its candidate."""

import os
from collections.abc import Callable
from typing import ClassVar, Literal
from zlib import crc32

from evalship.core import traffic
from evalship.core.errors import warn
from evalship.core.jsontext import encode
from evalship.core.request import Assignment, Request
from evalship.pipeline import Lease, Pipeline
from evalship.rollout.trial import Trial
from evalship.rollout.verdict import terms_of
from evalship.rollout.watch import Watch
from evalship.suite import Suite
from evalship.tracing.identity import id_digest

Render = Callable[[Suite], Request]  # What a caller asked, in a suite's prompt.
Skip = Literal["cannot_render", "queue_full", "provider_tools", "crashed"]


class Split:
    on_skip: ClassVar[Callable[[str, Skip], None] | None] = None  # Takes the suite's name too.

    def __init__(self, suite: Suite, candidate: Suite, pipeline: Pipeline) -> None:
        self.candidate, self.pipeline = candidate, pipeline
        self.trial = Trial.of(suite, candidate)
        self.watch = Watch(self.trial, pipeline.tracer.store, terms_of(suite))
        self._id = self.trial.id
        self._lease = Lease()
        self._warned: set[Skip] = set()
        routed = {name for route in candidate.settings.routes for name in route.when.vars}
        self._present_vars = suite.settings.vars.keys() - routed

    def assign(self, request: Request, render: Render) -> Request | None:
        """Enter a request in the trial. If the candidate is to be asked, this returns what."""
        scope, trial = request.scope, self.trial
        self.watch.poke()
        # An eval's scope may not reach the threads and processes of the app that it is testing.
        if self.watch.stopped or self._lease.is_held() or traffic.is_watching():
            return None
        unit = scope.user or scope.session or scope.trace
        is_chosen = trial.chooses(id_digest(unit) if unit else os.urandom(8))
        if trial.shadow and not is_chosen:
            return None
        # Also for a canary's other users, or only one side would be judged on such requests.
        try:
            other, digest = render(self.candidate), crc32(encode(request.body))
        except Exception as error:
            if is_chosen:
                self.skip("cannot_render", f"it cannot take: {error}")
            return None
        request.assignment = Assignment(self._id, 0, digest)
        if not is_chosen:
            return None
        # The prompt is rendered by now. Guards, judges and traces read the present suite's values.
        other.vars = other.vars | {name: request.vars[name] for name in self._present_vars}
        other.scope, other.failed_calls = scope, request.failed_calls
        other.assignment = Assignment(self._id, 1, digest)
        return other

    def skip(self, reason: Skip, which: str) -> None:
        """Count a request in the candidate's share that it did not get. Each reason warns once."""
        if Split.on_skip:
            Split.on_skip(self.trial.suite, reason)
        if reason not in self._warned:
            self._warned.add(reason)
            warn(f'the candidate of "{self.trial.suite}" skips requests that {which}')
