"""The steps that every request to a model goes through. Start at `pipeline`.

plan                                    the settings that a pipeline is built from
routes                                  picks a ladder: the models to try, in order
caching, lease                          what may be cached, and skipping the cache during a gate
rejections                              drops from this cache what other replicas have rejected
calls, deadline                         calls one model, with a timeout and retries
breaker                                 when to skip a model that keeps failing
limiter, fixed_limit, adaptive_limit    rate limits
guards                                  checks the reply; if it fails, the next model is tried
"""

from evalship.pipeline.caching import SimilarQuestions
from evalship.pipeline.lease import Lease
from evalship.pipeline.pipeline import Pipeline, assemble, production_requests
from evalship.pipeline.plan import Plan
from evalship.pipeline.rejections import rejections_for
from evalship.pipeline.routes import matcher

__all__ = [
    "Lease",
    "Pipeline",
    "Plan",
    "SimilarQuestions",
    "assemble",
    "matcher",
    "production_requests",
    "rejections_for",
]
