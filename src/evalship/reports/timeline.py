"""The block that shows a run: its turns, its calls, and the step at which it went wrong.

An eval's case and a production trace are both drawn from it. A long run is cut down to the steps
that matter most, and only those are ever turned into text.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from heapq import merge
from itertools import chain, islice
from operator import itemgetter
from typing import Any, Literal

from msgspec import Struct

from evalship.core.dialogue import Line, lines
from evalship.core.jsontext import as_text
from evalship.core.linking import retried, with_open_calls
from evalship.core.messages import function_of
from evalship.core.reply import Verdict, total_cost
from evalship.core.request import Chunk
from evalship.core.steps import TURN, Step
from evalship.evals import CaseResult
from evalship.reports.numbers import count, duration, money
from evalship.reports.text import Paint, columns, line

# A step is "wrong" if a check blames it or the run first failed there, and "failed" if it only
# raised or reported an error.
Mark = Literal["", "failed", "wrong"]

_MOST_DEPTH = 4
_MOST_FLAGGED = 4  # Marked rows that are kept however far they are from the first.
_MOST_IDS = 10
_LONE: list[list[str]] = [[], ["model"], ["app"], ["app", "model"]]
_SIGNS = {"": " ", "failed": "!", "wrong": "✗"}


class TimelineRow(Struct):
    """Something said or done. A row with the role "missing" is a call that was never made."""

    role: str  # "user", "assistant", "missing", or a kind of step.
    step: Step
    said: str = ""  # Only for speech.
    mark: Mark = ""
    fields: tuple[str, ...] = ()  # The arguments that a check found wrong.
    depth: int = 0  # How many tools and parts of the app it is inside of.
    is_earlier: bool = False  # The run was handed it, as history.
    is_first_wrong: bool = False

    @property
    def is_minor(self) -> bool:
        """Whether it has only a name, a time and a cost to show, so that a long run drops it."""
        return self.role in ("model", "app") and not (self.said or self.mark)

    @property
    def text(self) -> str:
        """What was said, or what was called."""
        if self.role in ("user", "assistant") or self.said:
            return self.said
        if self.role == "model":
            return self.step.name or "(unnamed)"
        return _call_text(self.step.name, self.step.input)

    @property
    def result(self) -> str:
        step = self.step
        if self.role in ("user", "missing"):
            return ""
        if step.has_failed:
            label = "error" if step.outcome == "crashed" else step.outcome
            return f"{label}: {step.reason or as_text(step.output) or 'no reason was given'}"
        if self.role == "retrieval":
            return _chunk_names(step.output)
        if self.role == "tool" and step.outcome == "cancelled":
            return "(no result)"
        return as_text(step.output) if self.role in ("tool", "app") else ""

    @property
    def note(self) -> str:
        """Its time and cost, where they are known."""
        step = self.step
        if self.is_earlier:
            return "earlier"
        if self.role == "user":
            return ""
        spent = [step.latency and duration(step.latency), step.cost_usd and money(step.cost_usd)]
        return " · ".join(part for part in spent if part)


class Timeline(Struct):
    """A run as rows.

    Example:
        if block := timeline(trace.steps):
            print(block.summary, *block.lines(most=12), sep="\\n")
    """

    rows: list[TimelineRow]
    summary: str  # As in "2 turns · 3 model calls · 2 tool calls, 1 failed · 1.2 s · $0.003".

    def kept(self, most: int) -> list[int]:
        """The places of the `most` rows that say the most about where the run went wrong."""
        rows = self.rows
        if len(rows) <= most:
            return list(range(len(rows)))
        major = [at for at, row in enumerate(rows) if not row.is_minor] or range(len(rows))
        wrong = [at for at in major if rows[at].mark == "wrong"]
        failed = [at for at in major if rows[at].mark == "failed"]
        focus = (wrong or failed or major[-1:])[0]
        request = [at for at in major if rows[at].role == "user"][:1]
        answer = [at for at in major if rows[at].role == "assistant"][-1:]
        around = sorted(major, key=lambda at: abs(at - focus))
        flagged = wrong[:_MOST_FLAGGED] + failed[:_MOST_FLAGGED]
        ranked = chain(flagged, request, answer, around[:4], failed[: most // 3], wrong, around)
        return sorted(islice(dict.fromkeys(ranked), most))

    def shown(self, most: int) -> Iterator[tuple[int, TimelineRow | str]]:
        """The rows that are kept, each with its place, and a count in place of the others."""
        start = 0
        for at in [*self.kept(most), len(self.rows)]:
            if not all(row.is_minor for row in self.rows[start:at]):
                yield start, left_out(self.rows[start:at])
            yield from ((at, row) for row in self.rows[at : at + 1])
            start = at + 1

    def lines(
        self, most: int, width: int | None = None, paint: Paint = lambda text, tone: text
    ) -> list[str]:
        """Harmless lines, with each value cut to `width`, or else to fit the terminal."""
        found = []
        for _, row in self.shown(most):
            if isinstance(row, str):
                found.append(paint(f"  … {row}", "muted"))
            else:
                found += _row_lines(row, width or columns() - 19, paint)
        return found


def timeline(steps: Sequence[Step]) -> Timeline | None:
    """The block for a trace's linked steps. A lone request for text has none."""
    rows = _rows(steps, ())
    if len(steps) < 2 and not _is_agentic(rows):
        return None
    timed = [step for step in steps if step.started]
    seconds = max(step.ended for step in timed) - timed[0].started if timed else 0.0
    _mark_first_wrong(rows)
    return Timeline(rows, _summary(rows, steps, seconds, total_cost(s.cost_usd for s in steps)))


def case_timeline(case: CaseResult) -> Timeline | None:
    """The block for a case, unless its input, answer and sources say it all."""
    is_lone = [step.kind for step in case.steps] in _LONE and not case.tool_calls
    if is_lone and not isinstance(case.input, list) and not any(one.missing for one in case.checks):
        return None  # This is most cases, so they skip the work below.
    verdicts = case.failed_verdicts
    rows = _rows(_with_exchange(case), verdicts)
    for call in chain.from_iterable(one.missing for one in verdicts):
        step = Step("", 0.0, "tool", call["name"], input=call.get("arguments"))
        rows.append(TimelineRow("missing", step, mark="wrong"))
    if not _is_agentic(rows):
        return None
    if not case.passed:
        _mark_first_wrong(rows)
    summary = _summary(rows, case.steps, case.latency, case.cost_usd)
    if case.user_calls:
        summary += f" · simulated user: {count(case.user_calls, 'call')}"
        summary += f", {money(case.user_cost_usd)}" if case.user_cost_usd else ""
    return Timeline(rows, summary)


def call_text(call: Any) -> str:
    """A call from a message or from `expect`, where a name alone is a call too."""
    function = function_of(call) if isinstance(call, dict) else None
    if isinstance(function, dict) and "name" in function:
        return _call_text(as_text(function["name"]), function.get("arguments"))
    return as_text(call)


def _call_text(name: str, arguments: Any) -> str:
    return name if arguments is None else f"{name}({as_text(arguments or '')})"


def left_out(rows: Sequence[TimelineRow]) -> str:
    """As in "37 more steps, of which 2 failed"."""
    marks = Counter(row.mark for row in rows)
    which = [f"{marks[mark]:,} {mark}" for mark in ("wrong", "failed") if marks[mark]]
    return ", ".join([count(len(rows), "more step"), *which])


# From steps to rows


def _with_exchange(case: CaseResult) -> list[Step]:
    """A case's steps, with its conversation and its calls if the target gave no step for them."""
    steps = list(case.steps)
    if case.tool_calls and not any(step.kind == "tool" for step in with_open_calls(steps)):
        steps.append(Step("calls", 0.0, output={"tool_calls": case.tool_calls}, outcome="ok"))
    # An input that ends in a tool's result is all history, and is shown already.
    roles = {one.role for one in lines(steps) if one.role == "user" or not one.earlier}
    if "user" not in roles:
        steps.insert(0, Step("input", 0.0, input=case.input, outcome="ok"))
    if "assistant" not in roles and case.output:
        steps.append(Step("output", 0.0, output=case.output, outcome="ok"))
    return steps


def _rows(steps: Sequence[Step], verdicts: Sequence[Verdict]) -> list[TimelineRow]:
    """A row for each line of the dialogue, and among them one for each step that has no line."""
    blamed = {one.step: one.fields for one in verdicts if one.step}
    spoken, steps = lines(steps), with_open_calls(steps)
    places = {step.id: at for at, step in enumerate(steps)}
    turns = {one.step.id for one in spoken if one.step.kind == "app"}
    outer = turns | _wrappers(steps)
    has_line = {one.step.id for one in spoken if one.role != "user"}
    # A step that failed because its child did is not a second failure.
    excused = {step.parent for step in steps if step.has_failed}
    ends, depths = _ends(steps), _depths(steps, outer)

    silent = []
    for step in (step for step in steps if step.id not in has_line):
        has_own_fault = step.has_failed and step.id not in excused
        if step.id in outer and has_own_fault:  # It raised after all that is inside it.
            silent.append((ends[step.id] + 0.5, TimelineRow("app", step)))
        elif step.id not in outer and (step.name or has_own_fault or step.id in blamed):
            silent.append((places[step.id] + 0.25, TimelineRow(step.kind, step)))
    silent.sort(key=itemgetter(0))
    rows = [row for _, row in merge(_placed(spoken, places), silent, key=itemgetter(0))]

    last, turn = {}, None
    for row in rows:
        if row.role not in ("user", "assistant"):
            row.depth = depths.get(row.step.id, 0)
        if row.role != "user" and row.step.has_failed:
            row.mark = "" if row.step.kind == "app" and row.step.id in excused else "failed"
        last[row.step.id] = row
        turn = row.step.id if row.step.id in turns else turn
        if turn and row.role == "assistant":  # A turn is blamed for its answer.
            last[turn] = row
    for id in blamed.keys() & last.keys():
        last[id].mark, last[id].fields = "wrong", blamed[id]
    return rows


def _wrappers(steps: Sequence[Step]) -> set[str]:
    """The app steps that need no row: a whole run, a whole turn, and a framework's own spans.

    Each framework nests its spans differently, so without them one run looks the same in all.
    """
    by_id, children = {step.id: step for step in steps}, Counter(step.parent for step in steps)
    return {
        step.id
        for step in steps
        if step.kind == "app"
        if step.is_span
        or not (parent := by_id.get(step.parent or ""))
        or (parent.name == TURN and children[parent.id] == 1)
    }


def _ends(steps: Sequence[Step]) -> dict[str, int]:
    """For each step, the place of the last one inside it."""
    ends = {step.id: at for at, step in enumerate(steps)}
    for step in reversed(steps):
        if step.parent in ends:
            ends[step.parent] = max(ends[step.parent], ends[step.id])
    return ends


def _depths(steps: Sequence[Step], outer: set[str]) -> dict[str | None, int]:
    holders = {step.id for step in steps if step.kind != "model"} - outer
    depths: dict[str | None, int] = {}
    for step in steps:
        depths[step.id] = min(depths.get(step.parent, 0) + (step.parent in holders), _MOST_DEPTH)
    return depths


def _placed(spoken: list[Line], places: dict[str, int]) -> list[tuple[float, TimelineRow]]:
    """Each line with its step's place. History and a turn's answer go just before the next line."""
    placed, place = [], float(len(places))
    for one in reversed(spoken):
        if not (one.earlier or (one.role == "assistant" and one.step.kind == "app")):
            place = min(place, places.get(one.step.id, place))
        placed.append((place, TimelineRow(one.role, one.step, one.text, is_earlier=one.earlier)))
    return placed[::-1]


def _mark_first_wrong(rows: list[TimelineRow]) -> None:
    marked = [row for row in rows if row.mark and not row.is_earlier]
    is_blamed = any(row.mark == "wrong" and row.role != "missing" for row in marked)
    mended = retried(row.step for row in rows) if is_blamed else ()
    if first := next((it for it in marked if it.mark == "wrong" or it.step.id not in mended), None):
        first.mark, first.is_first_wrong = "wrong", True


def _is_agentic(rows: list[TimelineRow]) -> bool:
    """Whether there is more to the run than a question, one model's answer and its sources."""
    roles = Counter(row.role for row in rows)
    models = {row.step.id for row in rows if row.step.kind == "model" and row.step.started}
    has_parts = any(row.step.parent and row.step.latency for row in rows if _is_part(row))
    has_turns = roles["user"] > 1 or roles["assistant"] > 1
    return bool(roles["tool"] or roles["missing"] or has_turns or len(models) > 1 or has_parts)


def _is_part(row: TimelineRow) -> bool:
    return row.role in ("app", "retrieval")


def _summary(
    rows: list[TimelineRow], steps: Sequence[Step], seconds: float, cost: float | None
) -> str:
    own = [row for row in rows if not row.is_earlier]
    turns = sum(row.role == "user" for row in own)
    models = sum(step.kind == "model" for step in steps)
    tools = [row.step for row in own if row.role == "tool"]
    failed = sum(step.has_failed for step in tools)
    parts = [
        turns > 1 and count(turns, "turn"),
        models and count(models, "model call"),
        tools and count(len(tools), "tool call") + (f", {failed:,} failed" if failed else ""),
        seconds >= 0.001 and duration(seconds),
        cost and money(cost),
    ]
    return " · ".join(part for part in parts if isinstance(part, str)) or count(len(rows), "step")


def _chunk_names(chunks: Any) -> str:
    """Each chunk's number and id. A stored chunk is a mapping, and a trace's may be just its id."""
    if not isinstance(chunks, list | tuple):
        return as_text(chunks)
    names = []
    for number, chunk in enumerate(chunks[:_MOST_IDS], 1):
        if isinstance(chunk, dict):
            chunk = chunk.get("id") or chunk.get("text")
        elif isinstance(chunk, Chunk):
            chunk = chunk.id or chunk.text
        names.append(f"[{number}] {line(chunk, 40)}".rstrip())
    rest = f", and {len(chunks) - _MOST_IDS:,} more" if chunks[_MOST_IDS:] else ""
    return (", ".join(names) or "(nothing)") + rest


# As text


def _row_lines(row: TimelineRow, width: int, paint: Paint) -> list[str]:
    """One line, or two if a result does not fit beside its call."""
    indent, note = "  " * row.depth, row.note
    if row.is_first_wrong:
        note = " · ".join(filter(None, ["first wrong step", note]))
    room = 2 * width if row.mark else max(30, width - len(indent) - len(note) - 2)
    text, result = line(row.text, room), row.result
    parts = [text or ("" if result else "(nothing)")]
    if result := result and f"→ {line(result, room if row.step.has_failed else width)}":
        fits = len(text) + len(result) < min(room, width)
        parts = [f"{text} {result}".lstrip()] if fits or not text else [text, result]
    head = f"{_SIGNS[row.mark]} {row.role:<9}"
    if row.mark:
        head, *parts = (paint(p, "bad" if row.mark == "wrong" else "warn") for p in [head, *parts])
    else:
        head = paint(head, "muted")
    parts[0] += f"  {paint(note, 'muted')}" if note else ""
    return [f"{' ' * 11 if at else head}  {indent}{part}" for at, part in enumerate(parts)]
