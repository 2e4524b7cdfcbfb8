"""The checks that need no model call: `equals`, `contains`, `json` and the rest.

`build_check` turns an item of a suite's `checks` into a `Check`, and `grade` runs checks on a
transcript. To add a check, write its function beside similar ones and add it to `kinds.KINDS`.
If an argument such as 1.10 must stay text, also list it in `core.documents._TEXT_KEYS`.

The other names compare and show text as the checks do, for the reports and the readers of cases.
"""

from evalship.checks.amounts import ungrouped
from evalship.checks.build import build_check
from evalship.checks.check import Check, grade, relabel, stream_guard
from evalship.checks.impossible import rejecting_guard
from evalship.checks.kinds import KINDS, OPTIONS, check_schema
from evalship.checks.numbers import number
from evalship.checks.phrases import find_phrase
from evalship.checks.text import VISIBLE, fold, normalise
from evalship.checks.values import ABSENT, cell_json, differences, join_first, preview
from evalship.checks.wrapping import with_wrapping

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
    "join_first",
    "normalise",
    "number",
    "preview",
    "rejecting_guard",
    "relabel",
    "stream_guard",
    "ungrouped",
    "with_wrapping",
]
