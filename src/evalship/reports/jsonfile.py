"""Result files: the `--json` of `run`, `baseline` and `gate`, written a case at a time."""

from collections.abc import Iterable, Iterator
from pathlib import Path

import msgspec
from msgspec.structs import asdict

from evalship.core.errors import UsageError
from evalship.core.files import read_text
from evalship.core.jsontext import encode
from evalship.evals import CaseResult, SuiteResult, Summary
from evalship.reports.groups import pass_counts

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


def read_results(path: Path) -> list[SuiteResult]:
    try:
        data = msgspec.json.decode(read_text(path), type=dict)
        if data["format"] > FORMAT:
            raise UsageError("a newer evalship wrote these results. Upgrade evalship.", str(path))
        return [
            SuiteResult(
                **asdict(msgspec.convert(suite, Summary)),
                cases=msgspec.convert(suite["cases"], list[CaseResult]),
            )
            for suite in data["suites"]
        ]
    except (msgspec.DecodeError, KeyError, TypeError, RecursionError) as error:
        message = "this is not a result file. `evalship run --json PATH` writes one."
        raise UsageError(message, str(path)) from error
