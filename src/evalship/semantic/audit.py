"""Measuring and reporting the semantic cache's hits and false hits on labelled pairs."""

import asyncio
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from msgspec import Struct
from msgspec.structs import asdict

from evalship.cases import Columns, snake_case, source_rows
from evalship.core.errors import UsageError
from evalship.core.intervals import wilson
from evalship.core.jsontext import Json, as_text
from evalship.core.runtime import run_workers
from evalship.core.settings import CacheSettings, SemanticSettings, TraceSettings
from evalship.pipeline import Plan, assemble
from evalship.reports.jsonfile import FORMAT
from evalship.reports.numbers import count, interval, percent
from evalship.reports.text import and_more, line, paint, table
from evalship.semantic.matching import Matcher, obstacle
from evalship.suite import load_suite, make_suite

_THRESHOLDS = (0.1, 0.3, 0.5, 0.7, 0.8, 0.9, 0.95, 0.99)
_LABELS = {
    **dict.fromkeys(("true", "yes", "1", "1.0", "same"), True),
    **dict.fromkeys(("false", "no", "0", "0.0", "different"), False),
}
_MAX_LISTED = 20


class Pair(Struct):
    a: str  # Stored first.
    b: str  # Then asked.
    same: bool
    where: str
    confidence: float = 0.0
    stopped_by: str | None = None  # Why the pair was discarded before verifying, if it was.


class HitRates(Struct):
    """The results at one threshold. A rate is None if there are no pairs of its kind."""

    threshold: float
    hits: int
    hit_rate: float | None
    hit_interval: tuple[float, float]
    false_hits: int
    false_hit_rate: float | None
    false_hit_interval: tuple[float, float]


class PairAudit(Struct):
    verifier: str | None  # None is the local one.
    same: int
    different: int
    rates: HitRates
    thresholds: list[HitRates]  # A named verifier says only yes or no, so it has none.
    wrongly_served: list[Pair]
    missed: list[Pair]


def read_pairs(path: str) -> list[Pair]:
    """Rows of `a`, `b` and `same`, from any kind of file that can hold cases."""
    pairs = []
    columns = Columns({"input": "", "expect": ""})
    columns.known |= {"a", "b", "same"}
    for layout, values, where in source_rows(path, Path(), columns, None):
        row = {
            snake_case(name): as_text(value)
            for name, value in zip(layout.names, values, strict=False)
        }
        for name in ("a", "b", "same"):
            if not row.get(name, "").strip():
                raise UsageError(
                    f'this row has no "{name}". Each needs two questions, "a" and "b", and '
                    '"same": true if one answer fits both, else false.',
                    where,
                )
        label = row["same"].strip().lower()
        if label not in _LABELS:
            raise UsageError(f'"same" is "{label[:40]}" here. Write true or false.', where)
        pairs.append(Pair(row["a"], row["b"], _LABELS[label], where))
    if not pairs:
        raise UsageError('there are no pairs here. Add rows with "a", "b" and "same".', path)
    return pairs


def matcher_for(suite_path: str | None, threshold: float | None, verifier: str | None) -> Matcher:
    """The matcher of a suite, or the default one. A threshold or a verifier replaces its own."""
    suite = load_suite(suite_path) if suite_path else make_suite({})
    semantic = suite.settings.cache.semantic
    if threshold is not None or verifier or not isinstance(semantic, SemanticSettings):
        semantic = SemanticSettings(threshold, verifier)
    if semantic.verifier is None:
        return Matcher(semantic, None)
    plan = Plan(
        name=suite.name,
        models={semantic.verifier: suite.model_settings(semantic.verifier)},
        ladder=[semantic.verifier],
        cache=CacheSettings(mode="off"),
        trace=TraceSettings(text="none"),
    )
    pipeline = assemble(plan)
    pipeline.require_keys()
    return Matcher(semantic, pipeline.send)


async def audit_pairs(pairs: Sequence[Pair], matcher: Matcher) -> PairAudit:
    """Judge each pair as a lookup would. Nothing is read from a cache, or stored in one."""
    from tqdm import tqdm

    verifier = matcher.verifier
    await asyncio.to_thread(matcher.load)
    with tqdm(total=len(pairs), unit="pair", leave=False, disable=None) as progress:
        waiting = iter(pairs)

        async def work() -> None:
            for pair in waiting:
                pair.stopped_by = await asyncio.to_thread(obstacle, pair.a, pair.b)
                if pair.stopped_by is None:
                    pair.confidence = await matcher.verify(pair.a, pair.b)
                progress.update()

        await run_workers(8 if verifier else 2, work)

    same = [pair for pair in pairs if pair.same]
    different = [pair for pair in pairs if not pair.same]

    def rates(threshold: float) -> HitRates:
        def served(kind: list[Pair]) -> tuple[int, float | None, tuple[float, float]]:
            count = sum(matcher.is_sure(pair.confidence, threshold) for pair in kind)
            return count, count / len(kind) if kind else None, wilson(count, len(kind))

        return HitRates(threshold, *served(same), *served(different))

    wrong = [pair for pair in different if matcher.is_sure(pair.confidence)]
    return PairAudit(
        verifier,
        len(same),
        len(different),
        rates(matcher.threshold),
        [] if verifier else [rates(it) for it in sorted({*_THRESHOLDS, matcher.threshold})],
        sorted(wrong, key=lambda pair: -pair.confidence),
        [pair for pair in same if not matcher.is_sure(pair.confidence)],
    )


def pairs_json(audit: PairAudit) -> Json:
    fields = asdict(audit)
    return {"format": FORMAT, **asdict(fields.pop("rates")), **fields}


def pairs_report(audit: PairAudit) -> Iterator[str]:
    rates, wrong = audit.rates, audit.wrongly_served
    by = line(audit.verifier) if audit.verifier else f"the local verifier at {rates.threshold:g}"
    yield paint(f"{count(audit.same + audit.different, 'pair')}, by {by}", "bold")
    hits = f"{rates.hits:,} of {audit.same:,} that mean the same"
    false_hits = f"{rates.false_hits:,} of {audit.different:,} that do not"
    yield from table(
        [
            ["hits", _rate(rates.hit_rate, rates.hit_interval), hits],
            ["false hits", _rate(rates.false_hit_rate, rates.false_hit_interval), false_hits],
        ]
    )
    if wrong:
        yield ""
        yield paint("False hits: b would get the answer to a", "red")
        for pair in wrong[:_MAX_LISTED]:
            sure = "" if audit.verifier else f", {pair.confidence:.2f} sure"
            yield f"  {line(pair.where)}{sure}"
            yield f"    a  {line(pair.a)}"
            yield f"    b  {line(pair.b)}"
        yield from and_more(len(wrong) - _MAX_LISTED, ", which --json lists")
    if audit.missed:
        causes = Counter(pair.stopped_by or "verifier" for pair in audit.missed).most_common()
        yield ""
        yield "Missed: " + ", ".join(f"{times:,} {cause}" for cause, times in causes)
    if audit.thresholds:
        rows = [
            [
                f"{it.threshold:g}",
                _rate(it.hit_rate, it.hit_interval),
                _rate(it.false_hit_rate, it.false_hit_interval),
                "in use" if it.threshold == rates.threshold else "",
            ]
            for it in audit.thresholds
        ]
        yield ""
        yield from table([["threshold", "hits", "false hits", ""], *rows])
    yield ""
    yield paint("In brackets: 95% intervals. More pairs narrow them.", "dim")


def _rate(rate: float | None, bounds: tuple[float, float]) -> str:
    return "unknown" if rate is None else f"{percent(rate)} ({interval(bounds)})"
