"""The baseline, and the gate that compares a run with it. docs/gate.md states the rules."""

from evalship.evals.gate.check import GateCheck
from evalship.evals.gate.file import baseline_path
from evalship.evals.gate.recorder import Recorder, Recording

__all__ = ["GateCheck", "Recorder", "Recording", "baseline_path"]
