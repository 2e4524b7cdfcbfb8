"""Running a suite.

runner      its cases side by side, into a stored run
selection   which cases, all validated first
examiner    one case: the target, the checks, the judges
totals      the results, added up as they come
budget, estimate, earlier, cluster    --max-cost, --dry-run, --failed and --resume, --ray
"""

from evalship.evals.runner.runner import Options, Runner

__all__ = ["Options", "Runner"]
