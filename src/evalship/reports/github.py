"""Annotations and the job's summary, which are always written under GitHub Actions."""

import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path

from evalship.reports.report import HIDDEN_FAILURE, Report
from evalship.reports.text import harmless

_MOST_ANNOTATIONS = 10  # Of errors, and of warnings. GitHub drops the rest.
_MOST_SUMMARY_BYTES = 2**20  # GitHub shows nothing of a larger summary.


def annotations(reports: Sequence[Report]) -> list[str]:
    """Only a run or a gate can fail the job, so only they are annotated."""
    reports = [one for one in reports if one.kind in ("run", "gate")]
    failed = [one for one in reports if one.status != "passed"]
    verdicts = [
        _annotation(r.run.path or "", f"{r.run.name}: {r.headline.text}", "\n".join(lines))
        for r in failed
        for lines in [r.summary()[: max(3, len(r.lead()))]]
    ]
    errors = islice(chain(verdicts, _case_errors(failed)), _MOST_ANNOTATIONS)
    return [*errors, *islice(_case_warnings(reports), _MOST_ANNOTATIONS)]


def add_summary(markdown: str) -> None:
    text = markdown.encode()
    with suppress(KeyError, OSError), Path(os.environ["GITHUB_STEP_SUMMARY"]).open("ab") as file:
        if file.tell() + len(text) < _MOST_SUMMARY_BYTES:
            file.write(text)


def _case_errors(reports: Sequence[Report]) -> Iterator[str]:
    for report in reports:
        for entry in report.failures():
            yield _annotation(entry.case.where, f"{report.run.name}: {entry.label}", entry.text)


def _case_warnings(reports: Sequence[Report]) -> Iterator[str]:
    for report in reports:
        title = f"{report.run.name}: {HIDDEN_FAILURE}"
        for entry in report.hidden_failures():
            yield _annotation(entry.case.where, title, entry.text, "warning")


def _annotation(where: str, title: str, text: str, level: str = "error") -> str:
    file, _, number = where.rpartition(":")
    file, number = (file, number) if number.isdecimal() else (where, "1")
    place = Path(os.path.relpath(file or ".", os.environ.get("GITHUB_WORKSPACE"))).as_posix()
    properties = f"file={_escape_property(place)},line={number},title={_escape_property(title)}"
    return f"::{level} {properties}::{_escape_message(text)}"


def _escape_message(text: str) -> str:
    return harmless(text).replace("%", "%25").replace("\n", "%0A")


def _escape_property(text: str) -> str:
    return _escape_message(text).replace(":", "%3A").replace(",", "%2C")
