"""A suite's candidate in production: loading it, doing without it, and saying which."""

import time
from collections.abc import Callable

from msgspec.structs import replace

from evalship.core.errors import EvalshipError
from evalship.core.request import Request
from evalship.core.scope import current_scope
from evalship.core.settings import CacheSettings
from evalship.pipeline import Pipeline, Plan
from evalship.rollout.split import Render, Split
from evalship.rollout.trial import load_candidate
from evalship.suite import Suite
from evalship.tracing.load_errors import record_candidate

_RECORD_SECONDS = 60  # How often the store is told that the candidate is still missing.


class Candidate:
    """Whatever is wrong with it, the present suite goes on serving.

    `admit` may change or refuse its suite, and `tell` gets each `status` that needs attention.
    """

    def __init__(
        self,
        suite: Suite,
        present: Pipeline,
        assemble: Callable[[Plan], Pipeline],
        admit: Callable[[Suite], None] | None,
        tell: Callable[[str], None] | None,
    ) -> None:
        assert suite.settings.candidate is not None
        self.settings = suite.settings.candidate
        self.split: Split | None = None
        self.error = ""
        self._suite, self._present = suite, present
        self._assemble, self._admit, self._tell = assemble, admit, tell
        self._recorded = 0.0
        self._has_told_stop = self._is_prepared = False
        if current_scope().source == "production":  # An eval has no use for it.
            self._load()

    def _load(self) -> None:
        present = self._present.plan
        try:
            suite = load_candidate(self._suite)
            if self._admit:
                self._admit(suite)
            # With the present suite's cache server, so that a flag or an erasure finds its replies.
            own = CacheSettings(mode="off") if self.settings.shadow else suite.settings.cache
            plan = replace(
                suite.plan(),
                name=present.name,
                guards=present.guards,
                trace=present.trace,
                cache=replace(own, url=present.cache.url),
                is_shadow=self.settings.shadow,
            )
            pipeline = self._assemble(plan)
            pipeline.require_keys()
            self.split = Split(self._suite, suite, pipeline)
        except Exception as error:
            self._fail(error)
            return
        record_candidate(self._present.tracer, "")
        if self.settings.shadow and self._tell and not self.is_stopped:
            self._tell(self.status)
        self.report()

    def _fail(self, error: Exception) -> None:
        self.split, self._recorded = None, 0.0
        self.error = str(error) if isinstance(error, EvalshipError) else repr(error)
        if self._tell:
            self._tell(self.status)
        self.report()

    async def prepare(self) -> None:
        """Load its models now, so that one that cannot be loaded fails no request."""
        try:
            if (split := self.split) and not self._is_prepared:
                await split.pipeline.prepare()
                split.watch.poke()  # A forked worker must follow it even while idle.
                self._is_prepared = True
        except EvalshipError as error:
            if self.split:
                self._fail(error)

    def report(self) -> None:
        """Tell of a stop or a restart, and keep `failures` told of an error. It does no I/O."""
        if self.split:
            if self._tell and self.is_stopped != self._has_told_stop:
                self._has_told_stop = not self._has_told_stop
                self._tell(self.status)
        elif self.error and time.time() > self._recorded + _RECORD_SECONDS:
            self._recorded = time.time()
            record_candidate(self._present.tracer, self.error)

    def assign(self, request: Request, render: Render) -> None:
        """Enter a production request in the trial. It may get a `for_candidate`."""
        if request.scope.source != "production":
            return
        if not (self.split or self.error):
            self._load()
        self.report()
        if self.split:
            request.for_candidate = self.split.assign(request, render)

    def may_read(self, variable: str) -> bool:
        """An app that sends the candidate's new variable must not fail when that is not loaded."""
        return not self.split or variable in self.split.candidate.variable_names

    @property
    def is_stopped(self) -> bool:
        return bool(self.split and self.split.watch.stop)

    @property
    def status(self) -> str:
        """What it is doing, for the log."""
        name, file = f'"{self._suite.name}"', self.settings.suite
        if not self.split:
            return f"{name} serves without its candidate, which cannot be loaded: {self.error}"
        which = f"{file} (version {self.split.trial.candidate})"
        if stop := self.split.watch.stop:
            return (
                f"{name} has stopped its candidate {which}: {stop.reason}. "
                f"For more, run: evalship rollout {self._suite.path or 'SUITE'}"
            )
        share = f"{self.settings.share * 100:g}%"
        if not self.settings.shadow:
            return f"{name} has a canary: {which} answers {share} of its users."
        models = dict.fromkeys(model.id for model in self.split.pipeline.models.values())
        return (
            f"{name} has a shadow: {which} is also asked the requests of {share} of its users. "
            f"That costs money, and sends their text to {', '.join(models)}."
        )
