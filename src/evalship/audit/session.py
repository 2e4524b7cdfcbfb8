"""An audit of a suite's judges, with no terminal in it: sample, save a label, score."""

from collections import Counter
from collections.abc import Container, Iterator, Sequence
from heapq import nsmallest
from pathlib import Path

from evalship.audit.imported import imported
from evalship.core.errors import CannotMeasure, UsageError, unknown
from evalship.core.files import locked
from evalship.core.messages import is_chat, text_of
from evalship.core.runtime import side_by_side
from evalship.core.transcript import Transcript
from evalship.evals import SuiteResult, runs
from evalship.evals.judges.agreement import Agreement, ErrorRates
from evalship.evals.judges.judge import Judge, Judges
from evalship.evals.judges.labels import (
    FORMAT,
    Drawn,
    Grade,
    Label,
    labels_path,
    read_labels,
    write_labels,
)
from evalship.evals.missing_chunks import require_chunks
from evalship.suite import Suite

ENOUGH = 50  # Labels for each judge.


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


class Audit:
    """`names` are the judges being audited: the one named, or else all."""

    def __init__(self, suite: Suite, judge: str | None = None) -> None:
        path = labels_path(suite)
        if path is None or not suite.settings.judges:
            raise UsageError("this suite has no judges, so nothing to audit.", suite.where())
        self.suite = suite
        self.path = path
        self._judges = Judges(suite).by_name
        if judge is not None and judge not in self._judges:
            raise UsageError(unknown("judge", judge, self._judges), suite.where("judges"))
        self.names = [judge] if judge else list(self._judges)

    def labels(self) -> list[Label]:
        return [label for label in read_labels(self.path) if label.judge in self.names]

    def lacking(self, count: int = ENOUGH) -> dict[str, int]:
        """How many more labels each judge needs, if any."""
        have = Counter(label.judge for label in self.labels())
        return {name: count - have[name] for name in self.names if have[name] < count}

    def last_run(self) -> SuiteResult | None:
        """The newest stored run, if it is of all the cases and by these very judges."""
        last = next(runs.of_suite(self.suite.name, self.suite.path), None)
        run = runs.load(last.summary.run_id) if last else None
        if not run or run.selection or run.outcomes.get("judge_error"):
            return None
        judged_by = {entry.name: entry.fingerprint for entry in run.trust}
        same = all(judged_by.get(name) == self._judges[name].fingerprint for name in self.names)
        return run if same else None

    def sample(self, run: SuiteResult, count: int = ENOUGH) -> list[Label]:
        """What is left to label. Show a person `question(label)`, and nothing else of it."""
        labels, queue = self.labels(), []
        for name, wanted in self.lacking(count).items():
            queue += draw(self._judges[name], run, [x for x in labels if x.judge == name], wanted)
        ids = {label.id for label in queue}
        cases = {case.id: case for case in self.suite.cases() if case.id in ids}
        recorded = self.suite.recorded
        queue = [label for label in queue if label.id in cases]
        for label in queue:
            label.input = cases[label.id].input
            label.vars = {k: v for k, v in cases[label.id].vars.items() if k != recorded}
            self._drop_unseen(label)
        return [x for x in queue if not self._judges[x.judge].lacks_context(self._transcript(x))]

    def question(self, label: Label) -> tuple[str, dict[str, str]]:
        """The question, and the evidence by its headings, just as the judge is shown them."""
        return self._judges[label.judge].ask(self._transcript(label))

    def save(self, label: Label, grade: Grade | None) -> None:
        """Keep a person's grade at once. None takes it back."""
        label.label = grade
        self._merge([label])

    async def adopt(self, file: Path) -> tuple[list[Label], int]:
        """Judge and keep labels made elsewhere, in place of earlier ones from that file.

        Returns them, and the number of rows that have no label yet.
        """
        labels, unlabelled = [], set()
        for label, where in imported(file, self.suite, self.names):
            if label.label is None:
                unlabelled.add(where)
                continue
            self._drop_unseen(label)
            try:
                self.question(label)
            except UsageError as error:
                raise error.at(where) from None
            labels.append(label)
        if not labels and unlabelled:
            raise UsageError("no row has a label yet. Write PASS or FAIL in some.", str(file))
        if not labels:
            raise UsageError(f'no row\'s "judge" is {" or ".join(self.names)}.', str(file))
        await self._judge(labels)
        self._merge(labels, instead_of={(label.judge, label.source) for label in labels})
        return labels, len(unlabelled)

    async def score(self, labels: Sequence[Label]) -> list[Agreement]:
        """Each judge's agreement with these labels. A judge that changed is asked again."""
        if stale := self.stale(labels):
            await self._judge(stale)
            self._merge(stale)
        return self.agreements(labels)

    def stale(self, labels: Sequence[Label]) -> list[Label]:
        """Those whose judge has changed since it gave its verdict."""
        return [x for x in labels if x.judged_by != self._judges[x.judge].fingerprint]

    def agreements(self, labels: Sequence[Label]) -> list[Agreement]:
        """From the verdicts that these labels hold, with no call to a judge."""
        by_judge = ([label for label in labels if label.judge == name] for name in self.names)
        return [ErrorRates(own).agreement() for own in by_judge if own]

    async def _judge(self, labels: list[Label]) -> None:
        for label in labels:
            try:
                require_chunks(label.context)
                self.question(label)
            except UsageError as error:
                raise UsageError(f'label "{label.id}": {error.message}', str(self.path)) from None
            self._judges[label.judge].pipeline.require_keys()
        waiting, errors = iter(labels), list[str]()

        async def worker() -> None:
            while not errors and (label := next(waiting, None)):
                judge = self._judges[label.judge]
                verdict, _ = await judge.grade(self._transcript(label))
                if verdict.outcome == "judge_error":
                    errors.append(f'judge "{judge.name}" gave no verdict: {verdict.reason}')
                else:
                    label.record(verdict, judge.fingerprint)

        await side_by_side(self.suite.settings.concurrency, worker)
        if errors:
            raise CannotMeasure(f"{errors[0]}\nNo label is lost. Audit again when it can answer.")

    def _drop_unseen(self, label: Label) -> None:
        """The labels are committed, and other columns may hold a customer's details."""
        reads = self._judges[label.judge].reads
        label.vars = {name: value for name, value in label.vars.items() if name in reads}
        if is_chat(label.input) and "input" not in reads:
            turns = ((turn["role"], text_of(turn.get("content"))) for turn in label.input)
            label.input = [{"role": role, "content": text} for role, text in turns]

    def _transcript(self, label: Label) -> Transcript:
        variables = self.suite.variables(label.input, label.vars)
        return Transcript.of_answer(
            label.output,
            label.tool_calls,
            input=label.input,
            vars=variables,
            context=label.context,
            expect=label.expect,
        )

    def _merge(self, labels: Sequence[Label], instead_of: Container[tuple[str, str]] = ()) -> None:
        # Read anew, since a terminal and a browser may both be labelling.
        with locked(self.path):
            kept = (x for x in read_labels(self.path) if (x.judge, x.source) not in instead_of)
            merged = {label.key: label for label in (*kept, *labels)}
            write_labels(self.path, (label for label in merged.values() if label.label))
