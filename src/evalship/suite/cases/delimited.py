"""CSV and TSV, whatever the separator."""

import csv
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from msgspec import Struct

from evalship.core.errors import UsageError
from evalship.suite.cases.columns import Columns, Row
from evalship.suite.cases.tables import SAMPLE, Cells, find_header, table_rows
from evalship.suite.files import MAX_LINE, read_lines, shown

NO_SEPARATOR = "\x1f"  # With one column, a comma in a text needs no quotes.


class Dialect(Struct):
    separator: str
    above: int  # Lines above the header.
    header: list[str]
    spaced: bool  # Typed with a space after each separator.


def read_delimited(path: Path, columns: Columns) -> Iterator[Row]:
    dialect = find_dialect(path, columns)
    rows = _cells(path, dialect)
    if dialect.spaced and any(name.endswith(" ") for name in dialect.header):  # Lined up.
        rows = ((line, [cell.rstrip(" ") for cell in cells]) for line, cells in rows)
    header = next(rows, None)
    if header is None or not header[1]:
        return iter(())
    return table_rows(header, rows, columns, shown(path), dialect.separator)


def find_dialect(path: Path, columns: Columns) -> Dialect:
    """Go by the header. csv.Sniffer goes by the data, and prose is full of commas."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE))
    lines = list(islice(read_lines(path), 2 * SAMPLE))
    if lines and "\0" in lines[0]:
        raise UsageError('this is not UTF-8 text. Save it as "CSV UTF-8".', shown(path))
    separators = "\t,;|" if path.suffix.lower() == ".tsv" else ",;\t|"
    if lines and (hint := re.fullmatch(r'"?sep=([^"\r\n])"?[,;\t]*\s*', lines[0], re.I)):
        separators, lines[0] = hint[1], "\n"
    tried = [_try(lines, separator, columns) for separator in separators]
    dialect = max(tried, key=lambda trial: trial[0])[1]
    if len(dialect.header) == 1 and not hint:
        dialect.separator = NO_SEPARATOR
    return dialect


def _try(lines: list[str], separator: str, columns: Columns) -> tuple[tuple[int, ...], Dialect]:
    """How well a separator explains the first lines."""
    reader = csv.reader((line[:65536] for line in lines), delimiter=separator)
    rows, ends = [], [0]
    for row in reader:
        rows.append(row)
        ends.append(reader.line_num)
    index, hits = find_header(rows, columns.known)
    header = rows[index] if rows else []
    spaced = len(header) > 1 and all(name.startswith(" ") for name in header[1:])
    regular = sum(len(row) == len(header) > 1 for row in rows[index:])
    return (hits, regular, len(header)), Dialect(separator, ends[index], header, spaced)


def _cells(path: Path, dialect: Dialect) -> Iterator[Cells]:
    # Unless it is strict, the reader lets one stray quote swallow the rows below it.
    reader = csv.reader(
        islice(read_lines(path), dialect.above, None),
        delimiter=dialect.separator,
        skipinitialspace=dialect.spaced,
        strict=True,
    )
    line = first = dialect.above + 1
    try:
        for cells in reader:
            yield line, cells
            line = first + reader.line_num
    except csv.Error:
        raise UsageError(
            "a cell in this row opens with a quote, and does not end with one. Put the whole "
            'cell in double quotes and double each quote inside it: "say ""hi"" twice".',
            f"{shown(path)}:{line}",
        ) from None
