"""What a change gave up since another commit, so that a reviewer sees a loss that was accepted."""

from collections.abc import Iterable, Mapping, Sequence

from evalship.cases import Case
from evalship.core.jsontext import as_text
from evalship.evals import Loss
from evalship.gating.baseline import Baseline, Record
from evalship.gating.tally import Tally
from evalship.suite import GateSettings


def loosened(before: GateSettings, now: GateSettings) -> list[str]:
    """The settings that let more through than they did, as in "max_broke 0 → 2"."""
    unlimited, found = float("inf"), []
    unset = {"tolerance": -1, "max_cost_increase": unlimited, "max_latency_increase": unlimited}
    for name in GateSettings.__struct_fields__:
        values = getattr(before, name), getattr(now, name)
        old, new = (unset[name] if value is None else value for value in values)
        if new < old if name == "runs" else new > old:
            found.append(f"{name} {' → '.join(as_text(value) or 'unset' for value in values)}")
    return found


def no_longer_critical(before: Sequence[Case], now: Iterable[Case]) -> Mapping[str, Case]:
    critical = [case for case in now if case.critical]
    ids, inputs = {case.id for case in critical}, {as_text(case.given) for case in critical}
    return {c.id: c for c in before if c.id not in ids and as_text(c.given) not in inputs}


def losses(before: Baseline, after: Baseline) -> list[Loss]:
    """Cases and checks that were steady and are so no longer, or that no longer pass at all."""
    found = (_loss(old, after.cases.get(id)) for id, old in before.cases.items())
    return sorted(filter(None, found), key=lambda loss: loss.kind != "worse")


def _loss(old: Record, new: Record | None) -> Loss | None:
    if new is None or new.digest != old.digest:
        was = old.passed
        if not was.passes:
            return None
        if new is None:
            return Loss(id=old.id, kind="removed", before=was.total)
        return Loss(id=old.id, kind="edited", before=was.total, now=new.passed.total)
    parts: list[tuple[str | None, Tally, Tally]] = [(None, old.passed, new.passed)]
    parts += [(name, t, new.checks[name]) for name, t in old.checks.items() if name in new.checks]
    if not new.checks and not new.passed.passes:  # It no longer gives an output to check.
        parts += [(name, t, new.passed) for name, t in old.checks.items()]
    for name, was, now in parts:
        if _is_worse(was, now):
            return Loss(id=old.id, kind="worse", check=name, before=was.total, now=now.total)
    return None


def _is_worse(was: Tally, now: Tally) -> bool:
    """Whether a tally is clearly worse. A flaky case's count changes at every recording anyway."""
    if not now.passes:
        return was.steady or 2 * was.passes > was.runs
    return was.always and not now.steady and not now.always
