"""Rows of text under a header: from CSV and TSV, whatever the separator, or from a workbook."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path

from msgspec import Struct

from evalship.cases.columns import GUESSED_NAMES, INPUT_NAMES, Columns, Layout, Row, snake_case
from evalship.core.errors import UsageError
from evalship.core.files import MAX_LINE, display_path, read_lines

HEADER_SEARCH_ROWS = 40  # Not counting blank ones.
# A spreadsheet runs a cell that starts with = as a formula. `promote` puts this invisible mark
# before such text. The usual apostrophe could not be safely removed, since real text may have one.
FORMULA_ESCAPE = "\u2060"
FORMULA = re.compile(rf"{FORMULA_ESCAPE}*(?:\s*[=+\-@＝＋－＠]|[\t\r])")

NO_HEADER = (
    "this table has no header: its first row looks like a case. Add a row above it that names "
    "the columns, such as input and expect."
)
_NO_SEPARATOR = "\x1f"  # For a file with one column, whose commas are all text.
_SENTENCE = re.compile(r"[?!。？！]$|\s\S+\s\S*\.$|(?:\s\S+){7}")

Cells = tuple[int, list[str]]  # A row's line and its cells.


class Dialect(Struct):
    """How a CSV or TSV file is written."""

    separator: str
    above: int  # Lines above the header.
    header: list[str]
    spaced: bool  # Typed with a space after each separator.


def read_delimited(path: Path, columns: Columns) -> Iterator[Row]:
    dialect = find_dialect(path, columns)
    rows = _cells(path, dialect)
    if dialect.spaced and any(name.endswith(" ") for name in dialect.header):  # Aligned columns.
        rows = ((line, [cell.rstrip(" ") for cell in cells]) for line, cells in rows)
    header = next(rows, None)
    if header is None or not header[1]:
        return iter(())
    return table_rows(header, rows, columns, display_path(path), dialect.separator)


def find_dialect(path: Path, columns: Columns, decoded: Sequence[str] = ()) -> Dialect:
    """Find the separator from the header. csv.Sniffer uses the data, where prose misleads it."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE))
    lines = list(islice(decoded or read_lines(path), 2 * HEADER_SEARCH_ROWS))
    if lines and "\0" in lines[0]:
        raise UsageError('this is not UTF-8 text. Save it as "CSV UTF-8".', display_path(path))
    separators = "\t,;|" if path.suffix.lower() == ".tsv" else ",;\t|"
    if lines and (hint := re.fullmatch(r'"?sep=([^"\r\n])"?[,;\t]*\s*', lines[0], re.I)):
        separators, lines[0] = hint[1], "\n"
    tried = [_score_separator(lines, separator, columns) for separator in separators]
    dialect = max(tried, key=lambda trial: trial[0])[1]
    if len(dialect.header) == 1 and not hint:
        dialect.separator = _NO_SEPARATOR
    return dialect


def _score_separator(
    lines: list[str], separator: str, columns: Columns
) -> tuple[tuple[int, ...], Dialect]:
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
            f"{display_path(path)}:{line}",
        ) from None


def find_header(rows: Sequence[list[str]], known: set[str]) -> tuple[int, int]:
    """The header's index below any title rows, and how many known names it has."""
    widths = [sum(bool(cell.strip()) for cell in row) for row in rows]
    words = [{snake_case(cell) for cell in row if len(cell) < 200} for row in rows]
    hits = [known & row for row in words]
    for index, names in enumerate(hits):
        if len(names) > 1:
            while hits[index + 1 : index + 2] == [names]:  # Its cells are merged down two rows.
                index += 1
            return index, len(names)
        wider = widths[index] - max(widths[:index], default=0)
        # One known word below a row as wide as this one is data, such as the label "question".
        may_be = (names and wider > 0) or ("input" in names and wider == 0 and index < 5)
        # And one above a fuller header is part of a title, such as "Target: the support bot".
        is_title = not names & INPUT_NAMES and any(
            len(it) > 1 and it & INPUT_NAMES for it in hits[index:]
        )
        if may_be and not is_title:
            return index, 1
    for index, names in enumerate(words):
        if len(GUESSED_NAMES & {name.replace("_", "") for name in names}) > 1:
            return index, 0
    usual = Counter(filter(None, widths)).most_common(1)
    wanted = min(usual[0][0], 2) if usual else 0
    return next((index for index, width in enumerate(widths) if width >= wanted), 0), 0


def is_sentence(cell: str) -> bool:
    """Whether a header's cell reads like a case's text, and not like a column's name."""
    return bool(_SENTENCE.search(cell[:200]))


def header_layout(header: list[str], columns: Columns, where: str) -> Layout:
    names = [cell.strip().strip("\ufeff\u200b") for cell in header]
    if re.fullmatch(r"Unnamed: \d+", names[0]):  # The row numbers that pandas adds.
        names[0] = ""
    for name, count in Counter(snake_case(name) or name for name in names if name).items():
        if count > 1:
            raise UsageError(f'{count} columns are named "{name}". Rename all but one.', where)
    return columns.layout(tuple(names), where, is_table=True)


def table_rows(
    header: Cells, rows: Iterable[Cells], columns: Columns, name: str, separator: str = ""
) -> Iterator[Row]:
    line, titles = header
    try:
        layout = header_layout(titles, columns, f"{name}:{line}")
    except UsageError as error:
        if any(map(is_sentence, titles)) and columns.known.isdisjoint(map(snake_case, titles)):
            raise UsageError(
                f"{NO_HEADER} If it is the header: {error.message}", error.where
            ) from None
        raise
    layout.semicolons = separator == ";"
    width = len(titles)
    # A first column without a name only numbers the rows.
    unnamed = [index for index in range(1, width) if not layout.names[index]]
    usual = 0
    for line, cells in rows:
        text = "".join(cells)
        # Joined files repeat the header, and a table pasted from a chat ends with a code fence.
        if not text or text.isspace() or cells == titles or text == "```":
            continue
        if not usual and separator == "|" and "---" in text and not text.strip("-: "):
            continue  # The rule under a Markdown table's header.
        where = f"{name}:{line}"
        usual = usual or len(cells)
        if len(cells) != width:
            cells = fit_to_header(cells, width, usual, where)
        for index in unnamed:
            if cells[index].strip():
                raise UsageError(
                    f"column {index + 1} holds {cells[index][:40]!r} but has no name. Name it in "
                    "the header, or put quotes around a text that holds the separator.",
                    where,
                )
        if FORMULA_ESCAPE in text:
            cells = [it.removeprefix(FORMULA_ESCAPE) if FORMULA.match(it) else it for it in cells]
        yield layout, [*cells, None], where


def fit_to_header(cells: list[str], width: int, usual: int, where: str) -> list[str]:
    """Programs leave out blank cells at the end of a row, or end every row with a separator."""
    if len(cells) < width:
        return cells + [""] * (width - len(cells))
    # Even if the extra cells are blank, an unquoted comma may have shifted the row.
    pushed = len(cells) != usual or any(cell.startswith(" ") for cell in cells[1:width])
    if "".join(cells[width:]).strip() or (pushed and cells[width - 1].strip()):
        raise UsageError(
            f"this row has {len(cells)} cells and the header has {width}. Put double quotes "
            "around a text or number that holds the separator, or remove the extra cells.",
            where,
        )
    return cells[:width]
