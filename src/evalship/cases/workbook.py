"""Excel and OpenDocument workbooks."""

import re
import zlib
from collections.abc import Container, Iterator
from contextlib import contextmanager
from datetime import datetime, time
from decimal import Decimal
from itertools import chain, islice
from pathlib import Path
from typing import Any, Self
from xml.etree.ElementTree import ParseError, fromstring
from xml.parsers.expat import ExpatError, ParserCreate
from zipfile import BadZipFile, ZipFile, is_zipfile

from python_calamine import (
    CalamineError,
    CalamineWorkbook,
    CellError,
    MergedCellsNotSupported,
    SheetVisibleEnum,
)

from evalship.cases.columns import Columns, Row
from evalship.cases.tables import HEADER_SEARCH_ROWS, Cells, find_header, header_layout, table_rows
from evalship.core.errors import UsageError, unknown
from evalship.core.files import display_path, reading

MAX_UNPACKED = 256 * 2**20
MAX_BLANKS = 4_000_000  # Blank cells allowed in a sheet's used range, plus ten per filled cell.

_ADDRESS = re.compile(r"([A-Z]{1,3})([0-9]{1,7})")

Place = tuple[int, int]  # A row and a column, from 1.


def read_workbook(path: Path, columns: Columns, sheet: str = "") -> Iterator[Row]:
    name = display_path(path)
    with _opened(path, sheet) as (book, uncalculated):
        chosen = _choose(book, sheet, columns, name, uncalculated)
        rows = _rows(chosen, name)
        first = list(islice(rows, HEADER_SEARCH_ROWS))
    index, known = find_header([cells for _, cells in first], columns.known)
    if places := uncalculated.get(chosen.name):
        top = first[index][0] if first else 0
        unread = _unread(first[index], chosen, columns, name) if first else set()
        for row, column in places:
            is_title = known and row < top  # Without a known name, it may be the header.
            if not is_title and (row <= top or column not in unread):
                raise UsageError(
                    f"cell {_cell_name(row, column)} holds a formula that was never "
                    "calculated. Open the workbook in Excel or LibreOffice and save it, or "
                    "write values and not formulas.",
                    f"{name}:{row}",
                )
    if first:
        yield from table_rows(first[index], chain(first[index + 1 :], rows), columns, name)


def read_sheets(path: Path) -> list[list[Cells]]:
    """Each visible sheet's rows. A formula with no result is given as its error, like #NAME?."""
    with _opened(path, "") as (book, uncalculated):
        return [
            list(_rows(sheet, "", as_errors=uncalculated.get(sheet.name, [])))
            for sheet in _visible(book)
        ]


@contextmanager
def _opened(path: Path, sheet: str) -> Iterator[tuple[CalamineWorkbook, dict[str, list[Place]]]]:
    """A workbook within the limits, and where its uncalculated formulas are."""
    name = display_path(path)
    try:
        with reading(path):
            if _unpacked_size(path) > MAX_UNPACKED:
                raise UsageError(
                    f"this workbook unpacks to over {MAX_UNPACKED // 2**20} MB. Save it as CSV.",
                    name,
                )
            uncalculated = _scan_sheets(path, sheet)
            with CalamineWorkbook.from_path(path) as book:
                yield book, uncalculated
    except (CalamineError, BadZipFile) as error:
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


def _unpacked_size(path: Path) -> int:
    if not is_zipfile(path):
        return path.stat().st_size
    with ZipFile(path) as archive:
        return sum(member.file_size for member in archive.infolist())


def _choose(
    book: CalamineWorkbook, wanted: str, columns: Columns, name: str, uncalculated: Container[str]
) -> Any:
    """The sheet that was named, or the only one that looks like cases."""
    if wanted:
        if wanted not in book.sheet_names:
            raise UsageError(unknown("sheet", wanted, book.sheet_names), name)
        return _sheet(book, wanted)
    sheets = _visible(book)
    filled = [sheet for sheet in sheets if sheet.height > 1 or sheet.name in uncalculated]
    likely = [sheet for sheet in filled if _has_known_names(sheet, columns)] or filled or sheets
    if len(likely) > 1 and filled:
        raise UsageError(
            f"the sheets {', '.join(repr(sheet.name) for sheet in likely)} could each hold the "
            f'cases. Name one, or list several: `cases: "{Path(name).name}#{likely[0].name}"`.',
            name,
        )
    return likely[0]


def _visible(book: CalamineWorkbook) -> list[Any]:
    visible = [it.name for it in book.sheets_metadata if it.visible == SheetVisibleEnum.Visible]
    return [_sheet(book, title) for title in visible or book.sheet_names]


def _sheet(book: CalamineWorkbook, title: str) -> Any:
    try:
        return book.get_sheet_by_name(title, load_merged_cells=True)
    except MergedCellsNotSupported:  # In OpenDocument.
        return book.get_sheet_by_name(title, load_merged_cells=False)


def _has_known_names(sheet: Any, columns: Columns) -> bool:
    rows = [list(map(_text, row)) for row in sheet.to_python(nrows=HEADER_SEARCH_ROWS)]
    return find_header(rows, columns.known)[1] > 0


def _rows(sheet: Any, name: str, as_errors: list[Place] | None = None) -> Iterator[Cells]:
    """An error in a cell is raised, unless `as_errors` is given: more cells that show one."""
    if not sheet.height:
        return
    top, left = sheet.start
    blank = [""] * sheet.width  # Shared, since a sheet may have a million such rows.
    every = sheet.iter_rows(preserve_errors=True)
    rows = [blank if cells == blank else cells for cells in every][-sheet.height :]
    _unmerge(rows, sheet)
    for row, column in as_errors or ():
        row, column = row - top - 1, column - left - 1
        if 0 <= row < len(rows) and 0 <= column < sheet.width and rows[row] is not blank:
            rows[row][column] = "#VALUE!"
    for line, cells in enumerate(rows, top + 1):
        if cells is blank:
            continue
        for cell in cells:
            if type(cell) is CellError and as_errors is None:
                raise UsageError(f"a cell shows {cell.value}. Fix its formula.", f"{name}:{line}")
        texts = list(map(_text, cells))
        if any(texts):
            yield line, texts


def _unmerge(rows: list[list[Any]], sheet: Any) -> None:
    """Copy a merged cell's value down its rows. The file stores it only in the first."""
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
            rows[row][0] = ""  # Across the whole table, it is a heading, not a case.
        for below in rows[row + 1 : last_row - top + 1]:
            if any(cell != "" for cell in below):  # If not, it only makes a row taller.
                below[column] = rows[row][column]


def _text(cell: object) -> str:
    """A cell as it was most likely typed: 7 and not 7.0, and dates in ISO form."""
    if isinstance(cell, str):
        return cell
    if isinstance(cell, CellError):
        return str(cell.value)
    if isinstance(cell, bool):
        return str(cell).upper()
    if isinstance(cell, float):
        return f"{Decimal(f'{cell:.15g}'):f}"  # Excel keeps 15 digits; the rest is binary noise.
    if isinstance(cell, datetime) and cell.time() == time():
        return str(cell.date())
    if isinstance(cell, time) and not cell.second:
        return cell.isoformat("minutes")
    return str(cell)


def _scan_sheets(path: Path, wanted: str) -> dict[str, list[Place]]:
    """Find each sheet's uncalculated formulas, and refuse a stray cell far from the rest.

    This reads the XML before calamine does, because calamine takes such a formula for a blank, and
    allocates the whole rectangle around a sheet's cells.
    """
    if not is_zipfile(path):
        return {}
    try:
        with ZipFile(path) as archive:
            members = archive.namelist()
            if "content.xml" in members:
                sheets = _OpenDocument().read(archive, "content.xml").sheets
            else:
                sheets = _excel_sheets(archive, wanted) if "xl/workbook.xml" in members else []
    except UsageError as error:
        raise error.at(display_path(path)) from None
    except (ExpatError, ParseError, KeyError, ValueError, zlib.error, RuntimeError) as error:
        raise BadZipFile(error) from error
    return {sheet.title: sheet.uncalculated for sheet in sheets if sheet.uncalculated}


def _cell_name(row: int, column: int) -> str:
    letters = ""
    while column:
        column, rest = divmod(column - 1, 26)
        letters = chr(ord("A") + rest) + letters
    return f"{letters}{row}"


class _Sheet:
    """What the scan has found in one sheet: its used range and its uncalculated formulas."""

    def __init__(self, title: str) -> None:
        self.title = title
        self.uncalculated: list[Place] = []
        self._top = self._left = 2**40
        self._bottom = self._right = self._filled = 0

    def fill(self, row: int, column: int) -> None:
        self._filled += 1
        if self._top <= row <= self._bottom and self._left <= column <= self._right:
            return
        self._top, self._bottom = min(self._top, row), max(self._bottom, row)
        self._left, self._right = min(self._left, column), max(self._right, column)
        area = (self._bottom - self._top + 1) * (self._right - self._left + 1)
        if area > MAX_BLANKS + 10 * self._filled:
            raise UsageError(
                f'cell {_cell_name(row, column)} of sheet "{self.title}" is far from the rest. '
                "Delete the stray cells, or save the cases as CSV."
            )


class _Scanner:
    """Goes through a sheet's elements without keeping them."""

    def __init__(self) -> None:
        self.parser = ParserCreate()
        self.parser.StartElementHandler = self.start
        self.row = self.column = 0

    def start(self, tag: str, attributes: dict[str, str]) -> None:
        raise NotImplementedError

    def read(self, archive: ZipFile, member: str) -> Self:
        with archive.open(member) as file:
            while block := file.read(2**20):
                self.parser.Parse(block)
        return self


class _Excel(_Scanner):
    def __init__(self, title: str) -> None:
        super().__init__()
        self.sheet = _Sheet(title)
        self.formulas: list[Place] = []
        self.only_zeros = True
        self._is_text = False
        self._value: list[str] | None = None  # Of the formula that is being read.

    def start(self, tag: str, attributes: dict[str, str]) -> None:
        tag = tag.rpartition(":")[2]
        if tag == "c":
            self.column += 1
            self._is_text = attributes.get("t") == "str"
            if found := _ADDRESS.fullmatch(attributes.get("r", "")):
                self.row, self.column = int(found[2]), 0
                for letter in found[1]:
                    self.column = self.column * 26 + ord(letter) - ord("A") + 1
        elif tag in ("v", "is"):
            self.sheet.fill(self.row, self.column)
            if self._value is not None:
                self._value.append("")
                self.parser.CharacterDataHandler = self._value.append
        elif tag == "row":
            self.row, self.column = int(attributes.get("r", self.row + 1)), 0
        elif tag == "f":
            self._value = []
            self.parser.EndElementHandler = self._end_formula

    def _end_formula(self, tag: str) -> None:
        if tag.rpartition(":")[2] != "c" or self._value is None:
            return
        value, place = "".join(self._value).strip(), (self.row, self.column)
        if not value and not (self._is_text and self._value):  # The result may be a blank text.
            self.sheet.uncalculated.append(place)
        self.formulas.append(place)
        self.only_zeros = self.only_zeros and value == "0"
        self._value = self.parser.EndElementHandler = self.parser.CharacterDataHandler = None


def _excel_sheets(archive: ZipFile, wanted: str) -> list[_Sheet]:
    book = fromstring(archive.read("xl/workbook.xml"))
    links = fromstring(archive.read("xl/_rels/workbook.xml.rels"))
    targets = {link.get("Id"): link.get("Target", "") for link in links}
    is_stale = any(it.get("fullCalcOnLoad") in ("1", "true") for it in book.iterfind("{*}calcPr"))
    entries = book.findall("{*}sheets/{*}sheet")
    visible = [it for it in entries if it.get("state", "visible") == "visible"]
    sheets = []
    for entry in entries if wanted else visible or entries:
        if wanted in ("", title := entry.get("name", "")):
            link = next((value for key, value in entry.items() if key.endswith("}id")), None)
            member = "xl/" + targets[link].lstrip("/").removeprefix("xl/")
            scan = _Excel(title).read(archive, member)
            # XlsxWriter, and so pandas, stores 0 for every formula and asks Excel to calculate.
            if is_stale and scan.only_zeros:
                scan.sheet.uncalculated = scan.formulas
            sheets.append(scan.sheet)
    return sheets


class _OpenDocument(_Scanner):
    """calamine loads all its sheets at once, so all are measured."""

    def __init__(self) -> None:
        super().__init__()
        self.sheets: list[_Sheet] = []
        self._first_row = 0
        self._formula: Place | None = None  # One with no type, until its text is seen.
        self.parser.EndElementHandler = self._end

    def start(self, tag: str, attributes: dict[str, str]) -> None:
        if tag == "table:table":
            self.sheets.append(_Sheet(attributes.get("table:name", "")))
            self.row = 0
        elif tag == "table:table-row":
            self._first_row, self.column = self.row + 1, 0
            self.row += int(attributes.get("table:number-rows-repeated", 1))
        elif tag in ("table:table-cell", "table:covered-table-cell") and self.sheets:
            sheet, place = self.sheets[-1], (self._first_row, self.column + 1)
            self.column += int(attributes.get("table:number-columns-repeated", 1))
            if "office:value-type" in attributes:
                sheet.fill(*place)
                sheet.fill(self.row, self.column)
            elif "table:formula" in attributes:
                self._formula = place
        elif tag == "text:p":  # A result that is a blank text has this and no type.
            self._formula = None

    def _end(self, tag: str) -> None:
        if self._formula and tag == "table:table-cell":
            self.sheets[-1].uncalculated.append(self._formula)
            self._formula = None
