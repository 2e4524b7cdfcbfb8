"""Golden cases, from files as people keep them."""

from evalship.cases.case import Attachment, Case, attach, chunks_as_data, to_chunks
from evalship.cases.columns import ALIASES, FIELDS, INPUT_NAMES, Columns, Needs, Row, snake_case
from evalship.cases.diagnosis import diagnose, lacks_header, source_of_expect
from evalship.cases.fields import to_cases
from evalship.cases.records import JsonText
from evalship.cases.sources import READERS, case_files, read_cases, source_rows
from evalship.cases.tables import NO_HEADER

__all__ = [
    "ALIASES",
    "FIELDS",
    "INPUT_NAMES",
    "NO_HEADER",
    "READERS",
    "Attachment",
    "Case",
    "Columns",
    "JsonText",
    "Needs",
    "Row",
    "attach",
    "case_files",
    "chunks_as_data",
    "diagnose",
    "lacks_header",
    "read_cases",
    "snake_case",
    "source_of_expect",
    "source_rows",
    "to_cases",
    "to_chunks",
]
