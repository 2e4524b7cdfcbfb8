"""The report of `cache audit`."""

from collections import Counter
from collections.abc import Iterator

from msgspec.structs import asdict

from evalship.core.request import Json
from evalship.evals.cache_audit import PairAudit
from evalship.reports.jsonfile import FORMAT
from evalship.reports.numbers import count, interval, percent
from evalship.reports.text import and_more, line, paint, table

_MOST_LISTED = 20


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
        for pair in wrong[:_MOST_LISTED]:
            sure = "" if audit.verifier else f", {pair.confidence:.2f} sure"
            yield f"  {line(pair.where)}{sure}"
            yield f"    a  {line(pair.a)}"
            yield f"    b  {line(pair.b)}"
        yield from and_more(len(wrong) - _MOST_LISTED, ", which --json lists")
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
