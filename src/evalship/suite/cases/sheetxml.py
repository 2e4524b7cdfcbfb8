"""What a workbook's XML tells and calamine does not: stray cells and uncalculated formulas.

calamine allocates the whole rectangle around a sheet's cells, and reads a formula that has no
stored value as a blank.
"""

import re
from pathlib import Path
from typing import Self
from xml.etree.ElementTree import fromstring
from xml.parsers.expat import ParserCreate
from zipfile import ZipFile, is_zipfile

from evalship.core.errors import UsageError

MAX_BLANKS = 4_000_000  # In a sheet's rectangle, beyond ten for each cell that is filled.

_ADDRESS = re.compile(r"([A-Z]{1,3})([0-9]{1,7})")

Place = tuple[int, int]  # A row and a column, from 1.


def uncalculated_cells(path: Path, wanted: str) -> dict[str, list[Place]]:
    """The formulas without a value in each sheet that may be read. Refuses a stray cell."""
    if not is_zipfile(path):
        return {}
    with ZipFile(path) as archive:
        members = archive.namelist()
        if "content.xml" in members:
            sheets = _OpenDocument().read(archive, "content.xml").sheets
        else:
            sheets = _excel_sheets(archive, wanted) if "xl/workbook.xml" in members else []
    return {sheet.title: sheet.uncalculated for sheet in sheets if sheet.uncalculated}


def address(place: Place) -> str:
    row, column = place
    letters = ""
    while column:
        column, rest = divmod(column - 1, 26)
        letters = chr(ord("A") + rest) + letters
    return f"{letters}{row}"


class _Sheet:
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
                f'cell {address((row, column))} of sheet "{self.title}" is far from the rest. '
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
