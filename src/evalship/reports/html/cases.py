"""Which cases a page lists, in what order, and what it shows of each."""

from collections import Counter
from contextlib import suppress
from itertools import islice
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from evalship.checks import ABSENT, cell_json, differences, normalise, preview
from evalship.core.jsontext import as_text, encode, parse_json
from evalship.core.messages import is_chat
from evalship.evals import CaseResult
from evalship.evals.judges.judge import as_dialogue
from evalship.reports.marks import MOST_CHARS, Pieces, clipped, marked
from evalship.reports.numbers import duration, money
from evalship.reports.report import CaseEntry, Report, answer_text
from evalship.reports.text import input_text

MOST_CASES = 10_000  # Both limits are for one suite.
MOST_BYTES = 20_000_000
_MOST_FIELDS = 20
_MOST_CHUNKS = 20
_TITLE_CHARS = 300
_NOTE_CHARS = 2000

# The order of the list. Any other kind is the outcome of a failure, and ranks as "failed".
_KINDS = ("critical", "broke", "rejudged", "failing", "flaky", "failed", "fixed", "known", "passed")
_RANKS = {kind: rank for rank, kind in enumerate(_KINDS)}


class CaseRow(Struct):
    tone: str  # A class in page.css.
    kinds: list[str]
    label: str
    title: str
    tags: tuple[str, ...]
    texts: list[tuple[str, str, Pieces]]  # A heading, a class and the text.
    fields: list[tuple[str, str | None, str | None]]  # A path, the expected value and the actual.
    verdicts: list[tuple[str, bool, str]]
    chunks: list[tuple[str, Pieces]]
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
        weight = min(len(encode((entry.case, entry.before))), 5 * MOST_CHARS)
        # Kinds take turns within a rank, so that a common failure cannot crowd out a rare one.
        queue.append((_rank(entry), seen[entry.kind], at, weight))
    kept, room = set(), MOST_BYTES
    for *_, at, weight in sorted(queue)[:MOST_CASES]:
        if (room := room - weight) < 0:
            break
        kept.add(at)
    ranked = [
        ((_rank(entry), -seen[entry.kind], entry.kind, at), _row(entry))
        for at, entry in enumerate(islice(entries(), max(kept, default=-1) + 1))
        if at in kept
    ]
    rows = [row for _, row in sorted(ranked)]
    kinds = Counter(kind for row in rows for kind in row.kinds)
    return Listing(rows, len(queue), kinds, Counter(tag for row in rows for tag in row.tags))


def _rank(entry: CaseEntry) -> int:
    return _RANKS.get("known" if entry.tone == "muted" else entry.kind, _RANKS["failed"])


def _row(entry: CaseEntry) -> CaseRow:
    case, title = entry.case, input_text(entry.case.input)
    texts = []
    if is_chat(case.input):
        texts.append(("Input", "", clipped(as_dialogue(case.input))))
    elif len(title) > _TITLE_CHARS or "\n" in title:
        texts.append(("Input", "", clipped(title)))
    wrong = "wrong_answer" in (case.outcome, *(one.outcome for one in case.checks))
    fields = _fields(case) if wrong and not entry.before else []
    texts += _answers(entry, mark=wrong and not fields)
    judges = [replace(one, name=f"judge {one.name}") for one in case.judges]
    verdicts = [(one.name, one.passed, one.reason) for one in [*case.checks, *judges]]
    if not case.passed and all(one.outcome != case.outcome for one in [*case.checks, *judges]):
        verdicts.insert(0, (case.outcome, False, case.reason))
    if entry.before and not entry.before.passed:
        verdicts.append(
            ("in A" if entry.sides[0] == "A" else entry.sides[0], False, entry.before.reason)
        )
    verdicts.sort(key=lambda verdict: (verdict[1], not verdict[2]))
    outcome = "passed" if case.passed else case.outcome
    return CaseRow(
        tone="known" if entry.tone == "muted" else entry.tone,
        kinds=[entry.kind] if entry.kind == outcome else [entry.kind, outcome],
        label=entry.note,
        title=_short(title or case.id),
        tags=case.tags,
        texts=texts,
        fields=fields,
        verdicts=[(name, passed, _short(why, _NOTE_CHARS)) for name, passed, why in verdicts],
        chunks=[
            (chunk.id or str(number), clipped(chunk.text, _NOTE_CHARS))
            for number, chunk in enumerate(case.context[:_MOST_CHUNKS], 1)
        ],
        about=_about(case),
        request_id=case.request_id,
    )


def _about(case: CaseResult) -> str:
    parts = [_short(case.id), case.where, ", ".join(case.tags), case.model]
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


def _answers(entry: CaseEntry, *, mark: bool) -> list[tuple[str, str, Pieces]]:
    case, before = entry.case, entry.before
    expect, got = as_text(case.expect), answer_text(case)
    if before:
        a, b = marked(answer_text(before), got)
        sides = [(entry.sides[0].capitalize(), "a", a), (entry.sides[1].capitalize(), "b", b)]
        return [("Expected", "expected", clipped(expect)), *sides] if expect else sides
    if case.output is None:
        return [("Expected", "", clipped(expect))] if expect else []
    if not expect:
        return [("Got", "", clipped(got))]
    expected, actual = marked(expect, got) if mark else (clipped(expect), clipped(got))
    return [("Expected", "expected", expected), ("Got", "got", actual)]


def _fields(case: CaseResult) -> list[tuple[str, str | None, str | None]]:
    """Where an answer in JSON differs from the one expected."""
    with suppress(ValueError, RecursionError):
        expect = cell_json(case.expect)
        if isinstance(expect, dict | list):
            got = parse_json(case.output or "")
            found = islice(differences(expect, got, prepare=normalise), _MOST_FIELDS)
            return [
                (_short(one.path), _value(one.expected), _value(one.got))
                for one in found
                if one.path
            ]
    return []


def _value(value: Any) -> str | None:
    return None if value is ABSENT else preview(value, _TITLE_CHARS)
