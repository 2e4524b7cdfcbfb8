"""`--json` of `run`, `baseline` and `gate`, written a case at a time."""

from collections.abc import Iterable, Iterator

from msgspec.structs import asdict

from evalship.core.jsontext import encode
from evalship.evals.result import SuiteResult
from evalship.reports.digest import pass_counts

FORMAT = 1


def suites_json(results: Iterable[SuiteResult]) -> Iterator[bytes]:
    yield b'{"format":%d,"suites":[' % FORMAT
    for at, result in enumerate(results):
        head = asdict(result)
        del head["cases"]
        if result.gate is None:
            del head["gate"]
        head.update(
            score=result.score, interval=result.interval, failure_shares=result.failure_shares
        )
        if result.repeats > 1:
            head["pass_rates"] = {id: n / result.repeats for id, n in pass_counts(result).items()}
        yield b'%b\n%b,\n"cases":[' % (b"," if at else b"", encode(head)[:-1])
        for number, case in enumerate(result.cases):
            yield (b",\n" if number else b"\n") + encode(case)
        yield b"]}"
    yield b"]}\n"
