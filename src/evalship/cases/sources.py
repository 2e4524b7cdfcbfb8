"""From a suite's `cases` to a stream of cases."""

import glob
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain
from pathlib import Path
from typing import Any

from evalship.cases.case import Case, locate
from evalship.cases.columns import Columns, Row
from evalship.cases.fields import to_cases
from evalship.cases.needs import Needs
from evalship.cases.records import (
    node_row,
    python_row,
    read_json,
    read_json_lines,
    read_yaml,
    record_row,
    refuse_columns,
)
from evalship.cases.tables import read_delimited
from evalship.core.documents import Document
from evalship.core.errors import UsageError, unknown
from evalship.core.files import display_path

READERS = {
    **dict.fromkeys([".csv", ".tsv", ".txt"], read_delimited),
    **dict.fromkeys([".jsonl", ".ndjson"], read_json_lines),
    **dict.fromkeys([".yaml", ".yml"], read_yaml),
    ".json": read_json,
}
WORKBOOKS = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")

_SHEET = re.compile(rf"(.+(?:{'|'.join(map(re.escape, WORKBOOKS))}))#(.+)", re.I)
# Files that a pattern may match but that hold no cases: evalship's own, and Excel's lock files.
_NOT_CASES = re.compile(r"~\$.*|.*\.(eval\.ya?ml|baseline\.json|audit\.jsonl)")


def read_cases(
    source: Any,
    *,
    folder: Path,
    columns: Mapping[str, str],
    document: Document | None = None,
    recorded: str | None = None,
    needs: Needs | None = None,
) -> Iterator[Case]:
    """The cases in a suite's `cases`, one at a time, each with an id of its own.

    `document` is the suite file that holds `source`. `recorded` is the column or dotted path of
    recorded outputs. Its value goes into `vars` under that name, and is not part of the id.
    """
    needs = needs or Needs()
    names = Columns(columns, recorded, needs.is_read, scripted=needs.scripted)
    case = None
    for case in to_cases(source_rows(source, folder, names, document), folder, needs):
        yield case
    if case is None:
        files = ", ".join(map(display_path, case_files(source, folder))) or "this suite"
        raise UsageError(
            f"there are no cases in {files}. Add one, with an `input` and an `expect`. "
            "A table needs a header with those names above its cases.",
            document.where("cases") if document else "",
        )
    names.require_all_seen(document.where("columns") if document else "")


def source_rows(
    source: Any, folder: Path, columns: Columns, document: Document | None
) -> Iterator[Row]:
    """The rows in a suite's `cases`, before they are made into cases."""
    return chain.from_iterable(_parts(source, folder, columns, document))


def case_files(source: Any, folder: Path) -> list[Path]:
    """The files that `cases` names, in the order that they are read."""
    entries = source if isinstance(source, list | tuple) else [source]
    named = (entry for entry in entries if isinstance(entry, str | os.PathLike))
    return list(dict.fromkeys(path for entry in named for path, _ in _files(entry, folder)))


def _parts(
    source: Any, folder: Path, columns: Columns, document: Document | None
) -> Iterator[Iterable[Row]]:
    listed = isinstance(source, Iterable) and not isinstance(source, str | Mapping)
    refuse_columns(source, document.where("cases") if document else "")
    read = set()  # Two patterns may match one file.
    for index, entry in enumerate(source if listed else [source]):
        keys = ("cases", index) if listed else ("cases",)
        if isinstance(entry, str | os.PathLike):
            try:
                files = [file for file in _files(entry, folder) if file not in read]
            except UsageError as error:
                raise error.at(document.where(*keys) if document else "") from None
            read.update(files)
            yield from (_file_rows(path, sheet, columns) for path, sheet in files)
        elif entry is None:
            continue
        elif document is None:
            yield [python_row(entry, columns, f"case {index + 1}")]
        elif (node := document.node(*keys)).value == entry:
            yield [node_row(node, columns, document.name)]
        else:  # The caller has changed the case since it was read.
            yield [record_row(entry, columns, document.where(*keys))]


def _files(entry: str | os.PathLike[str], folder: Path) -> list[tuple[Path, str]]:
    """The files that a name, a pattern or a folder stands for, each with its sheet if named."""
    name, sheet = os.fspath(entry), ""
    if named := _SHEET.fullmatch(name):
        name, sheet = named.groups()
    if not name.strip() or "://" in name or "\0" in name or "\n" in name.strip():
        raise UsageError(f"{name!r:.60} is not a path. Name a file of cases, or list the cases.")
    path = locate(name, folder)
    if os.path.isfile(path):  # noqa: PTH113 (Path.is_file raises if the name is too long)
        return [(path, sheet)]
    pattern = name.replace("\\", "/")
    if os.path.isdir(path):  # noqa: PTH112
        raise UsageError(f'"{name}" is a folder. Name its files, as in "{Path(name) / "*.csv"}".')
    matches = glob.glob(pattern, root_dir=folder, recursive=True)  # noqa: PTH207 (may be absolute)
    paths = [folder / match for match in sorted(matches)]
    if paths := [it for it in paths if it.is_file() and not _NOT_CASES.fullmatch(it.name)]:
        return [(path, sheet) for path in paths]
    if re.search(r"[*?]", name):
        raise UsageError(f'no file matches "{name}" in {folder}. Check the pattern.')
    beside = glob.glob("*", root_dir=path.parent)  # noqa: PTH207
    near = [it for it in beside if it.lower().endswith((*READERS, *WORKBOOKS))]
    raise UsageError(
        f"there is no {display_path(path)}: "
        + unknown("file", path.name, [it for it in near if not _NOT_CASES.fullmatch(it)][:20])
    )


def _file_rows(path: Path, sheet: str, columns: Columns) -> Iterator[Row]:
    suffix = path.suffix.lower()
    if suffix in WORKBOOKS:
        from evalship.cases.workbook import read_workbook

        return read_workbook(path, columns, sheet)
    if suffix not in READERS:
        raise UsageError(
            "cases are read from .csv, .tsv, .json, .jsonl, .yaml and .xlsx files. "
            "Save this one as one of those.",
            display_path(path),
        )
    return READERS[suffix](path, columns)
