"""What a report shows of one case: what was expected, what came back, its sources and its run."""

import re
from collections.abc import Iterator

from msgspec import Struct

from evalship.checks import KINDS
from evalship.core.jsontext import as_text
from evalship.core.messages import is_chat, text_of
from evalship.core.reply import Verdict
from evalship.core.request import Chunk
from evalship.evals import CaseResult
from evalship.reports.numbers import count
from evalship.reports.text import Paint, columns, input_text, line
from evalship.reports.timeline import Timeline, call_text, case_timeline

_MOST_ROWS, _ALL_ROWS = 12, 200
_MOST_SOURCES, _ALL_SOURCES = 4, 20
_ROW_WIDTH = 200  # In CI's reports, where a case of many rows must leave room for others.
_BRACKETS = re.compile(r"[\[【]([^\[\]【】]{1,400})")


class Example(Struct):
    """A case as text: its input, then what was expected, what came back and why that is wrong."""

    case: CaseResult
    label: str = ""
    before: CaseResult | None = None  # The same case on side A, or in the old version.
    sides: tuple[str, str] = ("A", "B")  # What to call `before` and `case`.

    def lines(
        self, width: int | None, paint: Paint = lambda text, tone: text, *, everything: bool = False
    ) -> list[str]:
        """Each value is cut to `width`, or else to fit the terminal."""
        case, before = self.case, self.before
        critical = "critical" if case.critical and not before else ""
        label = " ".join(filter(None, [f"[{line(case.id, 40)}]", critical, self.label]))
        title = line(title_of(case), width or max(30, columns() - len(label) - 6))
        sign = paint("!", "warn") if case.passed else paint("✗", "bad")
        is_comparison = before and self.sides == ("A", "B")
        lines = [f"{'' if is_comparison else f'{sign} '}{title}  {paint(label, 'muted')}"]

        def add(name: str, value: object, room: int | None = width) -> None:
            lines.append(f"  {paint(f'{name:<8}', 'muted')}  {line(value, room)}")

        run = case_timeline(case)
        for name, value in self._values(run):
            add(name, value, width or (2 * columns() - 14 if name == "why" else None))
        narrow = width if everything else width and _ROW_WIDTH
        failed = before if before and case.passed else case
        for at, text in enumerate(_source_lines(failed, everything)):
            add("" if at else "sources", text, narrow)
        for side, block in runs_of(run, before, self.sides):
            add("run", f"{side}: {block.summary}" if side else block.summary)
            rows = block.lines(_ALL_ROWS if everything else _MOST_ROWS, narrow, paint)
            lines += [f"  {row}" for row in rows]
        return lines

    def _values(self, run: Timeline | None) -> Iterator[tuple[str, object]]:
        case, before = self.case, self.before
        answer = answer_of(case)
        if case.vars:
            yield "vars", ", ".join(f"{key}: {line(one, 60)}" for key, one in case.vars.items())
        if case.expect is not None and (before or (answer is not None and not case.passed)):
            yield "expected", expected_text(case)
        if before:
            yield from zip(self.sides, (answer_of(before), answer), strict=True)
        elif answer is not None and not (run and says_it(run, case)):
            yield "got", answer.strip() or "(nothing)"
        if not case.passed or (before and not before.passed):
            yield "why", case.reason or (before and before.reason)


def runs_of(
    run: Timeline | None, before: CaseResult | None, sides: tuple[str, str]
) -> list[tuple[str, Timeline]]:
    """The runs to draw. If there are two sides, each has its side's name."""
    named = zip(sides, (case_timeline(before), run), strict=True) if before else [("", run)]
    return [(side, block) for side, block in named if block]


def title_of(case: CaseResult) -> str:
    """A case's input as text. For a script of the user's turns, that is all of them."""
    turns = case.input
    if len(case.steps) > 1 and isinstance(turns, list) and all(type(x) is str for x in turns):
        return " / ".join(turns)
    if isinstance(turns, dict) and len(turns) == 1:  # A recorded run may be all that a case has.
        [only] = turns.values()
        if is_chat(only) and (first := next((it for it in only if it["role"] == "user"), None)):
            return text_of(first.get("content")) or input_text(turns)
    return input_text(turns)


def answer_of(case: CaseResult) -> str | None:
    """What came back. If an app's guard rejected the model's reply, it is that reply."""
    if case.output is not None:
        return case.output
    last = next((step for step in reversed(case.steps) if step.kind == "model"), None)
    if last and last.outcome != "ok" and isinstance(last.output, dict):
        return text_of(last.output.get("content"))
    return None


def says_it(run: Timeline, case: CaseResult) -> bool:
    """Whether the answer's row in the run is enough, since there is no text to compare it with."""
    answer = (answer_of(case) or "").strip()
    is_shown = not answer or any(row.said.strip() == answer for row in run.rows)
    return is_shown and (case.expect is None or not failed_on_answer(case))


def failed_on_answer(case: CaseResult) -> list[Verdict]:
    """The failed verdicts that are about the answer, and not about what the run did."""
    return [one for one in case.failed_verdicts if "text" in _needs(one)]


def _needs(verdict: Verdict) -> tuple[str, ...]:
    """What a check reads. One that was given a name of its own is told by what it blames."""
    if kind := KINDS.get(verdict.name):
        return kind.needs
    return ("tool_calls",) if verdict.step or verdict.missing else ("text",)


def expected_text(case: CaseResult) -> str:
    """`expect` as text. Calls are written as a run's are."""
    if isinstance(case.expect, list) and any("tool_calls" in _needs(one) for one in case.checks):
        return ", ".join(map(call_text, case.expect)) or "no call"
    return as_text(case.expect)


def has_sources(case: CaseResult) -> bool:
    """Whether it was given chunks or looked for some, even if it found none."""
    return bool(case.context) or "retrieval" in [step.kind for step in case.steps]


def sources(case: CaseResult, most: int) -> list[tuple[str, Chunk]]:
    """Chunks, each named as the prompt named it. If some must go, those that are cited stay."""
    numbered = list(enumerate(case.context, 1))
    if len(numbered) > most:
        inside = " ".join(_BRACKETS.findall(answer_of(case) or ""))
        cited = {*re.findall(r"\d+", inside), *re.split(r"[\s,;]+", inside)}
        numbered.sort(key=lambda item: not {str(item[0]), item[1].id} & cited)
        numbered = sorted(numbered[:most], key=lambda item: item[0])
    return [(f"[{n}] ({chunk.id})" if chunk.id else f"[{n}]", chunk) for n, chunk in numbered]


def _source_lines(case: CaseResult, everything: bool) -> list[str]:
    if case.passed or not case.answered or not has_sources(case):
        return []
    shown = sources(case, _ALL_SOURCES if everything else _MOST_SOURCES)
    lines = [f"{name} {chunk.text}" for name, chunk in shown]
    if hidden := len(case.context) - len(shown):
        lines.append(f"… and {count(hidden, 'more source')}")
    return lines or ["(none)"]
