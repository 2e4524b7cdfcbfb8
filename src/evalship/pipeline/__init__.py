"""The one way to a model: route, cache, provider, guards, escalate, trace."""

from evalship.pipeline.attribution import (
    EVAL_VARIABLE,
    OUTAGE_PREFIX,
    Outage,
    Tally,
    counted,
    evaluating,
    obey,
    outage_in,
    strays,
    tally,
)
from evalship.pipeline.caching import Lease
from evalship.pipeline.pipeline import Pipeline
from evalship.pipeline.plan import Plan
from evalship.pipeline.routes import matcher

__all__ = [
    "EVAL_VARIABLE",
    "OUTAGE_PREFIX",
    "Lease",
    "Outage",
    "Pipeline",
    "Plan",
    "Tally",
    "counted",
    "evaluating",
    "matcher",
    "obey",
    "outage_in",
    "strays",
    "tally",
]
