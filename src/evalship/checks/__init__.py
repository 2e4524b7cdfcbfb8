"""The free checks: what a suite's `checks` become, and how a reply is graded with them."""

from evalship.checks.build import build_check
from evalship.checks.check import Check, grade, relabel
from evalship.checks.kinds import KINDS, OPTIONS, check_schema
from evalship.checks.stream import StreamGuard, stream_guard
from evalship.checks.subject import Subject
from evalship.checks.text import normalise

__all__ = [
    "KINDS",
    "OPTIONS",
    "Check",
    "StreamGuard",
    "Subject",
    "build_check",
    "check_schema",
    "grade",
    "normalise",
    "relabel",
    "stream_guard",
]
