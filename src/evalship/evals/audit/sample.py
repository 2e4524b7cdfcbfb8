"""Choosing the outputs of a run that a person should label."""

from collections import Counter
from collections.abc import Iterator, Sequence
from heapq import nsmallest

from evalship.evals.audit.labels import FORMAT, Drawn, Grade, Label
from evalship.evals.judges.judge import Judge
from evalship.evals.result import SuiteResult


def draw(judge: Judge, run: SuiteResult, labelled: Sequence[Label], wanted: int) -> list[Label]:
    """Outputs to label, so that passes and fails end up as even as the run allows.

    A judge's fails are often rare, and a plain sample would say next to nothing about them.
    The order is that of a hash, so it tells nothing and is the same after a pause.
    """
    sizes = Counter(_side(label) for label in _judged(judge, run))
    known = {label.key for label in labelled}
    pools = {}
    for side in sizes:
        unseen = (x for x in _judged(judge, run) if _side(x) == side and _is_new(x, known))
        pools[side] = nsmallest(wanted, unseen, key=lambda label: label.key)
    have = Counter(label.drawn.among for label in labelled if label.drawn)
    queue: list[Label] = []
    while len(queue) < wanted and any(pools.values()):
        side = min((side for side in pools if pools[side]), key=have.__getitem__)
        have[side] += 1
        queue.append(pools[side].pop(0))
        queue[-1].drawn = Drawn(side, sizes[side] / sizes.total())
    # By the key's other end, since in a small pool the first few keys are larger.
    return sorted(queue, key=lambda label: label.key[::-1])


def _side(label: Label) -> Grade:
    return "PASS" if label.verdict == "PASS" else "FAIL"


def _is_new(label: Label, known: set[str]) -> bool:
    before = len(known)
    known.add(label.key)
    return len(known) > before


def _judged(judge: Judge, run: SuiteResult) -> Iterator[Label]:
    for case in run.cases:
        for verdict in case.judges:
            if verdict.name == judge.name and verdict.outcome not in ("judge_error", "ungrounded"):
                label = Label(
                    format=FORMAT,
                    judge=judge.name,
                    id=case.id,
                    output=case.output or "",
                    input=case.input,
                    expect=case.expect,
                    context=case.context,
                    tool_calls=case.tool_calls,
                )
                label.record(verdict, judge.fingerprint)
                yield label
