"""Reports as JSON, written a case at a time, and read back for `compare`."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import msgspec
from msgspec.structs import asdict

from evalship.core.errors import UsageError
from evalship.core.files import read_text
from evalship.core.jsontext import encode
from evalship.evals import CaseResult, SuiteResult, Summary
from evalship.reports.report import Report

FORMAT = 1


def render(reports: Sequence[Report]) -> Iterator[bytes]:
    if reports and reports[0].kind == "comparison":
        yield encode({"format": FORMAT, "comparisons": [one.data() for one in reports]}) + b"\n"
        return
    yield b'{"format":%d,"suites":[' % FORMAT
    for at, report in enumerate(reports):
        yield b'%b\n%b,\n"cases":[' % (b"," if at else b"", encode(report.data())[:-1])
        for number, case in enumerate(report.run.cases):
            yield (b",\n" if number else b"\n") + _case(case)
        yield b"]}"
    yield b"]}\n"


def _case(case: CaseResult) -> bytes:
    """A case's fields, and the id of the step at which it first went wrong."""
    id = None
    if wrong := case.wrong_step:
        # A call that got no result has no step, so the model step that made it stands for it.
        is_listed = any(step.id == wrong.id for step in case.steps)
        id = wrong.id if is_listed else wrong.id.rpartition("-")[0]
    return b'%b,"wrong_step":%b}' % (encode(case)[:-1], encode(id))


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
