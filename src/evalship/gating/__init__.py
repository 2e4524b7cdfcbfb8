"""The baseline, and the gate that compares a run with it. docs/gate.md states the rules."""

from evalship.gating.baseline import find_baseline, is_baseline, require_suite
from evalship.gating.check import GateCheck, command_line, gates
from evalship.gating.recorder import Recorder, Recording
from evalship.gating.tally import tally

__all__ = [
    "GateCheck",
    "Recorder",
    "Recording",
    "command_line",
    "find_baseline",
    "gates",
    "is_baseline",
    "require_suite",
    "tally",
]
