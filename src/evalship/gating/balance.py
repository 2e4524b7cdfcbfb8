"""Whether a change is better or worse overall, from the cases that it fixed and broke."""

from collections import Counter
from collections.abc import Collection, Iterable
from typing import Literal

from evalship.cases import Case
from evalship.core.jsontext import as_text
from evalship.evals import Balance, GateResult, Group
from evalship.evals.compare import SIGNIFICANT, sign_test

_Key = tuple[Literal["tag", "label"], str]


def balance(fixed: Collection[Case], broke: Collection[Case]) -> tuple[Balance, list[Group]]:
    """The balance by McNemar's exact test, and the tags and labels that clearly got worse.

    A gain that is paid for by one group of cases, or by a critical case, is only level.
    """
    gains, losses = _by_group(fixed), _by_group(broke)
    # One-sided, and with no allowance for the number of groups: a false alarm here only asks for
    # --accept, while a miss would wave a real loss through.
    worse = [
        Group(kind=kind, name=name, fixed=gains[kind, name], broke=lost)
        for (kind, name), lost in losses.most_common()
        if lost > gains[kind, name] and sign_test(gains[kind, name], lost) / 2 < SIGNIFICANT
    ]
    if sign_test(len(fixed), len(broke)) >= SIGNIFICANT:
        return "level", worse
    if len(broke) > len(fixed):
        return "worse", worse
    return "level" if worse or any(case.critical for case in broke) else "better", worse


def weigh(gate: GateResult, cases: Iterable[Case], passed_at_base: Collection[str] = ()) -> None:
    """Set a gate's balance, from those of its fixes that the change can take credit for."""
    fixed, broke = set(gate.fixed), set(gate.broke)
    check_edits = [*gate.changed_checks.values(), *gate.changed_judges.values()]
    # What the baseline has recorded is counted for the reviewer, but never against a new break.
    if not broke:
        fixed.update(gate.gained)
        broke.update(loss.id for loss in gate.given_up or () if loss.kind == "worse")
        check_edits += gate.checks_given_up.values()
    gate.fixed_at_base = sorted(fixed.intersection(passed_at_base))
    fixed.difference_update(passed_at_base)
    # A softer check fixes cases by itself. An added one cannot.
    if any(edit != "added" for edit in check_edits):
        fixed.clear()
    moved = (
        [case for case in cases if case.id in fixed or case.id in broke] if fixed | broke else []
    )
    gate.balance, gate.worse_groups = balance(
        [case for case in moved if case.id not in broke],
        [case for case in moved if case.id in broke],
    )
    if gate.balance == "better" and (gate.critical or gate.score_fell):
        gate.balance = "level"


def _by_group(cases: Iterable[Case]) -> Counter[_Key]:
    groups: Counter[_Key] = Counter()
    for case in cases:
        groups.update(("tag", tag) for tag in dict.fromkeys(case.tags))
        if label := as_text(case.expect).strip():
            groups["label", label] += 1
    return groups
