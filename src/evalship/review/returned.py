"""`review --load`: the verdicts in a sheet that an expert has returned, however it was saved."""

import csv
import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from io import StringIO
from itertools import count
from pathlib import Path
from statistics import mode
from unicodedata import normalize

from msgspec import Struct
from msgspec.structs import replace

from evalship.cases import ALIASES, Columns, snake_case
from evalship.cases.records import MAX_BYTES
from evalship.cases.sources import WORKBOOKS
from evalship.cases.tables import HEADER_SEARCH_ROWS, Cells, find_dialect, fit_to_header
from evalship.checks import cell_json
from evalship.core.errors import UsageError
from evalship.core.files import check_size, display_path, reading, replacing
from evalship.review.queue import Queue
from evalship.review.sheet import WIDTHS, shown, shown_output
from evalship.review.verdicts import Decision, decide_all

_SPELLINGS = {
    "ok": "ok okay correct right good yes y pass approve approved ✓ ✔ ✅",
    "wrong": "wrong incorrect bad no n fail notok ✗ ✘ ❌",
    "drop": "drop dropped delete remove discard",
}
_VERDICT = {word: verdict for verdict, words in _SPELLINGS.items() for word in words.split()}
_CELL_ERROR = re.compile(r"#(NAME\?|N/A|(VALUE|REF|NUM|NULL|DIV/0|SPILL|ERROR)!)|Err:5\d\d")
# What Excel's plain "CSV" is written in, by country. The file does not say which.
_CODE_PAGES = (
    *("cp1252", "cp1250", "cp1251", "cp1253", "cp1254", "cp1255", "cp1256", "cp1257", "mac_roman"),
    *("cp932", "gbk", "cp949", "cp950", "utf-8"),
)
# With nothing to tell them apart, only lone signs and letters that are usual in the first are read.
_UNCERTAIN = re.compile(
    r"[^\x00-\x7f\xa0äöüÄÖÜßáâçéëíîóôú£€§°‘’“”„«»–—…•]|[^\x00-\x7f][^\x00-\x7fß]"
)


class SheetRow(Struct):
    """One row of the sheet, as typed."""

    number: int
    id: str = ""
    input: str | None = None  # None if the column was deleted.
    output: str | None = None
    verdict: str = ""
    expect: str = ""
    note: str = ""
    problem: str = ""  # Why it cannot be loaded.

    @property
    def is_marked(self) -> bool:
        return bool(self.verdict or self.expect or self.problem)


def set_aside(queue: Queue, path: Path) -> Path | None:
    """Copy a sheet that is about to be replaced, since its comments or colours may be work too.

    Only a sheet whose cells are all in the queue may be replaced.
    """
    if not path.exists():
        return None
    try:
        old = Returned(queue, path)
    except UsageError:
        problem = "this file is not a review sheet. Give the new sheet another name."
        raise UsageError(problem, display_path(path)) from None
    if row := next((row for row in old.rows if not old.is_loaded(row)), None):
        raise UsageError(
            "this row holds work that is not loaded. Read it with --load, or give the new sheet "
            "another name.",
            f"{old.name}:{row.number}",
        )
    if old.has_additions:
        problem = "someone has added columns or sheets to this. Give the new sheet another name."
        raise UsageError(problem, old.name)
    copy = next(it for n in count(1) if not (it := path.with_stem(f"{path.stem}.{n}")).exists())
    with replacing(copy) as file:
        file.write(path.read_bytes())
    return copy


class Returned:
    """The rows of a sheet, matched with the queue's items."""

    def __init__(self, queue: Queue, path: Path) -> None:
        self.queue, self.name = queue, display_path(path)
        self.items = {item.id: item for item in queue.items()}
        self.rows: list[SheetRow] = []
        self.has_additions = False  # It holds columns or sheets that are not loaded.
        self._encoding, self._is_guess = "utf-8", False
        self._is_text = path.suffix.lower() in (".csv", ".tsv", ".txt")
        if self._is_text:
            sheets = [list(self._read_text(path))]
        elif path.suffix.lower() in WORKBOOKS:
            from evalship.cases.workbook import read_sheets

            sheets = read_sheets(path)
        else:
            raise UsageError("this is not a sheet. Save it as .xlsx, .ods or .csv.", self.name)
        if not sum(map(self._add_table, sheets)):
            raise UsageError(
                'this has no row that names the columns "id" and "verdict". Use the sheet that '
                "--sheet wrote, with its first row. As CSV, save its Review sheet.",
                self.name,
            )
        self.has_additions |= len(sheets) > 2

    def load(self) -> list[str]:
        """Save each verdict that can be, and say what was done. The rest are in `refused()`."""
        if sum(row.is_marked for row in self.rows) > 1 and self.items.keys().isdisjoint(
            row.id for row in self.rows
        ):
            raise UsageError(f"none of these rows is {self._in_queue()}", self.name)
        decisions = self._decisions()
        results = decide_all(self.queue, [it for _, it in decisions]) if decisions else []
        tally, details = Counter[str](), []
        for (row, decision), result in zip(decisions, results, strict=True):
            if isinstance(result, UsageError):
                row.problem = result.message
                continue
            old, place = self.items[result.id], f"  Row {row.number}"
            if not row.is_marked:
                details.append(f"{place} has a note and no verdict: {row.note!r:.200}")
                continue
            is_same = replace(result, loaded=old.loaded) == old
            tally["already loaded" if is_same else "changed" if old.verdict else "new"] += 1
            if old.verdict not in (None, result.verdict):
                details.append(f"{place} was {old.verdict}, and is now {result.verdict}.")
            elif decision.loaded and decision.loaded[0] != result.verdict:
                details.append(f"{place} stays {result.verdict}, as changed since it was loaded.")
        tally["refused"] = len(self.refused())
        if not +tally:
            return [f"{self.name} has no verdicts. Was it saved?", *details]
        counts = ", ".join(f"{n:,} {kind}" for kind, n in sorted((+tally).items()))
        return [f"Verdicts in {self.name}: {counts}.", *details]

    def refused(self) -> list[UsageError]:
        rows = sorted((row for row in self.rows if row.problem), key=lambda row: row.number)
        return [UsageError(row.problem, f"{self.name}:{row.number}") for row in rows]

    def is_loaded(self, row: SheetRow) -> bool:
        """Whether the queue has all the work that a row holds."""
        item = self.items.get(row.id)
        if item and not row.is_marked and self._differs(row.output, shown_output(item)):
            return False
        if not (row.is_marked or row.note):
            return True
        try:
            decision = self._decision(row)
        except UsageError:
            return False
        item = self.items[row.id]
        return (item.verdict, item.note) == (decision.verdict, decision.note) and (
            item.verdict != "wrong" or item.expect == cell_json(decision.expect)
        )

    def _decisions(self) -> list[tuple[SheetRow, Decision]]:
        copies = defaultdict(list)
        for row in self.rows:
            if row.is_marked or (row.note and row.id in self.items):
                try:
                    copies[row.id].append((row, self._decision(row)))
                except UsageError as error:
                    row.problem = error.message
        agreed = []
        for found in filter(None, copies.values()):
            (row, decision), *others = [it for it in found if it[0].is_marked] or found
            if other := next((copy for copy, it in others if it != decision), None):
                row.problem = f"row {other.number} has the same id and differs. Delete one."
            else:
                agreed.append((row, decision))
        return agreed

    def _decision(self, row: SheetRow) -> Decision:
        if row.problem:
            raise UsageError(row.problem)
        if (item := self.items.get(row.id)) is None:
            if not row.id:
                raise UsageError("this row has no id. Put it back, or add the case to the suite.")
            raise UsageError(f"{row.id!r:.40} is not {self._in_queue()}")
        for name, cell in (("expect", row.expect), ("note", row.note)):
            if _CELL_ERROR.fullmatch(cell):
                raise UsageError(
                    f"{name} was taken for a formula. Type it again, after an apostrophe (')."
                )
            if "\ufffd" in cell or (self._is_guess and _UNCERTAIN.search(cell)):
                raise UsageError(
                    f"{name} has letters that this file's encoding leaves in doubt. Save the "
                    'sheet as .xlsx or as "CSV UTF-8".'
                )
        if self._differs(row.input, shown(item.asked)):
            raise UsageError(
                f"the input is not that of {item.id}, which is {item.asked[:60]!r}. Undo the "
                "edit, or the sort if it moved only some columns."
            )
        if not row.is_marked:
            is_same = row.note == shown(item.note)
            return Decision(item.id, item.verdict, item.expect, item.note if is_same else row.note)
        word = re.sub(r"[\s.!'\"\ufe0f\u200b]", "", normalize("NFKC", row.verdict)).casefold()
        if word and word not in _VERDICT:
            raise UsageError(f"{row.verdict!r:.40} is not a verdict. Write ok, wrong or drop.")
        verdict = _VERDICT.get(word) or ("ok" if row.expect == item.output.strip() else "wrong")
        if verdict == "ok" and self._differs(row.output, shown_output(item)):
            raise UsageError(
                f"the output was edited: the answer was {item.output[:60]!r}. To correct it, "
                "choose wrong, and write the right answer under expect."
            )
        if verdict == "wrong" and not row.expect and self.queue.needs_expect:
            raise UsageError("expect is blank. Write the right answer there, or choose drop.")
        loaded = (verdict, row.expect.replace("\r\n", "\n"), row.note)
        if item.verdict and item.loaded and item.loaded[:2] == loaded[:2]:
            # The row says nothing new, so a verdict that was changed since it was loaded stands.
            note = row.note if row.note not in ("", item.loaded[2]) else item.note
            return Decision(item.id, item.verdict, item.expect, note, loaded)
        note = row.note or (item.note if item.verdict in (None, verdict) else "")
        return Decision(item.id, verdict, loaded[1] or None, note, loaded)

    def _in_queue(self) -> str:
        return (
            f"in the queue of {self.queue.suite.name}. Load the sheet with the suite and the "
            "$EVALSHIP_HOME that wrote it, or first fill the queue from the same logs again."
        )

    def _differs(self, cell: str | None, written: str) -> bool:
        """Whether a cell's words were edited. Saving alone changes spaces and loses some signs."""
        if not cell or _CELL_ERROR.fullmatch(cell):
            return False
        # A spreadsheet that opens a CSV file calculates formulas, and rewrites numbers and dates.
        if self._is_text and (written[:1] == "=" or not re.search(r"[^\W\d_]{2}", written)):
            return False
        first, second = (
            normalize("NFC", text).encode(self._encoding, "ignore").decode(self._encoding)
            for text in (cell, written)
        )
        return re.sub(r"\W", "", first).casefold() != re.sub(r"\W", "", second).casefold()

    def _add_table(self, rows: list[Cells]) -> bool:
        """Add a sheet's rows, if it has the header."""
        for top, (number, titles) in enumerate(rows[:HEADER_SEARCH_ROWS]):  # noqa: B007
            names = [snake_case(title[:200]) for title in titles]
            if {"id", "verdict"} <= {*names}:
                break
        else:
            return False
        if "expect" not in names:
            names = ["expect" if name in ALIASES["expect"] else name for name in names]
        places = {name: names.index(name) for name in WIDTHS if name in names}
        for name in places:
            if (times := names.count(name)) > 1:
                problem = f'{times} columns are named "{name}". Rename all but one.'
                raise UsageError(problem, f"{self.name}:{number}")
        self.has_additions |= top > 0 or bool({*names} - {*places, "context"})
        body = [(number, cells) for number, cells in rows[top + 1 :] if any(cells)]
        usual = mode([len(cells) for _, cells in body] or [0])
        for number, cells in body:
            if cells == titles:
                continue
            typed = {name: cells[at].strip() for name, at in places.items() if at < len(cells)}
            row = SheetRow(number, **typed)
            row.id = row.id.lstrip("'").lower()
            try:
                if len(cells) > len(titles):
                    fit_to_header(cells, len(titles), usual, "")
            except UsageError as error:
                row.problem = error.message
            self.rows.append(row)
        return True

    def _read_text(self, path: Path) -> Iterator[Cells]:
        """A CSV file's rows, numbered as a spreadsheet shows them."""
        check_size(path, MAX_BYTES, "Split it, and load each part.")
        with reading(path):
            lines = StringIO(self._decode(path.read_bytes()), newline="").readlines()
        dialect = find_dialect(path, Columns({}, "verdict"), lines)
        start = number = dialect.above
        while start < len(lines):
            number += 1
            reader = csv.reader(
                (lines[at] for at in range(start, len(lines))),
                delimiter=dialect.separator,
                skipinitialspace=dialect.spaced,
                strict=True,
            )
            try:
                yield number, next(reader)
                start += reader.line_num
            except csv.Error:  # Go on from the next line, so that one stray quote costs one row.
                problem = "a quote is not closed. Double each quote inside a quoted cell."
                self.rows.append(SheetRow(number, problem=problem))
                start += 1

    def _decode(self, data: bytes) -> str:
        """Unicode, or else the code page that gives back most of the words that were written."""
        try:
            return data.decode(json.detect_encoding(data))
        except UnicodeError:
            written = " ".join(f"{item.asked} {item.output}" for item in self.items.values())
        known = {word for word in re.findall(r"\w+", written) if not word.isascii()}
        matches = {
            page: len(known.intersection(re.findall(r"\w+", data[: 2**22].decode(page, "replace"))))
            for page in _CODE_PAGES
        }
        self._encoding = max(matches, key=matches.__getitem__)
        self._is_guess = not matches[self._encoding]
        return data.decode(self._encoding, "replace")
