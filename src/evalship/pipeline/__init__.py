"""The one way to a model: route, cache, provider, guards, escalate, trace. Start at `pipeline`."""

from evalship.pipeline.caching import SimilarQuestions
from evalship.pipeline.lease import Lease
from evalship.pipeline.pipeline import Pipeline, assemble, production_requests
from evalship.pipeline.plan import Plan
from evalship.pipeline.routes import matcher

__all__ = [
    "Lease",
    "Pipeline",
    "Plan",
    "SimilarQuestions",
    "assemble",
    "matcher",
    "production_requests",
]
