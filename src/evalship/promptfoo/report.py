"""The report of `evalship import`: the suites that it wrote, and what it left out or changed."""

import shlex
from pathlib import Path

from evalship.promptfoo.config import Note
from evalship.promptfoo.suites import ImportResult
from evalship.reports.numbers import count
from evalship.reports.text import harmless, line, paint, table


def import_report(imported: ImportResult) -> list[str]:
    rows = [[harmless(suite.path), count(suite.cases, "case")] for suite in imported.suites]
    lines = [f"Wrote {count(len(rows), 'suite')}:", *table(rows, "<>")]
    if imported.left_out:
        lines += ["", paint("Left out:", "red"), *_notes(imported.left_out)]
    else:
        lines += ["", "Nothing was left out."]
    if imported.changed:
        lines += ["", paint("Converted with a difference:", "yellow"), *_notes(imported.changed)]
    folder = shlex.quote(str(Path(imported.suites[0].path).parent))
    return [*lines, "", f"Next: evalship run {harmless(folder)}"]


def _notes(notes: list[Note]) -> list[str]:
    """Each distinct note once, with the numbers of all the lines that it applies to."""
    places: dict[tuple[str, str, str], list[str]] = {}
    for note in notes:
        file, _, number = note.where.rpartition(":")
        places.setdefault((file, note.what, note.why), []).append(number)
    return [
        f"  {harmless(file)}:{', '.join(numbers)}: {line(what, 80)}: {line(why, 400)}"
        for (file, what, why), numbers in places.items()
    ]
