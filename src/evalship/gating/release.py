"""Whether a suite is the one that its baseline records. It reads no cases, and calls no model."""

import re

from evalship.checks.build import GUARD_OUTCOMES
from evalship.checks.kinds import KINDS
from evalship.core.errors import UsageError
from evalship.gating.baseline import (
    Baseline,
    Fingerprint,
    baseline_path,
    command_line,
    find_baseline,
    read_baseline,
)
from evalship.gating.inventory import edits, fingerprint_of
from evalship.suite import Suite

_DECIDING_KEYS = {"prompt", "vars", "params", "model", "models", "routes", "checks"}


def require_recorded(suite: Suite) -> None:
    """Raise UsageError unless a sound baseline records this version of the suite."""
    path = find_baseline(suite)
    record = command_line("baseline", str(suite.path))
    if path is None:
        message = f"this suite has no baseline ({baseline_path(suite)}). Record one: {record}"
        raise UsageError(message, suite.where())
    if cause := unfit(suite, read_baseline(path)):
        gate = command_line("gate", str(suite.path))
        raise UsageError(f"{cause} Run: {gate} && {record} --update", suite.where())


def unfit(suite: Suite, baseline: Baseline) -> str:
    """Why this baseline does not vouch for this suite, or "" if it does."""
    if parts := changed_parts(suite, baseline.fingerprint):
        named = " and ".join(filter(None, [", ".join(parts[:-1]), parts[-1]]))
        cause = f"this suite differs from its baseline in its {named}."
        if overridden := sorted(suite.sources.overridden & _DECIDING_KEYS):
            cause += f" Keywords count ({', '.join(overridden)}), so move them into the file."
        elif "models" in parts:
            cause += " A baseline that was recorded under --model is that model's."
        return cause
    if ids := baseline.failing_critical:
        return f"this suite fails its gate, since the critical case {ids[0]!r} fails. Fix that."
    return ""


def changed_parts(suite: Suite, was: Fingerprint) -> list[str]:
    """The parts of the suite's version that differ from a baseline's."""
    if was.version:
        parts = list(edits(was.version_parts, suite.version_parts()))
        return [] if was.version == suite.version else parts or ["version"]
    # Formats 1 and 2 have no version. Their "prompt" covers the vars, and "models" the routes.
    now = fingerprint_of(suite)
    parts = [part for part in edits(was.feature, now.feature) if part != "conversation"]
    guards = {check.name for check in suite.checks if check.is_guard}
    for name in edits(was.checks, now.checks):
        kind = KINDS.get(re.split("#| at ", name)[0])  # None for a name of the user's own.
        may_have_guarded = name in was.checks and (not kind or kind.outcome in GUARD_OUTCOMES)
        if name in guards or may_have_guarded:
            return [*parts, "guards"]
    return parts
