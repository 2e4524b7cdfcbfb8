"""Which cases a page lists, in what order, and what it shows of each."""

from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from evalship.checks import ABSENT, cell_json, differences, preview
from evalship.checks.values import Difference
from evalship.core.jsontext import as_text, encode, parse_json
from evalship.core.messages import is_chat, text_of
from evalship.evals import CaseResult
from evalship.reports.example import (
    answer_of,
    expected_text,
    failed_on_answer,
    has_sources,
    runs_of,
    says_it,
    sources,
    title_of,
)
from evalship.reports.html.steps import MOST_ROWS, ROW_CHARS, Fold, folds
from evalship.reports.marks import MOST_CHARS, Pieces, clipped, marked
from evalship.reports.numbers import duration, money
from evalship.reports.report import GATE_KINDS, CaseEntry, Report
from evalship.reports.timeline import Timeline, case_timeline

MOST_CASES = 10_000  # Both limits are for one suite.
MOST_BYTES = 20_000_000
MOST_CAUSES = 100
_MOST_FIELDS = 20
_MOST_CHUNKS = 20
_TITLE_CHARS = 300
_NOTE_CHARS = 2000
_STEPS_IN_VIEW = 8

# The order of the list. Any other kind is the outcome of a failure, and ranks as "failed".
_KINDS = (*GATE_KINDS, "flaky", "failed", "fixed", "known", "passed")
_RANKS = {kind: rank for rank, kind in enumerate(_KINDS)}

Passage = tuple[str, str, Pieces]  # A heading, a class and the text.


class CaseRow(Struct):
    tone: str  # A class in page.css.
    kinds: list[str]
    label: str
    title: str
    tags: tuple[str, ...]
    causes: list[int]  # Their places among the report's causes, from 1.
    texts: list[Passage]
    fields: list[tuple[str, str | None, str | None]]  # A path, the expected value and the actual.
    more_fields: int
    verdicts: list[tuple[str, bool, str]]
    sources: str  # The heading of the chunks.
    chunks: list[tuple[str, Pieces]]
    runs: list[tuple[str, str, list[Fold]]]  # A name, a summary and the steps.
    names: str  # Its id and tags, which a search reads.
    about: str
    request_id: str | None


class Listing(Struct):
    rows: list[CaseRow]
    total: int  # All cases, kept or not.
    kinds: Counter[str]  # These two count only the rows that were kept.
    tags: Counter[str]


def listing(report: Report) -> Listing:
    """The cases for a page. They are read twice, so that only those kept are ever in memory."""
    entries = report.pairs or report.entries
    seen: Counter[str] = Counter()
    queue = []
    for at, entry in enumerate(entries()):
        seen[entry.kind] += 1
        weight = _weight(entry.case) + (_weight(entry.before) if entry.before else 0)
        # Kinds take turns within a rank, so that a common failure cannot crowd out a rare one.
        queue.append((_rank(entry), seen[entry.kind], at, weight))
    kept, room = set(), MOST_BYTES
    for *_, at, weight in sorted(queue)[:MOST_CASES]:
        if (room := room - weight) < 0:
            break
        kept.add(at)
    causes: dict[str, list[int]] = {}
    for place, cause in enumerate(report.causes().found[:MOST_CAUSES], 1):
        for id in cause.cases:
            causes.setdefault(id, []).append(place)
    ranked = [
        ((_rank(entry), -seen[entry.kind], entry.kind, at), _row(entry, causes))
        for at, entry in enumerate(islice(entries(), max(kept, default=-1) + 1))
        if at in kept
    ]
    rows = [row for _, row in sorted(ranked)]
    kinds = Counter(kind for row in rows for kind in row.kinds)
    if "failed" in kinds:
        kinds = Counter({"failed": 0} | kinds)  # Its filter comes first.
    return Listing(rows, len(queue), kinds, Counter(tag for row in rows for tag in row.tags))


def _rank(entry: CaseEntry) -> int:
    if entry.hides_failure:
        return _RANKS["fixed"]
    return _RANKS.get("known" if entry.tone == "muted" else entry.kind, _RANKS["failed"])


def _weight(case: CaseResult) -> int:
    """About how many bytes of the page a case takes."""
    weight = min(len(encode(replace(case, steps=[]))), 5 * MOST_CHARS)
    if len(case.steps) > 2:
        sizes = (min(len(encode(step)), 2 * ROW_CHARS) for step in case.steps[:MOST_ROWS])
        weight += sum(sizes)
    return weight


def _row(entry: CaseEntry, causes: dict[str, list[int]]) -> CaseRow:
    case, before, title = entry.case, entry.before, title_of(entry.case)
    run = case_timeline(case)
    fields = [] if before or case.passed else _fields(case)
    texts = [*_inputs(case, title, run), *_answers(entry, run)]
    chunks = sources(case, _MOST_CHUNKS) if case.context else []
    judges = [replace(one, name=f"judge {one.name}") for one in case.judges]
    verdicts = [(one.name, one.passed, one.reason) for one in [*case.checks, *judges]]
    if not case.passed and all(one.outcome != case.outcome for one in [*case.checks, *judges]):
        verdicts.insert(0, (case.outcome, False, case.reason))
    if before and not before.passed:  # Only in a comparison: a gate keeps no old verdicts.
        verdicts.append(("in A", False, before.reason))
    verdicts.sort(key=lambda verdict: (verdict[1], not verdict[2]))
    outcome = "passed" if case.passed else case.outcome
    tone = "known" if entry.tone == "muted" else entry.tone
    kinds: list[str] = [entry.kind] if entry.kind == outcome else [entry.kind, outcome]
    if not case.passed:
        kinds.append("failed")
    label = entry.note
    if run and case.failed_calls:
        kinds.append("tool_failed")
        label = " · ".join(filter(None, [label, "a tool failed"]))
    return CaseRow(
        tone="warn" if entry.hides_failure else tone,
        kinds=kinds,
        label=label,
        title=_short(title or case.id),
        tags=case.tags,
        causes=[] if case.passed else causes.get(case.id, []),
        texts=texts,
        fields=[
            (_short(it.path), _value(it.expected), _value(it.got)) for it in fields[:_MOST_FIELDS]
        ],
        more_fields=len(fields[_MOST_FIELDS:]),
        verdicts=[(name, passed, _short(why, _NOTE_CHARS)) for name, passed, why in verdicts],
        sources=_sources_title(len(chunks), len(case.context)) if has_sources(case) else "",
        chunks=[(_short(name), clipped(chunk.text, _NOTE_CHARS)) for name, chunk in chunks],
        runs=[
            (side.capitalize() or "Run", block.summary, folds(block, _STEPS_IN_VIEW))
            for side, block in runs_of(run, before, entry.sides)
        ],
        names=" · ".join(filter(None, [_short(case.id), ", ".join(case.tags)])),
        about=_about(case),
        request_id=case.request_id,
    )


def _about(case: CaseResult) -> str:
    parts = [case.where, case.model]
    if case.route not in (None, "default"):
        parts.append(f"route {case.route}")
    if case.cached and not case.calls:
        parts.append("cached")
    elif case.latency:
        parts.append(duration(case.latency))
    if case.cost_usd:
        parts.append(money(case.cost_usd))
    return " · ".join(filter(None, parts))


def _short(text: str, most: int = _TITLE_CHARS) -> str:
    return text if len(text) <= most else f"{text[:most]}…"


def _sources_title(shown: int, total: int) -> str:
    if not total:
        return "Nothing was retrieved."
    return f"Sources ({total:,})" if shown == total else f"Sources ({shown} of {total:,})"


def _inputs(case: CaseResult, title: str, run: Timeline | None) -> Iterator[Passage]:
    """What the case was given, where neither its title nor its run shows all of it."""
    if is_chat(case.input):
        turns = [one for one in case.input if not run or one["role"] in ("system", "developer")]
        if text := "\n".join(f"{one['role']}: {text_of(one.get('content'))}" for one in turns):
            yield "Input", "", clipped(text)
    elif len(title) > _TITLE_CHARS or "\n" in title:
        yield "Input", "input", clipped(title)
    if case.vars:
        rows = (f"{name}: {_short(as_text(one), _NOTE_CHARS)}" for name, one in case.vars.items())
        yield "Variables", "", clipped("\n".join(rows))


def _answers(entry: CaseEntry, run: Timeline | None) -> list[Passage]:
    case, before = entry.case, entry.before
    expect, got = expected_text(case), answer_of(case)
    if before:
        a, b = marked(answer_of(before) or "", got or "")
        sides = [(entry.sides[0].capitalize(), "a", a), (entry.sides[1].capitalize(), "b", b)]
        return [("Expected", "expected", clipped(expect)), *sides] if expect else sides
    if got is None or (run and says_it(run, case)):
        return [("Expected", "", clipped(expect))] if expect else []
    if not expect:
        return [("Got", "", clipped(got))]
    left, right = marked(expect, got) if _compares_words(case) else (clipped(expect), clipped(got))
    return [("Expected", "expected", left), ("Got", "got", right)]


def _compares_words(case: CaseResult) -> bool:
    """Whether a check failed on the answer as a whole, and not on its fields or on the run."""
    if case.passed or not case.checks:  # A gate's rerun may have kept only its outcome.
        return case.outcome == "wrong_answer"
    is_whole = any(v.outcome == "wrong_answer" and not v.fields for v in failed_on_answer(case))
    return is_whole and not expected_text(case).lstrip().startswith("{")


def _fields(case: CaseResult) -> list[Difference]:
    """The fields of an answer in JSON that a check found wrong."""
    wrong = tuple(path for one in case.checks if not one.step for path in one.fields)
    with suppress(ValueError, RecursionError):
        if wrong and isinstance(expect := cell_json(case.expect), dict | list):
            inside = tuple(path + mark for path in wrong for mark in ".[")
            found = differences(expect, parse_json(case.output or ""))
            return [one for one in found if one.path in wrong or one.path.startswith(inside)]
    return []


def _value(value: Any) -> str | None:
    return None if value is ABSENT else preview(value, _TITLE_CHARS)
