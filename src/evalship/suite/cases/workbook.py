"""Excel and OpenDocument workbooks."""

import zipfile
import zlib
from collections.abc import Container, Iterator
from datetime import datetime, time
from decimal import Decimal
from itertools import chain, islice
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import ParseError
from xml.parsers.expat import ExpatError

from python_calamine import (
    CalamineError,
    CalamineWorkbook,
    CellError,
    MergedCellsNotSupported,
    SheetVisibleEnum,
)

from evalship.core.errors import UsageError, unknown
from evalship.core.files import reading
from evalship.suite.cases.columns import Columns, Row
from evalship.suite.cases.sheetxml import Place, address, uncalculated_cells
from evalship.suite.cases.tables import SAMPLE, Cells, find_header, header_layout, table_rows
from evalship.suite.files import shown

MAX_UNPACKED = 256 * 2**20


def read_workbook(path: Path, columns: Columns, sheet: str = "") -> Iterator[Row]:
    name = shown(path)
    try:
        with reading(path):
            if _unpacked_size(path) > MAX_UNPACKED:
                raise UsageError(
                    f"this workbook unpacks to over {MAX_UNPACKED // 2**20} MB. Save it as CSV.",
                    name,
                )
            uncalculated = _uncalculated(path, sheet)
            with CalamineWorkbook.from_path(path) as book:
                chosen = _choose(book, sheet, columns, name, uncalculated)
        rows = _rows(chosen, name)
        first = list(islice(rows, SAMPLE))
        index, known = find_header([cells for _, cells in first], columns.known)
        if places := uncalculated.get(chosen.name):
            top = first[index][0] if first else 0
            unread = _unread(first[index], chosen, columns, name) if first else set()
            for row, column in places:
                is_title = known and row < top  # Without a known name, it may be the header.
                if not is_title and (row <= top or column not in unread):
                    raise UsageError(
                        f"cell {address((row, column))} holds a formula that was never calculated. "
                        "Open the workbook in Excel or LibreOffice and save it, or write values "
                        "and not formulas.",
                        f"{name}:{row}",
                    )
        if first:
            yield from table_rows(first[index], chain(first[index + 1 :], rows), columns, name)
    except (CalamineError, zipfile.BadZipFile) as error:
        remedy = "Save it again without a password, or as CSV."
        if "limit" in str(error):
            remedy = "Delete the stray cells far from the table."
        raise UsageError(f"cannot read this workbook ({error}). {remedy}", name) from error


def _unread(header: Cells, sheet: Any, columns: Columns, name: str) -> set[int]:
    """The sheet's columns, counted from 1, that no field, prompt, check or judge reads."""
    layout = header_layout(header[1], columns, f"{name}:{header[0]}")
    if "checks" in layout.fields:  # A row's own checks may read any column.
        return set()
    read = {*layout.header.fields.values(), (layout.recorded or "").partition(".")[0], "vars"}
    read |= {
        layout.path(at)[0] for key, at in layout.variables if key in read or columns.is_read(key)
    }
    return {at for at, title in enumerate(layout.names, sheet.start[1] + 1) if title not in read}


def _uncalculated(path: Path, sheet: str) -> dict[str, list[Place]]:
    try:
        return uncalculated_cells(path, sheet)
    except UsageError as error:
        raise error.at(shown(path)) from None
    except (ExpatError, ParseError, KeyError, ValueError, zlib.error, RuntimeError) as error:
        raise zipfile.BadZipFile(error) from error


def _unpacked_size(path: Path) -> int:
    if not zipfile.is_zipfile(path):
        return path.stat().st_size
    with zipfile.ZipFile(path) as archive:
        return sum(member.file_size for member in archive.infolist())


def _choose(
    book: CalamineWorkbook, wanted: str, columns: Columns, name: str, uncalculated: Container[str]
) -> Any:
    """The sheet that was named, or the only one that looks like cases."""
    if wanted:
        if wanted not in book.sheet_names:
            raise UsageError(unknown("sheet", wanted, book.sheet_names), name)
        return _sheet(book, wanted)
    visible = [it.name for it in book.sheets_metadata if it.visible == SheetVisibleEnum.Visible]
    sheets = [_sheet(book, title) for title in visible or book.sheet_names]
    filled = [sheet for sheet in sheets if sheet.height > 1 or sheet.name in uncalculated]
    likely = [sheet for sheet in filled if _has_known_names(sheet, columns)] or filled or sheets
    if len(likely) > 1 and filled:
        raise UsageError(
            f"the sheets {', '.join(repr(sheet.name) for sheet in likely)} could each hold the "
            f'cases. Name one, or list several: `cases: "{Path(name).name}#{likely[0].name}"`.',
            name,
        )
    return likely[0]


def _sheet(book: CalamineWorkbook, title: str) -> Any:
    try:
        return book.get_sheet_by_name(title, load_merged_cells=True)
    except MergedCellsNotSupported:  # In OpenDocument.
        return book.get_sheet_by_name(title, load_merged_cells=False)


def _has_known_names(sheet: Any, columns: Columns) -> bool:
    rows = [list(map(_text, row)) for row in sheet.to_python(nrows=SAMPLE)]
    return find_header(rows, columns.known)[1] > 0


def _rows(sheet: Any, name: str) -> Iterator[Cells]:
    if not sheet.height:
        return
    top, _ = sheet.start
    blank = [""] * sheet.width  # Shared, since a sheet may have a million such rows.
    every = sheet.iter_rows(preserve_errors=True)
    rows = [blank if cells == blank else cells for cells in every][-sheet.height :]
    _unmerge(rows, sheet)
    for line, cells in enumerate(rows, top + 1):
        if cells is blank:
            continue
        for cell in cells:
            if type(cell) is CellError:
                raise UsageError(f"a cell shows {cell.value}. Fix its formula.", f"{name}:{line}")
        texts = list(map(_text, cells))
        if any(texts):
            yield line, texts


def _unmerge(rows: list[list[Any]], sheet: Any) -> None:
    """A merged cell holds its value in its first place only, but shows it in all of them."""
    try:
        merges = sheet.merged_cell_ranges
    except CalamineError:  # OpenDocument's are not reported.
        return
    top, left = sheet.start
    for (row, column), (last_row, last_column) in merges:
        row, column = row - top, column - left
        if not (0 <= row < len(rows) and 0 <= column < sheet.width):
            continue
        if column == 0 and last_column - left >= sheet.width - 1 > 0:
            rows[row][0] = ""  # Across the whole table, it is a heading and no case.
        for below in rows[row + 1 : last_row - top + 1]:
            if any(cell != "" for cell in below):  # If not, it only makes a row taller.
                below[column] = rows[row][column]


def _text(cell: object) -> str:
    """A cell as it was most likely typed: 7 and not 7.0, and dates in ISO form."""
    if isinstance(cell, str):
        return cell
    if isinstance(cell, bool):
        return str(cell).upper()
    if isinstance(cell, float):
        return f"{Decimal(f'{cell:.15g}'):f}"  # Excel keeps 15 digits; the rest is binary noise.
    if isinstance(cell, datetime) and cell.time() == time():
        return str(cell.date())
    if isinstance(cell, time) and not cell.second:
        return cell.isoformat("minutes")
    return str(cell)
