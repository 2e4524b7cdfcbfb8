"""The Report that every format reads, and the blocks that it is made of.

All of its text is plain, and may quote users and models, so each format must escape it.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Literal

from msgspec import Struct

from evalship.core.jsontext import Json
from evalship.evals import CaseResult, Slice, SuiteResult
from evalship.reports.causes import Causes
from evalship.reports.example import Example as Example
from evalship.reports.text import Tone as Tone
from evalship.reports.text import line

Status = Literal["passed", "failed", "error", "excused"]

NO_LABEL = "(no label)"  # In `confusions`, for an output that is none of the labels.
HIDDEN_FAILURE = "passed, but a tool failed"
# The kinds of a gate's failures that a person should look at, the gravest first.
GATE_KINDS = ("critical", "broke", "given-up", "drifted", "rejudged", "failing")
_CI_WIDTH = 400


class Sentence(Struct):
    text: str
    tone: Tone = "plain"
    command: str = ""  # What to type. It follows the text, after a colon.
    is_minor: bool = False  # Whether a CI system's summary leaves it out.

    def __str__(self) -> str:
        return f"{self.text}: {self.command}" if self.command else self.text


class Headline(Struct):
    """The verdict on one line, and the same as a title and a detail for a page."""

    text: str
    tone: Tone
    title: str
    detail: str = ""


class TextTable(Struct):
    rows: Sequence[Sequence[str | Sentence]]
    align: str  # "<" or ">" for each column.
    header: Sequence[str] = ()


class Diff(Struct):
    """Two versions of a text, such as a prompt."""

    title: str
    old: str
    new: str

    def rows(self) -> list[Sentence]:
        """The lines that differ, after "-" or "+", with one line around them."""
        from evalship.reports.marks import changed_lines

        tones: dict[str, Tone] = {"-": "bad", "+": "good"}
        rows = changed_lines(self.old, self.new)
        return [Sentence(row, tones.get(row[0], "muted")) for row in rows]


class Section(Struct):
    title: str
    blocks: Sequence[Sentence | TextTable | Example | Diff]
    more: str = ""  # What was left out, as in "… and 3 more".


class OutcomeShare(Struct):
    """One way of failing, its share of the failures, and what to do about it."""

    outcome: str
    share: float
    advice: str
    text: str


class CaseEntry(Struct):
    """A case in the list of all cases."""

    case: CaseResult
    status: Status  # A case that fails is "excused" if it does not count against the verdict.
    label: str  # Why it has that status.
    kind: str  # What it is filed under: a gate's kind of failure, "fixed", "passed" or an outcome.
    tone: Tone  # "muted" is for a failure that is no news.
    note: str = ""  # What to show beside its kind.
    before: CaseResult | None = None  # The same case on side A, or in the old version.
    seconds: float | None = None  # The first run's latency, if `case` is a rerun.
    sides: tuple[str, str] = ("A", "B")  # What to call `before` and `case`.

    @property
    def hides_failure(self) -> bool:
        """Whether the case passed although one of its tools failed."""
        return self.case.passed and len(self.case.steps) > 1 and bool(self.case.failed_calls)

    @property
    def text(self) -> str:
        label = HIDDEN_FAILURE if self.status == "passed" and self.hides_failure else self.label
        example = Example(self.case, line(label, 80), self.before, self.sides)
        return "\n".join(example.lines(_CI_WIDTH))


class Report(Struct, kw_only=True):
    """What a command found for one suite.

    The fields that are functions read cases from disk when they are called, so a Report is small
    and quick to make however many cases it has. A format needs no more than this:

        print(report.headline.text, *report.summary(), sep="\\n")
        for entry in report.failures():
            print(entry.text)
    """

    kind: Literal["run", "gate", "baseline", "comparison"]
    run: SuiteResult  # For a comparison, side B.
    before: SuiteResult | None = None  # Side A.
    exit_code: int
    status: Status
    subtitle: str = ""  # The model, and the options that picked the cases.
    headline: Headline
    verdict_first: bool = False  # The headline, `reasons` and `next_steps` come before the cases.

    reasons: list[Sentence] = []  # Why it did not pass.
    figures: list[Sentence] = []
    changes: list[Sentence] = []  # What is not as it was in the baseline.
    diffs: list[Diff] = []  # Of the prompt, against the old version.
    history: Section | None = None  # What the baseline gave up since `--base`.
    notes: list[Sentence] = []  # How to read the verdict.
    warnings: list[Sentence] = []  # What to know before believing the score.
    cost: list[Sentence] = []
    next_steps: list[Sentence] = []

    table: TextTable | None = None  # A row for A and a row for B.
    causes: Callable[[], Causes] = Causes  # Of a run's failures, or of what broke in a gate.
    shares: Sequence[OutcomeShare] = ()
    tags: Sequence[tuple[str, Slice]] = ()  # The worst first.
    pass_rates: Callable[[bool], Section] | None = None  # With repeats. It is called as `sections`.
    confusions: Callable[[], Counter[tuple[str, str]]] = Counter  # By expected and given label.

    # The evidence for the verdict: about a screen of it, or all of it if called with True.
    sections: Callable[[bool], Iterable[Section]]
    entries: Callable[[], Iterable[CaseEntry]]  # Each run of each case, in the order of the file.
    pairs: Callable[[], Iterable[CaseEntry]] | None = None  # Each case once, with its result in A.
    data: Callable[[], Json]  # For programs: the figures, without the cases.

    def lead(self) -> list[str]:
        """Those of the `summary` that come before the cases."""
        verdict = list(map(str, self.reasons + self.next_steps)) if self.verdict_first else []
        rows = [f"  {text}" for text, _ in self.causes().rows()]
        return verdict + ([self.causes().title, *rows] if rows else [])

    def share_lines(self) -> list[Sentence]:
        """The outcomes of a run's failures, without what its causes and its cases have said."""
        own = [it for it in self.shares if it.advice and not self.causes().explains(it.outcome)]
        bare = [it.text.partition(":")[0] for it in self.shares if it not in own]
        texts = [", ".join(bare)] * (bool(bare) and len(self.shares) > 1) + [it.text for it in own]
        return list(map(Sentence, texts)) if self.kind == "run" else []

    def summary(self) -> list[str]:
        """The sentences that a CI system shows under the headline."""
        history = [Sentence(self.history.title), *self.history.blocks] if self.history else []
        verdict = self.share_lines() + self.reasons + self.figures + self.changes
        closing = self.notes + self.warnings + self.cost + self.next_steps
        blocks = [*verdict, *history, *closing]
        texts = [str(one) for one in blocks if isinstance(one, Sentence) and not one.is_minor]
        lead = self.lead()
        return lead + [text for text in texts if text not in lead]

    def failures(self) -> Iterator[CaseEntry]:
        """The cases that count against the verdict, with the answered ones first."""
        if self.status != "passed":
            for wanted in "failed", "error":
                yield from (entry for entry in self.entries() if entry.status == wanted)

    def to_review(self) -> Iterator[CaseEntry]:
        """The failures, those that the gate let through, changed answers, and failures of tools."""
        yield from self.failures()
        if self.kind == "gate" and (gate := self.run.gate) and (gate.failures or gate.given_up):
            excused = [e for e in self.entries() if e.status == "excused" and e.kind in GATE_KINDS]
            yield from sorted(excused, key=lambda entry: GATE_KINDS.index(entry.kind))
        if self.kind == "comparison":
            yield from (entry for entry in self.entries() if entry.kind == "changed")
        yield from self.hidden_failures()

    def hidden_failures(self) -> Iterator[CaseEntry]:
        if self.run.failed_tools and self.kind != "baseline":
            yield from (entry for entry in self.entries() if entry.hides_failure)


def status_of(exit_code: int) -> Status:
    return "passed" if exit_code == 0 else "failed" if exit_code == 1 else "error"
