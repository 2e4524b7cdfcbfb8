"""The baseline, and the gate that compares a run with it. docs/gate.md states the rules."""
