"""Running cases: the runner, its targets and judges, and the runs that it stores.

Start at `runner`. It takes cases from `selection` and gives each to `case_runner`, which calls one
of the `targets`, then the checks, then the `judges`. `result` defines what they return.
A case of several turns is a `conversation`, which a `simulated_user` may lead.

`runs` stores runs, `history` finds stored ones, and `compare` compares two. `cost` is behind
`--dry-run` and `--max-cost`, and `cluster` is behind `--ray`.
"""

from evalship.evals.cost import Budget, BudgetSpent, Estimate, estimate
from evalship.evals.gate_result import (
    MOST_CASES_NAMED,
    Balance,
    ControlUse,
    Edit,
    Failure,
    Flips,
    GateResult,
    Group,
    Kind,
    Loss,
    Rounds,
    Rule,
    Spend,
)
from evalship.evals.result import (
    CaseResult,
    Output,
    Slice,
    SuiteResult,
    Summary,
    worst_exit_code,
)
from evalship.evals.runner import Options, Runner, Totals
from evalship.evals.selection import check_names

__all__ = [
    "MOST_CASES_NAMED",
    "Balance",
    "Budget",
    "BudgetSpent",
    "CaseResult",
    "ControlUse",
    "Edit",
    "Estimate",
    "Failure",
    "Flips",
    "GateResult",
    "Group",
    "Kind",
    "Loss",
    "Options",
    "Output",
    "Rounds",
    "Rule",
    "Runner",
    "Slice",
    "Spend",
    "SuiteResult",
    "Summary",
    "Totals",
    "check_names",
    "estimate",
    "worst_exit_code",
]
