"""The free checks: what a suite's `checks` become, and how a reply is graded."""

from evalship.checks.amounts import ungrouped
from evalship.checks.build import build_check
from evalship.checks.check import Check, grade, relabel, stream_guard
from evalship.checks.kinds import KINDS, OPTIONS, check_schema
from evalship.checks.numbers import number
from evalship.checks.phrases import find_phrase
from evalship.checks.text import VISIBLE, fold, normalise
from evalship.checks.values import ABSENT, cell_json, differences, preview

__all__ = [
    "ABSENT",
    "KINDS",
    "OPTIONS",
    "VISIBLE",
    "Check",
    "build_check",
    "cell_json",
    "check_schema",
    "differences",
    "find_phrase",
    "fold",
    "grade",
    "normalise",
    "number",
    "preview",
    "relabel",
    "stream_guard",
    "ungrouped",
]
