"""The baseline, and the gate that compares a run with it. docs/reference/gate.md states the rules.

runner             `evalship gate`, for one suite
decision           makes the reruns that the rules ask for
rules, noise       the verdict, and the statistics behind it
pairs, drop        the parts of the verdict that compare two versions: one case, and the score
control            runs the version at `--base`, in `control_process`, from the files of `commit`
footprint          the files that a suite reads, for the control and `--changed`
balance            whether the fixes outweigh the breaks
recorder           `evalship baseline`: measures a suite and writes the file
reuse, merge       what `--update` can start from: a recent gate, and a merge conflict
baseline, tally    the baseline file, and its counts of passes and runs
inventory          matches today's cases and checks with the baseline's
release            whether a suite is the one that its baseline records, for `serve --gated`
history            what a change removed or loosened since another commit, for `--base`
"""

from evalship.gating.baseline import command_line, find_baseline, is_baseline, require_suite
from evalship.gating.recorder import Recorder, Recording
from evalship.gating.release import require_recorded
from evalship.gating.runner import GateRunner, gates

__all__ = [
    "GateRunner",
    "Recorder",
    "Recording",
    "command_line",
    "find_baseline",
    "gates",
    "is_baseline",
    "require_recorded",
    "require_suite",
]
