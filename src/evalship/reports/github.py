"""What GitHub Actions shows without being asked: annotations, and the job's summary."""

import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path

from evalship.reports.findings import Finding
from evalship.reports.markdown import markdown
from evalship.reports.text import harmless

_MOST_ANNOTATIONS = 10  # GitHub drops the rest.
_MOST_SUMMARY_BYTES = 2**20  # And the whole of a larger summary.


def annotations(findings: Sequence[Finding]) -> list[str]:
    failed = [finding for finding in findings if finding.status != "passed"]
    verdicts = [
        _error(f.run.path or "", f"{f.run.name}: {f.headline}", "\n".join(f.sentences[:3]))
        for f in failed
    ]
    cases = islice(_case_errors(failed), _MOST_ANNOTATIONS)
    return [*verdicts, *cases][:_MOST_ANNOTATIONS]


def add_summary(findings: Sequence[Finding]) -> None:
    text = markdown(findings).encode()
    with suppress(KeyError, OSError), Path(os.environ["GITHUB_STEP_SUMMARY"]).open("ab") as file:
        if file.tell() + len(text) < _MOST_SUMMARY_BYTES:
            file.write(text)


def _case_errors(findings: Sequence[Finding]) -> Iterator[str]:
    for finding in findings:
        for entry in finding.failures():
            yield _error(entry.case.where, f"{finding.run.name}: {entry.label}", entry.text)


def _error(where: str, title: str, text: str) -> str:
    file, _, number = where.rpartition(":")
    file, number = (file, number) if number.isdecimal() else (where, "1")
    place = Path(os.path.relpath(file or ".", os.environ.get("GITHUB_WORKSPACE"))).as_posix()
    return f"::error file={_value(place)},line={number},title={_value(title)}::{_message(text)}"


def _message(text: str) -> str:
    return harmless(text).replace("%", "%25").replace("\n", "%0A")


def _value(text: str) -> str:
    return _message(text).replace(":", "%3A").replace(",", "%2C")
