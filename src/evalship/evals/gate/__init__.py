"""The baseline, and the gate that compares a run with it. docs/gate.md states the rules."""

from evalship.evals.gate.check import GateCheck, gates
from evalship.evals.gate.file import find_baseline
from evalship.evals.gate.recorder import Recorder, Recording

__all__ = ["GateCheck", "Recorder", "Recording", "find_baseline", "gates"]
