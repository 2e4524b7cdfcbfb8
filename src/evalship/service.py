"""A suite in production: its pipeline, and the judges that grade a sample of its replies."""

from collections.abc import Callable, Coroutine
from typing import Any

from evalship.core.reply import Emit, Reply
from evalship.core.request import Request
from evalship.core.settings import ModelSettings
from evalship.pipeline import Pipeline, Plan
from evalship.suite import Suite


class Service:
    """What the client and the gateway send requests to."""

    def __init__(self, served: Suite | Plan) -> None:
        self.suite = served if isinstance(served, Suite) else None
        self.pipeline = Pipeline(served.plan() if isinstance(served, Suite) else served)
        self.flag = self.pipeline.flag
        self.send: Callable[..., Coroutine[Any, Any, Reply]] = self.pipeline.send
        if self.suite and any(judge.sample for judge in self.suite.settings.judges):
            from evalship.evals.judges.sampling import Sampler

            self._sampler = Sampler(self.suite, self.pipeline)
            self.send = self._send_and_sample

    @classmethod
    def passthrough(cls, model: str) -> "Service":
        """One model with no prompt or guards, but with the cache, retries and traces."""
        models = {model: ModelSettings(model)}
        return cls(Plan(name="", models=models, ladder=[model], passthrough=True))

    async def _send_and_sample(
        self, request: Request, emit: Emit | None = None, reply: Reply | None = None
    ) -> Reply:
        reply = await self.pipeline.send(request, emit, reply)
        if reply.outcome == "ok" and request.source == "production":
            self._sampler.offer(request, reply)
        return reply
