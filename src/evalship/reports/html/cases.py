"""Which cases a page lists, in what order, and what it shows of each."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import islice
from typing import Any, Literal

from msgspec import Struct
from msgspec.structs import replace

from evalship.checks import ABSENT, cell_json, differences, normalise, shown
from evalship.core.jsontext import as_text, encode, parse_json
from evalship.core.messages import is_chat
from evalship.evals import CaseResult, GateResult, SuiteResult
from evalship.evals.compare import Comparison
from evalship.evals.judges.judge import as_dialogue
from evalship.reports import summary
from evalship.reports.html.marks import MOST_CHARS, Pieces, clipped, marked
from evalship.reports.numbers import duration, money
from evalship.reports.terminal.compare import counts_label
from evalship.reports.text import input_text
from evalship.reports.verdicts import as_case, failure_label

MOST_CASES = 10_000  # For one suite, as is MOST_BYTES.
MOST_BYTES = 20_000_000
_MOST_FIELDS = 20
_MOST_CHUNKS = 20
_TITLE = 300
_NOTE = 2000

Tone = Literal["bad", "warn", "known", "good"]

# In the order of the list. Any other kind is the outcome of a failure, which ranks as "failed".
_KINDS = ("critical", "broke", "rejudged", "failing", "flaky", "failed", "fixed", "known", "passed")
_RANKS = {kind: rank for rank, kind in enumerate(_KINDS)}


class _Item(Struct):
    case: CaseResult
    kind: str  # What the filter calls it.
    tone: Tone
    label: str = ""
    before: CaseResult | None = None  # On side A of a comparison.

    @property
    def rank(self) -> int:
        return _RANKS.get("known" if self.tone == "known" else self.kind, _RANKS["failed"])

    @property
    def kinds(self) -> list[str]:
        also = self.case.outcome if not self.case.passed else "passed"
        return [self.kind] if self.kind == also else [self.kind, also]


class Row(Struct):
    tone: Tone
    kinds: list[str]
    label: str
    title: str
    tags: tuple[str, ...]
    texts: list[tuple[str, str, Pieces]]  # A heading, a class and the text.
    fields: list[tuple[str, str | None, str | None]]  # A path, what was expected and what came.
    verdicts: list[tuple[str, bool, str]]
    chunks: list[tuple[str, Pieces]]
    about: str
    request_id: str | None


class Listing(Struct):
    rows: list[Row]
    total: int
    kinds: Counter[str]  # Of the rows, as are the tags.
    tags: Counter[str]


def of_run(run: SuiteResult) -> Listing:
    verdict = run.gate
    return _listing(lambda: _gated(run, verdict) if verdict else _ran(run))


def of_comparison(comparison: Comparison) -> Listing:
    def items() -> Iterator[_Item]:
        seen = set()
        for change in comparison.broke:
            seen.add(change.after.id)
            yield _Item(change.after, "broke", "bad", counts_label(change), change.before)
        for change in comparison.fixed:
            seen.add(change.after.id)
            yield _Item(change.after, "fixed", "good", counts_label(change), change.before)
        for case in comparison.b.cases:
            if case.id not in seen:
                seen.add(case.id)
                yield replace(_plain(case, "known"), before=earlier.get(case.id))

    earlier = {case.id: case for case in comparison.a.cases}
    return _listing(items)


def _plain(case: CaseResult, failure: Tone) -> _Item:
    if case.passed:
        return _Item(case, "passed", "good")
    return _Item(case, case.outcome, failure if case.answered else "warn")


def _ran(run: SuiteResult) -> Iterator[_Item]:
    for case in run.cases:
        item = _plain(case, "bad")
        if case.critical and not case.passed:
            item.kind = "critical"
        if run.repeats > 1:
            item.label = f"run {case.repeat + 1} of {run.repeats}"
        yield item


def _gated(run: SuiteResult, verdict: GateResult) -> Iterator[_Item]:
    held, fixed = {failure.id: failure for failure in verdict.failures}, set(verdict.fixed)
    apart = dict.fromkeys(verdict.added, "added") | dict.fromkeys(verdict.edited, "edited")
    for case in run.cases:
        if failure := held.get(case.id):
            if case.passed or case.reason != failure.reason:  # It is a rerun that failed.
                case = replace(as_case(failure), tags=case.tags, where=case.where)
            tone: Tone = "bad" if failure.kind in ("critical", "broke") else "warn"
            yield _Item(case, failure.kind, tone, failure_label(failure))
        elif case.id in fixed:
            yield _Item(case, "fixed", "good")
        else:
            item = _plain(case, "known")
            item.label = apart.get(case.id, "no regression" if item.tone == "known" else "")
            yield item


def _listing(items: Callable[[], Iterator[_Item]]) -> Listing:
    """Two passes, so that only what the page keeps is ever in memory."""
    seen: Counter[str] = Counter()
    queue = []
    for at, item in enumerate(items()):
        seen[item.kind] += 1
        weight = min(len(encode((item.case, item.before))), 5 * MOST_CHARS)
        # Kinds take turns within a rank, so that a common failure cannot crowd out a rare one.
        queue.append((item.rank, seen[item.kind], at, weight))
    kept, room = set(), MOST_BYTES
    for *_, at, weight in sorted(queue)[:MOST_CASES]:
        if (room := room - weight) < 0:
            break
        kept.add(at)
    ranked = [
        ((item.rank, -seen[item.kind], item.kind, at), _row(item))
        for at, item in enumerate(islice(items(), max(kept, default=-1) + 1))
        if at in kept
    ]
    rows = [row for _, row in sorted(ranked)]
    kinds = Counter(kind for row in rows for kind in row.kinds)
    return Listing(rows, len(queue), kinds, Counter(tag for row in rows for tag in row.tags))


def _row(item: _Item) -> Row:
    case, title = item.case, input_text(item.case.input)
    texts = []
    if is_chat(case.input):
        texts.append(("Input", "", clipped(as_dialogue(case.input))))
    elif len(title) > _TITLE or "\n" in title:
        texts.append(("Input", "", clipped(title)))
    wrong = "wrong_answer" in (case.outcome, *(one.outcome for one in case.checks))
    fields = _fields(case) if wrong and not item.before else []
    texts += _answers(case, item.before, mark=wrong and not fields)
    judges = [replace(one, name=f"judge {one.name}") for one in case.judges]
    verdicts = [(one.name, one.passed, one.reason) for one in [*case.checks, *judges]]
    if not case.passed and all(one.outcome != case.outcome for one in [*case.checks, *judges]):
        verdicts.insert(0, (case.outcome, False, case.reason))
    if item.before and not item.before.passed:
        verdicts.append(("in A", False, item.before.reason))
    verdicts.sort(key=lambda verdict: (verdict[1], not verdict[2]))
    return Row(
        tone=item.tone,
        kinds=item.kinds,
        label=item.label,
        title=_short(title or case.id),
        tags=case.tags,
        texts=texts,
        fields=fields,
        verdicts=[(name, passed, _short(why, _NOTE)) for name, passed, why in verdicts],
        chunks=[
            (chunk.id or str(number), clipped(chunk.text, _NOTE))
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


def _short(text: str, most: int = _TITLE) -> str:
    return text if len(text) <= most else f"{text[:most]}…"


def _answers(
    case: CaseResult, before: CaseResult | None, *, mark: bool
) -> list[tuple[str, str, Pieces]]:
    expect, got = as_text(case.expect), summary.got(case)
    if before:
        a, b = marked(summary.got(before), got)
        sides = [("A", "a", a), ("B", "b", b)]
        return [("Expected", "expected", clipped(expect)), *sides] if expect else sides
    if case.output is None:
        return [("Expected", "", clipped(expect))] if expect else []
    if not expect:
        return [("Got", "", clipped(got))]
    wanted, came = marked(expect, got) if mark else (clipped(expect), clipped(got))
    return [("Expected", "expected", wanted), ("Got", "got", came)]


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
    return None if value is ABSENT else shown(value, _TITLE)
