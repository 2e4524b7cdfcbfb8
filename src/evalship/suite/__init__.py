"""A suite file, read and validated: the one description of a feature, for evals and production.

`load_suite` makes a `Suite` from a file, and `make_suite` from a mapping. `settings` lists every
key, `sources` knows the file and line of each, and `prompt` makes the messages for an input.
`version` hashes what decides its replies, and `fingerprint` what decides an eval's results.
`append` adds cases to a suite. Only `promote` needs it, so it is not imported here.
"""

from evalship.suite.load import (
    files_under,
    find_suites,
    is_suite,
    load_suite,
    load_to_run,
    make_suite,
    namesakes,
    one_suite,
    search_paths,
    suites_under,
    trace_url,
    whole_name,
)
from evalship.suite.prompt import INSTRUCTIONS, ROLES, Context
from evalship.suite.settings import (
    GateSettings,
    HttpTarget,
    JudgeSettings,
    ModelName,
    SimulatedUser,
    SuiteSettings,
    TargetSettings,
    validate,
)
from evalship.suite.sources import Sources
from evalship.suite.suite import Suite

__all__ = [
    "INSTRUCTIONS",
    "ROLES",
    "Context",
    "GateSettings",
    "HttpTarget",
    "JudgeSettings",
    "ModelName",
    "SimulatedUser",
    "Sources",
    "Suite",
    "SuiteSettings",
    "TargetSettings",
    "files_under",
    "find_suites",
    "is_suite",
    "load_suite",
    "load_to_run",
    "make_suite",
    "namesakes",
    "one_suite",
    "search_paths",
    "suites_under",
    "trace_url",
    "validate",
    "whole_name",
]
