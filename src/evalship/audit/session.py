"""Auditing a suite's judges: sample their verdicts, save a person's labels, and score them."""

from collections import Counter
from collections.abc import Iterator, Sequence
from heapq import nsmallest
from pathlib import Path

from msgspec.structs import replace

from evalship.audit.label_import import import_labels
from evalship.cases import Case
from evalship.checks.evidence import NoEvidence
from evalship.core import runtime
from evalship.core.errors import CannotMeasure, UsageError, unknown
from evalship.core.messages import is_chat, text_of
from evalship.core.transcript import Transcript
from evalship.evals import Options, Runner, SuiteResult, runs
from evalship.evals.judges.agreement import Agreement, ErrorRates
from evalship.evals.judges.judge import NOT_JUDGED, Judge, Judges
from evalship.evals.judges.labels import (
    FORMAT,
    Drawn,
    Grade,
    Label,
    labels_path,
    read_labels,
    save_labels,
)
from evalship.evals.missing_chunks import require_chunks
from evalship.evals.targets.recorded import transcript_target
from evalship.reports.numbers import count as counted
from evalship.suite import Suite

LABELS_PER_JUDGE = 50
_RECENT_RUNS = 3  # How far back to look for a run with fewer unanswered cases.


class Audit:
    """An audit of one judge of a suite, or of all of them. `names` lists which.

    Example:
        audit = Audit(suite)
        for label in audit.queue():
            question, evidence = audit.question(label)
            audit.save(label, "PASS")
        scores = await audit.score(audit.labels())
    """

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
        """The labels of these judges. In an audit of one judge, those of reviews count for it."""
        stored = read_labels(self.path)
        labels = {label.key: label for label in stored if label.judge in self.names}
        if len(self.names) == 1:
            for label in (replace(x, judge=self.names[0]) for x in stored if not x.judge):
                if label.key not in labels and self._can_ask(label):
                    self._drop_unread(label)
                    labels[label.key] = label
        return list(labels.values())

    def unused_reviews(self, labels: Sequence[Label]) -> str:
        """Why some labels from reviews are not among these, if that is so."""
        used = {label.id for label in labels}
        unused = sum(not x.judge and x.id not in used for x in read_labels(self.path))
        if not unused:
            return ""
        why = (
            "they lack what this judge reads, such as `expect`, a context or a whole run"
            if len(self.names) == 1
            else "say which judge they are for, with `--judge NAME`"
        )
        return f"Left out {counted(unused, 'label')} from reviews: {why}."

    def lacking(self, count: int) -> dict[str, int]:
        """How many more labels each judge needs, if any."""
        have = Counter(label.judge for label in self.labels())
        return {name: count - have[name] for name in self.names if have[name] < count}

    def queue(self, count: int = LABELS_PER_JUDGE) -> list[Label]:
        """What is left to label in the last usable run, up to `count` labels for each judge.

        These labels hold the judge's verdict, so show a person only `question(label)`.
        """
        run = self._last_run()
        return self._sample(run, count) if run else []

    def queue_or_run(self, count: int) -> list[Label]:
        """Like `queue`, but it runs the suite first if no stored run will do."""
        run = self._last_run() or runtime.run(Runner(self.suite, Options(progress=True)).run())
        queue = self._sample(run, count)
        if not queue and not self.labels():
            raise CannotMeasure(f"no case got a verdict. See why: evalship run {self.suite.path}")
        return queue

    def sampled_earlier(self, key: str) -> Label | None:
        """An output that was shown to a person before a newer run replaced its sample."""
        stored = filter(None, (runs.load(run.run_id) for run in self._usable_runs()))
        sampled = (label for run in stored for label in self._sample(run, LABELS_PER_JUDGE))
        return next((label for label in sampled if label.key == key), None)

    def question(self, label: Label) -> tuple[str, dict[str, str]]:
        """The question and the evidence, by heading, exactly as the judge is shown them."""
        judge = self._judges[label.judge]
        if judge.grades_run and not label.conversation:
            raise UsageError(
                f'judge "{judge.name}" grades a run, and this has only an output. Label runs with '
                "`evalship audit` alone, or in a suite with `target: {transcript: COLUMN}`."
            )
        return judge.ask(self._transcript(label), label.conversation)

    def save(self, label: Label, grade: Grade | None) -> None:
        """Write a person's grade to the labels file. None removes the label."""
        label.label = grade
        save_labels(self.path, [label])

    async def import_file(self, file: Path) -> tuple[list[Label], int]:
        """Judge and save labels made elsewhere, replacing any earlier ones from that file.

        Returns them, and the number of rows that have no label yet.
        """
        labels, unlabelled = [], set()
        for label, row in import_labels(file, self.suite, self.names):
            if label.label is None:
                unlabelled.add(row.where)
                continue
            try:
                await self._add_run(label, row)
                self._drop_unread(label)
                self.question(label)
            except (UsageError, NoEvidence) as error:
                message = error.message if isinstance(error, UsageError) else f"{error}."
                raise UsageError(message, row.where) from None
            labels.append(label)
        if not labels and unlabelled:
            raise UsageError("no row has a label yet. Write PASS or FAIL in some.", str(file))
        if not labels:
            raise UsageError(f'no row\'s "judge" is {" or ".join(self.names)}.', str(file))
        await self._judge(labels)
        save_labels(self.path, labels, instead_of={(label.judge, label.source) for label in labels})
        return labels, len(unlabelled)

    async def _add_run(self, label: Label, row: Case) -> None:
        """In a suite of recorded runs, a labelled row may hold a run in place of an output."""
        column = self.suite.settings.target and self.suite.settings.target.transcript
        if column and column in row.vars:
            run = await transcript_target(column).answer(row)
            run.input = row.input
            label.output, label.tool_calls = run.text, run.tool_calls
            label.conversation = self._judges[label.judge].conversation(run)

    async def score(self, labels: Sequence[Label]) -> list[Agreement]:
        """Each judge's agreement with these labels. A judge that changed is asked again."""
        if stale := self._stale(labels):
            await self._judge(stale)
            save_labels(self.path, stale)
        return self._agreements(labels)

    def stored_scores(self, labels: Sequence[Label]) -> tuple[list[Agreement], set[str]]:
        """Like `score`, but it calls no judge. Also returns the judges that need scoring."""
        changed = {label.judge for label in self._stale(labels)}
        return self._agreements([x for x in labels if x.judge not in changed]), changed

    def _usable_runs(self) -> list[SuiteResult]:
        """The finished runs of every case in which today's judges were asked, newest first."""
        wanted = {(name, self._judges[name].fingerprint) for name in self.names}
        return [
            run
            for run in runs.history(self.suite.name, self.suite.path)[0]
            if run.complete
            and not run.selection
            and run.judge_calls
            and run.unanswered < run.total
            and wanted <= {(entry.name, entry.fingerprint) for entry in run.trust}
        ]

    def _last_run(self) -> SuiteResult | None:
        """The run to sample. It is kept over a later one with errors, or of another model."""
        usable = self._usable_runs()
        usable = [run for run in usable if not run.chosen] or usable
        usable = [run for run in usable if run.unanswered < run.total / 2] or usable
        best = min(usable[:_RECENT_RUNS], key=lambda run: run.unanswered, default=None)
        return runs.load(best.run_id) if best else None

    def _sample(self, run: SuiteResult, count: int) -> list[Label]:
        labels, queue = self.labels(), []
        for name, wanted in self.lacking(count).items():
            queue += _draw(self._judges[name], run, [x for x in labels if x.judge == name], wanted)
        ids = {label.id for label in queue}
        cases = {case.id: case for case in self.suite.cases() if case.id in ids}
        recorded = self.suite.recorded
        queue = [label for label in queue if self._can_show(label, cases.get(label.id))]
        for label in queue:
            label.input = cases[label.id].input
            label.vars = {k: v for k, v in cases[label.id].vars.items() if k != recorded}
            self._drop_unread(label)
        return [x for x in queue if not self._judges[x.judge].lacks_context(self._transcript(x))]

    def _can_ask(self, label: Label) -> bool:
        try:
            return bool(self.question(label))
        except UsageError:
            return False

    def _can_show(self, label: Label, case: Case | None) -> bool:
        """A judge that was asked about each turn of a script has no one verdict to audit."""
        by_turn = case and any(turn.expect is not None for turn in case.turns)
        return case is not None and not (by_turn and self._judges[label.judge].needs_expect)

    def _stale(self, labels: Sequence[Label]) -> list[Label]:
        """The labels on which the judge, as it is now, has given no verdict."""
        return [x for x in labels if x.judged_by != self._judges[x.judge].fingerprint]

    def _agreements(self, labels: Sequence[Label]) -> list[Agreement]:
        by_judge = ([label for label in labels if label.judge == name] for name in self.names)
        return [ErrorRates(own).agreement() for own in by_judge if own]

    async def _judge(self, labels: list[Label]) -> None:
        """Record a verdict in each label. All are checked first, so a bad one costs no calls."""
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
                verdict, _ = await judge.grade(self._transcript(label), label.conversation)
                if verdict.outcome == "judge_error":
                    errors.append(f'judge "{judge.name}" gave no verdict: {verdict.reason}')
                else:
                    label.record(verdict, judge.fingerprint)

        await runtime.run_workers(self.suite.settings.concurrency, worker)
        if errors:
            raise CannotMeasure(f"{errors[0]}\nNo label is lost. Audit again when it can answer.")

    def _drop_unread(self, label: Label) -> None:
        """Remove what the judge does not read: labels are committed, and it may be private."""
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


def _draw(judge: Judge, run: SuiteResult, labelled: Sequence[Label], wanted: int) -> list[Label]:
    """A stratified sample: half the judge's passes and half its fails, as far as the run allows.

    A judge's fails are often rare, and a plain sample would say next to nothing about them.
    They are ordered by a hash, so the order gives no verdict away and is the same after a pause.
    """
    sizes = Counter(_stratum(label) for label in _judged(judge, run))
    seen = {label.key for label in labelled}

    def unseen(stratum: Grade) -> Iterator[Label]:
        for label in _judged(judge, run):
            if _stratum(label) == stratum and (key := label.key) not in seen:
                seen.add(key)
                yield label

    pools = {
        stratum: nsmallest(wanted, unseen(stratum), key=lambda label: label.key)
        for stratum in sizes
    }
    have = Counter(label.drawn.among for label in labelled if label.drawn)
    queue: list[Label] = []
    while len(queue) < wanted and any(pools.values()):
        stratum = min((stratum for stratum in pools if pools[stratum]), key=have.__getitem__)
        have[stratum] += 1
        queue.append(pools[stratum].pop(0))
        queue[-1].drawn = Drawn(stratum, sizes[stratum] / sizes.total())
    # Sort by the reversed key. The smallest keys of a small pool tend to be larger than those of
    # a big one, so sorting by the key itself would put the rare verdicts last.
    return sorted(queue, key=lambda label: label.key[::-1])


def _stratum(label: Label) -> Grade:
    return "PASS" if label.verdict == "PASS" else "FAIL"


def _judged(judge: Judge, run: SuiteResult) -> Iterator[Label]:
    """An ungraded label for each output of the run on which this judge gave a verdict."""
    for case in run.cases:
        for verdict in case.judges:
            if verdict.name == judge.name and verdict.outcome not in NOT_JUDGED:
                steps, calls = case.steps, case.tool_calls
                graded = Transcript.of_answer(
                    case.output or "", calls, steps=steps, input=case.input
                )
                label = Label(
                    format=FORMAT,
                    judge=judge.name,
                    id=case.id,
                    output=case.output or "",
                    input=case.input,
                    expect=case.expect,
                    context=case.context,
                    tool_calls=calls,
                    conversation=judge.conversation(graded),
                )
                label.record(verdict, judge.fingerprint)
                yield label
